"""Defines `Engine`, the interface that the analyses are written against.

A subclass supplies the forward pass of one batch. Batching, scoring and gradients are built on that here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from transformer_lens.model_bridge import TransformerBridge

from perturbprop.engine.activations import Hooks, Run, chained, keeping, spans_keys
from perturbprop.engine.architecture import (
    HALF_DTYPES,
    blocks_gradients,
    dtype_name,
    input_device,
    is_quantized,
    layers_with,
    node_counts,
    placements,
    stop_tokens,
    stored_dtype,
)
from perturbprop.engine.arithmetic.buffers import exact_buffers
from perturbprop.engine.arithmetic.widening import Widening
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.memory import FLOAT32_BYTES, WORKING_SHARE, in_batches, process_heap
from perturbprop.engine.planning import BatchSizeRule, plan_batches
from perturbprop.engine.readout import Prediction, Readout
from perturbprop.engine.scoring import Scoring, score_batch
from perturbprop.engine.transfers import upload
from perturbprop.errors import InputError
from perturbprop.graph.sites import hook_names

type Tokens = Int[Tensor, " pos"]

# From this width on, a batch takes so long on the CPU that getting its memory anew each time costs next to nothing.
_WIDE_MODEL = 2048


class NotFinite(InputError):
    """The model's activations overflowed."""


class BackwardPass(NamedTuple):
    """One row's scores, with some activations and each score's gradient at them, from position `start` on."""

    start: int
    scores: Float[Tensor, " score"]
    activations: dict[str, Tensor]
    gradients: dict[str, Float[Tensor, "score *activation"]]


class Engine(ABC):
    """Runs one model for the length of one `Model.session`.

    A forward pass gives an *output* at each position, which `readout` turns into predictions. Depending on the
    readout, the output is either the logits or the input of the unembedding.

    Args:
        bridge: The model.
        context: The most positions that the model can read.
        budget: How many bytes the activations may take.
        is_native: Whether a half-precision or quantized model keeps its own arithmetic, in place of float32.

    Attributes:
        dtype: The dtype of the activations.
        needs_whole_sequences: Whether the user has hooks that may address any position, and so must be shown all.
        mixes_stages: Whether the rows of one batch can each join the pass at their own stage.
        prefix_names: The activations that make up the KV cache. A run must keep them for rows to resume it at a
            position, or for generation to continue it.
        resume_names: The activations that a run must keep for rows to resume it at a stage as well.
        longest_resumed: The longest sequence that can be resumed. Longer ones are run in full, without padding.
    """

    name: str
    readout: Readout
    needs_whole_sequences = False
    mixes_stages = False
    prefix_names: Sequence[str] = ()
    resume_names: Sequence[str] = ()

    def __init__(self, bridge: TransformerBridge, context: int, budget: int, is_native: bool = False) -> None:
        self.bridge = bridge
        self.context = context
        self.budget = budget
        self.longest_resumed = context

        self.n_layers = bridge.cfg.n_layers
        self.n_heads = bridge.cfg.n_heads
        self.d_model = bridge.cfg.d_model
        self.d_vocab = len(bridge.embed.original_component.weight)
        self.device = input_device(bridge)
        self.stop_tokens = stop_tokens(bridge)

        self.is_native = is_native
        self.dtype = stored_dtype(bridge) if is_native else torch.float32
        self.precision = dtype_name(self.dtype)

    # The model's own code

    @cached_property
    def widening(self) -> Widening | None:
        """The mode in which the model's own code computes in float32, or None if it needs none."""
        has_half_weights = any(dtype in HALF_DTYPES for _, dtype in placements(self.bridge))
        if self.is_native or not has_half_weights:
            return None
        return Widening(exact_buffers(self.bridge))

    def call[Value](self, function: Callable[..., Value], *args: object, **kwargs: object) -> Value:
        """Calls the bridge, or a part of it, in this engine's arithmetic."""
        if self.widening is None:
            return function(*args, **kwargs)
        return self.widening.run(partial(function, *args, **kwargs))

    def plain_logits(self, tokens: Tokens) -> Float[Tensor, "pos vocab"]:
        """Returns the bridge's own logits for one sequence, without any shortcut."""
        logits = self.call(self.bridge, upload(tokens[None], self.device))
        return logits[0].to(self.device, torch.float32)

    def norm_of(self, component: torch.nn.Module) -> Callable[[Tensor], Tensor]:
        """Returns the function of one of the bridge's norms, which calls no hook and keeps its input's dtype."""
        module: Any = component.original_component

        def norm(x: Tensor) -> Tensor:
            return self.call(module.forward, x.to(self.dtype)).to(x.dtype)

        return norm

    # What a subclass supplies

    @abstractmethod
    def supports(self, name: str) -> bool:
        """Returns whether a hook of this name would be called."""

    @abstractmethod
    def _forward(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch read width"]:
        """Runs a batch without checks, and returns its output at the positions read. `hooks` includes the patches."""

    @abstractmethod
    def working_floats(self, length: int, start: int) -> int:
        """Estimates how many floats one sequence needs while it runs from `start`, apart from kept activations."""

    def check_writable(self, name: str) -> None:
        """Refuses an activation whose hook is called but has its result ignored, as GPT-J's patterns have."""
        return

    def expect_heavy_use(self) -> None:
        """Allows the engine to make faster copies of the weights.

        Callers decide by the kind of work and not by its amount, so that memory does not grow with the number of
        passages.
        """
        return

    # One forward pass

    @cached_property
    def attention_layers(self) -> list[int]:
        return layers_with(self.bridge, "pattern")

    def forward(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch read width"]:
        """Runs a batch, and returns its output at the positions that its rows read.

        The rows' patches act first and `hooks` after them. A hook sees every position that is run.
        """
        return self.finite(self.forward_unchecked(batch, hooks))

    def forward_unchecked(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch read width"]:
        """Does as `forward`, but leaves the check for an overflow, which makes the host wait, to the caller."""
        hooks = chained(batch.patch_hooks(), hooks)
        for name in hooks:
            if not self.supports(name):
                raise InputError(f"The {self.name} engine has no activation {name} in this model.")
            if spans_keys(name) and batch.kv_cache is not None:
                raise ValueError(f"{name} covers every position, so it needs rows that start at 0.")
        for row in batch.rows:
            if row.stage is not None and any(patch.stage < row.stage for patch in row.patches):
                raise ValueError(f"A row resumes after a site that it patches: its stage, {row.stage}, is too late.")
        return self._forward(batch, hooks)

    def finite(self, values: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        """Returns the values, or raises `NotFinite` if the model overflowed.

        Minus infinity passes in a vector that also has finite entries, since a user's hook may mask logits.
        """
        if not values.detach().amax(-1).isfinite().all():
            remedy = "check its weights and hooks"
            if self.is_native:
                remedy = "load it without quantization" if is_quantized(self.bridge) else "drop precision='native'"
            raise NotFinite(f"The model's activations are not finite in {self.precision}: {remedy}.")
        return values

    # Memory and batches

    def fitting(self, floats: int, share: float = WORKING_SHARE) -> int:
        """Returns how many items of `floats` floats each fit in a share of the memory budget, and at least 1."""
        item_bytes = FLOAT32_BYTES * max(1, floats)
        return max(1, int(share * self.budget) // item_bytes)

    def release_free_memory(self) -> None:
        """Hands back what earlier batches have freed, if the model is so large that memory matters more than time."""
        if self.device.type == "cpu" and self.d_model >= _WIDE_MODEL:
            process_heap().release(at_once=True)

    @property
    def batch_positions(self) -> int:
        """How many positions to run at once. On the CPU, more than these only cause cache misses."""
        if self.device.type != "cpu":
            return 32768
        return 1100 if self.d_model >= 768 else 2200

    def batch_size(self, length: int, start: int = 0) -> int:
        """Returns how many sequences of this length to run at once, if each is run from `start` on."""
        for_speed = math.ceil(self.batch_positions / max(1, length - start))
        for_memory = self.fitting(self.working_floats(length, start))
        return min(for_speed, for_memory)

    @cached_property
    def _widths(self) -> dict[str, int]:
        """The width of each activation that is not as wide as the residual stream, by its hook name."""
        counts = node_counts(self.bridge)
        d_head = self.bridge.cfg.d_head
        layers = range(self.n_layers)
        widths = dict.fromkeys(hook_names(("q", "z"), layers), counts["head"] * d_head)
        widths |= dict.fromkeys(hook_names(("k", "v", "keys", "values"), layers), counts["kv_head"] * d_head)
        return widths | dict.fromkeys(hook_names(["post"], layers), counts["neuron"])

    def floats_per_position(self, names: Iterable[str]) -> int:
        """Returns how many floats the named activations hold at one position. None of them may be a pattern."""
        return sum(self._widths.get(name, self.d_model) for name in set(names))

    def kept_floats(self, length: int, names: Sequence[str]) -> int:
        """Estimates how many floats a `Run` of this length holds if it keeps the named activations."""
        patterns = {name for name in names if spans_keys(name)}
        pattern_floats = len(patterns) * self.n_heads * length
        vector_floats = self.floats_per_position(set(names) - patterns)
        return length * (pattern_floats + vector_floats + self.readout.kept_floats)

    def _can_resume(self, row: Row) -> bool:
        if row.base is not None and len(row.base.tokens) > self.longest_resumed:
            return False
        return len(row.tokens) <= self.longest_resumed

    def batched[Result](
        self,
        rows: Sequence[Row],
        work: Callable[[Sequence[int], Batch], Result],
        batch_size: BatchSizeRule | None = None,
    ) -> Iterator[Result]:
        """Groups the rows into batches, and yields the result of `work` on each.

        A row that cannot be resumed is run from its first token instead, and reads the same positions.

        Args:
            rows: The sequences to run.
            work: Is given the indices in `rows` of a batch's rows, and the batch. If it runs out of memory, it is
                called again on smaller batches.
            batch_size: Replaces the engine's own `batch_size`.
        """
        rows = list(rows)
        resumable = []
        unresumable = []
        for index, row in enumerate(rows):
            if self._can_resume(row):
                resumable.append(index)
            else:
                rows[index] = Row(row.tokens, patches=row.patches, read=row.read_positions)
                unresumable.append(index)

        def work_on(indices: Sequence[int]) -> Result:
            self.release_free_memory()
            batch = Batch.of([rows[index] for index in indices], self.device)
            return work(indices, batch)

        def results(indices: Sequence[int], max_padding: int) -> Iterator[Result]:
            chosen = [rows[index] for index in indices]
            plan = plan_batches(chosen, batch_size or self.batch_size, max_padding, self.context, self.mixes_stages)
            for members in plan:
                yield from in_batches([indices[member] for member in members], len(members), work_on)

        yield from results(resumable, max_padding=self.batch_positions // 10)
        yield from results(unresumable, max_padding=0)

    # Runs, outputs, scores and gradients

    def run(
        self, rows: Sequence[Row | Tokens], names: Iterable[str] = (), argmax: bool = False, gradient: bool = False
    ) -> list[Run]:
        """Runs each row, and returns its activations and predictions at all of its positions.

        Args:
            rows: The sequences to run, as rows or as plain tokens.
            names: The activations to keep. A row's base must have kept them too.
            argmax: Whether the predictions' `Summary` holds the likeliest tokens.
            gradient: Whether it holds the gradient that the reference of a KL divergence needs.
        """
        names = list(dict.fromkeys(names))
        keeps_patterns = any(spans_keys(name) for name in names)
        prepared = []
        for given in rows:
            row = given if isinstance(given, Row) else Row(given)
            if keeps_patterns or not self._can_resume(row):
                row = Row(row.tokens, patches=row.patches)
            prepared.append(row)

        def work(indices: Sequence[int], batch: Batch) -> dict[int, Run]:
            activations: dict[str, Tensor] = {}
            output = self.forward(batch, keeping(names, activations))
            # The rows share one pass over the vocabulary, since a pass for only a few rows would wait on memory.
            predictions = self.readout.predict(output, argmax, gradient)
            runs = {}
            for member, (index, row) in enumerate(zip(indices, batch.rows, strict=True)):
                row_activations = _select_row(activations, member, row.length)
                row_prediction = predictions.at(slice(row.length), member)
                runs[index] = _completed_run(row, row_activations, row_prediction)
            return runs

        def batch_size(length: int, start: int) -> int:
            # A resumed row's activations exist twice while they are joined to its base's.
            floats = self.working_floats(length, start) + self.kept_floats(length - start, names)
            return min(self.batch_size(length, start), self.fitting(floats))

        return _in_order(self.batched(prepared, work, batch_size))

    def read(self, rows: Sequence[Row]) -> list[Float[Tensor, "read width"]]:
        """Returns each row's output at the positions that it reads, for `readout.predict`. No activation is kept."""

        def work(indices: Sequence[int], batch: Batch) -> dict[int, Tensor]:
            outputs = self.forward(batch, {})
            return {
                index: output[: row.n_read] for index, row, output in zip(indices, batch.rows, outputs, strict=True)
            }

        return _in_order(self.batched(rows, work))

    def score(
        self, rows: Sequence[Row], scorings: Sequence[Scoring], most_rows: BatchSizeRule | None = None
    ) -> list[Float[np.ndarray, " score"]]:
        """Runs each row, and returns its scores. They are copied off the device once for each batch.

        Args:
            rows: The sequences to run.
            scorings: One scoring for each row.
            most_rows: Limits a batch, if the caller needs a lower limit than the engine's.
        """

        def batch_size(length: int, start: int) -> int:
            size = self.batch_size(length, start)
            return size if most_rows is None else min(size, most_rows(length, start))

        def work(indices: Sequence[int], batch: Batch) -> dict[int, np.ndarray]:
            output = self.forward(batch, {})
            scores = score_batch(self.readout, output, batch.rows, [scorings[index] for index in indices])
            return dict(zip(indices, scores.cpu().numpy(), strict=True))

        prepared = [scoring.prepare(row) for scoring, row in zip(scorings, rows, strict=True)]
        return _in_order(self.batched(prepared, work, batch_size))

    def backward_passes(
        self, rows: Sequence[Row], scorings: Sequence[Scoring], names: Sequence[str]
    ) -> Iterator[tuple[int, BackwardPass]]:
        """Yields each row's index and its `BackwardPass`, as soon as its batch is done. The weights get no gradients.

        Args:
            rows: The sequences to run.
            scorings: One scoring for each row.
            names: The activations at which to take the scores' gradients.
        """
        if blocks_gradients(self.bridge):
            raise InputError(
                "On this processor, bitsandbytes gives no gradients through 4-bit layers: patch with method='exact', "
                "or load the model without quantization."
            )

        def batch_size(length: int, start: int) -> int:
            # The backward pass needs what every layer computed, and not only one layer's share.
            graph_floats = self.n_layers * (length - start) * (32 * self.d_model + 3 * self.n_heads * length)
            # Each named activation has a gradient, which is copied once, and the last batch's may still be held.
            named_floats = 4 * self.kept_floats(length - start, names)
            for_memory = self.fitting(graph_floats + named_floats + self.working_floats(length, start))
            return min(self.batch_size(length, start), for_memory)

        def work(indices: Sequence[int], batch: Batch) -> list[tuple[int, BackwardPass]]:
            passes = self._backward_batch(batch, [scorings[index] for index in indices], names)
            return list(zip(indices, passes, strict=True))

        prepared = [scoring.prepare(row) for scoring, row in zip(scorings, rows, strict=True)]
        for indexed_passes in self.batched(prepared, work, batch_size):
            yield from indexed_passes

    def _backward_batch(self, batch: Batch, scorings: Sequence[Scoring], names: Sequence[str]) -> list[BackwardPass]:
        watched: dict[str, Tensor] = {}

        def watch(name: str, activation: Tensor) -> Tensor:
            # The gradient at a new view leaves out any other uses of the same tensor.
            watched[name] = activation.view_as(activation).requires_grad_()
            return watched[name]

        with torch.enable_grad():
            output = self.forward(batch, {name: partial(watch, name) for name in names})
            scores = score_batch(self.readout, output, batch.rows, scorings)
            gradients = _gradients(scores, watched)
        # A sum is finite only if all of its terms are.
        sums = [gradient.sum(dtype=torch.float32).abs() for gradient in gradients.values()]
        self.finite(torch.stack(sums))

        activations = {name: activation.detach() for name, activation in watched.items()}
        passes = []
        for member, (row, row_scores) in enumerate(zip(batch.rows, scores.detach(), strict=True)):
            row_activations = _select_row(activations, member, row.length)
            row_gradients = _select_row(gradients, member, row.length, position_axis=1)
            passes.append(BackwardPass(row.start, row_scores, row_activations, row_gradients))
        return passes

    # Generation

    def decode_unresumable(self, rows: Sequence[Row]) -> Iterator[Int[Tensor, " batch"]]:
        """Yields the next token of rows of one length, without end. Every step runs the whole sequence again."""
        while True:
            last = np.array([len(rows[0].tokens) - 1])
            outputs = self.forward(Batch.of([row._replace(read=last) for row in rows], self.device), {})
            new_tokens = self.readout.logits(outputs[:, 0].float()).argmax(-1)
            yield new_tokens
            rows = [
                row._replace(tokens=torch.cat([row.tokens, token]))
                for row, token in zip(rows, new_tokens.cpu()[:, None], strict=True)
            ]


def _completed_run(row: Row, activations: dict[str, Tensor], prediction: Prediction) -> Run:
    """Builds a row's `Run` from what was computed, taking the positions before its start from its base."""
    if row.base is not None and row.start > 0:
        activations = {
            name: torch.cat([row.base.activations[name][: row.start], computed])
            for name, computed in activations.items()
        }
        prediction = prediction.after(row.base.prediction.at(slice(row.start)))
    return Run(row.tokens, activations, prediction, row.patches)


def _gradients(
    scores: Float[Tensor, "batch score"], activations: dict[str, Tensor]
) -> dict[str, Float[Tensor, "batch score *activation"]]:
    """Returns each score's gradient at each activation.

    Rows do not affect each other, so one backward pass from a score's sum over the batch serves them all.
    """
    gradients: dict[str, list[Tensor]] = {name: [] for name in activations}
    totals = scores.sum(0)
    for index, total in enumerate(totals):
        more_follow = index + 1 < len(totals)
        found = torch.autograd.grad(total, list(activations.values()), retain_graph=more_follow, materialize_grads=True)
        for name, gradient in zip(activations, found, strict=True):
            gradients[name].append(gradient)
    return {name: torch.stack(by_score, 1) for name, by_score in gradients.items()}


def _select_row(batched: dict[str, Tensor], row: int, length: int, position_axis: int = 0) -> dict[str, Tensor]:
    """Returns one row of each activation, without its padding. `position_axis` does not count the batch's axis."""
    selected = {}
    for name, values in batched.items():
        if spans_keys(name):
            selected[name] = values[row, ..., :length, :length]
        else:
            selected[name] = values[row].narrow(position_axis, 0, length)
    return selected


def _in_order[Result](batches: Iterable[dict[int, Result]]) -> list[Result]:
    """Merges the batches' results, which are keyed by each row's index, into a list in the order of the rows."""
    results: dict[int, Result] = {}
    for batch in batches:
        results.update(batch)
    return [results[index] for index in range(len(results))]

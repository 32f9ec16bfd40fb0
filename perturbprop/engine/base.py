"""The interface that analyses are written against. An engine supplies `forward`, and all else is written once."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import Hooks, Run, chained, keeping, spans_keys
from perturbprop.engine.architecture import input_device, layers_with, stop_tokens
from perturbprop.engine.batch import Batch, Row, Transcript, planned
from perturbprop.engine.memory import in_batches
from perturbprop.engine.readout import Prediction, Readout
from perturbprop.errors import InputError

Tokens = Int[Tensor, " pos"]


class NotFinite(InputError):
    """The model's activations overflowed."""


@dataclass(frozen=True, eq=False)
class Scoring:
    """What is wanted of runs that differ from one known run: scores, from their predictions at the positions `read`."""

    read: Int[np.ndarray, " read"]  # increasing
    known: Prediction  # of the known run, at every position
    argmax: bool  # whether the scores need each position's likeliest token
    score: Callable[[Prediction], Float[Tensor, "row score"]]

    def row(self, row: Row) -> Row:
        """The row, reading what is scored. It runs at least one such position, so that no tensor is empty."""
        start = min(row.start, int(self.read[-1]))
        return row._replace(start=start, read=self.read[self.read.searchsorted(start) :])

    def __call__(self, later: Prediction) -> Float[Tensor, "row score"]:
        """The scores, given predictions at the last positions read. The earlier ones are the known run's."""
        earlier = self.read[: -later.output.shape[-2]]
        return self.score(later.after(self.known.at(torch.from_numpy(earlier))) if len(earlier) else later)


class Trace(NamedTuple):
    """One row's scores, and from `start` on its activations and each score's gradient there."""

    start: int
    scores: Float[Tensor, " score"]
    activations: dict[str, Tensor]
    gradients: dict[str, Float[Tensor, "score *activation"]]


class Engine(ABC):
    """Runs one model for the length of one call: see `Model.session`."""

    name: str
    readout: Readout
    user_hooks = False  # a user's hook may address any position, so it must be shown the whole sequence
    staggers = False  # whether rows may join one batch at different stages
    prefix_names: Sequence[str] = ()  # what a run must keep for rows to resume it at a position, or to be continued
    resume_names: Sequence[str] = ()  # what it must keep for them to resume at a stage as well

    def __init__(self, bridge: Any, context: int, budget: int) -> None:
        self.bridge, self.context, self.budget = bridge, context, budget
        config, weight = bridge.cfg, bridge.embed.original_component.weight
        self.n_layers, self.n_heads, self.d_model = config.n_layers, config.n_heads, config.d_model
        self.device, self.dtype, self.d_vocab = input_device(bridge), weight.dtype, len(weight)
        self.precision = str(self.dtype).removeprefix("torch.")
        self.stop_tokens = stop_tokens(bridge)
        self.longest_resumed = context  # longer sequences are run whole, and share a batch only with their like

    @abstractmethod
    def supports(self, name: str) -> bool:
        """Whether a hook of this name would be called."""

    @abstractmethod
    def _forward(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch read width"]: ...

    @abstractmethod
    def working_floats(self, length: int, start: int) -> int:
        """About how many numbers one sequence needs at a time, apart from what is kept."""

    def check_writable(self, name: str) -> None:
        """Refuse an activation whose hook is called but has its result ignored, as GPT-J's patterns have."""
        return

    def expect_heavy_use(self) -> None:
        """Allow faster copies of the weights. Callers decide by the kind of work, so that memory does not grow
        with the number of passages."""
        return

    @cached_property
    def attention_layers(self) -> list[int]:
        return layers_with(self.bridge, "pattern")

    def forward(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch read width"]:
        """The output at the positions read, under the rows' patches and then `hooks`, which see all that is run."""
        hooks = chained(batch.patch_hooks(), hooks)
        for name in hooks:
            if not self.supports(name):
                raise InputError(f"The {self.name} engine has no activation {name} in this model.")
            if spans_keys(name) and batch.past is not None:
                raise ValueError(f"{name} needs every position, and so rows that start at 0.")
        if any(row.stage is not None and p.stage < row.stage for row in batch.rows for p in row.patches):
            raise ValueError("A row resumes after a site that it patches.")
        return self.finite(self._forward(batch, hooks))

    def finite(self, values: Tensor) -> Tensor:
        """The values, unless the model overflowed. Minus infinity alone passes, as a user's hook may mask logits."""
        if not values.detach().amax(-1).isfinite().all():
            remedy = "check its weights and hooks" if self.precision == "float32" else "load it with dtype='float32'"
            raise NotFinite(f"The model's activations are not finite in {self.precision}: {remedy}.")
        return values

    def fitting(self, floats: int) -> int:
        """How many things of this many numbers fit the budget; at least one."""
        return max(1, self.budget // (4 * max(1, floats)))

    @property
    def batch_positions(self) -> int:
        """How many positions to run at once. On the CPU, more than these only miss the cache."""
        return 32768 if self.device.type != "cpu" else 1100 if self.d_model >= 768 else 2200

    def batch_size(self, length: int, start: int = 0) -> int:
        """How many sequences to run at once."""
        full = -(-self.batch_positions // max(1, length - start))
        return min(self.fitting(self.working_floats(length, start)), full)

    def kept_floats(self, length: int, names: Sequence[str]) -> int:
        """About how many numbers a run holds that keeps these activations."""
        patterns = sum(map(spans_keys, names))
        vectors = 2 * (len(names) - patterns) * self.d_model + self.readout.kept_floats
        return length * (patterns * self.n_heads * length + vectors)

    def _resumes(self, row: Row) -> bool:
        return max(len(row.tokens), 0 if row.base is None else len(row.base.tokens)) <= self.longest_resumed

    def batched[Done](
        self,
        rows: Sequence[Row],
        work: Callable[[Sequence[int], Batch], Done],
        size: Callable[[int, int], int] | None = None,
    ) -> Iterator[Done]:
        """`work` on each batch and the indices of its rows. A row that cannot be resumed is made whole."""
        resumed, whole, rows = [], [], list(rows)
        for index, row in enumerate(rows):
            if self._resumes(row):
                resumed.append(index)
            else:
                read = np.arange(row.start, len(row.tokens)) if row.read is None else row.read
                rows[index] = Row(row.tokens, patches=row.patches, read=read)
                whole.append(index)

        def run(indices: Sequence[int]) -> Done:
            return work(indices, Batch.of([rows[index] for index in indices], self.device))

        for chosen, slack in ((resumed, self.batch_positions // 10), (whole, 0)):
            own = [rows[index] for index in chosen]
            for batch in planned(own, size or self.batch_size, slack, self.context, self.staggers):
                yield from in_batches([chosen[index] for index in batch], len(batch), run)

    def run(
        self, rows: Sequence[Row | Tokens], names: Iterable[str] = (), argmax: bool = False, gradient: bool = False
    ) -> list[Run]:
        """Each row's whole run, keeping the named activations. A base must have kept them too.

        `argmax` and `gradient` say what the predictions' `Summary` will hold.
        """
        names = list(dict.fromkeys(names))
        given = [row if isinstance(row, Row) else Row(row) for row in rows]
        whole = any(map(spans_keys, names))
        given = [Row(row.tokens, patches=row.patches) if whole or not self._resumes(row) else row for row in given]

        def work(indices: Sequence[int], batch: Batch) -> list[tuple[int, Run]]:
            kept: dict[str, Tensor] = {}
            # One pass over the vocabulary serves the batch: with few rows it would wait on memory.
            predictions = self.readout.predict(self.forward(batch, keeping(names, kept)), argmax, gradient)
            runs = []
            for place, row in enumerate(batch.rows):
                own, prediction = _of_row(kept, place, row.length), predictions.at(slice(row.length), place)
                if row.base is not None and row.start:
                    own = {name: torch.cat([row.base.activations[name][: row.start], own[name]]) for name in names}
                    prediction = prediction.after(row.base.prediction.at(slice(row.start)))
                runs.append(Run(row.tokens, own, prediction, row.patches))
            return list(zip(indices, runs, strict=True))

        return _in_order(self.batched(given, work))

    def read(self, rows: Sequence[Row]) -> list[Float[Tensor, "read width"]]:
        """Each row's output at the positions that it reads, for `readout.predict`. Nothing is kept."""

        def work(indices: Sequence[int], batch: Batch) -> list[tuple[int, Tensor]]:
            counts = [row.length if row.read is None else len(row.read) for row in batch.rows]
            return [(i, output[:n]) for i, output, n in zip(indices, self.forward(batch, {}), counts, strict=True)]

        return _in_order(self.batched(rows, work))

    def _scored(
        self, batch: Batch, scorings: Sequence[Scoring], output: Float[Tensor, "batch read width"]
    ) -> Float[Tensor, "batch score"]:
        """Rows that have fewer scores than others are padded with zeros."""
        prediction, scores, first = self.readout.predict(output, any(one.argmax for one in scorings)), [], 0
        for (scoring, count), same in groupby(zip(scorings, (len(row.read) for row in batch.rows), strict=True)):  # type: ignore[arg-type]
            rows = slice(first, first := first + len(list(same)))
            scores.append(scoring(prediction.at(slice(count), rows)))
        most = max(one.shape[1] for one in scores)
        return torch.cat([torch.nn.functional.pad(one, (0, most - one.shape[1])) for one in scores])

    def score(
        self, rows: Sequence[Row], scorings: Sequence[Scoring], positions: int | None = None
    ) -> list[Float[np.ndarray, " score"]]:
        """Each row's scores under its own scoring. They leave the device once a batch, which `positions` may limit."""

        def size(length: int, start: int) -> int:
            return min(self.batch_size(length, start), max(1, (positions or self.budget) // (length - start)))

        def work(indices: Sequence[int], batch: Batch) -> list[tuple[int, np.ndarray]]:
            scores = self._scored(batch, [scorings[index] for index in indices], self.forward(batch, {}))
            return list(zip(indices, scores.cpu().numpy(), strict=True))

        return _in_order(self.batched(list(map(Scoring.row, scorings, rows, strict=True)), work, size))

    def traces(
        self, rows: Sequence[Row], scorings: Sequence[Scoring], names: Sequence[str]
    ) -> Iterator[tuple[int, Trace]]:
        """Each row's index and trace, a batch at a time. One backward pass a score serves a batch; weights get none."""

        def work(indices: Sequence[int], batch: Batch) -> list[tuple[int, Trace]]:
            probes: dict[str, Tensor] = {}

            def probe(name: str, activation: Tensor) -> Tensor:
                # A view, so that the gradient leaves out other uses of the same tensor.
                probes[name] = activation.view_as(activation).requires_grad_()
                return probes[name]

            with torch.enable_grad():
                output = self.forward(batch, {name: partial(probe, name) for name in names})
                scores = self._scored(batch, [scorings[index] for index in indices], output)
                found = [
                    torch.autograd.grad(
                        total, list(probes.values()), retain_graph=count < scores.shape[1], materialize_grads=True
                    )
                    for count, total in enumerate(scores.sum(0), 1)
                ]
            stacked = {name: torch.stack(own, 1) for name, own in zip(probes, zip(*found, strict=True), strict=True)}
            self.finite(torch.stack([values.sum(dtype=torch.float32).abs() for values in stacked.values()]))
            kept = {name: values.detach() for name, values in probes.items()}
            return [
                (i, Trace(row.start, own, _of_row(kept, place, row.length), _of_row(stacked, place, row.length, 1)))
                for place, (i, row, own) in enumerate(zip(indices, batch.rows, scores.detach(), strict=True))
            ]

        def size(length: int, start: int) -> int:
            # The backward pass needs what every layer computed, and not only one layer's.
            graph = self.n_layers * (length - start) * (32 * self.d_model + 3 * self.n_heads * length)
            return min(self.batch_size(length, start), self.fitting(graph + self.working_floats(length, start)))

        for done in self.batched(list(map(Scoring.row, scorings, rows, strict=True)), work, size):
            yield from done

    def generate(self, runs: Sequence[Run], steps: int) -> list[list[int]]:
        """Greedy continuations of `steps` tokens, or as many as the context has room for.

        Once every row of a batch has reached a stop token, each is filled up with its last token.
        """
        alike = defaultdict(list)
        for index, run in enumerate(runs):
            room = min(steps, self.context - len(run.tokens) + 1)
            whole = len(run.tokens) + room - 1 > self.longest_resumed
            alike[room, whole and len(run.tokens)].append(index)

        def work(room: int, whole: int, indices: Sequence[int]) -> list[tuple[int, list[int]]]:
            own, chosen = [runs[index] for index in indices], []
            stops = torch.tensor(sorted(self.stop_tokens), device=self.device)
            for tokens in islice(self._continued_whole(own) if whole else self._continued(own, room), room):
                chosen.append(tokens)
                # Asking makes a GPU wait, so it is not done at every step.
                if len(chosen) % 4 == 0 and torch.isin(torch.cat(chosen, 1), stops).any(1).all():
                    break
            return list(zip(indices, torch.cat(chosen + chosen[-1:] * (room - len(chosen)), 1).tolist(), strict=True))

        return _in_order(
            done for key, indices in alike.items() for done in in_batches(indices, len(indices), partial(work, *key))
        )

    def _next_tokens(self, output: Float[Tensor, "batch 1 width"]) -> Int[Tensor, "batch 1"]:
        return self.readout.predict(output, argmax=True).argmax

    def _continued(self, runs: Sequence[Run], steps: int) -> Iterator[Int[Tensor, "batch 1"]]:
        yield (tokens := self._next_tokens(torch.stack([run.prediction.output[-1:] for run in runs])))
        batch = Batch.of(
            [Row(torch.cat([run.tokens, run.tokens[:1]]), run, len(run.tokens)) for run in runs], self.device
        )
        assert batch.past is not None
        past = Transcript(batch.past, steps)
        for step in range(steps):
            output = self.forward(replace(batch, tokens=tokens, positions=batch.positions + step, past=past), {})
            yield (tokens := self._next_tokens(output))
            past.advance()

    def _continued_whole(self, runs: Sequence[Run]) -> Iterator[Int[Tensor, "batch 1"]]:
        """For runs of one length that cannot be resumed: every step is a whole pass."""
        tokens = torch.stack([run.tokens for run in runs])
        while True:
            last = np.array([tokens.shape[1] - 1])
            rows = [Row(own, patches=run.patches, read=last) for own, run in zip(tokens, runs, strict=True)]
            yield (new := self._next_tokens(self.forward(Batch.of(rows, self.device), {})))
            tokens = torch.cat([tokens, new.cpu()], 1)


def _of_row(kept: dict[str, Tensor], row: int, length: int, leading: int = 0) -> dict[str, Tensor]:
    """One row of each activation, without its padding. `leading` axes stand between the batch's and its own."""
    return {
        name: x[row, ..., :length, :length] if spans_keys(name) else x[row].narrow(leading, 0, length)
        for name, x in kept.items()
    }


def _in_order[Done](batches: Iterable[Sequence[tuple[int, Done]]]) -> list[Done]:
    found = dict(item for batch in batches for item in batch)
    return [found[index] for index in range(len(found))]

"""The interface that analyses are written against. An engine supplies `forward` and `generate`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from perturbprop.engine.activations import Hooks, Run, Scoring, Variant, keeping, patch_hooks
from perturbprop.engine.architecture import input_device, layers_with, stop_tokens
from perturbprop.engine.memory import in_batches
from perturbprop.engine.readout import Prediction, Readout
from perturbprop.errors import InputError

Tokens = Int[Tensor, " pos"]


class Engine(ABC):
    """Runs one model for the length of one call: see `Model.session`."""

    name: str
    readout: Readout
    output_width: int  # of what `forward` returns
    pads: bool  # whether sequences of unequal length may share a batch
    user_hooks = False  # a user's hook may address any position, so it must be shown the whole sequence
    resume_names: Sequence[str] = ()  # what a run must keep to serve as a `base`
    generate_names: Sequence[str] = ()  # what it must keep to be continued by `generate`

    def __init__(self, bridge: Any, context: int, budget: int) -> None:
        self.bridge, self.context, self.budget = bridge, context, budget
        config, weight = bridge.cfg, bridge.embed.original_component.weight
        self.n_layers, self.n_heads, self.d_model = config.n_layers, config.n_heads, config.d_model
        self.device, self.dtype, self.d_vocab = input_device(bridge), weight.dtype, len(weight)
        self.precision = str(self.dtype).removeprefix("torch.")
        self.stop_tokens = stop_tokens(bridge)

    @cached_property
    def attention_layers(self) -> list[int]:
        return layers_with(self.bridge, "pattern")

    def finite(self, values: Tensor) -> Tensor:
        """The values, unless the model overflowed. Minus infinity alone passes, as a user's hook may mask logits."""
        if not values.detach().amax(-1).isfinite().all():
            dtype = str(self.dtype).removeprefix("torch.")
            remedy = "check its weights and hooks" if dtype == "float32" else "load it with dtype='float32'"
            raise InputError(f"The model's activations are not finite in {dtype}: {remedy}.")
        return values

    @abstractmethod
    def forward(
        self, tokens: Int[Tensor, "batch pos"], hooks: Hooks, base: Run | None = None, start: int = 0
    ) -> Float[Tensor, "batch rest width"]:
        """The output from `start` on, which is also all that hooks see. Earlier tokens equal `base`'s."""

    @abstractmethod
    def generate(self, runs: Sequence[Run], steps: int) -> list[list[int]]:
        """Greedy continuations of `steps` tokens, or as many as the context has room for."""

    @abstractmethod
    def working_floats(self, length: int, start: int) -> int:
        """About how many numbers one sequence needs at a time, apart from what is kept."""

    def expect_heavy_use(self) -> None:
        """Allow faster copies of the weights. Callers decide by the kind of work, so that memory does not grow
        with the number of passages."""
        return

    def fitting(self, floats: int) -> int:
        """How many things of this many numbers fit the budget; at least one."""
        return max(1, self.budget // (4 * max(1, floats)))

    def batch_size(self, length: int, start: int = 0) -> int:
        """How many sequences to run at once. On the CPU, more rows than these only miss the cache."""
        rows = 32768 if self.device.type != "cpu" else 1100 if self.d_model >= 768 else 2200
        return max(1, min(self.fitting(self.working_floats(length, start)), round(rows / max(1, length - start))))

    def kept_floats(self, length: int, names: Sequence[str]) -> int:
        """About how many numbers a run holds that keeps these activations."""
        patterns = sum(name.endswith("pattern") for name in names)
        vectors = 2 * (len(names) - patterns) * self.d_model + self.output_width
        return length * (patterns * self.n_heads * length + vectors)

    def run(
        self,
        sequences: Sequence[Tokens],
        names: Iterable[str] = (),
        variants: Sequence[Variant] | None = None,
        best: bool = False,
        slope: bool = False,
    ) -> list[Run]:
        """Run each sequence under its variant, keeping the named activations."""
        runs: dict[int, Run] = {}
        names, patches = list(names), variants or [()] * len(sequences)

        for rows in self._batches([len(tokens) for tokens in sequences]):
            kept: dict[str, Tensor] = {}
            # Padding is on the right, where causal attention never reads it.
            tokens = pad_sequence([sequences[i] for i in rows], batch_first=True).to(self.device)
            output = self.finite(self.forward(tokens, keeping(names, kept, patch_hooks([patches[i] for i in rows]))))
            # One pass over the vocabulary serves the batch: with few rows it would wait on memory.
            predictions = self.readout.predict(output, best, slope)
            for row, index in enumerate(rows):
                n = len(sequences[index])
                own = {
                    name: value[row, :, :n, :n] if name.endswith(("pattern", "scores")) else value[row, :n]
                    for name, value in kept.items()
                }
                runs[index] = Run(tokens[row, :n], own, predictions.at(slice(n), row), patches[index])
        return [runs[index] for index in range(len(sequences))]

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Indices in batches of similar length, or of equal length if this engine does not pad."""
        waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while waiting:
            longest = lengths[waiting[0]]
            shortest = 0.8 * longest - 4 if self.pads else longest
            batch = [index for index in waiting[: self.batch_size(longest)] if lengths[index] >= shortest]
            waiting = waiting[len(batch) :]
            yield batch

    def rerun(self, base: Run, tokens: Tokens, start: int) -> Run:
        """The run of `tokens`, whose first `start` positions are `base`'s."""
        kept: dict[str, Tensor] = {}
        output = self.finite(self.forward(tokens[None], keeping(base.activations, kept), base, start))
        whole = {name: torch.cat([base.activations[name][:start], new[0]]) for name, new in kept.items()}
        return Run(tokens, whole, self.readout.predict(torch.cat([base.prediction.output[:start], output[0]])))

    def predict(self, output: Float[Tensor, "batch read width"], read: Int[Tensor, " read"]) -> Prediction:
        """Predictions from outputs at the positions `read`."""
        return self.readout.predict(self.finite(output))

    def near(self, base: Run, start: int, forced: bool = False, scoring: Scoring | None = None) -> "Engine":
        """An engine for many runs that differ a little from `base`, from `start` on. It may be this one.

        A sweep names its `scoring`, which must be differentiable.
        """
        return self

    def patched(
        self, base: Run, variants: Sequence[Callable[[], Variant]], scoring: Scoring
    ) -> Float[Tensor, "variant score"]:
        """Each variant's scores. They are made as needed, come in order of first position, and none is empty."""

        def score(batch: Sequence[Callable[[], Variant]]) -> Tensor:
            made = [make() for make in batch]
            return self.score_patched(base, made, scoring.start(made[0]), scoring)

        size = self.batch_size(len(base.tokens), scoring.start(variants[0]()))
        return torch.cat(list(in_batches(variants, size, score)))

    def score_patched(
        self, base: Run, variants: Sequence[Variant], start: int, scoring: Scoring
    ) -> Float[Tensor, "variant score"]:
        output = self.forward_patched(base, variants, start)[:, scoring.later(start) - start]
        return scoring(base, self.readout.predict(self.finite(output), scoring.best))

    def forward_patched(
        self, base: Run, variants: Sequence[Variant], start: int
    ) -> Float[Tensor, "variant rest width"]:
        return self.forward(base.tokens.repeat(len(variants), 1), patch_hooks(variants, start), base, start)

    def gradients(
        self,
        tokens: Tokens,
        names: Sequence[str],
        losses: Callable[[Run], Sequence[Float[Tensor, ""]]],
        base: Run | None = None,
        start: int = 0,
    ) -> tuple[Run, list[dict[str, Tensor]]]:
        """A run from `start` on, and each loss's gradient at the named activations. Weights get none."""
        probes: dict[str, Tensor] = {}
        kept: dict[str, Tensor] = {}

        def probed(name: str) -> Callable[[Tensor], Tensor]:
            def add_probe(activation: Tensor) -> Tensor:
                probes[name] = torch.zeros_like(activation, requires_grad=True)
                kept[name] = activation[0].detach()
                return activation + probes[name]

            return add_probe

        with torch.enable_grad():
            # A copy, as autograd refuses tensors that were made in inference mode.
            tokens = tokens.to(self.device, copy=True)
            output = self.forward(tokens[None], {name: probed(name) for name in names}, base, start)
            run = Run(tokens[start:], kept, self.readout.predict(self.finite(output[0])))
            found = [
                torch.autograd.grad(loss, list(probes.values()), retain_graph=True, materialize_grads=True)
                for loss in losses(run)
            ]
        self.finite(torch.stack([value.abs().amax() for values in found for value in values] or [torch.zeros(())]))
        return run, [{name: value[0] for name, value in zip(probes, values, strict=True)} for values in found]

"""Runs near a known one, with only the differences multiplied in bfloat16.

With y = y_base + W bf16(x - x_base), the rounding error scales with the change and not with the activations.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import Run, Variant
from perturbprop.engine.base import Engine
from perturbprop.engine.fused import FusedEngine
from perturbprop.engine.kernels import LOG2_E, Linear, bfloat16_is_faster, in_bfloat16, product
from perturbprop.engine.readout import Prediction, Summary

# The error of a mean over n positions grows as sqrt(mean KL(base || patched) / n). Variants past this
# value of it are run again in float32; docs/performance.md gives the errors that remain.
MOVEMENT_LIMIT = 0.03


class DifferencingEngine(FusedEngine):
    """The fused engine, with `near` switched on."""

    def near(self, base: Run, start: int, forced: bool = False) -> Engine:
        per_position = self.n_layers * (10 * self.d_model + 3 * self.d_mlp) + self.d_vocab
        fits = 4 * per_position * (len(base.tokens) - start) <= self.budget
        pays = self.device.type == "cpu" and self.d_model >= 256 and bfloat16_is_faster()
        if self.dtype == torch.float32 and (forced or (fits and pays)):
            return _Near(self, base, start)
        return self

    @cached_property
    def low_maps(self) -> dict[Linear, Callable[[Tensor], Tensor]]:
        linears = [x for block in self.blocks for x in vars(block).values() if isinstance(x, Linear)]
        return {x: in_bfloat16(torch.cat([weight for weight, _ in x.parts])) for x in linears}

    @cached_property
    def low_unembedding(self) -> list[Callable[[Tensor], Tensor]]:
        # A shift common to all logits changes no distribution, but would take up bfloat16's few digits.
        centre = self.readout.weight.mean(0)
        return [in_bfloat16((chunk.parts[0][0] - centre) * LOG2_E) for chunk in self.readout.chunks]


class _Near(FusedEngine):
    def __init__(self, exact: DifferencingEngine, base: Run, start: int) -> None:
        vars(self).update(vars(exact))
        self.exact, self.start, self.precision = exact, start, "bfloat16 differences"
        self.anchors: dict[Linear, tuple[Tensor, Tensor]] = {}
        self.output = self.forward(base.tokens[None], {}, base, start)[0]
        logits = [chunk(self.output) for chunk in self.readout.chunks]
        top = torch.stack([part.amax(-1) for part in logits]).amax(0)[:, None]
        # The floor keeps slow subnormal numbers out of the sums.
        self.mass = [part.sub_(top).mul_(LOG2_E).clamp_min_(-80).exp2_() for part in logits]
        total = torch.stack([part.sum(-1) for part in self.mass]).sum(0)[:, None]
        self.normalizer = (top + total.log())[:, 0]
        pairs = zip(self.mass, self.readout.chunks, strict=True)
        self.slope = sum(product(part.div_(total), chunk.parts[0][0].T) for part, chunk in pairs)

    def multiplier(self, start: int) -> Callable[[Linear, Tensor], Tensor]:
        def multiply(linear: Linear, x: Tensor) -> Tensor:
            if linear not in self.anchors:  # the first pass, which is the base run
                self.anchors[linear] = x, linear(x)
                return self.anchors[linear][1]
            rows = slice(start - self.start, start - self.start + x.shape[1])
            x_base, y_base = (anchor[:, rows] for anchor in self.anchors[linear])
            return self.exact.low_maps[linear]((x - x_base).bfloat16()).float().add_(y_base)

        return multiply

    def predict(
        self, output: Float[Tensor, "batch read width"], read: Tensor, best: bool = False
    ) -> Prediction:
        """The normalizer's first-order change is exact; only the rest, KL(base || new), is in bfloat16."""
        assert not best, "rounding would change near-ties"
        rows = read - self.start
        change = output - self.output[rows]
        low = change.bfloat16()
        total, mean = output.new_zeros(output.shape[:2]), output.new_zeros(output.shape[:2])
        for unembed, mass in zip(self.exact.low_unembedding, self.mass, strict=True):
            shift, weights = unembed(low).float(), mass[rows]
            mean += (shift * weights).sum(-1)
            total += shift.exp2_().mul_(weights).sum(-1)
        self.movement = total.log() - mean * math.log(2)
        normalizer = self.normalizer[rows] + (change * self.slope[rows]).sum(-1) + self.movement
        return Prediction(self.readout, output, lambda: Summary(normalizer))

    def patched(
        self, base: Run, variants: Sequence[Variant], read: Int[Tensor, " read"], best: bool = False
    ) -> Prediction:
        prediction = super().patched(base, variants, read)
        settled = self.movement.sum(-1).abs().sqrt() / len(read) <= MOVEMENT_LIMIT
        if not settled.all():
            again = (~settled).nonzero()[:, 0]
            exact = self.exact.patched(base, [variants[i] for i in again.tolist()], read)
            prediction.summary.normalizer[again] = exact.summary.normalizer
            prediction.output[again] = exact.output
        return prediction

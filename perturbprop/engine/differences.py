"""Runs near a known one, with only the differences multiplied in bfloat16.

With y = y_base + W bf16(x - x_base), the rounding error scales with the change and not with the activations.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import Run, Variant
from perturbprop.engine.base import Engine
from perturbprop.engine.fused import FusedEngine
from perturbprop.engine.kernels import LOG2_E, Linear, bfloat16_is_faster, in_bfloat16, in_int8, quantized
from perturbprop.engine.readout import Prediction, Summary

# A variant's reach is the root mean square shift of its logits over the square root of the number of positions.
# A mean over those positions errs by about 1% of it. Past the first limit the layers are run again in float32,
# and past the second the unembedding is in float32 too. docs/performance.md gives the errors that remain.
LAYERS_REACH, UNEMBEDDING_REACH = 0.012, 0.06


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
    def reached_far(self) -> dict[Any, bool]:
        """Which sites needed float32 on the last pair. They mostly will again, so they skip the first try."""
        return {}

    @cached_property
    def in_bfloat16(self) -> Callable[[Linear], Callable[[Tensor], Tensor]]:
        """Each map's bfloat16 copy, made when first needed. The copies end with the call, so none is ever stale."""
        return cache(lambda linear: in_bfloat16([weight for weight, _ in linear.parts]))

    @cached_property
    def spread(self) -> Float[Tensor, " d_model"]:
        """How much one unit of each output dimension moves the logits apart."""
        return self.readout.weight[:: 1 + self.d_vocab // 4096].std(0)

    @cached_property
    def balance(self) -> Float[Tensor, " d_model"]:
        """Evens out the dimensions between outputs and weights, so that a few large ones do not take all 8 bits."""
        gain, spread = self.bridge.ln_final.original_component.weight.detach().abs(), self.spread
        return (gain.clamp_min(gain.mean() / 100) / spread.clamp_min(spread.mean() / 1000)).sqrt()

    @cached_property
    def low_unembedding(self) -> list[Callable[[Tensor], Tensor]]:
        # A shift common to all logits changes no distribution, but would take up the few digits.
        centre = self.readout.weight.mean(0)
        return [in_int8((chunk.parts[0][0] - centre).mul_(self.balance * LOG2_E)) for chunk in self.readout.chunks]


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
        self.slope = torch.stack([chunk.backward(part.div_(total)) for part, chunk in pairs]).sum(0)

    def batch_size(self, length: int, start: int = 0) -> int:
        """Twice the rows: half-size products leave more of the time to each batch's fixed costs."""
        return min(2 * super().batch_size(length, start), self.fitting(self.working_floats(length, start)))

    def multiplier(self, start: int) -> Callable[[Linear, Tensor], Tensor]:
        def multiply(linear: Linear, x: Tensor) -> Tensor:
            if linear not in self.anchors:  # the first pass, which is the base run
                self.anchors[linear] = x, linear(x)
                return self.anchors[linear][1]
            rows = slice(start - self.start, start - self.start + x.shape[1])
            x_base, y_base = (anchor[:, rows] for anchor in self.anchors[linear])
            return self.exact.in_bfloat16(linear)((x - x_base).bfloat16()).float().add_(y_base)

        return multiply

    def predict(self, output: Float[Tensor, "batch read width"], read: Tensor, best: bool = False) -> Prediction:
        """The normalizer's first-order change is exact; only the rest, KL(base || new), is in 8 bits."""
        assert not best, "rounding would change near-ties"
        rows: Any = read - self.start
        if int(read[-1] - read[0]) == len(read) - 1:
            rows = slice(int(rows[0]), int(rows[-1]) + 1)
        change = output - self.output[rows]
        # Positions lead, so that the sums over the vocabulary are one matrix product per position.
        whole, scale = quantized((change / self.exact.balance).transpose(0, 1).contiguous())
        low = whole.add_(128).to(torch.uint8)
        total, mean = (output.new_zeros(len(read), 1, len(output)) for _ in range(2))
        for unembed, mass in zip(self.exact.low_unembedding, self.mass, strict=True):
            shift, weights = unembed(low).mul_(scale), mass[rows][:, None]
            mean.baddbmm_(weights, shift.mT)
            total.baddbmm_(weights, shift.exp2_().mT)
        movement = (total.log() - mean * math.log(2))[:, 0].T
        normalizer = self.normalizer[rows] + (change * self.slope[rows]).sum(-1) + movement
        return Prediction(self.readout, output, lambda: Summary(normalizer))

    def predict_patched(
        self, base: Run, variants: Sequence[Variant], start: int, read: Int[Tensor, " read"], best: bool
    ) -> Prediction:
        output = self.output.new_empty(len(variants), len(read), self.d_model)

        def run(engine: Engine, chosen: list[int]) -> Float[Tensor, " variant"]:
            if chosen:
                output[chosen] = engine.forward_patched(base, [variants[i] for i in chosen], start)[:, read - start]
            return ((output - self.output[read - self.start]) * self.exact.spread).flatten(1).norm(dim=1) / len(read)

        sites = [tuple(patch[:3] for patch in variant) for variant in variants]
        hopeful = [i for i, site in enumerate(sites) if not self.exact.reached_far.get(site)]
        settled = (run(self, hopeful) <= LAYERS_REACH).tolist()
        reach = run(self.exact, [i for i in range(len(variants)) if not (i in hopeful and settled[i])])
        self.exact.reached_far.update(zip(sites, (reach > LAYERS_REACH).tolist(), strict=True))
        prediction = self.predict(output, read, best)
        if (far := reach > UNEMBEDDING_REACH).any():
            prediction.summary.normalizer[far] = self.exact.predict(output[far], read).summary.normalizer
        return prediction

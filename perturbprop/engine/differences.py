"""Runs near a known one, with only the differences multiplied in bfloat16.

With y = y_base + W bf16(x - x_base), the rounding error scales with the change and not with the activations.
A sweep then takes most of that error back out of its scores, through their gradients at the known run.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from perturbprop.engine.activations import Run, Scoring, Variant
from perturbprop.engine.base import Engine
from perturbprop.engine.fused import FusedEngine, entries
from perturbprop.engine.kernels import Linear, bfloat16_is_faster, in_bfloat16
from perturbprop.engine.movement import LowUnembedding, NearReadout
from perturbprop.engine.readout import Prediction

# The error left in a score grows with the rounding that was taken out (the root sum of squares over the maps), and
# with how far the gradient has moved from the known run's (the root of the largest KL at any position). Past this
# limit on their product, the variant is run again in float32. docs/performance.md gives the errors that remain.
RISK = 4.5e-5


class DifferencingEngine(FusedEngine):
    """The fused engine, with `near` switched on."""

    def near(self, base: Run, start: int, forced: bool = False, scoring: Scoring | None = None) -> Engine:
        ends = sum(linear.d_in + linear.d_out for block in self.blocks for linear in block.linears)
        per_position = ends * (1 if scoring is None else 1 + scoring.count) + self.d_vocab
        fits = 4 * per_position * (len(base.tokens) - start) <= self.budget
        pays = self.device.type == "cpu" and self.d_model >= 256 and bfloat16_is_faster()
        if self.dtype != torch.float32 or not (forced or (fits and pays)):
            return self
        return _Near(self, base, start) if scoring is None else _NearSweep(self, base, start, scoring)

    @cached_property
    def reruns(self) -> Counter[Any]:
        """By patched site, how many more of its tries in bfloat16 had to be run again than not."""
        return Counter()

    @cached_property
    def in_bfloat16(self) -> Callable[[Linear], Callable[[Tensor], Tensor]]:
        """Each map's bfloat16 copy, made when first needed. The copies end with the call, so none is ever stale."""
        return cache(lambda linear: in_bfloat16([weight for weight, _ in linear.parts]))

    @cached_property
    def low_unembedding(self) -> LowUnembedding:
        return LowUnembedding(self.readout, self.bridge.ln_final.original_component.weight.detach().abs())


class Ends(NamedTuple):
    """A linear map's input and output, or each score's gradient there."""

    x: Float[Tensor, "batch pos d_in"]
    y: Float[Tensor, "batch pos d_out"]


class _Near(FusedEngine):
    def __init__(self, exact: DifferencingEngine, base: Run, start: int) -> None:
        vars(self).update(vars(exact))
        self.exact, self.start, self.precision = exact, start, "bfloat16 differences"
        self.anchors: dict[Linear, Ends] = {}
        self.output = self.forward(base.tokens[None], {}, base, start)
        self.near_readout = NearReadout(exact.low_unembedding, self.output[0].detach())

    def multiplier(self, start: int) -> Callable[[Linear, Tensor], Tensor]:
        def multiply(linear: Linear, x: Tensor) -> Tensor:
            if linear not in self.anchors:  # the first pass, which is the base run
                # A view, since a gradient at it must not include other maps that read x.
                x = x.view_as(x).requires_grad_(torch.is_grad_enabled())
                self.anchors[linear] = Ends(x, linear(x))
                return self.anchors[linear].y
            rows = slice(start - self.start, start - self.start + x.shape[1])
            x_base, y_base = self.anchors[linear]
            return self.rounded(linear, x - x_base[:, rows], rows).add_(y_base[:, rows])

        return multiply

    def rounded(self, linear: Linear, change: Float[Tensor, "batch pos d_in"], rows: slice) -> Tensor:
        return self.exact.in_bfloat16(linear)(change.bfloat16()).float()

    def predict(self, output: Float[Tensor, "batch read width"], read: Tensor) -> Prediction:
        return self.near_readout.rough(output, read - self.start)


class _NearSweep(_Near):
    """A map's rounding error e moves a score by about g . e, where g is the score's gradient at the map's output.

    As g . W dx = (W^T g) . dx, two dot products give that without the exact product W dx.
    """

    def __init__(self, exact: DifferencingEngine, base: Run, start: int, scoring: Scoring) -> None:
        with torch.enable_grad():
            super().__init__(exact, base, start)
            read = scoring.later(start)
            prediction = self.near_readout.tangent(self.output[:, read - start], read - start)
            ends = [end for anchor in self.anchors.values() for end in anchor]
            found = [list(torch.autograd.grad(one, ends, retain_graph=True)) for one in scoring(base, prediction)[0]]
        joined = [torch.cat([one.pop(0) for one in found]) for _ in ends]  # each is freed as it is copied
        self.slopes = {linear: Ends(*joined[2 * i : 2 * i + 2]) for i, linear in enumerate(self.anchors)}
        self.anchors = {linear: Ends(x.detach(), y.detach()) for linear, (x, y) in self.anchors.items()}
        self.output, self.second_round = self.output.detach(), False
        self.errors: list[Float[Tensor, "joined score"]] = []  # of each map in the current pass

    def rounded(self, linear: Linear, change: Float[Tensor, "batch pos d_in"], rows: slice) -> Tensor:
        result, (x_slope, y_slope) = super().rounded(linear, change, rows), self.slopes[linear]
        error = result.flatten(1) @ y_slope[:, rows].flatten(1).T - change.flatten(1) @ x_slope[:, rows].flatten(1).T
        self.errors.append(error)
        return result

    def patched(
        self, base: Run, variants: Sequence[Callable[[], Variant]], scoring: Scoring
    ) -> Float[Tensor, "variant score"]:
        """The first round leaves a gap where it is unsure. The second, with float32 layers, fills the gaps."""
        self.second_round = False
        scores = super().patched(base, variants, scoring)
        if gaps := scores.isnan().any(1).nonzero()[:, 0].tolist():
            self.second_round = True
            scores[gaps] = super().patched(base, [variants[i] for i in gaps], scoring)
        return scores

    def score_patched(
        self, base: Run, variants: Sequence[Variant], start: int, scoring: Scoring
    ) -> Float[Tensor, "variant score"]:
        read, readout, reruns = scoring.later(start), self.near_readout, self.exact.reruns
        rows = read - self.start
        if self.second_round:
            output = self.finite(self.exact.forward_patched(base, variants, start)[:, read - start])
            return scoring(base, readout.close(output, rows, readout.estimate(output, rows)))

        scores = torch.full((len(variants), scoring.count), torch.nan, dtype=torch.float64)
        sites = [tuple(patch[:3] for patch in variant) for variant in variants]
        tried = [i for i, site in enumerate(sites) if reruns[site] < 2]  # one that mostly fails skips its try
        if not tried:
            return scores
        self.errors, variants = [], [variants[i] for i in tried]
        output = self.forward_patched(base, variants, start)[:, read - start]
        errors = pad_sequence(self.errors)[entries(variants).indices.argsort()]
        movement = readout.estimate(output, rows)
        safe = errors.norm(dim=1).amax(-1) * movement.abs().amax(1).sqrt() <= RISK
        for index, passed in zip(tried, safe.tolist(), strict=True):
            reruns[sites[index]] += -1 if passed else 1
        if safe.any():
            found = scoring(base, readout.close(output[safe], rows, movement[safe]))
            scores[torch.tensor(tried)[safe.cpu()]] = found - errors[safe].sum(1).cpu()
        return scores

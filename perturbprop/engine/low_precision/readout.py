"""Predictions from outputs that are near known ones, at a fraction of the unembedding's cost.

A change of the output moves the logits' logsumexp by a first-order term, which is exact, and by a remainder that equals
KL(base || new). That remainder is small and is all that is approximated here.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.kernels import LOG2_E, in_int8, quantized
from perturbprop.engine.readout import Prediction, Summary, Unembedding

SAMPLED_TOKENS = 10240
# The sample errs by up to 1% of the mean KL, so past this many nats all tokens are taken.
SAMPLED_KL = 0.012
# Rounding to 8 bits errs by up to 6% of each position's KL, independently. Positions are taken in float32,
# largest first, until the root sum of squares of the others is at most this many nats per position.
ROUNDED_KL = 0.0015

Outputs = Float[Tensor, "batch read d_model"]
# Some tokens' 8-bit unembedding, in bits, and the share of the base distribution that each token stands for.
Part = tuple[Callable[[Tensor], Tensor], Float[Tensor, "pos token"]]


class LowUnembedding:
    """The unembedding, prepared for 8-bit products with changes of the output."""

    def __init__(self, readout: Unembedding, gain: Float[Tensor, " d_model"]) -> None:
        self.readout = readout
        # How much one unit of each output dimension moves the logits apart.
        self.spread = spread = readout.weight[:: 1 + len(readout.weight) // 4096].std(0)
        # Evens out the dimensions between outputs and weights, so that a few large ones do not take all 8 bits.
        self.balance = (gain.clamp_min(gain.mean() / 100) / spread.clamp_min(spread.mean() / 1000)).sqrt()
        # A shift common to all logits changes no distribution, but would take up the few digits.
        self.centre = readout.weight.mean(0)

    def of(self, weight: Float[Tensor, "token d_model"]) -> Callable[[Tensor], Tensor]:
        return in_int8((weight - self.centre).mul_(self.balance * LOG2_E))

    @cached_property
    def chunks(self) -> list[Callable[[Tensor], Tensor]]:
        return [self.of(weight) for weight in self.readout.weight.split(self.readout.width)]


class NearReadout:
    """Reads outputs that are near `output`. `rows` are positions in it."""

    def __init__(self, low: LowUnembedding, output: Float[Tensor, "pos d_model"]) -> None:
        self.low, self.readout, self.output = low, low.readout, output
        logits = [chunk(output) for chunk in self.readout.chunks]
        top = torch.stack([part.amax(-1) for part in logits]).amax(0)[:, None]
        # The floor keeps slow subnormal numbers out of the sums.
        self.mass = [part.sub_(top).mul_(LOG2_E).clamp_min_(-80).exp2_() for part in logits]
        total = torch.stack([part.sum(-1) for part in self.mass]).sum(0)[:, None]
        self.logsumexp = (top + total.log())[:, 0]
        pairs = zip(self.mass, self.readout.chunks, strict=True)
        self.gradient = torch.stack([chunk.backward(part.div_(total)) for part, chunk in pairs]).sum(0)

    @property
    def _whole(self) -> list[Part]:
        return list(zip(self.low.chunks, self.mass, strict=True))

    @cached_property
    def _sample(self) -> list[Part]:
        """Empty if the vocabulary is too small for a sample to pay."""
        if len(self.readout.weight) <= 2 * SAMPLED_TOKENS:
            return []
        tokens, shares = representatives(torch.cat(self.mass, 1), SAMPLED_TOKENS)
        pieces = zip(tokens.split(self.readout.width), shares.split(self.readout.width, 1), strict=True)
        return [(self.low.of(self.readout.weight[some]), share.contiguous()) for some, share in pieces]

    def _kl(self, change: Outputs, rows: Any, parts: Sequence[Part]) -> Float[Tensor, "batch read"]:
        # Positions lead, so that the sums over the vocabulary are one matrix product per position.
        whole, scale = quantized((change / self.low.balance).transpose(0, 1).contiguous())
        low = whole.add_(128).to(torch.uint8)
        total, mean = (change.new_zeros(change.shape[1], 1, len(change)) for _ in range(2))
        for unembed, mass in parts:
            shift, weights = unembed(low).mul_(scale), mass[rows][:, None]
            mean.baddbmm_(weights, shift.mT)
            # Sum exp(x) - 1, not exp(x): in float32, a sum near 1 loses its small terms.
            total.baddbmm_(weights, shift.exp2_().sub_(1).mT)
        return (total.log1p() - mean * math.log(2))[:, 0].T

    def _changes(self, output: Outputs, rows: Int[Tensor, " read"]) -> tuple[Outputs, Any, Float[Tensor, "batch read"]]:
        """The change, the rows as a slice if they are one, and the logsumexp to first order."""
        at: Any = slice(int(rows[0]), int(rows[-1]) + 1) if int(rows[-1] - rows[0]) == len(rows) - 1 else rows
        change = output - self.output[at]
        return change, at, self.logsumexp[at] + (change * self.gradient[at]).sum(-1)

    def tangent(self, output: Outputs, rows: Int[Tensor, " read"]) -> Prediction:
        """To first order, which at the known output has the true value and the true gradient."""
        return Prediction(self.readout, output, lambda: Summary(self._changes(output, rows)[2]))

    def rough(self, output: Outputs, rows: Int[Tensor, " read"]) -> Prediction:
        """In 8 bits however large the change, which is good enough for ranking."""
        change, at, linear = self._changes(output, rows)
        return Prediction(self.readout, output, lambda: Summary(linear + self._kl(change, at, self._whole)))

    def estimate(self, output: Outputs, rows: Int[Tensor, " read"]) -> Float[Tensor, "batch read"]:
        """The KL, by the cheapest way."""
        return self._kl(*self._changes(output, rows)[:2], self._sample or self._whole)

    def close(self, output: Outputs, rows: Int[Tensor, " read"], estimate: Float[Tensor, "batch read"]) -> Prediction:
        """Predictions whose mean over the rows is right. The `estimate` is kept where it is small enough."""
        change, at, linear = self._changes(output, rows)
        # A large change may lift one unlikely token, which the sample lacks. So each position counts for at least
        # what it would move a uniform distribution.
        uniform = (change * self.low.spread).square().sum(-1) / 2
        logsumexp, (sizes, order) = linear + estimate, torch.maximum(estimate, uniform).sort(1)
        # Negated, so that an overflow counts as far.
        beyond = ~(sizes.square().cumsum(1).sqrt() <= ROUNDED_KL * len(rows))
        far = torch.zeros_like(beyond).scatter_(1, order, beyond)
        if self._sample and (large := estimate.masked_fill(far, 0).mean(1) > SAMPLED_KL).any():
            logsumexp[large] = linear[large] + self._kl(change[large], at, self._whole)
        if far.any():
            logsumexp[far] = self.readout.predict(output[far]).summary.logsumexp
        return Prediction(self.readout, output, lambda: Summary(logsumexp))


def representatives(
    mass: Float[Tensor, "pos vocab"], count: int
) -> tuple[Int[Tensor, " token"], Float[Tensor, "pos token"]]:
    """At most `count` tokens, and at each position the share of the distribution that each stands for.

    A token that is likely anywhere stands for itself. The rest are a systematic sample in proportion to their
    mass, with Horvitz-Thompson weights scaled to the mass that they replace.
    """
    importance = mass.norm(dim=0).cpu().double().clamp_min(1e-20)
    chance = torch.zeros_like(importance)
    for _ in range(8):  # tokens that reach certainty hand their surplus to the others
        certain = chance >= 1
        chance = (importance * (count - certain.sum()) / importance[~certain].sum()).clamp_max(1)
    tokens = (chance.cumsum(0) + 0.5).floor().diff(prepend=chance.new_zeros(1)).nonzero()[:, 0]
    chance, tokens = chance.float().to(mass.device), tokens.to(mass.device)  # MPS has no float64
    shares, drawn = mass[:, tokens] / chance[tokens], chance[tokens] < 1
    # The floor is for positions where the other tokens have no mass at all.
    scale = (mass @ (chance < 1).float()) / (shares @ drawn.float()).clamp_min(1e-30)
    return tokens, torch.where(drawn, shares * scale[:, None], shares)

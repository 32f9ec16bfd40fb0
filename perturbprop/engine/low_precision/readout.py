"""Makes predictions from outputs that are close to known ones, at a fraction of the unembedding's cost.

A prediction needs the logsumexp of its logits. If the output changes by d, then

    logsumexp(new) = logsumexp(known) + gradient . d + KL(known || new).

The first two terms are cheap and exact. The KL is small, and is all that is approximated here: with an 8-bit
unembedding, and while it is small enough, over only a sample of the vocabulary.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.engine.kernels.elementwise import LOG2_E, exp_below_max_
from perturbprop.engine.kernels.onednn import UINT8_ZERO, Int8Map
from perturbprop.engine.low_precision.products import in_int8, quantize
from perturbprop.engine.readout import Prediction, Summary
from perturbprop.engine.transfers import as_index
from perturbprop.engine.unembedding import Unembedding

# How many tokens the sample of the vocabulary has.
SAMPLED_TOKENS = 10240
# The sample errs by up to 1% of the mean KL, so past this many nats all tokens are taken.
SAMPLED_KL = 0.012
# Rounding to 8 bits errs by up to 6% of each position's KL, independently. Positions are taken in float32,
# largest first, until the root sum of squares of the others is at most this many nats per position.
ROUNDED_KL = 0.0015

type Outputs = Float[Tensor, "batch read d_model"]
type PerPosition = Float[Tensor, "batch read"]
# Increasing indices into the positions of the known output.
type Positions = Int[Tensor, " read"]


class _Chunk(NamedTuple):
    """Some tokens of the vocabulary, over which a part of the KL is summed."""

    unembed: Int8Map  # gives the change of their logits, in bits
    probabilities: Float[Tensor, "pos token"]  # how much of the known distribution each token stands for


class _Change(NamedTuple):
    """How some outputs differ from the known ones."""

    difference: Outputs
    positions: Positions | slice  # a slice if they are consecutive, since indexing by one copies nothing
    first_order_logsumexp: PerPosition


class Int8Unembedding:
    """Prepares the unembedding for 8-bit products with changes of the output.

    Args:
        exact: The unembedding that computes in float32.
        final_gain: The absolute gains of the final norm, which stand in for the size of each output dimension.

    Attributes:
        logit_spread: How far a change of 1 in each output dimension moves the logits apart, as a standard deviation.
        balance: Each dimension of the output is divided by this, and that of the weights is multiplied by it. That
            evens out their sizes, so that a few large dimensions do not take all 8 bits.
        mean_weight: This is subtracted from every token's weights. A shift that is common to all logits changes no
            distribution, but would take up the few digits.
    """

    def __init__(self, exact: Unembedding, final_gain: Float[Tensor, " d_model"]) -> None:
        self.exact = exact
        # About 4,096 evenly spaced tokens are enough for the standard deviation.
        stride = 1 + len(exact.weight) // 4096
        self.logit_spread = exact.weight[::stride].float().std(0)
        # The floors keep a dimension that is nearly unused from being scaled without bound.
        output_size = final_gain.clamp_min(final_gain.mean() / 100)
        weight_size = self.logit_spread.clamp_min(self.logit_spread.mean() / 1000)
        self.balance = (output_size / weight_size).sqrt()
        chunk_sums = [chunk.float().sum(0) for chunk in exact.weight.split(exact.chunk_size)]
        self.mean_weight = torch.stack(chunk_sums).sum(0) / len(exact.weight)

    def quantize_rows(self, weight: Float[Tensor, "token d_model"]) -> Int8Map:
        """Returns the 8-bit map of some tokens' rows of the unembedding. It gives logits in bits, for `exp2`."""
        return in_int8((weight - self.mean_weight).mul_(self.balance * LOG2_E))

    @cached_property
    def chunks(self) -> list[Int8Map]:
        """The 8-bit maps of the whole vocabulary, in the same chunks as the exact unembedding."""
        return [self.quantize_rows(weight) for weight in self.exact.weight.split(self.exact.chunk_size)]


class NearbyReadout:
    """Makes predictions from outputs that are close to `known_output`.

    Its methods take a batch of outputs, and the positions of the known output that they correspond to.
    """

    def __init__(self, int8: Int8Unembedding, known_output: Float[Tensor, "pos d_model"]) -> None:
        self.int8 = int8
        self.exact = int8.exact
        self.known_output = known_output

        # Each chunk's logits are turned into its probabilities in place.
        logits = [unembed(known_output) for unembed in self.exact.chunks]
        largest = torch.stack([chunk.amax(-1) for chunk in logits]).amax(0)[:, None]
        masses = [exp_below_max_(chunk, largest) for chunk in logits]
        total_mass = torch.stack([chunk.sum(-1) for chunk in masses]).sum(0)[:, None]
        self.probabilities = [chunk.div_(total_mass) for chunk in masses]
        self.known_logsumexp = (largest + total_mass.log())[:, 0]

        gradient_terms = [
            unembed.backward(chunk) for unembed, chunk in zip(self.exact.chunks, self.probabilities, strict=True)
        ]
        self.known_gradient = torch.stack(gradient_terms).sum(0)

    def first_order(self, output: Outputs, positions: Positions) -> Prediction:
        """Returns predictions without the KL term. At the known output they have the true value and gradient."""
        return Prediction(self.exact, output, lambda: Summary(self._change(output, positions).first_order_logsumexp))

    def rough(self, output: Outputs, positions: Positions) -> Prediction:
        """Returns predictions whose KL term is in 8 bits however large the change, which is enough for a ranking."""
        change = self._change(output, positions)

        def summarize() -> Summary:
            kl = self._kl(change.difference, change.positions, self._all_tokens)
            return Summary(change.first_order_logsumexp + kl)

        return Prediction(self.exact, output, summarize)

    def estimate_kl(self, output: Outputs, positions: Positions) -> PerPosition:
        """Estimates KL(known || new) in the cheapest way: in 8 bits, and over the sampled tokens if there are any."""
        change = self._change(output, positions)
        return self._kl(change.difference, change.positions, self._sampled_tokens or self._all_tokens)

    def accurate(self, output: Outputs, positions: Positions, estimated_kl: PerPosition) -> Prediction:
        """Returns predictions whose mean over the positions is accurate.

        The result of `estimate_kl` is kept where it is small enough. A row whose mean KL is too large for the sample is
        summed over all tokens, and a position whose KL is too large for 8 bits is computed in float32.
        """
        change = self._change(output, positions)
        logsumexp = change.first_order_logsumexp + estimated_kl
        needs_float32 = self._needs_float32(change.difference, estimated_kl)

        if self._sampled_tokens:
            needs_all_tokens = estimated_kl.masked_fill(needs_float32, 0).mean(1) > SAMPLED_KL
            if needs_all_tokens.any():
                kl = self._kl(change.difference[needs_all_tokens], change.positions, self._all_tokens)
                logsumexp[needs_all_tokens] = change.first_order_logsumexp[needs_all_tokens] + kl
        if needs_float32.any():
            logsumexp[needs_float32] = self.exact.predict(output[needs_float32]).summary.logsumexp
        return Prediction(self.exact, output, lambda: Summary(logsumexp))

    def _needs_float32(self, difference: Outputs, estimated_kl: PerPosition) -> Bool[Tensor, "batch read"]:
        """Marks each row's largest changes, until the others are within `ROUNDED_KL`."""
        # A large change may lift one unlikely token, which the sample lacks. So each position counts for at least the
        # KL by which it would move a uniform distribution.
        uniform_kl = (difference * self.int8.logit_spread).square().sum(-1) / 2
        ascending, order = torch.maximum(estimated_kl, uniform_kl).sort(1)
        n_positions = difference.shape[1]
        is_within = ascending.square().cumsum(1).sqrt() <= ROUNDED_KL * n_positions
        # An overflow gives NaN, which is not within the limit and so is marked too.
        return torch.zeros_like(is_within).scatter_(1, order, ~is_within)

    def _change(self, output: Outputs, positions: Positions) -> _Change:
        index = as_index(positions, output.device)
        difference = output - self.known_output[index]
        logsumexp = self.known_logsumexp[index] + (difference * self.known_gradient[index]).sum(-1)
        return _Change(difference, index, logsumexp)

    @property
    def _all_tokens(self) -> list[_Chunk]:
        return [_Chunk(*chunk) for chunk in zip(self.int8.chunks, self.probabilities, strict=True)]

    @cached_property
    def _sampled_tokens(self) -> list[_Chunk]:
        """A sample that stands for the whole vocabulary. It is empty if the vocabulary is too small for one to pay."""
        if len(self.exact.weight) <= 2 * SAMPLED_TOKENS:
            return []
        tokens, probabilities = sample_vocabulary(torch.cat(self.probabilities, 1), SAMPLED_TOKENS)
        size = self.exact.chunk_size
        chunks = []
        for chunk_tokens, chunk_probabilities in zip(tokens.split(size), probabilities.split(size, 1), strict=True):
            unembed = self.int8.quantize_rows(self.exact.weight[chunk_tokens])
            chunks.append(_Chunk(unembed, chunk_probabilities.contiguous()))
        return chunks

    def _kl(self, difference: Outputs, positions: Positions | slice, chunks: Sequence[_Chunk]) -> PerPosition:
        """Returns KL(known || new) = ln E[exp s] - E[s], where s is a logit's change and E is the known mean."""
        n_rows, n_positions, _ = difference.shape
        # Positions come first, so that the sums over the vocabulary are one matrix product for each position.
        balanced = (difference / self.int8.balance).transpose(0, 1).contiguous()
        integers, scale = quantize(balanced)
        as_bytes = integers.add_(UINT8_ZERO).to(torch.uint8)

        mean_bits = difference.new_zeros(n_positions, 1, n_rows)
        mean_expm1 = difference.new_zeros(n_positions, 1, n_rows)
        for unembed, probabilities in chunks:
            bits = unembed(as_bytes).mul_(scale)
            weights = probabilities[positions][:, None]
            mean_bits.baddbmm_(weights, bits.mT)
            # The sum is of exp(s) - 1 and not of exp(s), since in float32 a sum near 1 loses its small terms.
            mean_expm1.baddbmm_(weights, bits.exp2_().sub_(1).mT)
        kl = mean_expm1.log1p() - mean_bits * math.log(2)
        return kl[:, 0].T


def sample_vocabulary(
    probabilities: Float[Tensor, "pos vocab"], count: int
) -> tuple[Int[Tensor, " token"], Float[Tensor, "pos token"]]:
    """Chooses at most `count` tokens, and returns them with the probability that each stands for at each position.

    A token that is likely anywhere is always chosen, and stands for itself. The rest are a systematic sample in
    proportion to their probabilities, with Horvitz-Thompson weights that are scaled to the mass that they replace.
    """
    # This part runs on the CPU, since MPS has no float64. The floor leaves every token some chance.
    importance = probabilities.norm(dim=0).cpu().double().clamp_min(1e-20)
    chance = torch.zeros_like(importance)
    # In each round, the tokens whose chance has reached 1 hand their surplus to the others.
    for _ in range(8):
        is_certain = chance >= 1
        n_left = count - is_certain.sum()
        chance = (importance * n_left / importance[~is_certain].sum()).clamp_max(1)
    # A token is chosen wherever the running sum of the chances, rounded, goes up.
    n_chosen_so_far = (chance.cumsum(0) + 0.5).floor()
    tokens = n_chosen_so_far.diff(prepend=chance.new_zeros(1)).nonzero()[:, 0]

    chance = chance.float().to(probabilities.device)
    tokens = tokens.to(probabilities.device)
    weights = probabilities[:, tokens] / chance[tokens]
    is_uncertain = chance < 1
    was_drawn = is_uncertain[tokens]
    replaced_mass = probabilities @ is_uncertain.float()
    # The floor is for positions where the drawn tokens have no mass at all.
    drawn_mass = (weights @ was_drawn.float()).clamp_min(1e-30)
    rescaling = replaced_mass / drawn_mass
    return tokens, torch.where(was_drawn, weights * rescaling[:, None], weights)

"""Readouts that apply the unembedding to one chunk of the vocabulary at a time, so that whole logits never exist."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.engine.kernels.elementwise import LOG2_E, exp_below_max_
from perturbprop.engine.kernels.linear import Linear
from perturbprop.engine.kernels.onednn import Bias
from perturbprop.engine.readout import Output, Prediction, Readout, Summary

type Logits = Float[Tensor, "*shape"]


class Unembedding(Readout):
    """The readout of an engine whose output is the last residual stream, after the final norm.

    Attributes:
        weight: The model's own unembedding, in the dtype that it is stored in.
        chunk_size: How many tokens' logits exist at a time. On the CPU, that many fit in the processor's cache.
        chunks: The unembedding of each chunk of the vocabulary.
    """

    def __init__(self, weight: Float[Tensor, "vocab d_model"], bias: Bias) -> None:
        self.weight = weight
        self.bias = bias.float() if bias is not None and bias.any() else None
        self.chunk_size = 2048 if weight.device.type == "cpu" else 16384
        self.kept_floats = 2 * weight.shape[1]
        self.working_floats = 2 * self.chunk_size

        weights = self.weight.split(self.chunk_size)
        biases = [None] * len(weights) if self.bias is None else self.bias.split(self.chunk_size)
        self.chunks = [Linear([weight_and_bias]) for weight_and_bias in zip(weights, biases, strict=True)]

    def soft_cap(self, uncapped: Logits) -> Logits:
        """Applies the model's soft cap, if it has one. The argument may be overwritten."""
        return uncapped

    def soft_cap_slope(self, logits: Logits) -> Logits | None:
        """Returns the derivative of `soft_cap` at the points where it gave these logits, or None if there is no cap."""
        return None

    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]:
        unembed = Linear([(self.weight, self.bias)])
        return self.soft_cap(unembed(output))

    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        uncapped = (output * F.embedding(tokens, self.weight)).sum(-1)
        if self.bias is not None:
            uncapped = uncapped + self.bias[tokens]
        return self.soft_cap(uncapped)

    def summarize(self, output: Output, argmax: bool, gradient: bool) -> Summary:
        """Passes over the vocabulary with an online softmax.

        The running sums are of exp(logit - the largest logit so far), and are rescaled whenever that maximum rises.
        The gradient is the mean of the unembedding's rows, weighted by the tokens' probabilities.
        """
        vectors = output.reshape(-1, output.shape[-1])
        running_max = vectors.new_full((len(vectors), 1), -torch.inf)
        total_mass = vectors.new_zeros(len(vectors), 1)
        likeliest = torch.zeros(len(vectors), dtype=torch.long, device=vectors.device)
        gradient_sum = torch.zeros_like(vectors) if gradient else None

        for index, chunk in enumerate(self.chunks):
            logits = self.soft_cap(chunk(vectors))
            slope = self.soft_cap_slope(logits) if gradient else None
            new_max = torch.maximum(running_max, logits.amax(-1, keepdim=True))
            if argmax:
                improved = (new_max > running_max)[:, 0]
                likeliest = _updated_argmax(likeliest, improved, logits, first_token=index * self.chunk_size)

            mass = exp_below_max_(logits, new_max)
            rescaling = (running_max - new_max).exp_()
            running_max = new_max
            total_mass = torch.addcmul(mass.sum(-1, keepdim=True), total_mass, rescaling)
            if gradient_sum is not None:
                weights = mass if slope is None else mass * slope
                gradient_sum = chunk.backward(weights).addcmul_(gradient_sum, rescaling)

        shape = output.shape[:-1]
        return Summary(
            logsumexp=(running_max + total_mass.log()).reshape(shape),
            argmax=likeliest.reshape(shape) if argmax else None,
            gradient=None if gradient_sum is None else (gradient_sum / total_mass).reshape(output.shape),
        )


def _updated_argmax(
    likeliest: Int[Tensor, " n"], improved: Bool[Tensor, " n"], logits: Float[Tensor, "n chunk"], first_token: int
) -> Int[Tensor, " n"]:
    """Replaces the likeliest token so far by this chunk's, in the rows where the chunk `improved` on the maximum."""
    if logits.device.type != "cpu":
        return torch.where(improved, logits.argmax(-1) + first_token, likeliest)
    # On the CPU, argmax is ten times as slow as amax, so it runs only on the rows that need it.
    rows = improved.nonzero()[:, 0]
    likeliest[rows] = logits[rows].argmax(-1) + first_token
    return likeliest


class CappedUnembedding(Unembedding):
    """An unembedding that is followed by Gemma 2's soft cap, cap * tanh(logits / cap)."""

    def __init__(self, weight: Float[Tensor, "vocab d_model"], bias: Bias, cap: float) -> None:
        super().__init__(weight, bias)
        self.cap = cap
        self.kept_floats += len(weight)  # `kl` keeps the reference's whole distribution

    def soft_cap(self, uncapped: Logits) -> Logits:
        if uncapped.requires_grad:
            return self.cap * (uncapped / self.cap).tanh()
        return uncapped.div_(self.cap).tanh_().mul_(self.cap)

    def soft_cap_slope(self, logits: Logits) -> Logits:
        return 1 - (logits / self.cap).square()

    def kl(self, reference: Prediction, other: Prediction) -> Float[Tensor, "*batch pos"]:
        """Returns KL(reference || other) as logsumexp(other) - E[other's logit] - entropy(reference).

        Capped logits are not affine in the output, so their mean under the reference takes a pass of its own.
        """
        probabilities, entropy = reference.distribution
        mean_logit = entropy.new_zeros(())
        chunk_logsumexps = []
        for chunk, chunk_probabilities in zip(self.chunks, probabilities.split(self.chunk_size, -1), strict=True):
            logits = self.soft_cap(chunk(other.output))
            mean_logit = mean_logit + torch.einsum("...pv,pv->...p", logits, chunk_probabilities)
            chunk_max = logits.detach().amax(-1, keepdim=True)
            chunk_mass = (logits - chunk_max).mul_(LOG2_E).exp2_().sum(-1)
            chunk_logsumexps.append(chunk_mass.log() + chunk_max[..., 0])
        return torch.stack(chunk_logsumexps).logsumexp(0) - mean_logit - entropy

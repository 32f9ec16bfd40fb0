"""From a run's output to next-token predictions, in float32, without building whole logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.kernels import LOG2_E, Linear

Output = Float[Tensor, "*batch pos width"]


class Summary(NamedTuple):
    """What one pass over the vocabulary gives at each position. `best` and `slope` only on request."""

    normalizer: Float[Tensor, "*batch pos"]  # log-sum-exp of the logits
    best: Int[Tensor, "*batch pos"] | None = None  # their argmax
    slope: Output | None = None  # the normalizer's gradient with respect to the output


class Readout(ABC):
    """An affine map from an engine's output to logits."""

    @abstractmethod
    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]: ...

    @abstractmethod
    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        """The logit of one token at each position."""

    @abstractmethod
    def summarize(self, output: Output, best: bool, slope: bool) -> Summary: ...

    def predict(self, output: Output, best: bool = False, slope: bool = False) -> "Prediction":
        output = output.float()

        def summarize() -> Summary:
            with torch.no_grad():
                summary = self.summarize(output.detach(), best, slope or output.requires_grad)
            if output.requires_grad and summary.slope is not None:
                # Adds zero, and gives autograd the gradient that the pass already computed.
                tangent = (summary.slope * (output - output.detach())).sum(-1)
                summary = summary._replace(normalizer=summary.normalizer + tangent)
            return summary

        return Prediction(self, output, summarize)


class Logits(Readout):
    """The output is the logits, after any soft cap, scaling or hook."""

    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]:
        return output

    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        return output.gather(-1, tokens.expand(output.shape[:-1])[..., None])[..., 0]

    def summarize(self, output: Output, best: bool, slope: bool) -> Summary:
        return Summary(output.logsumexp(-1), output.argmax(-1) if best else None, output.softmax(-1) if slope else None)


class Unembedding(Readout):
    """The output is the normalized last residual. Logits exist one cache-sized chunk at a time."""

    def __init__(self, weight: Float[Tensor, "vocab d_model"], bias: Tensor | None) -> None:
        self.weight = weight.float()
        self.bias = bias.float() if bias is not None and bias.any() else None
        self.width = 2048 if weight.device.type == "cpu" else 16384
        weights = self.weight.split(self.width)
        biases = [None] * len(weights) if self.bias is None else self.bias.split(self.width)
        self.chunks = [Linear([part]) for part in zip(weights, biases, strict=True)]

    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]:
        return Linear([(self.weight, self.bias)])(output)

    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        logits = (output * F.embedding(tokens, self.weight)).sum(-1)
        return logits if self.bias is None else logits + self.bias[tokens]

    def summarize(self, output: Output, best: bool, slope: bool) -> Summary:
        rows = output.reshape(-1, output.shape[-1])
        top, total = rows.new_full((len(rows), 1), -torch.inf), rows.new_zeros(len(rows), 1)
        argmax = torch.zeros(len(rows), dtype=torch.long, device=rows.device)
        weighted = torch.zeros_like(rows) if slope else None
        for index, chunk in enumerate(self.chunks):
            logits = chunk(rows)
            new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
            if best:
                # argmax is ten times as slow as amax, so it runs only on rows whose best token is here.
                improved = (new_top > top)[:, 0].nonzero()[:, 0]
                argmax[improved] = logits[improved].argmax(-1) + index * self.width
            # exp2 is four times as fast as exp. The floor keeps slow subnormal numbers out of the sums.
            mass = logits.sub_(new_top).mul_(LOG2_E).clamp_min_(-80).exp2_()
            decay, top = (top - new_top).exp_(), new_top
            total = torch.addcmul(mass.sum(-1, keepdim=True), total, decay)
            if weighted is not None:
                weighted = chunk.backward(mass).addcmul_(weighted, decay)
        shape = output.shape[:-1]
        return Summary(
            (top + total.log()).reshape(shape),
            argmax.reshape(shape) if best else None,
            None if weighted is None else (weighted / total).reshape(output.shape),
        )


class Prediction:
    """Next-token distributions at some positions. The pass over the vocabulary runs when first needed."""

    def __init__(self, readout: Readout, output: Output, summarize: Callable[[], Summary]) -> None:
        self.readout, self.output, self._summarize = readout, output, summarize

    @cached_property
    def summary(self) -> Summary:
        return self._summarize()

    def at(self, positions: Int[Tensor, " chosen"] | slice, row: int | EllipsisType = ...) -> "Prediction":
        """Some positions, of one row of the batch or of all."""

        def summarize() -> Summary:
            normalizer, best, slope = self.summary
            return Summary(
                normalizer[row, positions],
                None if best is None else best[row, positions],
                None if slope is None else slope[row, positions, :],
            )

        return Prediction(self.readout, self.output[row, positions, :], summarize)

    def after(self, earlier: "Prediction") -> "Prediction":
        """A batch of predictions, each preceded by the same `earlier` positions."""
        if not earlier.output.shape[-2]:
            return self

        def join(first: Tensor, rest: Tensor) -> Tensor:
            return torch.cat([first.expand(len(rest), *first.shape), rest], 1)

        def summarize() -> Summary:
            first, rest = earlier.summary, self.summary
            best = None if first.best is None or rest.best is None else join(first.best, rest.best)
            return Summary(join(first.normalizer, rest.normalizer), best)

        return Prediction(self.readout, join(earlier.output, self.output), summarize)

    @property
    def best(self) -> Int[Tensor, "*batch pos"]:
        assert self.summary.best is not None, "predict with best=True"
        return self.summary.best

    def logits(self) -> Float[Tensor, "*batch pos vocab"]:
        return self.readout.logits(self.output)

    def logit(self, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        return self.readout.pick(self.output, tokens.to(self.output.device))

    def surprisal(self, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        """-ln p of one token at each position."""
        return self.summary.normalizer - self.logit(tokens)

    def kl_from(self, reference: "Prediction") -> Float[Tensor, "*batch pos"]:
        """KL(reference || self). Logits are affine in the output, so their mean needs only the slope."""
        normalizer, _, slope = reference.summary
        assert slope is not None, "predict the reference with slope=True"
        # A logit that a user's hook masks to -inf on both sides has no mass and adds nothing.
        shift = (slope * (self.output - reference.output)).nansum(-1)
        return self.summary.normalizer - normalizer - shift

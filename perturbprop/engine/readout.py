"""From a run's output to next-token predictions, in float32, without building whole logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from types import EllipsisType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.kernels import LOG2_E, Linear

Output = Float[Tensor, "*batch pos width"]


class Summary(NamedTuple):
    """What one pass over the vocabulary gives at each position. `argmax` and `gradient` only on request."""

    logsumexp: Float[Tensor, "*batch pos"]  # log-sum-exp of the logits
    argmax: Int[Tensor, "*batch pos"] | None = None  # their argmax
    gradient: Output | None = None  # the logsumexp's gradient with respect to the output


class Readout(ABC):
    """The map from an engine's output to logits."""

    kept_floats: int  # how many numbers a prediction holds for each position
    working_floats: int  # how many more it needs for each while the vocabulary is passed over

    @abstractmethod
    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]: ...

    @abstractmethod
    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        """The logit of one token at each position."""

    @abstractmethod
    def summarize(self, output: Output, argmax: bool, gradient: bool) -> Summary: ...

    def predict(self, output: Output, argmax: bool = False, gradient: bool = False) -> Prediction:
        output = output.float()

        def summarize() -> Summary:
            with torch.no_grad():
                summary = self.summarize(output.detach(), argmax, gradient or output.requires_grad)
            if output.requires_grad and summary.gradient is not None:
                # Adds zero, and gives autograd the gradient that the pass already computed.
                tangent = (summary.gradient * (output - output.detach())).sum(-1)
                summary = summary._replace(logsumexp=summary.logsumexp + tangent)
            return summary

        return Prediction(self, output, summarize)

    def kl(self, reference: Prediction, other: Prediction) -> Float[Tensor, "*batch pos"]:
        """KL(reference || other). Where logits are affine in the output, their mean needs only the gradient."""
        logsumexp, _, gradient = reference.summary
        assert gradient is not None, "predict the reference with gradient=True"
        # A logit that a user's hook masks to -inf on both sides has no mass and adds nothing.
        shift = (gradient * (other.output - reference.output)).nansum(-1)
        return other.summary.logsumexp - logsumexp - shift


class Logits(Readout):
    """The output is the logits, after any soft cap, scaling or hook."""

    def __init__(self, d_vocab: int) -> None:
        self.kept_floats, self.working_floats = 2 * d_vocab, 4 * d_vocab

    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]:
        return output

    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        return output.gather(-1, tokens.expand(output.shape[:-1])[..., None])[..., 0]

    def summarize(self, output: Output, argmax: bool, gradient: bool) -> Summary:
        return Summary(
            output.logsumexp(-1), output.argmax(-1) if argmax else None, output.softmax(-1) if gradient else None
        )


class Unembedding(Readout):
    """The output is the normalized last residual. Logits exist one cache-sized chunk at a time."""

    def __init__(self, weight: Float[Tensor, "vocab d_model"], bias: Tensor | None) -> None:
        self.weight = weight.float()
        self.bias = bias.float() if bias is not None and bias.any() else None
        self.width = 2048 if weight.device.type == "cpu" else 16384
        self.kept_floats, self.working_floats = 2 * weight.shape[1], 2 * self.width
        weights = self.weight.split(self.width)
        biases = [None] * len(weights) if self.bias is None else self.bias.split(self.width)
        self.chunks = [Linear([part]) for part in zip(weights, biases, strict=True)]

    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]:
        return self.capped(Linear([(self.weight, self.bias)])(output))

    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        logits = (output * F.embedding(tokens, self.weight)).sum(-1)
        return self.capped(logits if self.bias is None else logits + self.bias[tokens])

    def capped(self, logits: Tensor) -> Tensor:
        """The logits, from the affine map's own result, which this may overwrite."""
        return logits

    def steepness(self, logits: Tensor) -> Tensor | None:
        """The derivative of `capped` where it gave these logits; None stands for 1."""
        return None

    def summarize(self, output: Output, argmax: bool, gradient: bool) -> Summary:
        rows = output.reshape(-1, output.shape[-1])
        top, total = rows.new_full((len(rows), 1), -torch.inf), rows.new_zeros(len(rows), 1)
        likeliest = torch.zeros(len(rows), dtype=torch.long, device=rows.device)
        weighted = torch.zeros_like(rows) if gradient else None
        for index, chunk in enumerate(self.chunks):
            logits = self.capped(chunk(rows))
            steepness = self.steepness(logits) if gradient else None
            new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
            if argmax and rows.device.type != "cpu":
                likeliest = torch.where((new_top > top)[:, 0], logits.argmax(-1) + index * self.width, likeliest)
            elif argmax:
                # argmax is ten times as slow as amax, so it runs only on rows whose likeliest token is here.
                improved = (new_top > top)[:, 0].nonzero()[:, 0]
                likeliest[improved] = logits[improved].argmax(-1) + index * self.width
            # exp2 is four times as fast as exp. The floor keeps slow subnormal numbers out of the sums.
            mass = logits.sub_(new_top).mul_(LOG2_E).clamp_min_(-80).exp2_()
            decay, top = (top - new_top).exp_(), new_top
            total = torch.addcmul(mass.sum(-1, keepdim=True), total, decay)
            if weighted is not None:
                weighted = chunk.backward(mass if steepness is None else mass * steepness).addcmul_(weighted, decay)
        shape = output.shape[:-1]
        return Summary(
            (top + total.log()).reshape(shape),
            likeliest.reshape(shape) if argmax else None,
            None if weighted is None else (weighted / total).reshape(output.shape),
        )


class CappedUnembedding(Unembedding):
    """With Gemma 2's soft cap: cap tanh(logits / cap)."""

    def __init__(self, weight: Float[Tensor, "vocab d_model"], bias: Tensor | None, cap: float) -> None:
        super().__init__(weight, bias)
        self.cap, self.kept_floats = cap, self.kept_floats + len(weight)

    def capped(self, logits: Tensor) -> Tensor:
        if logits.requires_grad:
            return self.cap * (logits / self.cap).tanh()
        return logits.div_(self.cap).tanh_().mul_(self.cap)

    def steepness(self, logits: Tensor) -> Tensor:
        return 1 - (logits / self.cap).square()

    def kl(self, reference: Prediction, other: Prediction) -> Float[Tensor, "*batch pos"]:
        """These logits are not affine in the output, so their mean under the reference takes a pass of its own."""
        masses, entropy = reference.distribution
        mean, totals = torch.zeros(()), []
        for chunk, mass in zip(self.chunks, masses.split(self.width, -1), strict=True):
            logits = self.capped(chunk(other.output))
            mean = mean + torch.einsum("...pv,pv->...p", logits, mass)
            top = logits.detach().amax(-1, keepdim=True)
            totals.append((logits - top).mul_(LOG2_E).exp2_().sum(-1).log() + top[..., 0])
        return torch.stack(totals).logsumexp(0) - mean - entropy


class Prediction:
    """Next-token distributions at some positions. The pass over the vocabulary runs when first needed."""

    def __init__(self, readout: Readout, output: Output, summarize: Callable[[], Summary]) -> None:
        self.readout, self.output, self._summarize = readout, output, summarize

    @cached_property
    def summary(self) -> Summary:
        return self._summarize()

    def at(self, positions: Int[Tensor, " chosen"] | slice, row: int | slice | EllipsisType = ...) -> Prediction:
        """Some positions, of some rows of the batch or of all."""

        def summarize() -> Summary:
            logsumexp, argmax, gradient = self.summary
            return Summary(
                logsumexp[row, positions],
                None if argmax is None else argmax[row, positions],
                None if gradient is None else gradient[row, positions, :],
            )

        return Prediction(self.readout, self.output[row, positions, :], summarize)

    def after(self, earlier: Prediction) -> Prediction:
        """These predictions, or each row of a batch of them, preceded by the same `earlier` positions."""
        batch = self.output.shape[:-2]

        def join(first: Any, rest: Any) -> Any:
            if first is None or rest is None:
                return None
            return torch.cat([first.expand(*batch, *first.shape), rest], len(batch))

        return Prediction(
            self.readout,
            join(earlier.output, self.output),
            lambda: Summary(*map(join, earlier.summary, self.summary, strict=True)),
        )

    @cached_property
    def distribution(self) -> tuple[Float[Tensor, "*batch pos vocab"], Float[Tensor, "*batch pos"]]:
        """Every token's probability, and the entropy."""
        logarithms = self.logits().log_softmax(-1)
        mass = logarithms.exp()
        return mass, -(mass * logarithms).sum(-1)

    @property
    def argmax(self) -> Int[Tensor, "*batch pos"]:
        assert self.summary.argmax is not None, "predict with argmax=True"
        return self.summary.argmax

    def logits(self) -> Float[Tensor, "*batch pos vocab"]:
        return self.readout.logits(self.output)

    def logit(self, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        return self.readout.pick(self.output, tokens.to(self.output.device))

    def surprisal(self, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        """-ln p of one token at each position."""
        return self.summary.logsumexp - self.logit(tokens)

    def kl_from(self, reference: Prediction) -> Float[Tensor, "*batch pos"]:
        """KL(reference || self)."""
        return self.readout.kl(reference, self)

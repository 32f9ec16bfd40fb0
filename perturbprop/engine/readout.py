"""Turns an engine's output into next-token predictions, in float32.

Most metrics need only a few logits and the logsumexp of all of them. A `Prediction` therefore holds the output, and
asks its `Readout` for those, so that the whole logits need never be built.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.transfers import as_index, constant

type Output = Float[Tensor, "*batch pos width"]
type HostPositions = Int[Tensor | np.ndarray, " chosen"]


class Summary(NamedTuple):
    """What one pass over the vocabulary gives at each position.

    Attributes:
        logsumexp: The logsumexp of the logits, which is the logarithm of the softmax's normalizer.
        argmax: The likeliest token, if it was asked for. In a `Prediction` it is on the host, where tokens are decoded.
        gradient: The gradient of `logsumexp` with respect to the output, if it was asked for.
    """

    logsumexp: Float[Tensor, "*batch pos"]
    argmax: Int[Tensor, "*batch pos"] | None = None
    gradient: Output | None = None


class Readout(ABC):
    """The map from an engine's output to logits.

    Attributes:
        kept_floats: How many floats a prediction holds for each position.
        working_floats: How many more each position needs during the pass over the vocabulary.
    """

    kept_floats: int
    working_floats: int

    @abstractmethod
    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]:
        """Returns the logits of every token."""

    @abstractmethod
    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        """Returns the logit of one token at each position."""

    @abstractmethod
    def summarize(self, output: Output, argmax: bool, gradient: bool) -> Summary:
        """Makes one pass over the vocabulary. `argmax` and `gradient` ask for those fields of the summary."""

    def predict(self, output: Output, argmax: bool = False, gradient: bool = False) -> Prediction:
        """Returns the predictions for an output, through which autograd can differentiate.

        Args:
            output: What the engine's forward pass returned.
            argmax: Whether the likeliest tokens will be needed.
            gradient: Whether the predictions will be the reference of a KL divergence.
        """
        output = output.float()

        def summarize() -> Summary:
            with torch.no_grad():
                summary = self.summarize(output.detach(), argmax, gradient or output.requires_grad)
            if summary.argmax is not None:
                summary = summary._replace(argmax=summary.argmax.cpu())
            if output.requires_grad and summary.gradient is not None:
                # This term is zero, but it gives autograd the gradient that the pass has already computed.
                tangent = (summary.gradient * (output - output.detach())).sum(-1)
                summary = summary._replace(logsumexp=summary.logsumexp + tangent)
            return summary

        return Prediction(self, output, summarize)

    def kl(self, reference: Prediction, other: Prediction) -> Float[Tensor, "*batch pos"]:
        """Returns KL(reference || other) in nats, which is at least 0.

        It equals logsumexp(other) - logsumexp(reference) - E[other's logit - reference's logit], with the mean taken
        under the reference. Where the logits are affine in the output, that mean is the change of the output times
        the gradient of the reference's logsumexp, and so takes no pass over the vocabulary.
        """
        summary = reference.summary
        assert summary.gradient is not None, "predict the reference with gradient=True"
        # A logit that a user's hook masks to -inf on both sides gives NaN here. It has no mass, and adds nothing.
        mean_change = (summary.gradient * (other.output - reference.output)).nansum(-1)
        return other.summary.logsumexp - summary.logsumexp - mean_change


class LogitsReadout(Readout):
    """The readout of an engine whose output is already the logits, after any soft cap, scaling or hook."""

    def __init__(self, d_vocab: int) -> None:
        self.kept_floats = 2 * d_vocab
        self.working_floats = 4 * d_vocab

    def logits(self, output: Output) -> Float[Tensor, "*batch pos vocab"]:
        return output

    def pick(self, output: Output, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        tokens = tokens.expand(output.shape[:-1])
        return output.gather(-1, tokens[..., None])[..., 0]

    def summarize(self, output: Output, argmax: bool, gradient: bool) -> Summary:
        return Summary(
            logsumexp=output.logsumexp(-1),
            argmax=output.argmax(-1) if argmax else None,
            gradient=output.softmax(-1) if gradient else None,
        )


class Prediction:
    """The next-token distributions at some positions.

    Args:
        readout: The map from the output to logits.
        output: The engine's output at these positions.
        summarize: Makes the pass over the vocabulary. It is called once, when `summary` is first needed.
    """

    def __init__(self, readout: Readout, output: Output, summarize: Callable[[], Summary]) -> None:
        self.readout = readout
        self.output = output
        self._summarize = summarize

    @cached_property
    def summary(self) -> Summary:
        return self._summarize()

    def at(self, positions: HostPositions | slice, row: int | slice | EllipsisType = ...) -> Prediction:
        """Returns the predictions at some positions, of some rows of the batch or by default of all."""
        index = positions if isinstance(positions, slice) else as_index(positions, self.output.device)

        def summarize() -> Summary:
            logsumexp, argmax, gradient = self.summary
            return Summary(
                logsumexp=logsumexp[row, index],
                argmax=None if argmax is None else argmax[row, positions],
                gradient=None if gradient is None else gradient[row, index, :],
            )

        return Prediction(self.readout, self.output[row, index, :], summarize)

    def after(self, earlier: Prediction) -> Prediction:
        """Returns these predictions with those of `earlier` positions in front. In a batch, every row gets the same."""
        batch_shape = self.output.shape[:-2]

        def join(front: Tensor, back: Tensor) -> Tensor:
            front = front.expand(*batch_shape, *front.shape)
            return torch.cat([front, back], dim=len(batch_shape))

        def join_if_present(front: Tensor | None, back: Tensor | None) -> Tensor | None:
            return None if front is None or back is None else join(front, back)

        def summarize() -> Summary:
            return Summary(
                logsumexp=join(earlier.summary.logsumexp, self.summary.logsumexp),
                argmax=join_if_present(earlier.summary.argmax, self.summary.argmax),
                gradient=join_if_present(earlier.summary.gradient, self.summary.gradient),
            )

        return Prediction(self.readout, join(earlier.output, self.output), summarize)

    @cached_property
    def distribution(self) -> tuple[Float[Tensor, "*batch pos vocab"], Float[Tensor, "*batch pos"]]:
        """Every token's probability, and the entropy in nats."""
        log_probabilities = self.logits().log_softmax(-1)
        probabilities = log_probabilities.exp()
        entropy = -(probabilities * log_probabilities).sum(-1)
        return probabilities, entropy

    @property
    def argmax(self) -> Int[Tensor, "*batch pos"]:
        """The likeliest token at each position."""
        assert self.summary.argmax is not None, "predict with argmax=True"
        return self.summary.argmax

    def logits(self) -> Float[Tensor, "*batch pos vocab"]:
        """Builds the logits of every token."""
        return self.readout.logits(self.output)

    def logit(self, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        """Returns the logit of one token at each position."""
        return self.readout.pick(self.output, constant(tokens, self.output.device))

    def surprisal(self, tokens: Int[Tensor, "*#batch pos"]) -> Float[Tensor, "*batch pos"]:
        """Returns -ln p of one token at each position."""
        return self.summary.logsumexp - self.logit(tokens)

    def kl_from(self, reference: Prediction) -> Float[Tensor, "*batch pos"]:
        """Returns KL(reference || self) at each position, in nats."""
        return self.readout.kl(reference, self)

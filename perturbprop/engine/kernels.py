"""Matrix products and activations: the one place that knows about oneDNN's private operators."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

LOG2_E = math.log2(math.e)
# Packing a weight costs about two products, and makes later ones 5% (many rows) to 30% (few) faster.
_USES_BEFORE_PACKING = 16


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _seconds(product: Callable[..., Tensor], dtype: torch.dtype) -> float:
    x, weight = torch.ones(256, 512, dtype=dtype), torch.ones(1024, 512, dtype=dtype)
    best = math.inf
    try:
        for _ in range(8):
            start = time.perf_counter()
            product(x, weight, None)
            best = min(best, time.perf_counter() - start)
    except (AttributeError, RuntimeError):
        return math.inf  # this build or processor lacks the operator
    return best


def _uses_onednn(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or weight.dtype not in (torch.float32, torch.bfloat16):
        return False
    # oneDNN wins ties, so that timing noise seldom changes the choice.
    return _seconds(_onednn, weight.dtype) < 1.2 * _seconds(F.linear, weight.dtype)


def bfloat16_is_faster() -> bool:
    """Whether this processor multiplies bfloat16 enough faster than float32 to pay for the casts."""
    float32 = min(_seconds(_onednn, torch.float32), _seconds(F.linear, torch.float32))
    return _seconds(_onednn, torch.bfloat16) < float32 / 1.3


def product(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None
) -> Float[Tensor, "*batch d_out"]:
    """`F.linear` through the faster kernel, without gradients."""
    if _uses_onednn(weight) and x.numel() and (weight.is_contiguous() or weight.T.is_contiguous()):
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear:
    """Affine maps of one input, with outputs side by side. Gradients reach the input, never the weights.

    It reads the live weights, and with `pack` keeps a packed copy once it is used often. So it must not
    outlive the call that made it: the user may edit the weights in between.
    """

    def __init__(self, parts: Sequence[tuple[Tensor, Tensor | None]], pack: bool) -> None:
        self.parts = parts
        self._uses_left = _USES_BEFORE_PACKING if pack and _uses_onednn(parts[0][0]) else math.inf
        self._packed: tuple[Tensor, Tensor | None] | None = None

    def __call__(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        if x.requires_grad and torch.is_grad_enabled():
            return _InputGradient.apply(x, self)
        self._uses_left -= 1
        if self._packed is None and self._uses_left <= 0:
            weights, biases = zip(*self.parts, strict=True)
            bias = None if biases[0] is None else torch.cat(biases)
            self._packed = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights), 256), bias
            self._uses_left = math.inf
        if self._packed is not None:
            return _onednn(x, *self._packed)
        outputs = [product(x, weight, bias) for weight, bias in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def backward(self, gradient: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch d_in"]:
        pieces = gradient.split([len(weight) for weight, _ in self.parts], -1)
        terms = [product(piece, weight.T) for piece, (weight, _) in zip(pieces, self.parts, strict=True)]
        return sum(terms[1:], terms[0])


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: Linear) -> Tensor:
        context.linear = linear
        return linear(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.linear.backward(gradient), None


def in_bfloat16(weight: Float[Tensor, "d_out d_in"]) -> Callable[[Tensor], Tensor]:
    """The linear map of a bfloat16 copy of `weight`, from bfloat16 to bfloat16."""
    copy = weight.to(torch.bfloat16, memory_format=torch.contiguous_format)
    if not _uses_onednn(copy):
        return lambda x: F.linear(x, copy)
    packed = torch.ops.mkldnn._reorder_linear_weight(copy, 256)
    return lambda x: _onednn(x, packed, None)


_GELU_SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi))


def gelu_tanh(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """GPT-2's GELU. On the CPU, x sigmoid(2u) is three times as fast as PyTorch's x (1 + tanh u) / 2."""
    if x.requires_grad or x.device.type != "cpu" or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    return torch.addcmul(_GELU_SLOPE, x, x, value=0.044715 * float(_GELU_SLOPE)).mul_(x).sigmoid_().mul_(x)

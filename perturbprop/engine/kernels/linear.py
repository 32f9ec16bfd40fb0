"""`Linear`: an affine map over a model's live weights, through which gradients reach the input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.kernels import onednn
from perturbprop.engine.kernels.onednn import Bias, Weight
from perturbprop.engine.kernels.products import product

# A map that has multiplied this many rows is used enough to repay the packing of its weights.
_ROWS_BEFORE_PACKING = 2048


class Linear:
    """One or more affine maps of the same input, whose outputs are concatenated.

    It computes in its input's dtype. Gradients reach the input, and never the weights. It holds views of the model's
    live weights. After `pack_after` it may hold a copy, and must then not outlive the session that made it, since the
    user may edit the weights.

    Args:
        parts: The weight and bias of each map.
    """

    def __init__(self, parts: Sequence[tuple[Weight, Bias]]) -> None:
        first_weight, _ = parts[0]
        self.parts = _merged_if_adjacent(parts)
        self.d_in = first_weight.shape[1]
        self.d_out = sum(len(weight) for weight, _ in parts)
        self._rows_until_packing = math.inf
        self._packed: tuple[Weight, Bias] | None = None

    @property
    def weights(self) -> list[Weight]:
        return [weight for weight, _ in self.parts]

    def pack_after(self, rows: int) -> None:
        """Has float32 weights copied into oneDNN's own layout after this many rows of input, which is faster."""
        is_float32 = all(weight.dtype == torch.float32 for weight in self.weights)
        if is_float32 and onednn.packing_pays() and onednn.serves(self.weights[0], torch.float32):
            self._rows_until_packing = rows

    def _pack(self) -> None:
        weights, biases = zip(*self.parts, strict=True)
        bias = None if biases[0] is None else torch.cat(biases)
        self._packed = (onednn.packed(torch.cat(weights)), bias)

    def __call__(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        if x.requires_grad and torch.is_grad_enabled():
            return _InputGradient.apply(x, self)
        self._rows_until_packing -= x.numel() // x.shape[-1]
        if self._packed is None and self._rows_until_packing < 0:
            self._pack()
        if self._packed is not None:
            return onednn.multiply(x, *self._packed)
        outputs = [product(x, weight, bias) for weight, bias in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def backward(self, gradient: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch d_in"]:
        """Returns the gradient at the input, given the gradient at the output."""
        weights = self.weights
        pieces = gradient.split([len(weight) for weight in weights], -1)
        terms = [product(piece, weight.T) for piece, weight in zip(pieces, weights, strict=True)]
        return sum(terms[1:], start=terms[0])


class _InputGradient(torch.autograd.Function):
    """Lets autograd differentiate a `Linear` with respect to its input, which oneDNN's operators do not support."""

    @staticmethod
    def forward(context: Any, x: Tensor, linear: Linear) -> Tensor:
        context.linear = linear
        return linear(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.linear.backward(gradient), None


def _merged_if_adjacent(parts: Sequence[tuple[Weight, Bias]]) -> Sequence[tuple[Weight, Bias]]:
    """Merges maps whose weights are consecutive slices of one matrix, as GPT-2's q, k and v are, without a copy."""
    first, _ = parts[0]
    n_rows = 0
    biases = []
    for weight, bias in parts:
        same_storage = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        same_strides = weight.stride() == first.stride()
        comes_next = weight.storage_offset() == first.storage_offset() + n_rows * first.stride(0)
        if bias is None or not (same_storage and same_strides and comes_next):
            return parts
        n_rows += len(weight)
        biases.append(bias)
    merged = first.as_strided((n_rows, first.shape[1]), first.stride())
    return [(merged, torch.cat(biases))]


def pack_if_affordable(linears: Sequence[Linear], budget: int) -> None:
    """Lets these maps pack their weights once they are much used, if all the copies take at most half the budget."""
    total_bytes = sum(weight.nbytes for linear in linears for weight in linear.weights)
    if total_bytes <= budget // 2:
        for linear in linears:
            linear.pack_after(_ROWS_BEFORE_PACKING)

"""`Widening`: makes a model's own code compute in float32 from its half-precision weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perturbprop.engine.architecture import HALF_DTYPES
from perturbprop.engine.borrowing import BorrowedMode
from perturbprop.engine.kernels.linear import Linear

_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]


class Widening(BorrowedMode):
    """A context in which half-precision tensors act as their float32 copies would, although no such copies are kept.

    A product with a weight goes through `Linear`, which reads the weight as it is stored. A vector, such as a norm's
    gains, is widened for each operation. Any other matrix is widened only for an operation that also has a float32
    operand, so that views and lookups copy nothing. The tensors also report float32 as their dtype, since both Hugging
    Face and TransformerLens cast activations to the dtype of the weights.

    Args:
        exact_buffers: By a buffer's `id`, the float32 values that it was rounded from.
    """

    def __init__(self, exact_buffers: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.exact_buffers = exact_buffers

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        operands = [*args, *kwargs.values()]
        if not any(map(_is_half, operands)):
            return function(*args, **kwargs)
        if function == _GET_DTYPE:
            return torch.float32
        if function is F.embedding:
            return function(*args, **kwargs).float()
        if (result := _as_linear(function, args, kwargs)) is not None:
            return result

        has_float32 = any(isinstance(operand, Tensor) and operand.dtype == torch.float32 for operand in operands)
        n_kept = 1 if _needs_its_own_tensor(function) else 0
        widened_args = [self._widened(operand, has_float32) for operand in args[n_kept:]]
        widened_kwargs = {name: self._widened(operand, has_float32) for name, operand in kwargs.items()}
        if "out" in kwargs:
            widened_kwargs["out"] = kwargs["out"]
        return function(*args[:n_kept], *widened_args, **widened_kwargs)

    def _widened(self, operand: Any, has_float32: bool) -> Any:
        if not _is_half(operand):
            return operand
        if id(operand) in self.exact_buffers:
            return self.exact_buffers[id(operand)]
        return operand.float() if operand.ndim < 2 or has_float32 else operand


def _is_half(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.dtype in HALF_DTYPES


def _needs_its_own_tensor(function: Callable[..., Any]) -> bool:
    """Returns whether a function writes to its first argument or accesses its attributes, so that no copy will do."""
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in ("__get__", "__set__", "__setitem__")


def _as_linear(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Returns the result of a call that multiplies by a half-precision weight, and None for any other call."""
    if function is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | dict(kwargs)
        x, weight, bias = named["input"], named["weight"], named.get("bias")
    elif function is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2 stores its weights transposed
        bias, x, transposed = args
        weight = transposed.T
    elif function in (torch.matmul, Tensor.matmul) and not kwargs and args[1].ndim == 2:
        x, transposed = args
        weight = transposed.T
        bias = None
    else:
        return None
    # `Linear` gives its weight no gradient, so it must not take an activation that a hook cast to half precision.
    is_activation = weight.requires_grad and not weight.is_leaf and weight._base is None
    if not _is_half(weight) or weight.ndim != 2 or is_activation:
        return None
    linear = Linear([(weight.detach(), None if bias is None else bias.detach())])
    return linear(x.float())

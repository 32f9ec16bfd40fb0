"""Matrix products and activations: the one place that knows about oneDNN's private operators."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

LOG2_E = math.log2(math.e)

_KERNEL_CACHE_LIMITS = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _joined(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (weights[0].to(dtype) if len(weights) == 1 else torch.cat([w.to(dtype) for w in weights])).contiguous()


def _packed(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(_joined(weights, dtype), 256)


@cache
def limit_kernel_caches() -> None:
    """Have oneDNN, and PyTorch's wrapper of it, keep the kernels of 128 shapes, unless the user has set a limit.

    By default they keep 1,024, about 0.5 GB, and since passages differ in length, few of those are used again. Each
    reads its limit from the environment at the first product. The variables are set for that one product alone, so
    that child processes do not inherit them.
    """
    if not _onednn_is_fast(torch.float32):
        return
    unset = [name for name in _KERNEL_CACHE_LIMITS if name not in os.environ]
    try:
        os.environ.update(dict.fromkeys(unset, "128"))
        ones = torch.ones(16, 16, dtype=torch.float32, device="cpu")
        _onednn(ones, ones, None)
    finally:
        for name in unset:
            os.environ.pop(name, None)


@cache
def _onednn_is_fast(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for this dtype that use the processor's own instructions.

    Kernels round differently, so they are chosen by what the processor can do and never by a timing: one machine must
    give the same numbers every time.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    instructions = {torch.float32: ["avx2"], torch.bfloat16: ["avx512_bf16", "amx_bf16"]}
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in instructions.get(dtype, ()))


def _uses_onednn(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and _onednn_is_fast(weight.dtype)


def bfloat16_is_faster() -> bool:
    """Whether this processor multiplies bfloat16 natively, and so enough faster than float32 to pay for the casts."""
    return _onednn_is_fast(torch.bfloat16)


def product(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Tensor | None = None
) -> Float[Tensor, "*batch d_out"]:
    """`F.linear` through the faster kernel, without gradients."""
    if _uses_onednn(weight) and x.numel() and (weight.is_contiguous() or weight.T.is_contiguous()):
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear:
    """Affine maps of one input, with outputs side by side. Gradients reach the input, never the weights.

    It holds views of the live weights. After `pack_after` it may hold a copy, and must then not outlive the call
    that made it, since the user may edit the weights.
    """

    def __init__(self, parts: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        self.parts = _rejoined(parts)
        self.d_in, self.d_out = parts[0][0].shape[1], sum(len(weight) for weight, _ in parts)
        self._rows_left = math.inf
        self._packed: tuple[Tensor, Tensor | None] | None = None

    def pack_after(self, rows: int) -> None:
        """After this many rows, copy the weights into oneDNN's own layout, which is about a tenth faster."""
        if _uses_onednn(self.parts[0][0]):
            self._rows_left = rows

    def __call__(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        if x.requires_grad and torch.is_grad_enabled():
            return _InputGradient.apply(x, self)
        self._rows_left -= x.numel() // x.shape[-1]
        if self._packed is None and self._rows_left < 0:
            weights, biases = zip(*self.parts, strict=True)
            self._packed = _packed(weights, weights[0].dtype), None if biases[0] is None else torch.cat(biases)
        if self._packed is not None:
            return _onednn(x, *self._packed)
        outputs = [product(x, weight, bias) for weight, bias in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def backward(self, gradient: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch d_in"]:
        pieces = gradient.split([len(weight) for weight, _ in self.parts], -1)
        terms = [product(piece, weight.T) for piece, (weight, _) in zip(pieces, self.parts, strict=True)]
        return sum(terms[1:], terms[0])


def _rejoined(parts: Sequence[tuple[Tensor, Tensor | None]]) -> Sequence[tuple[Tensor, Tensor | None]]:
    """One map in place of several whose weights are consecutive slices of one matrix, as GPT-2's q, k and v are."""
    first, rows = parts[0][0], 0
    for weight, bias in parts:
        shares = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        follows = weight.storage_offset() == first.storage_offset() + rows * first.stride(0)
        if not (shares and follows and weight.stride() == first.stride()) or bias is None:
            return parts
        rows += len(weight)
    return [
        (first.as_strided((rows, first.shape[1]), first.stride()), torch.cat([b for _, b in parts if b is not None]))
    ]


def pack_if_fitting(linears: Iterable[Linear], budget: int) -> None:
    """Let much-used maps copy their weights, if all the copies together take at most half the budget."""
    linears = list(linears)
    if sum(weight.nbytes for linear in linears for weight, _ in linear.parts) <= budget // 2:
        for linear in linears:
            linear.pack_after(2048)


class FastProducts(TorchFunctionMode):
    """While it is active, `F.linear` with one of these modules' weights goes through `Linear`."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        super().__init__()
        self.linears = {
            (id(module.weight), id(module.bias)): Linear(
                [(module.weight.detach(), None if module.bias is None else module.bias.detach())]
            )
            for module in modules
            # The exact types, since a quantized or adapted layer only looks like one.
            if type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
            if _uses_onednn(module.weight)
        }

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is F.linear and len(arguments) == 3:
            x, weight, bias = arguments
            linear = self.linears.get((id(weight), id(bias)))
            if linear is not None and x.dtype == weight.dtype and x.numel():
                return linear(x)
        return function(*arguments, **options or {})


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: Linear) -> Tensor:
        context.linear = linear
        return linear(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.linear.backward(gradient), None


def in_bfloat16(weights: Sequence[Float[Tensor, "_d_out d_in"]]) -> Callable[[Tensor], Tensor]:
    """The linear map of a bfloat16 copy of the weights, side by side, from bfloat16 to bfloat16."""
    copy = _joined(weights, torch.bfloat16)
    if not _uses_onednn(copy):
        return lambda x: F.linear(x, copy)
    packed = _packed([copy], torch.bfloat16)
    return lambda x: _onednn(x, packed, None)


def quantized(x: Float[Tensor, "*batch d"]) -> tuple[Tensor, Float[Tensor, "*batch 1"]]:
    """Whole numbers from -127 to 127, and the scale of each row."""
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (x / scale).round_(), scale


def in_int8(weight: Float[Tensor, "d_out d_in"]) -> Callable[[Tensor], Tensor]:
    """The linear map of an 8-bit copy of `weight`, from bytes that hold 128 + a quantized number to float32."""
    whole, scale = quantized(weight)
    if not _int8_is_exact(weight.device):
        return lambda x: product(x.float() - 128, whole) * scale[:, 0]
    return _onednn_int8(whole, scale[:, 0])


def _onednn_int8(whole: Tensor, scale: Tensor) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), [256, whole.shape[1]])
    zeros, run = torch.zeros(len(whole), dtype=torch.long), torch.ops.onednn.qlinear_pointwise
    return lambda x: run(x, 1.0, 128, packed, scale, zeros, None, 1.0, 0, torch.float32, "none", [], "")


@cache
def _int8_is_exact(device: torch.device) -> bool:
    """Whether the operator exists and does not saturate, as it does on processors without VNNI."""
    try:
        largest = torch.full((16, 64), 255, dtype=torch.uint8)
        result = _onednn_int8(torch.full((16, 64), 127), torch.ones(16))(largest)
    except AttributeError, RuntimeError:
        return False
    return device.type == "cpu" and bool((result == 64 * 127 * 127).all())


_GELU_SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi))


def gelu_tanh(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """GPT-2's GELU. On the CPU, x sigmoid(2u) is three times as fast as PyTorch's x (1 + tanh u) / 2."""
    if x.requires_grad or x.device.type != "cpu" or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    return torch.addcmul(_GELU_SLOPE, x, x, value=0.044715 * float(_GELU_SLOPE)).mul_(x).sigmoid_().mul_(x)

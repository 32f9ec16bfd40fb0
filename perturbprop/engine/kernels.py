"""Fast numerical kernels, mostly matrix products. This is the only module that uses oneDNN's private operators."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor
from torch.overrides import TorchFunctionMode

type Weight = Float[Tensor, "d_out d_in"]
type Bias = Float[Tensor, " d_out"] | None
type Int8Map = Callable[[UInt8[Tensor, "*batch d_in"]], Float[Tensor, "*batch d_out"]]

LOG2_E = math.log2(math.e)
# The 8-bit product takes its input as unsigned bytes, in which this value stands for zero.
UINT8_ZERO = 128

_KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
# The processor must have one of these instruction sets for oneDNN to be fast in each dtype. With AVX2 alone,
# PyTorch's own float32 product is the faster, by up to 1.8 times.
_NATIVE_INSTRUCTIONS = frozendict({torch.float32: ("avx512_f",), torch.bfloat16: ("avx512_bf16", "amx_bf16")})
# oneDNN chooses the layout of a packed weight for inputs of about this many rows.
_EXPECTED_ROWS = 256
# A map that has multiplied this many rows is used enough to repay the packing of its weights.
_ROWS_BEFORE_PACKING = 2048


# Choosing and calling oneDNN


@cache
def _onednn_is_fast(dtype: torch.dtype) -> bool:
    """Returns whether this processor has the instructions that make oneDNN's kernels the fastest for this dtype.

    Kernels round differently, so they are chosen by what the processor can do and never by a timing: one machine must
    give the same numbers every time.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in _NATIVE_INSTRUCTIONS.get(dtype, ()))


def _uses_onednn(weight: Weight) -> bool:
    return weight.device.type == "cpu" and _onednn_is_fast(weight.dtype)


def bfloat16_is_faster() -> bool:
    """Returns whether this processor multiplies bfloat16 natively, and so fast enough to pay for the casts."""
    return _onednn_is_fast(torch.bfloat16)


def _onednn(x: Float[Tensor, "*batch d_in"], weight: Weight, bias: Bias) -> Float[Tensor, "*batch d_out"]:
    # The last three arguments say that no activation function follows the product.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _concatenated(weights: Sequence[Weight], dtype: torch.dtype) -> Weight:
    if len(weights) == 1:
        return weights[0].to(dtype).contiguous()
    return torch.cat([weight.to(dtype) for weight in weights]).contiguous()


def _packed(weights: Sequence[Weight], dtype: torch.dtype) -> Weight:
    """Returns a copy of the concatenated weights in oneDNN's own memory layout."""
    return torch.ops.mkldnn._reorder_linear_weight(_concatenated(weights, dtype), _EXPECTED_ROWS)


@cache
def limit_kernel_caches() -> None:
    """Makes oneDNN, and PyTorch's wrapper of it, keep the kernels of only 128 shapes, unless the user has set a limit.

    By default they keep 1,024, about 0.5 GB, and since passages differ in length, few of those are used again. Each
    reads its limit from the environment at the first product. The variables are set for that one product alone, so
    that child processes do not inherit them.
    """
    if not _onednn_is_fast(torch.float32):
        return
    unset = [name for name in _KERNEL_CACHE_VARIABLES if name not in os.environ]
    try:
        os.environ.update(dict.fromkeys(unset, "128"))
        ones = torch.ones(16, 16, dtype=torch.float32, device="cpu")
        _onednn(ones, ones, None)
    finally:
        for name in unset:
            os.environ.pop(name, None)


# Products in the weights' own dtype


def product(x: Float[Tensor, "*batch d_in"], weight: Weight, bias: Bias = None) -> Float[Tensor, "*batch d_out"]:
    """Computes `F.linear` with the fastest kernel that applies. It does not support autograd."""
    if _uses_onednn(weight) and x.numel() > 0 and (weight.is_contiguous() or weight.T.is_contiguous()):
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear:
    """One or more affine maps of the same input, whose outputs are concatenated.

    Gradients reach the input, and never the weights. It holds views of the model's live weights. After `pack_after`
    it may hold a copy, and must then not outlive the session that made it, since the user may edit the weights.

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
        """Has the weights copied into oneDNN's own layout after this many rows of input, which is a tenth faster."""
        if _uses_onednn(self.weights[0]):
            self._rows_until_packing = rows

    def _pack(self) -> None:
        weights, biases = zip(*self.parts, strict=True)
        bias = None if biases[0] is None else torch.cat(biases)
        self._packed = (_packed(weights, weights[0].dtype), bias)

    def __call__(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        if x.requires_grad and torch.is_grad_enabled():
            return _InputGradient.apply(x, self)
        self._rows_until_packing -= x.numel() // x.shape[-1]
        if self._packed is None and self._rows_until_packing < 0:
            self._pack()
        if self._packed is not None:
            return _onednn(x, *self._packed)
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


class FastProducts(TorchFunctionMode):
    """A context in which `F.linear` goes through `Linear` whenever it is called with one of these modules' weights."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        super().__init__()
        self.linears: dict[tuple[int, int], Linear] = {}
        for module in modules:
            # The types must match exactly, since a quantized or adapted layer only looks like a linear one.
            if type(module) is not torch.nn.Linear or type(module.weight) is not torch.nn.Parameter:
                continue
            if _uses_onednn(module.weight):
                bias = None if module.bias is None else module.bias.detach()
                self.linears[id(module.weight), id(module.bias)] = Linear([(module.weight.detach(), bias)])

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is F.linear and len(args) == 3:
            x, weight, bias = args
            linear = self.linears.get((id(weight), id(bias)))
            if linear is not None and x.dtype == weight.dtype and x.numel() > 0:
                return linear(x)
        return function(*args, **(kwargs or {}))


# Products in low precision


def in_bfloat16(weights: Sequence[Weight]) -> Callable[[Tensor], Tensor]:
    """Returns the linear map of a bfloat16 copy of the concatenated weights. Its input and output are bfloat16."""
    copy = _concatenated(weights, torch.bfloat16)
    if not _uses_onednn(copy):
        return lambda x: F.linear(x, copy)
    packed = _packed([copy], torch.bfloat16)
    return lambda x: _onednn(x, packed, None)


def quantize(x: Float[Tensor, "*batch d"]) -> tuple[Float[Tensor, "*batch d"], Float[Tensor, "*batch 1"]]:
    """Returns whole numbers from -127 to 127, and for each row the scale that turns them back into about `x`."""
    # The floor keeps a row of zeros from being divided by zero.
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (x / scale).round_(), scale


def in_int8(weight: Weight) -> Int8Map:
    """Returns the linear map of an 8-bit copy of the weight.

    Its input is bytes that hold `UINT8_ZERO` plus a quantized number, and its output is float32.
    """
    integers, scale = quantize(weight)
    if not _int8_is_exact(weight.device):
        return lambda x: product(x.float() - UINT8_ZERO, integers) * scale[:, 0]
    return _onednn_int8(integers, scale[:, 0])


def _onednn_int8(integers: Weight, weight_scale: Float[Tensor, " d_out"]) -> Int8Map:
    packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), [_EXPECTED_ROWS, integers.shape[1]])
    weight_zero = torch.zeros(len(integers), dtype=torch.long)
    qlinear = torch.ops.onednn.qlinear_pointwise

    def multiply(x: UInt8[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        # The input, the weight and the output each come with a scale and a zero point. There is no bias, and no
        # activation function follows.
        return qlinear(
            x, 1.0, UINT8_ZERO, packed, weight_scale, weight_zero, None, 1.0, 0, torch.float32, "none", [], ""
        )

    return multiply


@cache
def _int8_is_exact(device: torch.device) -> bool:
    """Returns whether the 8-bit operator exists and does not saturate, as it does on processors without VNNI."""
    try:
        largest_weight = torch.full((16, 64), 127)
        largest_input = torch.full((16, 64), UINT8_ZERO + 127, dtype=torch.uint8)
        result = _onednn_int8(largest_weight, torch.ones(16))(largest_input)
    except AttributeError, RuntimeError:
        return False
    return device.type == "cpu" and bool((result == 64 * 127 * 127).all())


# Elementwise functions


def exp_below_max_(logits: Float[Tensor, "n token"], maximum: Float[Tensor, "n 1"]) -> Float[Tensor, "n token"]:
    """Overwrites the logits with exp(logits - maximum), and returns them."""
    # exp2 is four times as fast as exp. The floor keeps slow subnormal numbers out of later sums.
    return logits.sub_(maximum).mul_(LOG2_E).clamp_min_(-80).exp2_()


_GELU_SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi))


def gelu_tanh(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Computes GPT-2's GELU, x (1 + tanh u) / 2, where u = sqrt(2 / pi) (x + 0.044715 x^3).

    On the CPU, the equal form x sigmoid(2 u) is three times as fast as PyTorch's.
    """
    if x.requires_grad or x.device.type != "cpu" or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    twice_u = torch.addcmul(_GELU_SLOPE, x, x, value=0.044715 * float(_GELU_SLOPE)).mul_(x)
    return twice_u.sigmoid_().mul_(x)

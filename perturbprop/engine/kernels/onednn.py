"""Calls oneDNN's matrix products, and says where they are the fastest on this processor."""

import os
from collections.abc import Callable
from functools import cache

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

type Weight = Float[Tensor, "d_out d_in"]
type Bias = Float[Tensor, " d_out"] | None
type Int8Map = Callable[[UInt8[Tensor, "*batch d_in"]], Float[Tensor, "*batch d_out"]]

# The 8-bit product takes its input as unsigned bytes, in which this value stands for zero.
UINT8_ZERO = 128

_KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
# oneDNN chooses the layout of a packed weight for inputs of about this many rows.
_EXPECTED_ROWS = 256
# oneDNN compiles a kernel for each shape, which a float32 weight with fewer entries than this does not repay.
_FEWEST_FLOAT32_ENTRIES = 2**15


@cache
def _processor_has(*instruction_sets: str) -> bool:
    """Returns whether oneDNN is there, and can use any of these instruction sets.

    Kernels round differently, so they are chosen by what the processor can do and never by a timing: one machine must
    give the same numbers every time.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in instruction_sets)


def bfloat16_is_faster() -> bool:
    """Returns whether this processor multiplies bfloat16 natively, and so fast enough to pay for the casts."""
    return _processor_has("avx512_bf16", "amx_bf16")


def packing_pays() -> bool:
    """Returns whether packed float32 weights are faster by more than their packing costs."""
    return _processor_has("avx512_f")


def serves(weight: Weight, arithmetic: torch.dtype) -> bool:
    """Returns whether oneDNN is the fastest way to multiply inputs of some dtype by this weight."""
    is_transposed = not weight.is_contiguous()
    if weight.device.type != "cpu" or (is_transposed and not weight.T.is_contiguous()):
        return False
    if arithmetic == torch.bfloat16:
        return weight.dtype == torch.bfloat16 and bfloat16_is_faster()
    if arithmetic != torch.float32 or weight.dtype == torch.float64:
        return False
    if weight.dtype == torch.float32 and weight.numel() < _FEWEST_FLOAT32_ENTRIES:
        return False
    if is_transposed and weight.dtype == torch.float32:
        # With AVX2 alone, PyTorch's own product is up to twice as fast on such a weight, which GPT-2's are.
        return _processor_has("avx512_f")
    return _processor_has("avx2")


def multiply(x: Float[Tensor, "*batch d_in"], weight: Weight, bias: Bias) -> Float[Tensor, "*batch d_out"]:
    """Computes `F.linear`. With a float32 input, a half-precision weight is widened inside the kernel, exactly."""
    # The last three arguments say that no activation function follows the product.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed(weight: Weight) -> Weight:
    """Returns a copy of a weight in oneDNN's own memory layout, which `multiply` takes as well."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _EXPECTED_ROWS)


@cache
def limit_kernel_caches() -> None:
    """Makes oneDNN, and PyTorch's wrapper of it, keep the kernels of only 128 shapes, unless the user has set a limit.

    By default they keep 1,024, about 0.5 GB, and since passages differ in length, few of those are used again. Each
    reads its limit from the environment at the first product. The variables are set for that one product alone, so
    that child processes do not inherit them.
    """
    if not _processor_has("avx2"):
        return
    ones = torch.ones(16, 16, dtype=torch.float32, device="cpu")
    unset = [name for name in _KERNEL_CACHE_VARIABLES if name not in os.environ]
    try:
        os.environ.update(dict.fromkeys(unset, "128"))
        multiply(ones, ones, None)
    finally:
        for name in unset:
            os.environ.pop(name, None)


def int8_map(integers: Weight, weight_scale: Float[Tensor, " d_out"]) -> Int8Map:
    """Returns the linear map of a weight that is whole numbers from -127 to 127 times a scale for each row."""
    packed_integers = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), [_EXPECTED_ROWS, integers.shape[1]])
    weight_zero = torch.zeros(len(integers), dtype=torch.long)
    qlinear = torch.ops.onednn.qlinear_pointwise

    def multiply_bytes(x: UInt8[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        # The input, the weight and the output each come with a scale and a zero point. There is no bias, and no
        # activation function follows.
        return qlinear(
            x, 1.0, UINT8_ZERO, packed_integers, weight_scale, weight_zero, None, 1.0, 0, torch.float32, "none", [], ""
        )

    return multiply_bytes


@cache
def int8_is_exact(device: torch.device) -> bool:
    """Returns whether the 8-bit operator exists and does not saturate, as it does on processors without VNNI."""
    try:
        largest_weight = torch.full((16, 64), 127)
        largest_input = torch.full((16, 64), UINT8_ZERO + 127, dtype=torch.uint8)
        result = int8_map(largest_weight, torch.ones(16))(largest_input)
    except AttributeError, RuntimeError:
        return False
    return device.type == "cpu" and bool((result == 64 * 127 * 127).all())

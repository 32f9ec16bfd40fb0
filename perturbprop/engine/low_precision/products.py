"""Matrix products in bfloat16 and in 8 bits."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.kernels import onednn
from perturbprop.engine.kernels.linear import Linear
from perturbprop.engine.kernels.onednn import UINT8_ZERO, Int8Map, Weight
from perturbprop.engine.kernels.products import product


def in_bfloat16(weights: Sequence[Weight]) -> Callable[[Tensor], Tensor]:
    """Returns the linear map of the concatenated weights, for bfloat16 input. Only other dtypes' are copied."""
    if all(weight.dtype == torch.bfloat16 for weight in weights):
        return Linear([(weight, None) for weight in weights])
    copy = torch.cat([weight.bfloat16() for weight in weights])
    if not onednn.serves(copy, torch.bfloat16):
        return Linear([(copy, None)])
    packed = onednn.packed(copy)
    return lambda x: onednn.multiply(x, packed, None)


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
    if not onednn.int8_is_exact(weight.device):
        return lambda x: product(x.float() - UINT8_ZERO, integers) * scale[:, 0]
    return onednn.int8_map(integers, scale[:, 0])

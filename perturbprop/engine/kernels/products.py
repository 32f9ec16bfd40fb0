"""Multiplies activations by a weight in the activations' own dtype, however the weight is stored.

Every bfloat16 or float16 number is also a float32 number. Float32 arithmetic therefore needs no float32 copy of a
half-precision weight, and gives the result that such a copy would.
"""

from contextlib import suppress
from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.kernels import onednn
from perturbprop.engine.kernels.onednn import Bias, Weight

# Where no kernel reads a half-precision weight as it is, about this many of its entries are widened at a time.
_CPU_TILE_ENTRIES = 2**20
_DEVICE_TILE_ENTRIES = 2**24
# Three bfloat16 numbers of 8 digits each hold all 24 binary digits of a float32 number.
_BFLOAT16_PARTS = 3


def product(x: Float[Tensor, "*batch d_in"], weight: Weight, bias: Bias = None) -> Float[Tensor, "*batch d_out"]:
    """Computes `F.linear` in the dtype of `x`, with the fastest kernel that applies. It does not support autograd."""
    if x.dtype == torch.bfloat16 and x.device.type == "cpu" and not onednn.bfloat16_is_faster():
        # Bfloat16 instructions also sum in float32, and without them this is several times as fast as emulating them.
        return product(x.float(), weight, bias).bfloat16()
    if bias is not None:
        bias = bias.to(x.dtype)
    uses_onednn = x.numel() > 0 and onednn.serves(weight, x.dtype)
    if weight.dtype == x.dtype:
        return onednn.multiply(x, weight, bias) if uses_onednn else F.linear(x, weight, bias)

    if uses_onednn:
        # oneDNN has no kernel of mixed dtypes for some narrow shapes, which it reveals only by failing.
        with suppress(RuntimeError):
            return onednn.multiply(x, weight, bias)
    if x.dtype == torch.float32 and weight.dtype == torch.bfloat16 and _accumulates_in_float32(weight.device):
        result = _product_in_parts(x, weight)
    else:
        result = _product_in_tiles(x, weight)
    return result if bias is None else result.add_(bias)


def _product_in_tiles(x: Float[Tensor, "*batch d_in"], weight: Weight) -> Float[Tensor, "*batch d_out"]:
    """Widens a few of the weight's rows at a time."""
    entries = _CPU_TILE_ENTRIES if weight.device.type == "cpu" else _DEVICE_TILE_ENTRIES
    tiles = weight.split(max(1, entries // weight.shape[1]))
    return torch.cat([F.linear(x, tile.to(x.dtype)) for tile in tiles], -1)


def _product_in_parts(x: Float[Tensor, "*batch d_in"], weight: Weight) -> Float[Tensor, "*batch d_out"]:
    """Splits the input into a sum of bfloat16 parts, which tensor cores multiply by a bfloat16 weight as it is."""
    remainder = x.reshape(-1, x.shape[-1])
    parts = [remainder.bfloat16()]
    for _ in range(_BFLOAT16_PARTS - 1):
        remainder = remainder - parts[-1]
        parts.append(remainder.bfloat16())
    # The parts share one product, so that the weight is read once.
    by_part = torch.mm(torch.cat(parts), weight.T, out_dtype=torch.float32)
    return by_part.view(len(parts), *x.shape[:-1], len(weight)).sum(0)


@cache
def _accumulates_in_float32(device: torch.device) -> bool:
    """Returns whether a device multiplies bfloat16 matrices into a float32 result, as recent CUDA devices do."""
    if device.type == "cpu":
        return False
    # This number needs more digits than two of the parts have.
    x = torch.full((16, 16), 1 + 2**-9 + 2**-20, device=device)
    identity = torch.eye(16, dtype=torch.bfloat16, device=device)
    try:
        return torch.equal(_product_in_parts(x, identity), x)
    except RuntimeError:
        return False

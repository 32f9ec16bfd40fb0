"""Elementwise functions that are faster than PyTorch's own."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

LOG2_E = math.log2(math.e)


def exp_below_max_(logits: Float[Tensor, "n token"], maximum: Float[Tensor, "n 1"]) -> Float[Tensor, "n token"]:
    """Overwrites the logits with exp(logits - maximum), and returns them."""
    # exp2 is four times as fast as exp. The floor keeps slow subnormal numbers out of later sums.
    return logits.sub_(maximum).mul_(LOG2_E).clamp_min_(-80).exp2_()


_GELU_SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi))


def gelu_tanh(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Computes GPT-2's GELU, x (1 + tanh u) / 2, where u = sqrt(2 / pi) (x + 0.044715 x^3).

    On the CPU, the equal form x sigmoid(2 u) is three times as fast as PyTorch's.
    """
    if x.requires_grad or x.device.type != "cpu":
        return F.gelu(x, approximate="tanh")
    twice_u = torch.addcmul(_GELU_SLOPE, x, x, value=0.044715 * float(_GELU_SLOPE)).mul_(x)
    return twice_u.sigmoid_().mul_(x)

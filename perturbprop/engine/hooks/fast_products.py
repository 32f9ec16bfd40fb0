"""Sends a model's own float32 products through our kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from perturbprop.engine.borrowing import BorrowedMode
from perturbprop.engine.kernels import onednn
from perturbprop.engine.kernels.linear import Linear


class FastProducts(BorrowedMode):
    """A context in which `F.linear` goes through `Linear` whenever it is called with one of these modules' weights."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        super().__init__()
        self.linears: dict[tuple[int, int], Linear] = {}
        for module in modules:
            # The types must match exactly, since a quantized or adapted layer only looks like a linear one.
            if type(module) is not torch.nn.Linear or type(module.weight) is not torch.nn.Parameter:
                continue
            if onednn.serves(module.weight, module.weight.dtype):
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

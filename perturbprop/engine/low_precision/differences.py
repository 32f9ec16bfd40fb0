"""Runs near a known one, with only the differences multiplied in bfloat16.

With y = y_known + W bf16(x - x_known), the rounding error scales with the change and not with the activations.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.fused.engine import FusedEngine
from perturbprop.engine.kernels import Linear, bfloat16_is_faster, in_bfloat16
from perturbprop.engine.low_precision.readout import LowUnembedding, NearReadout

NAME = "bfloat16 differences"


class LowPrecision:
    """An engine's weights in low precision, each copied when first needed. It ends with the call, so none is stale."""

    def __init__(self, engine: FusedEngine, forced: bool) -> None:
        self.engine, self.forced = engine, forced
        self.in_bfloat16 = cache(lambda linear: in_bfloat16([weight for weight, _ in linear.parts]))

    @classmethod
    def of(cls, engine: Engine, precision: str) -> LowPrecision | None:
        """None where the user turned it off, the engine cannot take it, or it would not pay on this machine."""
        if precision == "float32" or not isinstance(engine, FusedEngine) or engine.dtype != torch.float32:
            return None
        forced = precision == "bfloat16"
        pays = engine.device.type == "cpu" and engine.d_model >= 256 and bfloat16_is_faster()
        return cls(engine, forced) if forced or pays else None

    def fits(self, positions: int, gradients: int = 0) -> bool:
        """Whether the budget holds both ends of every linear map at these positions, with so many gradients there."""
        ends = sum(linear.d_in + linear.d_out for block in self.engine.blocks for linear in block.linears)
        return self.forced or 4 * (ends * (1 + gradients) + self.engine.d_vocab) * positions <= self.engine.budget

    @cached_property
    def unembedding(self) -> LowUnembedding:
        gain = self.engine.bridge.ln_final.original_component.weight.detach().abs()
        return LowUnembedding(self.engine.readout, gain)


class Ends(NamedTuple):
    """A linear map's input and output, or each score's gradient there."""

    x: Float[Tensor, "batch pos d_in"]
    y: Float[Tensor, "batch pos d_out"]


# Is shown each map, the rows of the known run that it was applied at, and the change of its input and its output.
Observer = Callable[[Linear, slice, Ends], None]


class Neighbourhood:
    """The runs near `known`, from its start on. Made with gradients enabled, `ends` and `output` have a graph."""

    def __init__(self, low: LowPrecision, known: Row) -> None:
        self.low, self.start, self.ends = low, known.start, dict[Linear, Ends]()

        def recorded(linear: Linear, x: Tensor) -> Tensor:
            # A view, since a gradient at it must not include other maps that read x.
            x = x.view_as(x).requires_grad_(torch.is_grad_enabled())
            self.ends[linear] = Ends(x, linear(x))
            return self.ends[linear].y

        self.output = low.engine.through(Batch.of([known], low.engine.device), {}, recorded)
        self.readout = NearReadout(low.unembedding, self.output[0].detach())

    def detach(self) -> None:
        self.ends = {linear: Ends(x.detach(), y.detach()) for linear, (x, y) in self.ends.items()}
        self.output = self.output.detach()

    def forward(self, rows: Sequence[Row], observer: Observer | None = None) -> Float[Tensor, "batch pos d_model"]:
        """The outputs of rows that have one start and length, and are in order of stage."""
        batch, first = Batch.of(rows, self.low.engine.device), rows[0].start - self.start
        places = slice(first, first + rows[0].length)

        def multiply(linear: Linear, x: Tensor) -> Tensor:
            x_known, y_known = self.ends[linear]
            change = x - x_known[:, places]
            result = self.low.in_bfloat16(linear)(change.bfloat16()).float()
            if observer is not None:
                observer(linear, places, Ends(change, result))
            return result.add_(y_known[:, places])

        return self.low.engine.through(batch, batch.patch_hooks(), multiply)

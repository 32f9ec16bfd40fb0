"""Runs variants of a known run, and multiplies only their differences from it in bfloat16.

Each linear map is computed as y = y_known + W bfloat16(x - x_known). The rounding error then scales with the change,
and not with the activations.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.fused.engine import FusedEngine
from perturbprop.engine.kernels.linear import Linear
from perturbprop.engine.kernels.onednn import bfloat16_is_faster
from perturbprop.engine.low_precision.products import in_bfloat16
from perturbprop.engine.low_precision.readout import Int8Unembedding, NearbyReadout
from perturbprop.engine.memory import FLOAT32_BYTES

# What a result records as its precision if this method was used.
NAME = "bfloat16 differences"

# In a narrower model, the products are too small a part of the work for bfloat16 to pay.
_NARROWEST_MODEL = 256


class LowPrecision:
    """Holds low-precision copies of an engine's weights, each made when it is first needed.

    Weights that are stored in bfloat16 serve as they are. The copies last only as long as the engine's session, so
    no copy can go stale.

    Args:
        engine: The engine whose weights are copied.
        forced: Whether the user asked for bfloat16, which is then used even where it is not expected to pay.
    """

    def __init__(self, engine: FusedEngine, forced: bool) -> None:
        self.engine = engine
        self.forced = forced
        self._bfloat16_maps: dict[Linear, Callable[[Tensor], Tensor]] = {}

    @classmethod
    def of(cls, engine: Engine, precision: str) -> LowPrecision | None:
        """Returns None if the user turned low precision off, the engine cannot use it, or it would not pay here."""
        if precision in ("float32", "native") or not isinstance(engine, FusedEngine):
            return None
        if precision == "bfloat16":
            return cls(engine, forced=True)
        pays_off = engine.device.type == "cpu" and engine.d_model >= _NARROWEST_MODEL and bfloat16_is_faster()
        weights = [weight for linear in engine.block_linears for weight in linear.weights]
        n_copied = sum(weight.numel() for weight in weights if weight.dtype != torch.bfloat16)
        if pays_off and n_copied * torch.bfloat16.itemsize <= engine.budget:
            return cls(engine, forced=False)
        return None

    def fits(self, positions: int, gradients: int = 0) -> bool:
        """Returns whether the memory budget holds what is recorded of the known run. If `forced`, it always does.

        Args:
            positions: At how many positions every linear map's input and output, and the distribution, are kept.
            gradients: How many scores' gradients are kept at each of those inputs and outputs.
        """
        if self.forced:
            return True
        map_floats = sum(linear.d_in + linear.d_out for linear in self.engine.block_linears)
        floats_per_position = map_floats * (1 + gradients) + self.engine.d_vocab
        return FLOAT32_BYTES * floats_per_position * positions <= self.engine.budget

    def multiply(self, linear: Linear, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        """Multiplies by a map's weights in bfloat16, without its bias, and returns float32."""
        if linear not in self._bfloat16_maps:
            self._bfloat16_maps[linear] = in_bfloat16(linear.weights)
        return self._bfloat16_maps[linear](x.bfloat16()).float()

    @cached_property
    def unembedding(self) -> Int8Unembedding:
        final_gain = self.engine.bridge.ln_final.original_component.weight.detach().float().abs()
        return Int8Unembedding(self.engine.readout, final_gain)


class InputAndOutput(NamedTuple):
    """A tensor at the input of a linear map and one at its output: their values, changes or gradients."""

    input: Float[Tensor, "batch pos d_in"]
    output: Float[Tensor, "batch pos d_out"]


# Is given each linear map, the slice of the known run's recorded positions at which it was applied, and the changes of
# its input and its output.
type Observer = Callable[[Linear, slice, InputAndOutput], None]


class Neighbourhood:
    """Records one known run in float32, and then runs variants of it as bfloat16 differences.

    If it is made while gradients are enabled, `recorded` and `output` are part of an autograd graph until `detach`.

    Args:
        low_precision: The engine's weights in low precision.
        known: The run to record, from its start on.

    Attributes:
        recorded: Each linear map's input and output in the known run.
        output: The known run's output.
        readout: Makes predictions from the variants' outputs.
    """

    def __init__(self, low_precision: LowPrecision, known: Row) -> None:
        self.low_precision = low_precision
        self.engine = low_precision.engine
        self.start = known.start
        self.recorded: dict[Linear, InputAndOutput] = {}

        def multiply_and_record(linear: Linear, x: Tensor) -> Tensor:
            # The gradient at a new view leaves out the other maps that read x.
            x = x.view_as(x).requires_grad_(torch.is_grad_enabled())
            y = linear(x)
            self.recorded[linear] = InputAndOutput(x, y)
            return y

        batch = Batch.of([known], self.engine.device)
        self.output = self.engine.forward_with(batch, {}, multiply_and_record)
        self.readout = NearbyReadout(low_precision.unembedding, self.output[0].detach())

    def detach(self) -> None:
        """Frees the autograd graph of the known run."""
        self.recorded = {linear: InputAndOutput(x.detach(), y.detach()) for linear, (x, y) in self.recorded.items()}
        self.output = self.output.detach()

    def forward(self, rows: Sequence[Row], observer: Observer | None = None) -> Float[Tensor, "batch pos d_model"]:
        """Returns the outputs of variants that share one start and one length, and are in order of stage."""
        batch = Batch.of(rows, self.engine.device)
        offset = rows[0].start - self.start
        window = slice(offset, offset + rows[0].length)

        def multiply_difference(linear: Linear, x: Tensor) -> Tensor:
            known = self.recorded[linear]
            input_change = x - known.input[:, window]
            output_change = self.low_precision.multiply(linear, input_change)
            if observer is not None:
                observer(linear, window, InputAndOutput(input_change, output_change))
            return output_change.add_(known.output[:, window])

        return self.engine.forward_with(batch, batch.patch_hooks(), multiply_difference)

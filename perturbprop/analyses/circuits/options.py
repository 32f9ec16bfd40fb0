"""The options of `find_circuit` and `faithfulness`."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from perturbprop.analyses.patching.options import IntegrationOptions, check_steps_apply
from perturbprop.options import ONE_OR_MORE, Flag, NonNegativeInt, Options

EdgeMethod = Literal["integrated", "attribution", "exact"]


class CircuitOptions(IntegrationOptions):
    """How `find_circuit` scores the edges."""

    # An exact circuit costs hundreds of exact sweeps, so where a run has both, --method is the sweep's alone.
    method: Annotated[EdgeMethod, Flag(in_run="first")] = "integrated"
    """`attribution` takes one gradient, on the clean run. `integrated` averages several between the two inputs, and
    is the more reliable. `exact` runs the model once for every edge."""

    verify: NonNegativeInt = 100
    """How many of the strongest edges are also patched exactly."""

    @model_validator(mode="after")
    def _steps_apply(self) -> Self:
        if "steps" in self.model_fields_set:
            check_steps_apply(self.method)
        return self


class FaithfulnessOptions(Options):
    """Which sets of edges `faithfulness` tests."""

    sizes: Annotated[Annotated[list[NonNegativeInt], *ONE_OR_MORE] | None, Flag("--size")] = None
    """How many of the best edges to keep. By default a list of edges is kept whole, and a circuit is tested at the
    MIB benchmark's ten shares of all edges, under both rankings, so that both `cpr` and `cmd` are known."""

"""What a metric is told about the run that it scores."""

from dataclasses import dataclass
from functools import cached_property

from perturbprop.engine.readout import Prediction
from perturbprop.inputs.pairs.pair import Pair, Side


@dataclass(frozen=True)
class ScoredRun:
    """One side of a pair, which may be patched, with the unpatched clean run's predictions to refer to."""

    pair: Pair
    side: Side
    clean: Prediction

    @cached_property
    def reference(self) -> Prediction:
        """The clean run's predictions at the compared positions."""
        return self.clean.at(self.pair.compared[:, Side.CLEAN])

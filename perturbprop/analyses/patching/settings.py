"""The table `[patching]` of a study, and the keys that it shares with other sweeps."""

from collections.abc import Sequence
from typing import Annotated

from perturbprop.analyses.patching.options import PatchOptions
from perturbprop.framework.choices import Choice, Choices
from perturbprop.framework.settings import AnalysisSettings, Rates, StudySettings
from perturbprop.metrics.table import PATCHING_METRICS
from perturbprop.options import NO_FLAG, Flag, PositiveInt

_METRIC_FLAG = Flag("--metric", choices=lambda: list(PATCHING_METRICS), in_run="every")


class SweepSettings(AnalysisSettings):
    """Which conditions are patched, on how many samples, and by which metrics."""

    scope = frozenset({"passages", "perturbations", "rates", "metrics"})

    passages: Annotated[PositiveInt | None, Flag("--patch-passages", in_run="every")] = None
    """Patch, and find circuits, on only the first so many samples."""

    perturbations: Annotated[Choices | None, NO_FLAG] = None
    """Patch these perturbations, in place of the study's."""

    rates: Annotated[Rates | None, NO_FLAG] = None
    """Patch at these rates, in place of the study's."""

    metrics: Annotated[Choices | None, _METRIC_FLAG] = None
    """What sweeps and circuits are scored by. By default the KL, or for a task the answer's log-probability."""

    broken: Annotated[bool, Flag(in_run="every")] = False
    """Patch only the questions that the perturbation broke."""

    def metrics_in(self, study: StudySettings) -> Sequence[Choice]:
        """Returns the metrics that were given, or else the study's default."""
        return self.metrics or ["kl" if study.task is None else "answer_logprob"]


class PatchingSettings(SweepSettings, PatchOptions):
    """A sweep's scope in a study, beside the options of `patch`."""

    table = "patching"

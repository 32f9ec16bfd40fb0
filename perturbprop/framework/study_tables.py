"""`StudyTables`: every table of a study, with the results and conclusions that its analyses make of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.errors import InputError
from perturbprop.framework.analysis import Analysis
from perturbprop.results.base import Result, Tables


@dataclass(frozen=True, eq=False, repr=False)
class StudyTables(Tables):
    """A study's tables. Each analysis adds its results as attributes, such as `behavior` and `patching`.

    Attributes:
        frames: The tables by name.
        info: How they were computed.
        manifest: The folder's manifest.
        missing: The planned shards that are not there.
        analyses: The analyses that can read the tables, in the order of the report.
    """

    manifest: Mapping[str, Any]
    missing: pd.DataFrame
    analyses: Sequence[Analysis]

    def __getattr__(self, name: str) -> Any:
        # While the object is being copied or unpickled, it has no attributes yet.
        for analysis in vars(self).get("analyses", ()):
            if name in analysis.results:
                vars(self)[name] = analysis.results[name](self)
                return vars(self)[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for analysis in self.analyses for name in analysis.results)]

    @property
    def present(self) -> list[Analysis]:
        """The analyses that have anything to report."""
        return [analysis for analysis in self.analyses if analysis.is_in(self)]

    @cached_property
    def conclusions(self) -> dict[str, pd.DataFrame]:
        """Every table of conclusions that this study has the data for."""
        tables: dict[str, pd.DataFrame] = {}
        for analysis in self.present:
            tables |= analysis.conclusions(self)
        return {name: table for name, table in tables.items() if not table.empty}

    def recorded_options(self, table: str) -> Mapping[str, Any]:
        """Returns the options under which an analysis was computed, such as those of `patching`."""
        return self.manifest["settings"].get(table, {})

    @property
    def complete(self) -> bool:
        """Whether everything that any run asked for is there."""
        return self.missing.empty

    @property
    def failures(self) -> dict[str, str]:
        """Why each model that failed did so."""
        return self.manifest["failures"]

    def describe_missing(self) -> str:
        """Returns a clause that counts the missing shards by model and analysis."""
        counts = self.missing.groupby(["model", "analysis"]).size()
        parts = [f"{count} {analysis} of {model}" for (model, analysis), count in counts.items()]
        return f"{len(self.missing)} shards are missing ({', '.join(parts)})"

    def describe_exclusions(self) -> str:
        """Returns a clause that counts the excluded pairs by their reason."""
        counts = self.frames["excluded"]["reason"].value_counts()
        parts = [f"{count}: {reason}" for reason, count in counts.items()]
        return f"{counts.sum()} pairs excluded ({'; '.join(parts)})"

    @cached_property
    def _main_result(self) -> Result | None:
        """The result that stands for the study: one that an analysis offers as such, or else the first table's."""
        for analysis in self.present:
            if (result := analysis.main_result(self)) is not None:
                return result
        stored = (name for analysis in self.present for name in analysis.results if self.has(name))
        return getattr(self, next(stored, ""), None)

    def _checked_main_result(self) -> Result:
        if self._main_result is None:
            raise InputError("This study has no results yet: run it again, or see .frames for the tables that it has.")
        return self._main_result

    def to_frame(self) -> pd.DataFrame:
        return self._checked_main_result().to_frame()

    def summary(self) -> pd.DataFrame:
        return self._checked_main_result().summary()

    def plot(self) -> Figure:
        return self._checked_main_result().plot()

    def highlights(self) -> pd.DataFrame:
        if self._main_result is None:
            return pd.DataFrame({"table": list(self.frames), "rows": [len(frame) for frame in self.frames.values()]})
        return self._main_result.highlights()

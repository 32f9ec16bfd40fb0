"""Reduces every level's metrics to one form: a number for each passage that grows with the disruption.

The conclusions across levels and models are all drawn from these rows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.analyses.levels.options import Level
from perturbprop.errors import InputError
from perturbprop.metrics.table import BEHAVIOR
from perturbprop.results.base import Table, Tables
from perturbprop.results.conditions import CONDITION, condition_keys
from perturbprop.results.figures import curves
from perturbprop.results.frames import grouped, pivot_cells, rows_where, stacked
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import computed_once, describe

BEHAVIOR_METRICS = [metric.column for metric in BEHAVIOR]
# This key of `info` says that one sample number means different passages in different conditions.
UNPAIRED = "texts differ"


class _LevelTable(NamedTuple):
    level: Level
    observation: str  # the column that tells its observations apart
    metrics: list[str]  # the measures of disruption that are made from it


LEVEL_TABLES = frozendict(
    behavior=_LevelTable("behavior", "sample", BEHAVIOR_METRICS),
    geometry=_LevelTable("geometry", "sample", ["cka_drop"]),
    dimension=_LevelTable("geometry", "group", ["dimension_shift"]),
    attention=_LevelTable("attention", "sample", ["entropy_shift"]),
)


def check_paired(info: Mapping[str, object], conclusion: str) -> None:
    """Refuses to compare conditions passage by passage if they were made from different texts."""
    if info.get(UNPAIRED):
        raise InputError(
            f"{conclusion} compares conditions passage by passage, and these were made from different texts: "
            "perturb the same texts in each, or read their means in .summary()."
        )


def disruption_rows(levels: Tables) -> pd.DataFrame:
    """Returns one row for each condition, metric and observation, which is a passage or a group of them."""
    parts = []
    keys = CONDITION
    for table, (level, observation, _) in LEVEL_TABLES.items():
        if not levels.has(table):
            continue
        rows = levels.frames[table]
        keys = condition_keys(rows, levels.info)
        by = [*(rows[key] for key in (*keys, "arm")), rows[observation].rename("observation")]
        for metric, values in _measures(table, rows):
            # The mean is over the layers or heads, and in a study over the seeds.
            means = values.groupby(by, dropna=False, sort=False).mean().dropna()
            parts.append(means.reset_index(name="value").assign(level=level, metric=metric))
    columns = [*keys, "arm", "level", "metric", "observation", "value"]
    return stacked(parts)[columns] if parts else pd.DataFrame(columns=columns)


def _measures(table: str, rows: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    match table:
        case "behavior":
            # A stored study may be older than a metric.
            yield from ((metric, rows[metric]) for metric in BEHAVIOR_METRICS if metric in rows)
        case "geometry":
            yield "cka_drop", 1 - rows["cka"]
        case "dimension":
            yield "dimension_shift", rows["id_delta"].abs()
        case "attention":
            yield "entropy_shift", rows["entropy_delta"].abs()


class Disruption(Table):
    """One row per condition, metric and observation. All are changes from a model's own clean run."""

    @property
    def keys_within_model(self) -> list[str]:
        """The columns that tell one model's conditions apart."""
        return [key for key in self.condition_keys if key != "model"]

    @computed_once
    def summary(self) -> pd.DataFrame:
        """Returns each metric's mean under each condition."""
        parts = []
        for labels, rows in grouped(self.frame, ["model", "level", "metric"]):
            conditions, values = pivot_cells(rows, self.keys_within_model, "value", "observation")
            parts.append(conditions.assign(**labels, **describe(values, range_of(labels["metric"]))))
        return stacked(parts)

    def highlights(self) -> pd.DataFrame:
        return self.summary().drop(columns="level", errors="ignore")  # the metric's name says that

    def plot(self) -> Figure:
        """Draws each metric against the rate or the edits."""
        return curves.dose_response(self.summary())


@dataclass(frozen=True, eq=False, repr=False)
class DisruptionWithLevels(Disruption):
    """A conclusion that also reads the levels' own tables, which a selection must narrow too."""

    frames: Mapping[str, pd.DataFrame]

    def select(self, **wanted: object) -> Self:
        """Returns the conclusions from only some conditions, levels, metrics or observations.

        Args:
            **wanted: For each column, a value or a list of values.
        """
        if "value" in wanted:
            raise InputError("A conclusion from rows chosen by their value would mislead: filter .to_frame() instead.")
        selected = super().select(**wanted)
        of_conditions = {key: wanted[key] for key in (*CONDITION, "seed", "arm") if key in wanted}
        of_metrics: dict[str, object] = {key: wanted[key] for key in ("level", "metric") if key in wanted}
        frames = {}
        for table, (level, observation, metrics) in LEVEL_TABLES.items():
            kept_metrics = set(rows_where(pd.DataFrame({"level": level, "metric": metrics}), of_metrics)["metric"])
            if table in self.frames and kept_metrics:
                rows = rows_where(self.frames[table], of_conditions)
                if "observation" in wanted:
                    rows = rows_where(rows, {observation: wanted["observation"]})
                frames[table] = rows.drop(columns=list(set(metrics) - kept_metrics), errors="ignore")
        return replace(selected, frames=frames)

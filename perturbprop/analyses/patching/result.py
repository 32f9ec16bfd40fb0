"""`Patching`: the rows of a sweep, with each cell's recovery."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.analyses.patching import figures
from perturbprop.analyses.patching.recovery import Recoveries, effect_range, signed_changes
from perturbprop.errors import InputError, check_choice
from perturbprop.maths.correlation import spearman
from perturbprop.results.base import Table
from perturbprop.results.frames import Labels, grouped, largest_first, stacked
from perturbprop.results.summaries import computed_once, significance

_CELL_KEYS = ["component", "layer", "head", "neuron", "position", "mark"]


class Patching(Table):
    """One row per sample, cell and metric. `exact` says whether `patched` was run or estimated."""

    @property
    def cell_keys(self) -> list[str]:
        """The columns that tell this sweep's cells apart."""
        return [name for name in _CELL_KEYS if name in self.frame]

    @property
    def direction(self) -> str:
        return self.frame["direction"].iloc[0]

    @property
    def usual_value(self) -> Literal["recovery", "change"]:
        """The column of the summary that figures show."""
        return "change" if self.info.get("ablation") else "recovery"

    def _sweeps(self, rows: pd.DataFrame) -> Iterator[tuple[Labels, pd.DataFrame]]:
        return grouped(rows, [*self.condition_keys, "metric"])

    @computed_once
    def summary(self) -> pd.DataFrame:
        """Returns each cell's recovery, a ratio of means. Where the gap is no divisor, `reason` says why.

        `effect` is the same in the metric's units: how far the patch moves the metric towards the other run.
        `effect_formula` says which difference that is. An ablation also has `change`, the ablated value less the
        unablated one. A sweep by position has the clean `token`, where all pairs have the same one.
        """
        parts = [self._summarize(labels, rows) for labels, rows in self._sweeps(self.frame)]
        return stacked(parts, [*self.condition_keys, *self.cell_keys, "metric"])

    def _summarize(self, labels: Labels, rows: pd.DataFrame) -> pd.DataFrame:
        recoveries = Recoveries(rows, self.cell_keys)
        tests = significance(recoveries.effects, effect_range(recoveries.metric, recoveries.direction))
        summary = recoveries.cells.assign(**labels, **recoveries.columns(), exact=recoveries.exact)
        if "token" in rows:
            tokens = rows.groupby(self.cell_keys, dropna=False)["token"]
            summary["token"] = tokens.first().where(tokens.nunique() == 1).to_numpy()
        if ablation := self.info.get("ablation"):
            summary = _with_changes(summary, ablation)
        summary = summary.assign(**tests)

        # Marks keep the order that they were given in, which is usually the text's.
        marks = rows["mark"].unique() if "mark" in rows else ()
        place_of_mark = {mark: index for index, mark in enumerate(marks)}
        return summary.sort_values(
            self.cell_keys, key=lambda key: key.map(place_of_mark) if key.name == "mark" else key
        )

    def highlights(self) -> pd.DataFrame:
        rows = largest_first(self.summary(), "effect")
        labels = [key for key in (*self.condition_keys, *self.cell_keys, "token", "metric", "ablation") if key in rows]
        if "ablation" in rows:
            measures = ["change", "change_low", "change_high"]
        elif rows["recovery"].notna().all():
            measures = ["recovery", "ci_low", "ci_high", "effect", "reason"]
        else:
            measures = [
                "recovery",
                "ci_low",
                "ci_high",
                "effect",
                "effect_low",
                "effect_high",
                "effect_formula",
                "reason",
            ]
        rows = largest_first(rows, self.usual_value)
        return rows[[*labels, *measures, "exact", "q_value", "n"]].dropna(axis=1, how="all")

    def agreement(self) -> pd.DataFrame:
        """Returns, after screening, how the mean estimates compare with the exact effects, on top and random cells."""
        if "screened" not in self.frame:
            raise InputError("Only a screened sweep has both estimates and exact values: use method='screened'.")
        records = []
        for labels, rows in self._sweeps(self.frame[self.frame["exact"]]):
            both = rows.assign(measured=signed_changes(rows), estimated=signed_changes(rows, "estimate"))
            by_cell = both.groupby(["screened", *self.cell_keys], dropna=False)
            means = by_cell[["measured", "estimated"]].mean().reset_index()
            for which, cells in [("all", means), *means.groupby("screened")]:
                records.append({**labels, "cells": which, **_agreement_of(cells)})
        return pd.DataFrame(records)

    def plot(
        self, value: Literal["recovery", "effect", "change"] | None = None, against: Patching | None = None
    ) -> Figure:
        """Draws each cell.

        Args:
            value: By default `recovery`, or `change` for an ablation. A sweep that has no recovery shows its `effect`,
                and says why.
            against: A sweep of total effects, to draw these direct ones (`receivers="logits"`) against.
        """
        if against is not None:
            return figures.direct_against_total(self._beside(against))
        summary = self.summary()
        value = self.usual_value if value is None else value
        check_choice("value", value, [name for name in ("recovery", "effect", "change") if name in summary])
        return figures.of_sweep(summary, value, {**self.info, "direction": self.direction})

    def _beside(self, total: object) -> pd.DataFrame:
        """Returns the summary with another sweep's columns beside its own, under names that end in `_total`."""
        if isinstance(total, Patching):
            keys = [*self.condition_keys, *self.cell_keys, "metric"]
            both = self.summary().merge(total.summary(), on=keys, suffixes=("", "_total"))
            if not both.empty:
                return both
        raise InputError("against= must be a sweep of the same pairs, cells and metric, without receivers.")


def _with_changes(summary: pd.DataFrame, ablation: str) -> pd.DataFrame:
    """Adds the ablated value less the unablated one, which is the effect or its opposite, before the recovery."""
    sign = 1 if summary["effect_formula"].iloc[0].startswith("patched") else -1
    low, high = np.sort([sign * summary["effect_low"], sign * summary["effect_high"]], axis=0)
    added = {"ablation": ablation, "change": sign * summary["effect"], "change_low": low, "change_high": high}
    for name, values in added.items():
        summary.insert(summary.columns.get_loc("recovery"), name, values)
    return summary


def _agreement_of(cells: pd.DataFrame) -> dict[str, float]:
    measured = cells["measured"].to_numpy()
    estimated = cells["estimated"].to_numpy()
    return {
        "count": len(cells),
        "spearman": float(spearman(measured, estimated)),
        "largest_error": np.abs(measured - estimated).max(),
        "smallest_effect": np.abs(measured).min(),
        "largest_effect": np.abs(measured).max(),
    }

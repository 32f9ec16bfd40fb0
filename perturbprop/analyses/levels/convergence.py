"""`Convergence`: whether the metrics agree on which of two conditions is the more disruptive."""

from itertools import combinations

import numpy as np
import pandas as pd
from jaxtyping import Int
from plotly.graph_objects import Figure

from perturbprop.analyses.levels.disruption import Disruption
from perturbprop.errors import InputError
from perturbprop.results.figures.heatmaps import grids
from perturbprop.results.figures.labels import titled
from perturbprop.results.figures.layout import facets
from perturbprop.results.frames import grouped, pivot_cells, stacked
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import computed_once, describe


class Convergence(Disruption):
    """For any two conditions, which one each metric finds more disruptive."""

    @computed_once
    def summary(self) -> pd.DataFrame:
        """Returns paired differences, first minus second. `verdict` is `first`, `second` or `unclear`."""
        parts = []
        for labels, rows in grouped(self.frame, ["model", "level", "metric"]):
            conditions, values = pivot_cells(rows, self.keys_within_model, "value", "observation")
            if len(conditions) < 2:
                continue
            first, second = np.array(list(combinations(range(len(conditions)), 2))).T
            differences = values[:, first] - values[:, second]
            within = range_of(labels["metric"]).of_differences
            described = describe(differences, within)
            columns = {
                "model": labels["model"],
                **_condition_columns("first", conditions, first),
                **_condition_columns("second", conditions, second),
                **labels,
                **described,
                "p_value": within.p_values(differences),
                "verdict": np.select(
                    [described["ci_low"] > 0, described["ci_high"] < 0], ["first", "second"], "unclear"
                ),
            }
            parts.append(pd.DataFrame(columns))
        if not parts:
            raise InputError("Convergence compares conditions, and there is only one: add a perturbation or a rate.")
        return stacked(parts)

    def highlights(self) -> pd.DataFrame:
        return super().highlights().drop(columns="median")

    def misleading(self) -> pd.DataFrame:
        """Returns the cases where one metric alone would mislead: it is clear, and most metrics say the opposite."""
        summary = self.summary()
        comparison = [summary[name] for name in summary if name.startswith(("model", "first", "second"))]

        def votes_for(verdict: str) -> pd.Series:
            return (summary["verdict"] == verdict).groupby(comparison, dropna=False).transform("sum")

        against = np.where(summary["verdict"] == "first", votes_for("second"), votes_for("first"))
        n_metrics = summary["verdict"].groupby(comparison, dropna=False).transform("size")
        is_outvoted = (summary["verdict"] != "unclear") & (against > n_metrics / 2)
        return summary.assign(against=against, of=n_metrics)[is_outvoted].reset_index(drop=True)

    def rank_agreement(self) -> pd.DataFrame:
        """Returns Spearman's correlation between each two metrics, over the conditions' means."""
        parts = []
        for labels, rows in grouped(self.frame, ["model"]):
            means = rows.groupby(["metric", *self.keys_within_model], dropna=False, sort=False)["value"].mean()
            by_condition = means.unstack("metric", sort=False)
            correlations = by_condition.corr("spearman").rename_axis(index="metric", columns="other")
            tidy = correlations.stack().reset_index(name="spearman")
            parts.append(tidy.assign(**labels, conditions=len(by_condition)))
        return stacked(parts)

    def plot(self) -> Figure:
        """Draws the rank agreement as a heatmap of metrics by metrics."""
        subtitle, frames = facets(self.rank_agreement(), ["model"])
        return grids(
            frames,
            value="spearman",
            heading=titled("Agreement between measures", subtitle),
            label="Spearman over conditions",
            signed=True,
            across=dict.fromkeys(frames, "other"),
            down="metric",
        )


def _condition_columns(which: str, conditions: pd.DataFrame, rows: Int[np.ndarray, " row"]) -> dict[str, np.ndarray]:
    """Returns some conditions' labels under names such as `first` for the perturbation, and `first_rate`."""
    return {
        which if column == "perturbation" else f"{which}_{column}": conditions[column].to_numpy()[rows]
        for column in conditions
    }

"""`AcrossModels`: what holds from one model to another."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, cycle

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.analyses.levels.disruption import LEVEL_TABLES, DisruptionWithLevels
from perturbprop.errors import InputError, check_choice
from perturbprop.maths.correlation import spearman
from perturbprop.results.conditions import AMOUNT, as_asked, middle_rate, without_searches
from perturbprop.results.figures.curves import Line, draw_curve, topic_of
from perturbprop.results.figures.labels import plain, title_of, titled
from perturbprop.results.figures.layout import facets, name_axes, panels, share_y_axis
from perturbprop.results.figures.style import OTHER_COLOURS, in_usual_order
from perturbprop.results.frames import grouped, pivot_cells, rows_where, stacked
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import computed_once, describe

_TABLE_OF_METRIC = frozendict(cka="geometry", cosine="geometry", id_delta="dimension")
_ORDER_HOLDS_FROM = 0.8  # Spearman's correlation


@dataclass(frozen=True, eq=False, repr=False)
class AcrossModels(DisruptionWithLevels):
    """Changes from each model's own baseline, side by side. `architectures` has each model's."""

    architectures: Mapping[str, str]

    @computed_once
    def by_depth(self) -> pd.DataFrame:
        """Returns CKA, the cosine and the change in dimension on relative depth, which is (layer + 1) / layers."""
        parts = []
        for metric, table in _TABLE_OF_METRIC.items():
            if table not in self.frames or self.frames[table].empty:
                continue
            for condition, rows in grouped(self.frames[table], self.condition_keys):
                layers, values = pivot_cells(rows, ["layer"], metric, LEVEL_TABLES[table].observation)
                depth = (layers["layer"] + 1) / len(layers)
                described = describe(values, range_of(metric))
                parts.append(layers.assign(**condition, depth=depth, metric=metric, **described))
        return stacked(parts)

    def consistency(self) -> pd.DataFrame:
        """Returns whether each metric puts the perturbations in the same order in different models.

        `scale` is the lowest Spearman correlation between two models of one architecture, and `family` between
        two of different ones. An order holds at 0.8 or more.
        """
        records = []
        for labels, rows in grouped(as_asked(without_searches(self.frame)), [*AMOUNT, "metric"]):
            means = rows.pivot_table("value", index="perturbation", columns="model").dropna()
            if min(means.shape) < 2:
                continue
            lowest = self._lowest_correlations(means)
            record = labels | lowest
            for across, correlation in lowest.items():
                record[f"holds_across_{across}"] = None if np.isnan(correlation) else correlation >= _ORDER_HOLDS_FROM
            record["most_disruptive"] = ", ".join(sorted(set(means.idxmax())))
            record["least_disruptive"] = ", ".join(sorted(set(means.idxmin())))
            records.append(record)
        return pd.DataFrame(records)

    def _lowest_correlations(self, means: pd.DataFrame) -> dict[str, float]:
        correlations: dict[str, list[float]] = {"scale": [], "family": []}
        for first, second in combinations(means, 2):
            are_alike = self.architectures.get(first, first) == self.architectures.get(second, second)
            correlation = float(spearman(means[first].to_numpy(), means[second].to_numpy()))
            correlations["scale" if are_alike else "family"].append(correlation)
        return {across: min(values, default=np.nan) for across, values in correlations.items()}

    def plot(self, metric: str | None = None, rate: float | None = None) -> Figure:
        """Draws a panel for each perturbation, with the models on relative depth.

        Args:
            metric: `cka`, `cosine` or `id_delta`. By default the first of these that the texts are long enough for.
            rate: By default the middle one.
        """
        rows = self.by_depth()
        if rows.empty or rows["mean"].isna().all():
            return super().plot()
        rows = rows.dropna(subset="mean")
        metric = rows["metric"].iloc[0] if metric is None else metric
        check_choice("metric", metric, list(rows["metric"].unique()))
        rates = rows["rate"].dropna().unique().tolist()
        if rate is None:
            rate = middle_rate(rows)
        elif rate not in rates:
            raise InputError(f"There is no rate {rate!r}: choose from {rates}.")
        return _draw_by_depth(rows_where(rows, {"metric": metric, "rate": [rate, np.nan]}))


def _draw_by_depth(summary: pd.DataFrame) -> Figure:
    subtitle, frames = facets(in_usual_order(summary), ["perturbation", "rate"])
    colours = dict(zip(summary["model"].unique(), cycle(OTHER_COLOURS)))
    y_title = title_of(summary["metric"].iloc[0])
    figure, places = panels(list(frames), titled(f"{topic_of(summary)}, by depth", subtitle))
    for frame, place in zip(frames.values(), places, strict=True):
        for model, rows in frame.groupby("model", sort=False):
            draw_curve(figure, place, rows["depth"], rows, Line(plain(model), colours[model]))
        name_axes(figure, place, "Relative depth (1 = last layer)", y_title if place["col"] == 1 else "")
    return share_y_axis(figure)

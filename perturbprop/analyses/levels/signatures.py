"""`Signatures`: each perturbation's profile over all metrics."""

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.analyses.levels.disruption import BEHAVIOR_METRICS, LEVEL_TABLES, DisruptionWithLevels, check_paired
from perturbprop.analyses.levels.separability import separability
from perturbprop.results.conditions import AMOUNT, as_asked, without_searches
from perturbprop.results.figures.heatmaps import grids
from perturbprop.results.figures.labels import titled
from perturbprop.results.figures.layout import facets
from perturbprop.results.figures.style import in_usual_order


class Signatures(DisruptionWithLevels):
    """Each perturbation's profile over all metrics."""

    def summary(self) -> pd.DataFrame:
        """Returns each metric's mean, and as `relative` its share of the largest at that rate or number of edits."""
        summary = super().summary()
        asked = as_asked(summary)
        peers = [asked[key] for key in ("model", *AMOUNT, "metric")]
        largest = summary["mean"].abs().groupby(peers, dropna=False).transform("max")
        return summary.assign(relative=summary["mean"] / largest)

    def plot(self) -> Figure:
        """Draws a heatmap of metrics by perturbations."""
        summary = self.summary()
        subtitle, frames = facets(in_usual_order(summary), ["model", "rate"])
        return grids(
            frames,
            value="relative",
            heading=titled("Each perturbation's signature", subtitle),
            label="Share of the largest effect",
            signed=bool((summary["relative"] < 0).any()),
            across=dict.fromkeys(frames, "perturbation"),
            down="metric",
        )

    def separability(self) -> pd.DataFrame:
        """Returns how often a passage's perturbation is recognised, when its group of 8 is held out.

        The features are the behavior metrics, then also CKA and the mean entropy delta of each layer. `gain` is the
        paired difference between the two. `p_value` tests a share against `chance`, and the gain against zero.
        It needs two perturbations at one rate or number of edits, and 16 passages.
        """
        check_paired(self.info, "Separability")
        frames = {
            table: without_searches(rows) for table, rows in self.frames.items() if table in LEVEL_TABLES and len(rows)
        }
        return separability(frames, BEHAVIOR_METRICS)

"""`WordRecovery`: how far a model has rebuilt edited words, by layer."""

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.maths import stats
from perturbprop.maths.ranges import Range
from perturbprop.results.base import Table
from perturbprop.results.conditions import AMOUNT, as_asked
from perturbprop.results.figures.curves import condition_lines, draw_curve
from perturbprop.results.figures.layout import model_panels, name_axes, share_y_axis
from perturbprop.results.frames import grouped, stacked
from perturbprop.results.summaries import computed_once

_TITLE = "Word recovery (1 = the clean word)"
_RANGE = Range(high=1)  # a word can be farther from the clean one than its control is, but not nearer than 0


class WordRecovery(Table):
    """One row per edited word and layer, with its `distance` from the clean word and the `control_distance`."""

    @computed_once
    def summary(self) -> pd.DataFrame:
        """Returns each layer's recovery, 1 - mean distance / mean control distance, over the `words` of `n` pairs."""
        parts = []
        for condition, rows in grouped(self.frame, self.condition_keys):
            means = rows.groupby("layer")[["distance", "control_distance", "added_tokens"]].mean().reset_index()
            recovery = 1 - means["distance"] / means["control_distance"]
            # The words of one pair are not independent, so the interval takes each pair's sums as one observation.
            sums = rows.groupby(["sample", "layer"])[["distance", "control_distance"]].sum().unstack()
            least_ratio, most_ratio = stats.ratio_interval(
                sums["distance"].to_numpy(), sums["control_distance"].to_numpy()
            )
            low, high = _RANGE.clipped((1 - most_ratio, 1 - least_ratio), recovery.to_numpy())
            counts = {"words": len(rows) // len(means), "n": len(sums)}
            parts.append(means.assign(**condition, recovery=recovery, ci_low=low, ci_high=high, **counts))
        return stacked(parts, [*self.condition_keys, "layer", "recovery", "ci_low", "ci_high"])

    def plot(self) -> Figure:
        """Draws recovery by layer, with a panel for each model and a line for each condition."""
        figure, models = model_panels(as_asked(self.summary()), _TITLE)
        for summary, place in models:
            for line, rows in condition_lines(summary, [*AMOUNT, "seed"]):
                draw_curve(figure, place, rows["layer"], rows, line, value="recovery")
            name_axes(figure, place, "Layer", _TITLE if place["col"] == 1 else "")
        return share_y_axis(figure).update_yaxes(rangemode="tozero")

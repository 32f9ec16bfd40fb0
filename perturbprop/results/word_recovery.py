"""How far a model has rebuilt edited words, by layer."""

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.maths import stats
from perturbprop.maths.ranges import Range
from perturbprop.results.figures import tasks
from perturbprop.results.table import Table, split, stacked


class WordRecovery(Table):
    """One row per edited word and layer, with its `distance` from the clean word and the `control_distance`."""

    def summary(self) -> pd.DataFrame:
        """Each layer's recovery, 1 - mean distance / mean control distance, over the `words` of `n` pairs."""
        parts = []
        for condition, rows in split(self.frame, self.condition_keys):
            # The words of one pair are not independent, so the interval takes each pair's sums as one observation.
            sums = rows.groupby(["sample", "layer"])[["distance", "control_distance"]].sum().unstack()
            low, high = stats.ratio_interval(sums["distance"].to_numpy(), sums["control_distance"].to_numpy())
            means = rows.groupby("layer")[["distance", "control_distance", "added_tokens"]].mean().reset_index()
            recovery = 1 - means["distance"] / means["control_distance"]
            low, high = Range(high=1).clipped((1 - high, 1 - low), recovery.to_numpy())
            found = {"recovery": recovery, "ci_low": low, "ci_high": high}
            parts.append(means.assign(**condition, **found, words=len(rows) // len(means), n=len(sums)))
        return stacked(parts, [*self.condition_keys, "layer", "recovery", "ci_low", "ci_high"])

    def plot(self) -> Figure:
        """Recovery by layer, with one line for each condition."""
        return tasks.word_recovery(self.summary())

"""`CausalTest`: the top heads' recovery against that of random sets."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.analyses.causal_test import figures
from perturbprop.analyses.patching.recovery import Recoveries
from perturbprop.maths import stats
from perturbprop.results.base import Table
from perturbprop.results.frames import grouped, stacked
from perturbprop.results.summaries import computed_once

_DRAWS_PER_TAIL = 40  # each tail of a 95% band holds one draw in so many


class CausalTest(Table):
    """One row per sample, set and size. `draw` 0 is the top heads; later draws are the layer-matched sets."""

    @computed_once
    def summary(self) -> pd.DataFrame:
        """Returns the curve, the central 95% of the random sets, and two-sided p-values at each k and for the curve."""
        keys = [*self.condition_keys, "metric"]
        return stacked([_summarize(rows).assign(**labels) for labels, rows in grouped(self.frame, keys)], keys)

    def highlights(self) -> pd.DataFrame:
        summary = self.summary()
        if summary["recovery"].notna().any():
            measures = ["recovery", "ci_low", "ci_high", "null_mean", "null_low", "null_high"]
        else:
            measures = ["effect", "effect_low", "effect_high", "null_effect", "null_effect_low", "null_effect_high"]
        return summary[[*self.condition_keys, "metric", "k", *measures, "p_value", "curve_p_value", "n", "reason"]]

    @property
    def p_value(self) -> float:
        """The p-value of the whole curve, for the first metric."""
        return float(self.summary()["curve_p_value"].iloc[0])

    def plot(self) -> Figure:
        """Draws the curve inside the band of the random sets."""
        return figures.curve_in_band(self.summary(), self.info.get("score", "given"))


def _summarize(rows: pd.DataFrame) -> pd.DataFrame:
    top = Recoveries(rows[rows["draw"] == 0], ["k"])
    null_effects = Recoveries(rows[rows["draw"] > 0], ["draw", "k"]).effect.reshape(-1, len(top.cells))
    low, high = _central_band(null_effects / top.divisor)
    effect_low, effect_high = _central_band(null_effects)
    # The whole curve is judged by its sum over the sizes.
    (curve_p_value,) = _p_values(top.effect.sum(keepdims=True), null_effects.sum(1, keepdims=True))
    summary = top.cells.assign(
        **top.columns(),
        null_mean=null_effects.mean(0) / top.divisor,
        null_low=low,
        null_high=high,
        null_effect=null_effects.mean(0),
        null_effect_low=effect_low,
        null_effect_high=effect_high,
        p_value=_p_values(top.effect, null_effects),
        curve_p_value=curve_p_value,
    )
    if np.isnan(low).all():
        summary["reason"] = np.where(
            top.reason == "", f"a 95% band needs n_random of {_DRAWS_PER_TAIL - 1}", top.reason
        )
    return summary


def _p_values(observed: Float[np.ndarray, " k"], null: Float[np.ndarray, "draw k"]) -> Float[np.ndarray, " k"]:
    """Returns twice the smaller tail, counting the observed value among the draws."""
    in_smaller_tail = np.minimum((null >= observed).sum(0), (null <= observed).sum(0))
    p_values = np.minimum(1, 2 * (in_smaller_tail + 1) / (len(null) + 1))
    return np.where(np.isnan(observed), np.nan, p_values)


def _central_band(null: Float[np.ndarray, "draw k"]) -> stats.Interval:
    """Returns the band outside which `_p_values` gives 0.05 or less. With too few draws there is none."""
    rank = (len(null) + 1) // _DRAWS_PER_TAIL
    if rank == 0:
        missing = np.full(null.shape[1], np.nan)
        return missing, missing
    ordered = np.sort(null, axis=0)
    return ordered[rank - 1], ordered[-rank]

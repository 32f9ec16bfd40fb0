"""Recovery: a patch's mean effect over the mean gap between the clean and the perturbed run, where that is sound."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from perturbprop.maths import stats
from perturbprop.metrics.table import METRICS
from perturbprop.results.ranges import effect_range, recovery_range
from perturbprop.results.table import spread

UNBOUNDED = "no interval: too few pairs for how much their gaps vary"
_UNMOVED = "no interval: the patch changed no pair's tokens"
_TOO_SMALL = "the clean-to-perturbed gap is near the engine's error"
_MIXED = "the clean-to-perturbed gaps differ in sign, and their mean is not distinguishable from zero"
_MOST_TIMES_THE_GAP = 10
_DWARFED = f"the gap is unclear, and one patch moves the metric over {_MOST_TIMES_THE_GAP} times as far"
_APART = "the pairs that have this cell lack the others' gap"


def effects(rows: pd.DataFrame, column: str = "patched") -> pd.Series:
    """How far each patch moved the metric from the run that it entered, towards the other run's side of zero."""
    into_perturbed = rows["direction"] == "clean_to_perturbed"
    return (rows["perturbed"] - rows[column]).where(into_perturbed, rows[column] - rows["clean"])


def undividable(
    gaps: Float[np.ndarray, "pair cell"], noise: float, largest_effect: float = 0
) -> Shaped[np.ndarray, " cell"]:
    """Why each column's mean gap cannot be divided by, or "" if it can.

    Args:
        gaps: The perturbed run's value less the clean run's.
        noise: The engine's error.
        largest_effect: The size of the largest mean effect that would be divided.
    """
    with stats.quiet():
        size = np.abs(np.nanmean(gaps, 0))
    too_small = ~(size > noise)
    unclear = ~(stats.t_test(gaps) < 0.05)
    # Gaps of one sign, as the KL's always are, have a mean of that sign however skewed they are.
    mixed = unclear & (gaps < -noise).any(0) & (gaps > noise).any(0)
    # Changes of mixed sign can also cancel inside one pair, as over the tokens of a long answer.
    dwarfed = unclear & (largest_effect > _MOST_TIMES_THE_GAP * size)
    reasons = np.array(["", _TOO_SMALL, _MIXED, _DWARFED], dtype=object)
    return reasons[np.select([too_small, mixed, dwarfed], [1, 2, 3], 0)]


class Ratios:
    """One sweep's effects and clean-to-perturbed gaps by sample and cell, and the ratio of their means.

    `whole_reason` says why no cell has a recovery, if none has, and `reason` says it for each cell.
    """

    def __init__(self, rows: pd.DataFrame, cells: Sequence[str]) -> None:
        rows = rows.assign(effect=effects(rows), gap=rows["perturbed"] - rows["clean"])
        self.metric, self.direction = rows[["metric", "direction"]].iloc[0]
        self.cells, self.effects = spread(rows, cells, "effect")
        self.gaps = spread(rows.assign(gap=rows["gap"].where(rows["effect"].notna())), cells, "gap")[1]
        self.n = (~np.isnan(self.effects)).sum(0)
        with stats.quiet():
            self.effect = np.nanmean(self.effects, 0)
            self.gap = np.nanmean(self.gaps, 0)
        by_cell = rows.groupby(list(cells), dropna=False)
        self.exact = by_cell["exact"].all().to_numpy() if "exact" in rows else np.ones(len(self.n), bool)

        noise = rows["noise"].mean()
        gaps = rows.groupby("sample")["gap"].mean().dropna().to_numpy()
        self.whole_reason = undividable(gaps[:, None], noise, np.nanmax(np.abs(self.effect), initial=0))[0]
        # A cell that only some pairs have is divided by their gap, which must be sound too, and stand for the sweep's.
        apart = (undividable(self.gaps, noise) != "") | (np.sign(self.gap) != np.sign(gaps.sum()))
        self.reason = np.full(len(self.n), self.whole_reason, dtype=object)
        if not self.whole_reason:
            self.reason[apart] = _APART
        if "reason" in rows:
            self.reason = np.where(self.n == 0, by_cell["reason"].first().to_numpy(object), self.reason)
        self.divisor = np.where(self.reason == "", self.gap, np.nan)
        self.recovery = self.effect / self.divisor

    def columns(self) -> dict[str, np.ndarray]:
        """The recovery and the effect, each with its interval. An estimate is not bound by what a patch can do."""
        within = effect_range(self.metric, self.direction)
        effect_interval = np.where(self.exact, within.mean_interval(self.effects), stats.mean_interval(self.effects))
        reason = self.reason.copy()
        if within.all_or_nothing:
            # Fieller's interval rests on Student's, so here the two means' own intervals are divided.
            gap_interval = METRICS[self.metric].range.mean_interval(self.gaps)
            with stats.quiet():
                ends = [effect / gap for effect in effect_interval for gap in gap_interval]
            interval = np.min(ends, axis=0), np.max(ends, axis=0)
        else:
            interval = stats.ratio_interval(self.effects, self.gaps)
            if self.metric in METRICS and METRICS[self.metric].argmax:
                # Such a metric moves in jumps, and no jump in these pairs does not mean none in others.
                reason[(reason == "") & ~np.nan_to_num(self.effects).any(0)] = _UNMOVED
        clipped = recovery_range(self.metric, self.direction).clipped(interval, self.recovery)
        low, high = np.where(self.exact, clipped, interval)
        reason[(reason == "") & np.isnan(low)] = UNBOUNDED
        return {
            "recovery": self.recovery,
            "ci_low": np.where(reason == "", low, np.nan),
            "ci_high": np.where(reason == "", high, np.nan),
            "effect": self.effect,
            "effect_low": effect_interval[0],
            "effect_high": effect_interval[1],
            "gap": self.gap,
            "n": self.n,
            "reason": reason,
        }

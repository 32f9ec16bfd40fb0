"""Recovery: a patch's mean effect over the mean gap between the clean and the perturbed run, where that is sound.

The *gap* is the perturbed run's value less the clean run's. The *effect* is how far a patch moves the metric from the
run that it enters towards the other run, in the metric's own units. So an effect has the sign of its recovery.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from perturbprop.maths import stats
from perturbprop.maths.ranges import ANY, POSITIVE, Range
from perturbprop.metrics.table import METRICS
from perturbprop.results.frames import pivot_cells

# These are the reasons for which a recovery, or its interval, is missing.
UNBOUNDED = "no interval: too few pairs for how much their gaps vary"
_UNMOVED = "no interval: the patch changed no pair's tokens"
_TOO_SMALL = "the clean-to-perturbed gap is near the engine's error"
_MIXED = "the clean-to-perturbed gaps differ in sign, and their mean is not distinguishable from zero"
_MOST_TIMES_THE_GAP = 10
_DWARFED = f"the gap is unclear, and one patch moves the metric over {_MOST_TIMES_THE_GAP} times as far"
_APART = "the pairs that have this cell lack the others' gap"


def gap_direction(gaps: Float[np.ndarray, " pair"]) -> int:
    """Returns -1 if the perturbed run scores lower on average, as under a logit difference, and otherwise 1."""
    return -1 if gaps.sum() < 0 else 1


def signed_changes(rows: pd.DataFrame, column: str = "patched") -> pd.Series:
    """Returns each patch's change, counted like the gap: as the more perturbed run's value less the cleaner run's."""
    is_denoising = rows["direction"] == "clean_to_perturbed"
    return (rows["perturbed"] - rows[column]).where(is_denoising, rows[column] - rows["clean"])


def why_undividable(
    gaps: Float[np.ndarray, "pair cell"], noise: float, largest_effect: float = 0
) -> Shaped[np.ndarray, " cell"]:
    """Returns why each column's mean gap cannot be divided by, or "" if it can.

    Args:
        gaps: The perturbed run's value less the clean run's.
        noise: The engine's error.
        largest_effect: The size of the largest mean effect that would be divided.
    """
    with stats.quiet():
        size = np.abs(np.nanmean(gaps, 0))
    # Both tests are negated, so that a NaN fails them.
    is_too_small = ~(size > noise)
    is_unclear = ~(stats.t_test(gaps) < 0.05)
    # Gaps of one sign, as the KL's always are, have a mean of that sign however skewed they are.
    has_both_signs = (gaps < -noise).any(0) & (gaps > noise).any(0)

    # A later reason takes precedence. The first is for changes that cancel inside one pair, as over a long answer.
    reasons = np.full(len(size), "", dtype=object)
    reasons[is_unclear & (largest_effect > _MOST_TIMES_THE_GAP * size)] = _DWARFED
    reasons[is_unclear & has_both_signs] = _MIXED
    reasons[is_too_small] = _TOO_SMALL
    return reasons


def _is_distance(metric: str) -> bool:
    return metric in METRICS and METRICS[metric].is_distance


def recovery_range(metric: str, direction: str) -> Range:
    """Returns the range of an exact patch's recovery. Most metrics let a patch overshoot either way."""
    if not _is_distance(metric):
        return ANY
    return Range(high=1) if direction == "clean_to_perturbed" else POSITIVE


def effect_range(metric: str, direction: str) -> Range:
    """Returns the range of an exact patch's effect."""
    of_metric = METRICS[metric].range if metric in METRICS else ANY
    if _is_distance(metric) and direction == "perturbed_to_clean":
        return of_metric  # the clean run scores 0, so the effect is the patched value itself
    return of_metric.of_differences


class Recoveries:
    """One sweep's effects and gaps by sample and cell, and the ratio of their means.

    Args:
        rows: The rows of one condition and metric.
        cell_keys: The columns that tell cells apart.

    Attributes:
        cells: One row for each cell.
        sign: The direction of the sweep's mean gap, by which `effects` and `gaps` are multiplied.
        effects: Each sample's effect in each cell.
        gaps: Each sample's gap times `sign`, in the cells that it has.
        effect: Each cell's mean effect.
        n: How many samples each cell has.
        exact: Whether each cell was run, and not estimated.
        whole_reason: Why no cell has a recovery, if none has.
        reason: Why each cell has none, if it has none.
        divisor: The mean of `gaps` in each cell that has a recovery.
    """

    def __init__(self, rows: pd.DataFrame, cell_keys: Sequence[str]) -> None:
        self.metric, self.direction = rows[["metric", "direction"]].iloc[0]
        raw_gaps = rows["perturbed"] - rows["clean"]
        gap_by_sample = raw_gaps.groupby(rows["sample"]).mean().dropna().to_numpy()
        self.sign = gap_direction(gap_by_sample)

        effects = self.sign * signed_changes(rows)
        rows = rows.assign(effect=effects, gap=(self.sign * raw_gaps).where(effects.notna()))
        self.cells, self.effects = pivot_cells(rows, cell_keys, "effect")
        _, self.gaps = pivot_cells(rows, cell_keys, "gap")
        self.n = (~np.isnan(self.effects)).sum(0)
        with stats.quiet():
            self.effect = np.nanmean(self.effects, 0)
            self._mean_gap = np.nanmean(self.gaps, 0)
        by_cell = rows.groupby(list(cell_keys), dropna=False)
        self.exact = by_cell["exact"].all().to_numpy() if "exact" in rows else np.ones(len(self.cells), bool)

        noise = rows["noise"].mean()
        largest_effect = np.nanmax(np.abs(self.effect), initial=0)
        (self.whole_reason,) = why_undividable(gap_by_sample[:, None], noise, largest_effect)
        self.reason = np.full(len(self.cells), self.whole_reason, dtype=object)
        if not self.whole_reason:
            # A cell that only some pairs have is divided by their gap, which must be sound, and point the same way.
            self.reason[(why_undividable(self.gaps, noise) != "") | ~(self._mean_gap > 0)] = _APART
        if "reason" in rows:  # a cell without any value has the reason that its rows give
            self.reason = np.where(self.n == 0, by_cell["reason"].first().to_numpy(object), self.reason)
        self.divisor = np.where(self.reason == "", self._mean_gap, np.nan)

    @property
    def recovery(self) -> Float[np.ndarray, " cell"]:
        return self.effect / self.divisor

    @property
    def by_sample(self) -> Float[np.ndarray, "sample cell"]:
        """Each sample's effect as a share of the mean gap. The mean of these is the recovery."""
        return self.effects / self.divisor

    @property
    def effect_formula(self) -> str:
        """Says which way the effect is counted, such as `patched − perturbed`."""
        terms = ["perturbed", "patched"] if self.direction == "clean_to_perturbed" else ["patched", "clean"]
        return " − ".join(terms if self.sign > 0 else reversed(terms))

    def columns(self) -> dict[str, np.ndarray | str]:
        """Returns the columns of a summary: the recovery and the effect, each with its interval."""
        # An estimate is not bound by what a patch can do, so only an exact cell's intervals keep to that range.
        within = effect_range(self.metric, self.direction)
        effect_low, effect_high = np.where(
            self.exact, within.mean_interval(self.effects), stats.mean_interval(self.effects)
        )
        interval = self._recovery_interval(within, (effect_low, effect_high))
        clipped = recovery_range(self.metric, self.direction).clipped(interval, self.recovery)
        low, high = np.where(self.exact, clipped, interval)

        reason = self.reason.copy()
        if self.metric in METRICS and METRICS[self.metric].needs_argmax:
            # Such a metric moves in jumps, and no jump in these pairs does not mean none in others.
            has_moved = np.nan_to_num(self.effects).any(0)
            reason[(reason == "") & ~has_moved] = _UNMOVED
        reason[(reason == "") & np.isnan(low)] = UNBOUNDED
        return {
            "recovery": self.recovery,
            "ci_low": np.where(reason == "", low, np.nan),
            "ci_high": np.where(reason == "", high, np.nan),
            "effect": self.effect,
            "effect_low": effect_low,
            "effect_high": effect_high,
            "effect_formula": self.effect_formula,
            "gap": self.sign * self._mean_gap,
            "n": self.n,
            "reason": reason,
        }

    def _recovery_interval(self, within: Range, effect_interval: stats.Interval) -> stats.Interval:
        if not within.all_or_nothing:
            return stats.ratio_interval(self.effects, self.gaps)
        # Fieller's interval rests on Student's, so here the two means' own intervals are divided.
        gap_interval = METRICS[self.metric].range.mean_interval(self.gaps)
        with stats.quiet():
            ratios = [effect / gap for effect in effect_interval for gap in gap_interval]
        return np.min(ratios, axis=0), np.max(ratios, axis=0)

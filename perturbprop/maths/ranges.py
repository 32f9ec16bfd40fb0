"""The values that a quantity can take, and the intervals and tests of its mean that respect them."""

from dataclasses import dataclass
from math import inf

lazy import numpy as np
lazy from jaxtyping import Float

lazy from perturbprop.maths import bounded, stats


@dataclass(frozen=True)
class Range:
    """The least and the most that a quantity can be.

    Attributes:
        low: The least.
        high: The most.
        all_or_nothing: Whether its values pile up at a few points, as right and wrong answers do. Student's interval
            fails on those, so they get the one for bounded values.
    """

    low: float = -inf
    high: float = inf
    all_or_nothing: bool = False

    @property
    def of_differences(self) -> Range:
        """The range of one such value less another."""
        return Range(self.low - self.high, self.high - self.low, self.all_or_nothing)

    def clipped(self, interval: stats.Interval, estimate: Float[np.ndarray, " cell"]) -> stats.Interval:
        """Returns the intervals without impossible values. Each keeps its estimate, which rounding may put outside."""
        low, high = interval
        least = np.minimum(self.low, estimate)
        most = np.maximum(self.high, estimate)
        return np.maximum(low, least), np.minimum(high, most)

    def mean_interval(self, values: Float[np.ndarray, "n cell"]) -> stats.Interval:
        """Returns 95% intervals of the column means."""
        if self.all_or_nothing:
            low, high = np.array([bounded.interval(column, self.low, self.high) for column in values.T]).T
            return low, high
        with stats.quiet():
            return self.clipped(stats.mean_interval(values), np.nanmean(values, 0))

    def p_values(self, values: Float[np.ndarray, "n cell"]) -> Float[np.ndarray, " cell"]:
        """Returns two-sided p-values for column means of zero. One is under 0.05 when its interval excludes zero."""
        if self.all_or_nothing:
            return np.array([bounded.p_value(column, self.low, self.high) for column in values.T])
        return stats.t_test(values)


ANY = Range()
POSITIVE = Range(low=0)
NEGATIVE = Range(high=0)
FRACTION = Range(0, 1)
SHARE = Range(0, 1, all_or_nothing=True)

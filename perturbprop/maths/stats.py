"""Intervals and tests of means and of their ratios. Rows are the independent observations, and NaN is missing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from jaxtyping import Float
from scipy import stats

type ByCell = Float[np.ndarray, " cell"]
type Interval = tuple[ByCell, ByCell]  # the lower ends, and the upper ones

UPPER_QUANTILE = 0.975  # every interval is a central 95% one
# A spread under this share of the mean is what rounding makes of equal values, in a sum of squares.
_ROUNDING = 1e-7


@contextmanager
def quiet() -> Iterator[None]:
    """Lets constant and empty columns, which are expected, come out as NaN without a warning."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _standard_error(mean: ByCell, deviation: ByCell, n: ByCell) -> ByCell:
    """It is missing where all values are equal: a sample without any spread says nothing of how far its mean is off."""
    return np.where(deviation > _ROUNDING * np.abs(mean), deviation / np.sqrt(n), np.nan)


def _mean_error_and_count(values: Float[np.ndarray, "n cell"]) -> tuple[ByCell, ByCell, ByCell]:
    n = (~np.isnan(values)).sum(0)
    mean = np.nanmean(values, 0)
    return mean, _standard_error(mean, np.nanstd(values, 0, ddof=1), n), n


def _two_sided_p_value(mean: ByCell, error: ByCell, n: ByCell) -> ByCell:
    t = np.where(mean == 0, 0, np.abs(mean) / error)
    return 2 * stats.t.sf(t, n - 1)


def mean_interval(values: Float[np.ndarray, "n cell"]) -> Interval:
    """Returns Student's 95% intervals of the column means. One excludes zero exactly when `t_test` gives under 0.05."""
    with quiet():
        mean, error, n = _mean_error_and_count(values)
        half_width = stats.t.ppf(UPPER_QUANTILE, n - 1) * error
    return mean - half_width, mean + half_width


def t_test(values: Float[np.ndarray, "n cell"]) -> ByCell:
    """Returns Student's two-sided p-values for column means of zero."""
    with quiet():
        return _two_sided_p_value(*_mean_error_and_count(values))


class RatioSums:
    """Running sums over rows of x and y, from which each cell's ratio of means, mean(x) / mean(y), can be judged."""

    def __init__(self) -> None:
        zero = np.zeros(())  # it takes the cells' shape with the first rows
        self.n = zero
        self.numerator = zero  # the sum of x
        self.denominator = zero  # the sum of y
        self._xx = zero
        self._xy = zero
        self._yy = zero

    def add(self, x: Float[np.ndarray, "n cell"], y: Float[np.ndarray, "n #cell"]) -> None:
        """Adds some rows, whose values must be missing in both or in neither."""
        self.n = self.n + (~np.isnan(y)).sum(0)
        self.numerator = self.numerator + np.nansum(x, 0)
        self.denominator = self.denominator + np.nansum(y, 0)
        self._xx = self._xx + np.nansum(x**2, 0)
        self._xy = self._xy + np.nansum(x * y, 0)
        self._yy = self._yy + np.nansum(y**2, 0)

    def interval(self) -> Interval:
        """Returns Fieller's (1954) 95% intervals of the ratios.

        An interval holds each r at which a t-test accepts mean(x - r y) = 0, so it excludes zero exactly when
        `p_value` is under 0.05. It is unbounded, and missing here, if the denominator's own interval holds zero.
        """
        with quiet():
            n = self.n
            ratio = self.numerator / self.denominator
            scale = stats.t.ppf(UPPER_QUANTILE, n - 1) ** 2 / (n * (n - 1))
            # The ends lie at the distances d from the ratio that solve a d^2 + 2 b d - c = 0.
            a = (self.denominator / n) ** 2 - scale * (self._yy - self.denominator**2 / n)
            b = scale * (self._xy - ratio * self._yy)
            c = scale * np.maximum(0, self._xx - 2 * ratio * self._xy + ratio**2 * self._yy)
            root = np.where(a > 0, np.sqrt(b**2 + a * c), np.nan)
            return ratio - (b + root) / a, ratio - (b - root) / a

    def p_value(self) -> ByCell:
        """Returns what `t_test` would give for the values of x."""
        with quiet():
            mean = self.numerator / self.n
            variance = np.maximum(0, self._xx - self.numerator**2 / self.n) / (self.n - 1)
            return _two_sided_p_value(mean, _standard_error(mean, np.sqrt(variance), self.n), self.n)


def ratio_interval(numerators: Float[np.ndarray, "n cell"], denominators: Float[np.ndarray, "n cell"]) -> Interval:
    """Returns Fieller's 95% intervals of the ratios of the column means."""
    sums = RatioSums()
    sums.add(numerators, denominators)
    return sums.interval()


def share_interval(successes: ByCell, trials: int) -> Interval:
    """Returns Clopper and Pearson's exact 95% intervals, which keep their level at shares near 0."""
    low = stats.beta.ppf(0.025, successes, trials - successes + 1)
    high = stats.beta.ppf(UPPER_QUANTILE, successes + 1, trials - successes)
    return np.where(successes == 0, 0, low), np.where(successes == trials, 1, high)


def false_discovery(p_values: ByCell) -> ByCell:
    """Returns Benjamini and Hochberg's q-values, over the p-values that are present."""
    present = ~np.isnan(p_values)
    q_values = np.full(len(p_values), np.nan)
    if present.any():
        q_values[present] = stats.false_discovery_control(p_values[present])
    return q_values

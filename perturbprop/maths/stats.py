"""Intervals, tests and rank correlation. Rows are the independent observations; NaN is missing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

Interval = tuple[np.ndarray, np.ndarray]
# With fewer passages, the spread between them is known too poorly for a correlation's interval to hold its level.
FEWEST_FOR_CORRELATION = 4
# The jackknife leaves out at most this many groups of passages in turn, which bounds its time and memory.
JACKKNIFE_GROUPS = 100
# A spread under this share of the mean is what rounding makes of equal values, in a sum of squares.
_ROUNDING = 1e-7


@contextmanager
def quiet() -> Iterator[None]:
    """Constant and empty columns are expected here, and come out as NaN without a warning."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _t_parts(values: Float[np.ndarray, "n cell"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, its standard error and the degrees of freedom."""
    n = (~np.isnan(values)).sum(0)
    mean = np.nanmean(values, 0)
    return mean, _standard_error(mean, np.nanstd(values, 0, ddof=1), n), n - 1


def _standard_error(mean: np.ndarray, deviation: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Missing where all values are equal: a sample without any spread says nothing of how far its mean may be off."""
    return np.where(deviation > _ROUNDING * np.abs(mean), deviation / np.sqrt(n), np.nan)


def mean_interval(values: Float[np.ndarray, "n cell"]) -> Interval:
    """95% Student intervals of the column means. One excludes zero exactly when `t_test` gives under 0.05."""
    with quiet():
        mean, error, degrees = _t_parts(values)
        half = stats.t.ppf(0.975, degrees) * error
    return mean - half, mean + half


class Moments:
    """Running sums over rows, from which each cell's ratio of means, mean(top) / mean(bottom), can be judged."""

    def __init__(self) -> None:
        self.n = self.top = self.bottom = self.top_top = self.top_bottom = self.bottom_bottom = np.zeros(())

    def add(self, top: Float[np.ndarray, "n cell"], bottom: Float[np.ndarray, "n #cell"]) -> Moments:
        """Rows must be missing in both or in neither."""
        self.n = self.n + (~np.isnan(bottom)).sum(0)
        self.top, self.bottom = self.top + np.nansum(top, 0), self.bottom + np.nansum(bottom, 0)
        self.top_top, self.top_bottom = (
            self.top_top + np.nansum(top**2, 0),
            self.top_bottom + np.nansum(top * bottom, 0),
        )
        self.bottom_bottom = self.bottom_bottom + np.nansum(bottom**2, 0)
        return self

    def interval(self) -> Interval:
        """Fieller's (1954) 95% intervals.

        An interval holds each r at which a t-test accepts mean(top - r bottom) = 0, so it excludes zero exactly when
        `p_value` is under 0.05. It is unbounded, and missing here, if the bottom's own interval holds zero.
        """
        with quiet():
            n, ratio = self.n, self.top / self.bottom
            scale = stats.t.ppf(0.975, n - 1) ** 2 / (n * (n - 1))
            # The ends lie at the distances d from the ratio that solve a d^2 + 2 b d - c = 0.
            a = (self.bottom / n) ** 2 - scale * (self.bottom_bottom - self.bottom**2 / n)
            b = scale * (self.top_bottom - ratio * self.bottom_bottom)
            c = scale * np.maximum(0, self.top_top - 2 * ratio * self.top_bottom + ratio**2 * self.bottom_bottom)
            root = np.where(a > 0, np.sqrt(b**2 + a * c), np.nan)
            return ratio - (b + root) / a, ratio - (b - root) / a

    def p_value(self) -> Float[np.ndarray, " cell"]:
        """As `t_test` of the tops."""
        with quiet():
            squares = np.maximum(0, self.top_top - self.top**2 / self.n)
            mean = self.top / self.n
            return _two_sided(mean, _standard_error(mean, np.sqrt(squares / (self.n - 1)), self.n), self.n - 1)


def ratio_interval(top: Float[np.ndarray, "n cell"], bottom: Float[np.ndarray, "n cell"]) -> Interval:
    return Moments().add(top, bottom).interval()


def _two_sided(mean: np.ndarray, error: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    return 2 * stats.t.sf(np.where(mean == 0, 0, np.abs(mean) / error), degrees)


def share_interval(successes: Float[np.ndarray, " cell"], trials: int) -> Interval:
    """Clopper and Pearson's exact 95% intervals, which keep their level at shares near 0."""
    low = stats.beta.ppf(0.025, successes, trials - successes + 1)
    high = stats.beta.ppf(0.975, successes + 1, trials - successes)
    return np.where(successes == 0, 0, low), np.where(successes == trials, 1, high)


def t_test(values: Float[np.ndarray, "n cell"]) -> Float[np.ndarray, " cell"]:
    """Two-sided p-values for column means of zero."""
    with quiet():
        return _two_sided(*_t_parts(values))


def false_discovery(p_values: Float[np.ndarray, " cell"]) -> Float[np.ndarray, " cell"]:
    """Benjamini-Hochberg q-values over the p-values that are present."""
    q_values, present = np.full(len(p_values), np.nan), ~np.isnan(p_values)
    if present.any():
        q_values[present] = stats.false_discovery_control(p_values[present])
    return q_values


def centred_ranks(
    values: Float[np.ndarray, "*batch cell"], strata: Int[np.ndarray, " cell"] | None = None
) -> Float[np.ndarray, "*batch cell"]:
    """Ranks within each stratum, centred there, and scaled to unit length over all cells."""
    strata = np.zeros(values.shape[-1], dtype=int) if strata is None else strata
    ranks = np.empty(values.shape)
    for stratum in np.unique(strata):
        inside = strata == stratum
        ranks[..., inside] = stats.rankdata(values[..., inside], axis=-1) - (inside.sum() + 1) / 2
    with quiet():
        return ranks / np.linalg.norm(ranks, axis=-1, keepdims=True)


def spearman(
    x: Float[np.ndarray, "*batch cell"], y: Float[np.ndarray, "*batch cell"], strata: np.ndarray | None = None
) -> Float[np.ndarray, "*batch"]:
    """Spearman correlation along the last axis, in [-1, 1]; with `strata`, of the ranks within them."""
    return (centred_ranks(x, strata) * centred_ranks(y, strata)).sum(-1)


class Correlation(NamedTuple):
    """Spearman's correlations with two 95% intervals each. `p_value` is under 0.05 when the first excludes zero."""

    spearman: Float[np.ndarray, " score"]
    ci_low: Float[np.ndarray, " score"]
    ci_high: Float[np.ndarray, " score"]
    p_value: Float[np.ndarray, " score"]
    passage_low: Float[np.ndarray, " score"]
    passage_high: Float[np.ndarray, " score"]


def correlation_of_means(
    scores: Float[np.ndarray, "score cell"], values: Float[np.ndarray, "n cell"], strata: Int[np.ndarray, " cell"]
) -> Correlation:
    """Each score's correlation, within strata, with the column means of `values`.

    Two things make it uncertain, and their variances add on Fisher's z scale. The cells are few, so that even
    unrelated quantities correlate by chance (Bonett and Wright 2000). And the rows are a sample, which a jackknife
    measures. `ci_*` counts both; `passage_*` counts the second alone, and so describes these very cells.
    """
    values = values[~np.isnan(values).all(1)]
    present, filled, ranks = ~np.isnan(values), np.nan_to_num(values), centred_ranks(scores, strata)
    groups = min(len(values), JACKKNIFE_GROUPS)
    with quiet():
        rho = ranks @ centred_ranks(filled.sum(0) / present.sum(0), strata)
        if groups < FEWEST_FOR_CORRELATION:
            return Correlation(rho, *np.full((5, len(scores)), np.nan))
        sums, counts = (np.stack([part[g::groups].sum(0) for g in range(groups)]) for part in (filled, present))
        others = (sums.sum(0) - sums) / (counts.sum(0) - counts)
        # The clip keeps a perfect correlation finite on Fisher's scale.
        z, without = (np.arctanh(r.clip(-0.9999, 0.9999)) for r in (rho, centred_ranks(others, strata) @ ranks.T))
        # The usual factor is groups - 1. That is too small where the means are mostly noise, since the correlation
        # then ignores their scale: leaving out a row moves it by sqrt((groups - 1) / groups) of what it should.
        by_rows = groups * without.var(0)
        by_cells = (1 + rho**2 / 2) / max(len(strata) - len(set(strata)) - 2, 0)
        error = np.sqrt(by_rows + by_cells)
        degrees = np.minimum((groups - 1) * (error**2 / by_rows) ** 2, 1e9)  # Welch and Satterthwaite's
        both, rows = stats.t.ppf(0.975, degrees) * error, stats.t.ppf(0.975, groups - 1) * np.sqrt(by_rows)
        p_value = 2 * stats.t.sf(np.abs(z) / error, degrees)
    return Correlation(rho, np.tanh(z - both), np.tanh(z + both), p_value, np.tanh(z - rows), np.tanh(z + rows))

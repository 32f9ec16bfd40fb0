"""Intervals, tests and rank correlation. Rows are the independent observations; NaN is missing."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

RESAMPLES = 2000
Interval = tuple[np.ndarray, np.ndarray]


@contextmanager
def quiet() -> Iterator[None]:
    """Constant and empty columns are expected here, and come out as NaN without a warning."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def resampled_means(
    values: Float[np.ndarray, "n cell"], draws: Int[np.ndarray, "*resample n"]
) -> Float[np.ndarray, "*resample cell"]:
    """Column means over each set of drawn rows, as one matrix product."""
    n, flat = len(values), draws.reshape(-1, draws.shape[-1])
    offsets = np.arange(len(flat))[:, None] * n
    counts = np.bincount((flat + offsets).ravel(), minlength=len(flat) * n).reshape(-1, n).astype(float)
    present = ~np.isnan(values)
    sizes = flat.shape[1] if present.all() else counts @ present.astype(float)
    return (counts @ np.where(present, values, 0) / sizes).reshape(*draws.shape[:-1], -1)


def bootstrap(
    values: Float[np.ndarray, "n cell"], of_means: Callable[[np.ndarray], np.ndarray] = lambda means: means
) -> Interval:
    """95% percentile intervals, resampling rows, of a function from [..., cell] means to [..., output]."""
    with quiet():
        if len(values) < 2:
            missing = np.full_like(of_means(np.zeros(values.shape[1])), np.nan)
            return missing, missing

        def statistic(draws: np.ndarray, axis: int) -> np.ndarray:
            return np.moveaxis(of_means(resampled_means(values, draws.astype(int))), -1, 0)

        result = stats.bootstrap(
            (np.arange(len(values)),), statistic, n_resamples=RESAMPLES, method="percentile", rng=0
        )
        low, high = result.confidence_interval
        # A resample may hold only missing rows of a column; the other resamples still give its interval.
        gaps = np.isnan(low) | np.isnan(high)
        if gaps.any():
            low[gaps], high[gaps] = np.nanpercentile(result.bootstrap_distribution[gaps], [2.5, 97.5], axis=-1)
    return low, high


def _t_parts(values: Float[np.ndarray, "n cell"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n = (~np.isnan(values)).sum(0)
    return np.nanmean(values, 0), np.nanstd(values, 0, ddof=1) / np.sqrt(n), n - 1


def t_interval(values: Float[np.ndarray, "n cell"]) -> Interval:
    """95% Student intervals of the column means."""
    with quiet():
        mean, error, degrees = _t_parts(values)
        half = stats.t.ppf(0.975, degrees) * error
    return mean - half, mean + half


def mean_interval(values: Float[np.ndarray, "n cell"]) -> Interval:
    """95% intervals of the column means: bootstrap, or Student under 16 rows, where that is too narrow."""
    low, high = t_interval(values)
    many = (~np.isnan(values)).sum(0) >= 16
    if many.any():
        low[many], high[many] = bootstrap(values[:, many])
    return low, high


def t_test(values: Float[np.ndarray, "n cell"]) -> Float[np.ndarray, " cell"]:
    """Two-sided p-values for column means of zero."""
    with quiet():
        mean, error, degrees = _t_parts(values)
        return 2 * stats.t.sf(np.where(mean == 0, 0, np.abs(mean) / error), degrees)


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


def stratified_p_value(
    x: Float[np.ndarray, " cell"], y: Float[np.ndarray, " cell"], strata: Int[np.ndarray, " cell"]
) -> float:
    """Two-sided permutation p-value of the within-strata correlation, permuting only inside each stratum."""
    a, b = centred_ranks(x, strata), centred_ranks(y, strata)
    parts = [(a[strata == s], b[strata == s]) for s in np.unique(strata) if (strata == s).sum() > 1]
    if not parts or np.isnan(a @ b):
        return np.nan
    rng = np.random.default_rng(0)
    null = sum(rng.permuted(np.tile(u, (RESAMPLES - 1, 1)), axis=1) @ v for u, v in parts)
    # The allowance counts permutations that tie with the observed value but for rounding.
    return float((1 + (np.abs(null) >= abs(a @ b) - 1e-12).sum()) / RESAMPLES)

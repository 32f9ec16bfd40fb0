"""Spearman's rank correlation, overall or within strata, and its intervals when one side is a mean over passages."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from perturbprop.maths.stats import UPPER_QUANTILE, quiet

# With fewer passages, the spread between them is known too poorly for a correlation's interval to hold its level.
FEWEST_FOR_CORRELATION = 4
# The jackknife leaves out at most this many groups of passages in turn, which bounds its time and memory.
JACKKNIFE_GROUPS = 100
_NEARLY_ONE = 0.9999  # a perfect correlation is clipped to this, to stay finite on Fisher's scale
_MOST_DEGREES = 1e9  # stands for infinitely many degrees of freedom

type Strata = Int[np.ndarray, " cell"]


def centred_ranks(
    values: Float[np.ndarray, "*batch cell"], strata: Strata | None = None
) -> Float[np.ndarray, "*batch cell"]:
    """Returns the ranks within each stratum, centred there, and scaled to a length of 1 over all cells."""
    if strata is None:
        strata = np.zeros(values.shape[-1], dtype=int)
    ranks = np.empty(values.shape)
    for stratum in np.unique(strata):
        inside = strata == stratum
        mean_rank = (inside.sum() + 1) / 2
        ranks[..., inside] = stats.rankdata(values[..., inside], axis=-1) - mean_rank
    with quiet():
        return ranks / np.linalg.norm(ranks, axis=-1, keepdims=True)


def spearman(
    x: Float[np.ndarray, "*batch cell"], y: Float[np.ndarray, "*batch cell"], strata: Strata | None = None
) -> Float[np.ndarray, "*batch"]:
    """Returns Spearman's correlation along the last axis, in [-1, 1]; with `strata`, of the ranks within them."""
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
    scores: Float[np.ndarray, "score cell"], values: Float[np.ndarray, "n cell"], strata: Strata
) -> Correlation:
    """Returns each score's correlation, within strata, with the column means of `values`.

    Two things make it uncertain, and their variances add on Fisher's z scale. The cells are few, so that even
    unrelated quantities correlate by chance (Bonett and Wright 2000). And the rows are a sample, which a jackknife
    measures. `ci_*` counts both; `passage_*` counts the second alone, and so describes these very cells.
    """
    values = values[~np.isnan(values).all(1)]
    score_ranks = centred_ranks(scores, strata)
    n_groups = min(len(values), JACKKNIFE_GROUPS)
    with quiet():
        rho = score_ranks @ centred_ranks(np.nanmean(values, 0), strata)
        if n_groups < FEWEST_FOR_CORRELATION:
            missing = np.full(len(scores), np.nan)
            return Correlation(rho, missing, missing, missing, missing, missing)

        left_out = centred_ranks(_means_without_each_group(values, n_groups), strata) @ score_ranks.T
        # The usual factor is n_groups - 1. That is too small where the means are mostly noise, since the correlation
        # then ignores their scale: leaving out a row moves it by sqrt((n_groups - 1) / n_groups) of what it should.
        variance_by_rows = n_groups * _fisher_z(left_out).var(0)
        variance_by_cells = (1 + rho**2 / 2) / max(len(strata) - len(set(strata)) - 2, 0)
        error = np.sqrt(variance_by_rows + variance_by_cells)
        # These are Welch and Satterthwaite's degrees of freedom.
        degrees = np.minimum((n_groups - 1) * (error**2 / variance_by_rows) ** 2, _MOST_DEGREES)

        z = _fisher_z(rho)
        half_width = stats.t.ppf(UPPER_QUANTILE, degrees) * error
        half_width_by_rows = stats.t.ppf(UPPER_QUANTILE, n_groups - 1) * np.sqrt(variance_by_rows)
        return Correlation(
            spearman=rho,
            ci_low=np.tanh(z - half_width),
            ci_high=np.tanh(z + half_width),
            p_value=2 * stats.t.sf(np.abs(z) / error, degrees),
            passage_low=np.tanh(z - half_width_by_rows),
            passage_high=np.tanh(z + half_width_by_rows),
        )


def _fisher_z(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(correlations.clip(-_NEARLY_ONE, _NEARLY_ONE))


def _means_without_each_group(values: Float[np.ndarray, "n cell"], n_groups: int) -> Float[np.ndarray, "group cell"]:
    groups = [values[group::n_groups] for group in range(n_groups)]
    sums = np.stack([np.nansum(rows, 0) for rows in groups])
    counts = np.stack([(~np.isnan(rows)).sum(0) for rows in groups])
    return (sums.sum(0) - sums) / (counts.sum(0) - counts)

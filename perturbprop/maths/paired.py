"""The change in a share that is measured twice on the same items, as accuracy is on clean and perturbed questions."""

import numpy as np
from scipy import optimize, stats

_TAIL = 0.025
_QUANTILES = (np.arange(2000) + 0.5) / 2000  # over which a distribution is averaged


def mcnemar(gained: int, lost: int) -> float:
    """The two-sided p-value of McNemar's exact test: if nothing changed, gains and losses are equally likely."""
    return min(1.0, 2 * float(stats.binom.cdf(min(gained, lost), gained + lost, 0.5)))


def change_interval(gained: int, lost: int, n: int) -> tuple[float, float]:
    """A 95% interval for (gained - lost) / n, in [-1, 1]. It excludes zero exactly when `mcnemar` is under 0.05.

    The change is θ (2β - 1), where θ is the share of items that change and β the share of those that gain. Each end
    is a quantile of that product, with θ and β drawn from the beta distributions that give Clopper and Pearson's
    bounds. Holding θ at its estimate instead would make the interval far too narrow when few items change.
    """
    return _lower_end(gained, lost, n), -_lower_end(lost, gained, n)


def _lower_end(gained: int, lost: int, n: int) -> float:
    changed = gained + lost
    beta = stats.beta(gained, lost + 1) if gained else None
    # The change is lowest when many items change, unless gains surely outnumber losses.
    if beta is not None and beta.cdf(0.5) < _TAIL:
        theta = stats.beta.ppf(_QUANTILES, changed, n - changed + 1)
    elif changed < n:
        theta = stats.beta.ppf(_QUANTILES, changed + 1, n - changed)
    else:
        theta = np.ones(1)
    if beta is None:
        return -float(np.quantile(theta, 1 - _TAIL))
    return optimize.brentq(lambda change: beta.cdf((change / theta + 1) / 2).mean() - _TAIL, -1, 1)

"""An interval and a test for the mean of values with known bounds, whatever their distribution (Gaffke 2005).

Student's interval judges the spread from the sample alone. Where most values are the same, as when few answers change,
a small sample often shows no spread at all, and the interval shrinks to a point. This one allows for a value that the
sample has missed: it adds one observation at a bound, and weights all of them at random, by a flat Dirichlet
distribution. The upper end is the 97.5th percentile of that weighted mean with the upper bound added, and the lower end
mirrors it.

On zeros and ones this is exactly Clopper and Pearson's interval. On changes of -1, 0 and 1, the test of zero is exactly
McNemar's. So it serves one seed and the mean of several alike.
"""

from itertools import count

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq

_TAIL = 0.025
# The midpoint rule's step, and the relative size at which its terms stop. Its error is under one part in ten million.
_STEP = 0.08
_NEGLIGIBLE = 1e-10
_TERMS_AT_ONCE = 48

type Values = Float[np.ndarray, " n"]


def interval(values: Values, low: float, high: float, weight: float = 1) -> tuple[float, float]:
    """Returns the 95% interval of the mean, which lies within the bounds. Missing values are left out.

    Args:
        values: Independent observations.
        low: The least that a value can be.
        high: The most that it can be.
        weight: How many independent observations each value is worth.
    """
    values = values[~np.isnan(values)]
    if not len(values):
        return np.nan, np.nan
    return -_upper_end(-values, -low, weight), _upper_end(values, high, weight)


def p_value(values: Values, low: float, high: float, null: float = 0, weight: float = 1) -> float:
    """Returns the two-sided p-value of a mean of `null`. It is under 0.05 exactly when `interval` excludes that."""
    values = values[~np.isnan(values)]
    if not len(values):
        return np.nan
    points, counts = _with_bound(values, high, weight)
    above = _chance_positive(points - null, counts)
    points, counts = _with_bound(values, low, weight)
    below = _chance_positive(null - points, counts)
    return min(1.0, 2 * min(above, below))


def _with_bound(values: Values, bound: float, weight: float) -> tuple[Values, Values]:
    """Returns the distinct values and how often each counts, with one observation added at the bound."""
    points, counts = np.unique(values, return_counts=True)
    return np.append(points, bound), np.append(weight * counts, 1)


def _upper_end(values: Values, high: float, weight: float) -> float:
    if values.min() >= high:
        return high
    points, counts = _with_bound(values, high, weight)
    return brentq(lambda mean: _chance_positive(points - mean, counts) - _TAIL, points.min(), points.max(), xtol=1e-10)


def _chance_positive(slopes: Values, counts: Values) -> float:
    """Returns P(sum of slope * G >= 0), where each G is an independent gamma variable whose shape is the count.

    Dirichlet weights are such variables divided by their sum, which leaves the sign alone. The chance is the integral
    of M(z) / (2 pi i z) along a vertical line, where M is the moment generating function. On the line through the
    integrand's saddle point nothing cancels, so even a very small chance keeps its digits.
    """
    if (slopes >= 0).all():
        return 1.0
    if (slopes <= 0).all():
        return 0.0
    if counts @ slopes > 0:
        return 1 - _chance_positive(-slopes, counts)

    pole = 1 / slopes.max()
    # At the saddle point the integrand's logarithm has slope zero, and its curvature there gives the peak's width.
    saddle = brentq(lambda z: z * (counts @ (slopes / (1 - slopes * z))) - 1, 0, pole * (1 - 1e-12), xtol=1e-9 * pole)
    width = (counts @ (slopes / (1 - slopes * saddle)) ** 2 + saddle**-2) ** -0.5

    # The height is width * sinh(s), so that evenly spaced s reach far into the tail.
    total = 0.0
    for first in count(0, _TERMS_AT_ONCE):
        s = _STEP * (np.arange(first, first + _TERMS_AT_ONCE) + 0.5)
        z = saddle + 1j * width * np.sinh(s)
        terms = np.exp(-np.log(1 - z[:, None] * slopes) @ counts) / z * width * np.cosh(s)
        total += terms.real.sum()
        if abs(terms[-1]) <= _NEGLIGIBLE * abs(total):
            break
    return float(total * _STEP / np.pi)

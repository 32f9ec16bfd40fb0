"""The columns of a summary: each cell's mean with its interval, and a test of that mean."""

from collections.abc import Callable
from functools import wraps

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.maths import stats
from perturbprop.maths.ranges import ANY, Range

_FALSE_DISCOVERY_RATE = 0.05


def describe(values: Float[np.ndarray, "observation cell"], within: Range = ANY) -> dict[str, np.ndarray]:
    """Returns each cell's mean with its 95% interval, its median and its count, for a quantity of this range."""
    low, high = within.mean_interval(values)
    with stats.quiet():
        mean = np.nanmean(values, 0)
        median = np.nanmedian(values, 0)
    return {"mean": mean, "ci_low": low, "ci_high": high, "median": median, "n": (~np.isnan(values)).sum(0)}


def significance(values: Float[np.ndarray, "observation cell"], within: Range = ANY) -> dict[str, np.ndarray]:
    """Tests each cell's mean against zero, and holds the false discovery rate over the cells to 5%."""
    p_values = within.p_values(values)
    q_values = stats.false_discovery(p_values)
    return {"p_value": p_values, "q_value": q_values, "significant": q_values <= _FALSE_DISCOVERY_RATE}


def computed_once[Owner](summarize: Callable[[Owner], pd.DataFrame]) -> Callable[[Owner], pd.DataFrame]:
    """Makes a result's method keep the frame that it returns, since a display, a figure and a report all ask for it.

    Each caller gets a copy, and so cannot change what the next one gets.
    """
    attribute = f"_cached_{summarize.__qualname__}"

    @wraps(summarize)
    def cached(result: Owner) -> pd.DataFrame:
        if attribute not in vars(result):
            vars(result)[attribute] = summarize(result)
        return vars(result)[attribute].copy(deep=False)  # pandas copies the data when either side is written to

    return cached

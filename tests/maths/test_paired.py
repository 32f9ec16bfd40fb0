import numpy as np
import pytest
from scipy import stats

from perturbprop.maths.paired import change_interval, mcnemar

N = 12
TABLES = [(gained, lost) for gained in range(N + 1) for lost in range(N + 1 - gained)]


def test_the_interval_keeps_its_level_and_agrees_with_the_test():
    low, high = np.array([change_interval(*table, N) for table in TABLES]).T
    p_values = np.array([mcnemar(*table) for table in TABLES])
    assert p_values[1:] == pytest.approx([stats.binomtest(gained, gained + lost).pvalue for gained, lost in TABLES[1:]])
    assert (((low > 0) | (high < 0)) == (p_values < 0.05)).all()
    counts = [(gained, lost, N - gained - lost) for gained, lost in TABLES]
    coverage = [
        stats.multinomial.pmf(counts, N, np.array([gain, loss, 20 - gain - loss]) / 20)
        @ ((low <= (gain - loss) / 20) & ((gain - loss) / 20 <= high))
        for gain in range(20)
        for loss in range(20 - gain)
    ]
    assert 0.95 <= min(coverage) < 0.99


def test_with_many_items_it_is_the_normal_interval():
    half = 1.96 * np.sqrt((0.3 - 0.1**2) / 10_000)
    assert change_interval(1000, 2000, 10_000) == pytest.approx((-0.1 - half, -0.1 + half), abs=3e-4)

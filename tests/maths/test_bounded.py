import numpy as np
import pytest
from scipy import stats

from perturbprop.maths import bounded

N = 12
TABLES = [(gained, lost) for gained in range(N + 1) for lost in range(N + 1 - gained)]


def changes(gained, lost, n):
    return np.repeat([1.0, -1.0, 0.0], [gained, lost, n - gained - lost])


@pytest.mark.parametrize(("right", "n"), [(0, 1), (0, 4), (4, 4), (3, 12), (1, 5000), (1700, 5000)])
def test_zeros_and_ones_get_clopper_and_pearsons_interval(right, n):
    expected = stats.binomtest(right, n).proportion_ci()
    assert bounded.interval(changes(right, 0, n), 0, 1) == pytest.approx(tuple(expected), abs=1e-7)


@pytest.mark.parametrize(("gained", "lost", "n"), [(0, 4, 4), (1, 9, 20), (5, 5, 12), (30, 400, 1000)])
def test_changes_get_mcnemars_test(gained, lost, n):
    expected = stats.binomtest(gained, gained + lost).pvalue
    assert bounded.p_value(changes(gained, lost, n), -1, 1) == pytest.approx(expected, rel=1e-6, abs=0)


def test_other_values_get_the_percentiles_of_their_randomly_weighted_mean():
    rng = np.random.default_rng(0)
    values, weights = rng.uniform(-0.5, 0.8, 7), rng.dirichlet(np.ones(8), 400_000)
    expected = np.quantile(weights @ [*values, -1], 0.025), np.quantile(weights @ [*values, 1], 0.975)
    assert bounded.interval(np.append(values, np.nan), -1, 1) == pytest.approx(expected, abs=3e-3)
    assert bounded.p_value(values, -1, 1, null=expected[1]) == pytest.approx(0.05, abs=2e-3)


def test_a_changes_interval_keeps_its_level_and_agrees_with_the_test():
    low, high = np.array([bounded.interval(changes(*table, N), -1, 1) for table in TABLES]).T
    p_values = np.array([bounded.p_value(changes(*table, N), -1, 1) for table in TABLES])
    assert (((low > 0) | (high < 0)) == (p_values < 0.05)).all()
    counts = [(gained, lost, N - gained - lost) for gained, lost in TABLES]
    coverage = [
        stats.multinomial.pmf(counts, N, np.array([gain, loss, 20 - gain - loss]) / 20)
        @ ((low <= (gain - loss) / 20) & ((gain - loss) / 20 <= high))
        for gain in range(20)
        for loss in range(20 - gain)
    ]
    assert 0.95 <= min(coverage) < 0.99


def test_with_many_values_it_is_the_normal_interval():
    half = 1.96 * np.sqrt((0.3 - 0.1**2) / 10_000)
    assert bounded.interval(changes(1000, 2000, 10_000), -1, 1) == pytest.approx((-0.1 - half, -0.1 + half), abs=3e-4)

import numpy as np
import pytest
import scipy.stats

from perturbprop.maths import stats
from perturbprop.maths.classifier import held_out_hits


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_bootstrap_and_t_match_scipy(rng):
    values = rng.exponential(size=(40, 3))
    direct = scipy.stats.bootstrap((values,), np.mean, n_resamples=stats.RESAMPLES, method="percentile", rng=0)
    np.testing.assert_allclose(stats.mean_interval(values), direct.confidence_interval)
    test = scipy.stats.ttest_1samp(values[:8], 0)
    np.testing.assert_allclose(stats.mean_interval(values[:8]), test.confidence_interval())
    np.testing.assert_allclose(stats.t_test(values[:8]), test.pvalue)


@pytest.mark.parametrize("n", [5, 40])
def test_intervals_cover_and_skip_missing_values(rng, n):
    values = rng.normal(size=(n, 1000))
    values[0, ::2] = np.nan
    low, high = stats.mean_interval(values)
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.98


def test_one_observation_has_no_interval():
    assert np.isnan(stats.mean_interval(np.ones((1, 2)))).all()


def test_false_discovery_skips_missing():
    np.testing.assert_allclose(stats.false_discovery(np.array([0.01, np.nan, 0.04])), [0.02, np.nan, 0.04])


def test_depth_alone_gives_an_overall_correlation_but_none_within_layers(rng):
    layers = np.repeat(np.arange(12), 12)
    x, y = (layers + rng.normal(size=144) for _ in range(2))
    assert stats.spearman(x.round(), y) == pytest.approx(scipy.stats.spearmanr(x.round(), y).statistic)
    assert stats.spearman(x, y) > 0.85
    per_layer = [scipy.stats.spearmanr(x[layers == i], y[layers == i]).statistic for i in range(12)]
    assert stats.spearman(x, y, layers) == pytest.approx(np.mean(per_layer))
    assert stats.stratified_p_value(x, y, layers) > 0.05
    assert stats.stratified_p_value(x, x + rng.normal(size=144), layers) < 0.002


def test_classifier_finds_real_classes_and_cannot_memorise(rng):
    classes, folds, noise = np.tile([0, 1, 2], 60), np.repeat(np.arange(6), 30), rng.normal(size=(180, 80))
    assert held_out_hits(noise, classes, folds).mean() < 0.45
    assert held_out_hits(np.c_[noise[:, :5], 8 * classes + noise[:, 6]], classes, folds).mean() > 0.95

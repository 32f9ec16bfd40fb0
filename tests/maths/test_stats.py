import numpy as np
import pytest
import scipy.stats

from perturbprop.maths import correlation, stats
from perturbprop.maths.classifier import held_out_hits

SIZES = [2, 4, 8, 16, 32, 64]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def missed(low, high, truth=0):
    return np.mean((low > truth) | (high < truth))


@pytest.mark.parametrize("n", [8, 40])
def test_intervals_and_tests_match_scipy(rng, n):
    values = rng.exponential(size=(n, 3))
    test = scipy.stats.ttest_1samp(values, 0)
    np.testing.assert_allclose(stats.mean_interval(values), test.confidence_interval())
    np.testing.assert_allclose(stats.t_test(values), test.pvalue)
    counts = np.array([0, 3, n])
    expected = [scipy.stats.binomtest(count, n).proportion_ci() for count in counts]
    np.testing.assert_allclose(np.transpose(stats.share_interval(counts, n)), expected, atol=1e-9)


@pytest.mark.parametrize("n", SIZES)
def test_means_miss_at_most_six_percent(rng, n):
    values = rng.normal(size=(n + 1, 20_000))
    values[0] = np.nan
    assert 0.04 < missed(*stats.mean_interval(values)) <= 0.06


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("proportional", [False, True])
def test_ratios_miss_at_most_seven_percent_and_agree_with_their_test(rng, n, proportional):
    gaps = rng.lognormal(0, 0.6, (n, 20_000))
    effects = 0.2 * gaps + 0.3 * rng.normal(size=gaps.shape) * (gaps if proportional else 1)
    low, high = stats.ratio_interval(effects, gaps)
    assert missed(low, high, 0.2) <= 0.07
    bounded = ~np.isnan(low)
    assert bounded.mean() > (0.95 if n >= 8 else 0.05)
    assert (((low > 0) | (high < 0)) == (stats.t_test(effects) < 0.05))[bounded].all()
    for end in (low, high):
        np.testing.assert_allclose(stats.t_test(effects - end * gaps)[bounded], 0.05, rtol=1e-5)


@pytest.mark.parametrize("n", SIZES[1:])
@pytest.mark.parametrize("null", ["noise", "heads differ", "passages differ along the score"])
def test_correlations_miss_at_most_seven_percent(rng, n, null):
    layers, found = np.repeat(np.arange(6), 8), []
    for trial in range(600):
        scores, values = rng.normal(size=(1, 48)), rng.normal(size=(n, 48))
        values += 3 * rng.normal(size=48) if null == "heads differ" else 0
        values += 0.3 * rng.normal(size=(n, 1)) * scores if null.startswith("passages") else 0
        found.append(correlation.correlation_of_means(scores, values, layers * (trial % 2)))
    _, low, high, p_value, passage_low, passage_high = np.concatenate(found, axis=1)
    assert missed(low, high) <= 0.07
    assert (((low > 0) | (high < 0)) == (p_value < 0.05)).all()
    assert null == "heads differ" or missed(passage_low, passage_high) <= 0.07


def test_a_correlation_of_few_passages_has_no_interval(rng):
    found = correlation.correlation_of_means(rng.normal(size=(1, 48)), rng.normal(size=(3, 48)), np.zeros(48, int))
    assert np.isnan(found).ravel().tolist() == [False, *[True] * 5]


def test_one_observation_has_no_interval():
    assert np.isnan(stats.mean_interval(np.ones((1, 2)))).all()


def test_equal_values_have_no_interval_and_prove_nothing():
    values = np.tile([0.1, -3e9, 0], (3, 1))
    assert np.isnan(stats.mean_interval(values)).all()
    np.testing.assert_array_equal(stats.t_test(values), [np.nan, np.nan, 1])
    sums = stats.RatioSums()
    sums.add(values, values + 1)
    np.testing.assert_array_equal(sums.p_value(), [np.nan, np.nan, 1])


def test_false_discovery_skips_missing():
    np.testing.assert_allclose(stats.false_discovery(np.array([0.01, np.nan, 0.04])), [0.02, np.nan, 0.04])


def test_depth_alone_gives_an_overall_correlation_but_none_within_layers(rng):
    layers = np.repeat(np.arange(12), 12)
    x, y = (layers + rng.normal(size=144) for _ in range(2))
    assert correlation.spearman(x.round(), y) == pytest.approx(scipy.stats.spearmanr(x.round(), y).statistic)
    assert correlation.spearman(x, y) > 0.85
    per_layer = [scipy.stats.spearmanr(x[layers == i], y[layers == i]).statistic for i in range(12)]
    assert correlation.spearman(x, y, layers) == pytest.approx(np.mean(per_layer))
    noise = rng.normal(size=(8, 144))
    assert correlation.correlation_of_means(x[None], y + noise, layers).p_value > 0.05
    assert correlation.correlation_of_means(x[None], x + y + noise, layers).p_value < 0.002


def test_classifier_finds_real_classes_and_cannot_memorise(rng):
    classes, folds, noise = np.tile([0, 1, 2], 60), np.repeat(np.arange(6), 30), rng.normal(size=(180, 80))
    assert held_out_hits(noise, classes, folds).mean() < 0.45
    assert held_out_hits(np.c_[noise[:, :5], 8 * classes + noise[:, 6]], classes, folds).mean() > 0.95

"""Every interval stays within its quantity's range, and those of shares keep their level under any seeds."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import perturbprop as pp
from perturbprop.analyses.answers.result import Answers
from perturbprop.analyses.levels.result import Behavior
from perturbprop.maths import stats
from perturbprop.results.conditions import POOLED
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import describe

LABELS = {"model": "m", "perturbation": "p", "rate": 0.1}


def accuracies(clean, perturbed):
    """The summary of a study, from which answers are right: [question] and [seed, question]."""
    rows = [
        pd.DataFrame({**LABELS, "seed": seed, "sample": range(len(clean)), "added_tokens": 0})
        .assign(correct_clean=np.array(clean, bool))
        .assign(correct_perturbed=np.array(own, bool))
        for seed, own in enumerate(perturbed)
    ]
    return Answers(pd.concat(rows), {POOLED: True}).summary().set_index("metric")


def test_four_questions_under_two_seeds_prove_little():
    unbroken, broken = (accuracies([1] * 4, [[right] * 4] * 2) for right in (1, 0))
    half = 1 - 0.025 ** (1 / 4)
    assert unbroken.loc["accuracy_delta", ["ci_low", "ci_high"]].tolist() == pytest.approx([-half, half])
    assert unbroken.loc["accuracy_perturbed", ["ci_low", "ci_high"]].tolist() == pytest.approx([1 - half, 1])
    assert broken.loc["accuracy_delta", ["ci_low", "p_value"]].tolist() == pytest.approx([-1, 2 / 2**4])
    nearly_all = accuracies([1] * 16, [[0] * 16, [0] * 13 + [1] * 3]).loc["accuracy_delta"]
    assert -1 <= nearly_all["ci_low"] < nearly_all["mean"] < nearly_all["ci_high"] < 0


@cache
def interval(metric, values):
    found = describe(np.array(values)[:, None], range_of(metric))
    return found["ci_low"][0], found["ci_high"][0]


def miss_rate(metric, samples, truth):
    low, high = np.array([interval(metric, tuple(np.sort(sample))) for sample in samples]).T
    return np.mean((low > truth) | (high < truth))


def test_the_summary_uses_the_intervals_that_are_simulated():
    summary = accuracies([1, 1, 0, 1], [[1, 0, 1, 0], [0, 0, 0, 1]])
    for metric, values in (("accuracy_perturbed", (0, 0.5, 0.5, 0.5)), ("accuracy_delta", (-1, -0.5, -0.5, 0.5))):
        assert summary.loc[metric, ["ci_low", "ci_high"]].tolist() == pytest.approx(interval(metric, values))


@pytest.mark.parametrize("n", [4, 8, 32])
@pytest.mark.parametrize("seeds_agree", [False, True])
@pytest.mark.parametrize(("breaks", "fixes"), [(0.1, 0), (0.5, 0.2), (0.9, 0.05)])
def test_accuracy_misses_at_most_seven_percent_under_two_seeds(n, seeds_agree, breaks, fixes):
    rng = np.random.default_rng(0)
    clean = rng.random((200, 1, n)) < 0.85
    draws = rng.random((200, 1 if seeds_agree else 2, n))
    perturbed = np.where(clean, draws > breaks, draws < fixes).mean(1)
    truth = 0.85 * (1 - breaks) + 0.15 * fixes
    assert miss_rate("accuracy_perturbed", perturbed, truth) <= 0.07
    assert miss_rate("accuracy_delta", perturbed - clean[:, 0], truth - 0.85) <= 0.07


@pytest.mark.parametrize("n", [4, 8])
def test_continuations_that_seldom_differ_miss_at_most_seven_percent(n):
    rng = np.random.default_rng(0)
    samples = (rng.random((200, n)) < 0.15) * rng.choice([0.6, 0.8], (200, n))
    assert miss_rate("generation_divergence", samples, 0.15 * 0.7) <= 0.07
    low, high = stats.mean_interval(samples.T)
    assert np.mean(~((low <= 0.105) & (high >= 0.105))) > 0.2  # so Student's interval would not do


def test_a_distances_interval_stops_at_its_bounds():
    rows = pd.DataFrame({**LABELS, "sample": range(3), "kl": [0.01, 0.02, 3], "divergence": [1, 1, 0.1]})
    summary = Behavior(rows, {}).summary().set_index("metric")
    assert summary.loc["kl", "ci_low"] == 0
    assert summary.loc["divergence", ["ci_low", "ci_high"]].tolist() == [0, 1]


def test_on_two_pairs_every_interval_lies_within_its_range(model, texts):
    conditions = [pp.perturb(model, texts[:2], kind, 0.1, max_tokens=40) for kind in ("typo", "token")]
    result, pairs = pp.compare(model, conditions, generate=3), conditions[0]
    questions = pp.perturb(model, pp.load_task("sample", 2), "swap", edits=1)
    noising = {"direction": "perturbed_to_clean"}
    exact = pp.find_circuit(model, pp.perturb(model, texts[:4], "token", max_tokens=8), verify=20).frame
    for summary, least, most in (
        (result.behavior.summary(["kl", "nll_clean", "bits_per_byte_perturbed"]), 0, np.inf),
        (result.behavior.summary(["divergence", "generation_divergence"]), 0, 1),
        (result.geometry.summary(["cka", "cosine", "cosine_floor"]), -1, 1),
        (result.attention.summary("entropy_clean"), 0, 1),
        (result.propagation.summary(), 0, 2),
        (result.signatures.select(metric=["kl", "cka_drop", "entropy_shift"]).summary(), 0, np.inf),
        (result.convergence.select(metric="generation_divergence").summary(), -1, 1),
        (pp.propagation(model, pairs[0]).summary(), 0, 2),
        (pp.evaluate(model, questions).summary().query("metric == 'logprob_clean'"), -np.inf, 0),
        (pp.word_recovery(model, pp.perturb(model, texts[:3], "swap", edits=1)).summary(), -np.inf, 1),
        (pp.patch(model, conditions[1], ["kl", "generation_divergence"], generate=3).summary(), -np.inf, 1),
        (pp.patch(model, conditions[1], **noising).summary(), 0, np.inf),
        (exact.assign(ci_low=exact["exact_low"], ci_high=exact["exact_high"]), 0, np.inf),
    ):
        ends = summary[["ci_low", "ci_high"]].dropna().to_numpy()
        assert len(ends)
        assert least - 1e-6 <= ends.min() <= ends.max() <= most + 1e-6

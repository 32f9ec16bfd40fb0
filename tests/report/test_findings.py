from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import perturbprop as pp
from perturbprop.framework.claims import Claim, Finding, closest_rival, word_findings
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.metrics.table import METRICS
from perturbprop.report.findings import statements
from perturbprop.report.glossary import definitions
from perturbprop.results.figures.labels import title_of
from tests.models import tiny
from tests.studies import cheap

SIGNED = ["nll_delta", "bits_per_byte_delta", "untouched_nll_delta", "id_delta", "entropy_delta"]
UNSIGNED = ["kl", "divergence", "generation_divergence", "cka", "cosine"]


def null_study(study, seed):
    """The study's tables, filled with noise: no condition, head or patch differs from another, or from zero."""
    rng, frames = np.random.default_rng(seed), {name: frame.copy() for name, frame in study.frames.items()}
    for name in ("behavior", "geometry", "dimension", "attention"):
        frame = frames[name]
        for column in filter(frame.__contains__, SIGNED + UNSIGNED):
            frame[column] = rng.normal(0, 0.1, len(frame)) + 0.5 * (column in UNSIGNED)
    sweep = frames["patching"]
    sweep["clean"], sweep["perturbed"] = 0.0, rng.normal(1, 0.1, sweep["sample"].max() + 1)[sweep["sample"]]
    sweep["patched"] = sweep["perturbed"] + rng.normal(0, 0.1, len(sweep))
    return replace(study, frames=frames)


def said(study, start):
    return next(line for line in study.findings if start in line)


def test_null_studies_rarely_claim_a_difference(study):
    claiming = [any(one.claims for one in statements(null_study(study, seed))) for seed in range(30)]
    assert sum(claiming) <= 3


@pytest.mark.parametrize(("shift", "words"), [(1, "harder to predict"), (-1, "easier to predict")])
def test_a_planted_change_is_found_and_worded_by_its_sign(study, shift, words):
    noise = null_study(study, 0)
    rows, sweep = noise.frames["behavior"], noise.frames["patching"]
    rows.loc[(rows["perturbation"] == "typo") & (rows["rate"] == 0.1), "untouched_nll_delta"] += shift
    sweep.loc[(sweep["layer"] == 1) & (sweep["head"] == 2) & (sweep["perturbation"] == "token"), "patched"] -= shift
    line = said(noise, "Untouched tokens")
    assert f"{words} under typo 10%" in line
    assert "clearly more than under any other condition" in line
    line = said(noise, "gap in KL")
    assert line.startswith(f"Patching head 1.2 {'closes' if shift > 0 else 'widens'} the gap")
    assert "No other cell of that sweep does as much" in line
    assert "-" not in line


def test_two_equal_effects_have_no_winner(study):
    noise = null_study(study, 0)
    rows = noise.frames["behavior"]
    rows.loc[rows["rate"] == 0.3, "kl"] += 1
    assert "no clear difference from" in said(noise, "Predictions change")


def test_nothing_wins_at_rate_zero(model, tmp_path):
    results = cheap(model, perturbations=["typo", "token"], rates=0, analyses=["behavior", "geometry"]).run(tmp_path)
    assert not any(one.claims for one in statements(results))
    assert not any("under" in line or "nan" in line for line in results.findings)


def test_the_largest_effect_is_named_whether_or_not_it_is_clear(study):
    top = study.patching.select(metric="kl").summary().dropna(subset="ci_low")
    top = top.loc[top["recovery"].abs().idxmax()]
    assert any(f"head {top['layer']}.{top['head']}" in s and f"{abs(top['recovery']):.1%}" in s for s in study.findings)
    kl = study.behavior.select(perturbation=["typo", "token"]).summary("kl").sort_values("mean").iloc[-1]
    assert f"under {kl['perturbation']} 30%: the KL from the clean run is {kl['mean']:.3g}" in study.findings[0]


def test_claims_follow_holm_and_scipy():
    def kept(*p_values):
        return [one.claims for one in word_findings([Finding(None, [Claim(p, "yes", "no")]) for p in p_values])]

    assert kept(0.04, 0.01, 0.02) == [1, 1, 1]
    assert kept(0.04, 0.01, 0.03) == [0, 1, 0]
    assert kept(np.nan, 0.03) == [0, 0]
    chain = [Claim(0.04, "first", "not first"), Claim(0.04, "second", "not second")]
    assert word_findings([Finding(None, chain)])[0].text == "first second"
    assert word_findings([Finding(None, chain)] * 2)[0].text == "not first"
    values = np.random.default_rng(0).normal([0.2, -2, 1.5], 1, (12, 3))
    assert closest_rival(values, 1) == (2, pytest.approx(stats.ttest_rel(-values[:, 1], values[:, 2]).pvalue))


def test_every_perturbation_and_metric_is_defined():
    for name in PERTURBATIONS:
        assert definitions(f"under {name} 30%", PERTURBATIONS, ())[name] == PERTURBATIONS[name].description
    assert all(definitions(title_of(name), (), ()) for name in METRICS)


def test_layers_without_attention_are_reported_as_such(tmp_path):
    results = cheap(tiny("lfm2")[0], analyses=["behavior", "geometry", "attention", "patching"]).run(tmp_path)
    assert any("head 1." in line for line in results.findings)
    assert not any("nan" in line.split() for line in results.findings)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Some attention values are missing for 10 pairs: this layer has no attention." in page


def test_a_study_finds_the_circuit_that_the_call_does(model, texts, tmp_path):
    search = {"verify": 3, "sizes": [10, 60]}
    results = cheap(model, texts=texts[:5], analyses="circuit", circuit=search, seeds=[0, 1]).run(tmp_path)
    pairs = pp.perturb(model, texts[:5], "token", 0.3, 1, max_tokens=20)
    circuit = pp.find_circuit(model, pairs.select([0, 2, 4]), verify=3)
    stored = pp.load_study(tmp_path).circuit.select(seed=1).summary()
    assert stored["sender"].tolist() == circuit.frame["sender"].tolist()
    columns = ["recovery", "ci_low", "exact_recovery"]
    np.testing.assert_allclose(stored[columns], circuit.frame[columns], atol=1e-4)
    curve = pp.faithfulness(model, pairs.select([1, 3]), "kl", circuit, sizes=[10, 60]).summary()
    np.testing.assert_allclose(results.faithfulness.select(seed=1).summary()["value"], curve["value"], atol=1e-5)
    assert "On 2 other pairs, the best" in results.findings[0]
    with pytest.raises(pp.InputError, match="circuit metric 'generation_divergence'"):
        cheap(model, analyses="circuit", circuit={"metrics": "generation_divergence"})

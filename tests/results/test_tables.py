import csv
import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from plotly.graph_objects import Figure

import perturbprop as pp
from perturbprop.analyses.causal_test.result import _central_band, _p_values
from perturbprop.analyses.levels.across_models import AcrossModels
from perturbprop.analyses.levels.disruption import BEHAVIOR_METRICS
from perturbprop.analyses.levels.result import Comparison
from perturbprop.analyses.patching.result import Patching
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.results.files import save_table

RESULTS = (
    "behavior geometry dimension attention propagation head_scores patching head_relation "
    "attack shortlist signatures convergence across_models"
)


@pytest.mark.parametrize("name", RESULTS.split())
def test_every_result_has_rows_a_summary_a_figure_and_a_display(study, name):
    result = getattr(study, name)
    assert len(result.to_frame())
    assert {"ci_low", "ci_high"} <= set(result.summary())
    assert isinstance(result.plot(), Figure)
    assert "<table>" in result._repr_html_()
    assert type(result).__name__ in repr(result)


@pytest.mark.parametrize("name", ["behavior", "geometry", "dimension"])
def test_a_perturbation_has_one_colour_in_every_curve(study, name):
    curves = getattr(study, name).plot().select_traces({"type": "scatter", "name": "typo"})
    assert {curve.line.color for curve in curves} == {PERTURBATIONS["typo"].colour}


@pytest.mark.parametrize(("name", "value"), [("attention", "mean"), ("patching", "recovery")])
def test_a_heatmap_holds_its_summary(study, name, value):
    result = getattr(study, name).select(perturbation="token", rate=0.3)
    result = result.select(metric="kl") if name == "patching" else result
    (heatmap,) = result.plot().select_traces({"type": "heatmap"})
    np.testing.assert_allclose(heatmap.z, result.summary().pivot(index="layer", columns="head", values=value))


def sweep(gaps, effects, direction="clean_to_perturbed"):
    gaps, labels = (
        np.array(gaps, float),
        {"model": "m", "perturbation": "p", "rate": 0.3, "metric": "kl", "exact": True},
    )
    patched = 1 + gaps - effects if direction == "clean_to_perturbed" else 1 + np.array(effects)
    cell = {"component": "head", "layer": 0, "head": 0, "position": np.nan, "direction": direction, "noise": 1e-3}
    frame = pd.DataFrame(
        {"sample": range(len(gaps)), "clean": 1.0, "perturbed": 1 + gaps, "patched": patched, **labels, **cell}
    )
    return Patching(frame, {}).summary().iloc[0]


@pytest.mark.parametrize("direction", ["clean_to_perturbed", "perturbed_to_clean"])
def test_recovery_is_a_ratio_of_means(direction):
    assert sweep([1, 9], [1, 1], direction)["recovery"] == pytest.approx(0.2)


def test_recovery_interval_matches_a_resampled_ratio():
    rng = np.random.default_rng(0)
    gaps = rng.uniform(1, 3, 200)
    effects = 0.3 * gaps + rng.normal(0, 0.2, 200)
    direct = scipy.stats.bootstrap(
        (effects, gaps), lambda e, g: e.mean() / g.mean(), paired=True, rng=0
    ).confidence_interval
    assert sweep(gaps, effects)[["ci_low", "ci_high"]].tolist() == pytest.approx(list(direct), abs=2e-3)


@pytest.mark.parametrize(
    ("gaps", "reason"), [([1e-4, 2e-4], "near the engine's error"), ([1, -1] * 4 + [0.1], "not distinguishable")]
)
def test_a_gap_too_small_to_divide_by(gaps, reason):
    row = sweep(gaps, np.full(len(gaps), 0.5))
    assert row[["recovery", "ci_low", "ci_high"]].isna().all()
    assert reason in row["reason"]
    assert row["effect"] == pytest.approx(0.5)


def test_one_decision_on_the_gap_serves_every_position():
    def reasons(gaps):
        rows = pd.DataFrame(
            {"sample": sample, "position": position, "perturbed": gap, "patched": gap / 2}
            for sample, gap in enumerate(gaps)
            for position in range(sample + 1)
        )
        cell = {"component": "residual", "layer": 0, "head": np.nan, "direction": "clean_to_perturbed", "exact": True}
        labels = {"model": "m", "perturbation": "p", "rate": 0.3, "metric": "kl", "clean": 0.0, "noise": 1e-3}
        return Patching(rows.assign(**cell, **labels), {}).summary()["recovery"]

    assert reasons([0.1] * 7 + [9]).tolist() == pytest.approx([0.5] * 8)  # skewed, as the KL is, but never negative
    assert reasons([-1, -1, -1, -1, 1, 1, 1, 2]).isna().all()


def test_a_cell_is_outside_the_random_band_exactly_when_its_p_value_says_so():
    values = np.random.default_rng(0).normal(size=(100, 20_000))
    low, high = _central_band(values[1:])
    outside = (values[0] < low) | (values[0] > high)
    assert (outside == (_p_values(values[0], values[1:]) <= 0.05)).all()
    assert 0.03 < outside.mean() <= 0.05
    assert np.isnan(_central_band(values[:38])).all()


@pytest.mark.slow
@pytest.mark.parametrize("passages", [16, 32, 64])
def test_separability_intervals_miss_at_most_seven_percent(passages):
    misses = []
    for seed in range(300):
        table = planted(dict.fromkeys("abc", (1, 1, 0.5)), seed=seed, n=passages).signatures.separability()
        misses.append((table["ci_low"] > [1 / 3, 1 / 3, 0]) | (table["ci_high"] < [1 / 3, 1 / 3, 0]))
    assert np.mean(misses, 0).max() <= 0.07


def test_head_statistics_match_scipy(study):
    condition = {"perturbation": "token", "rate": 0.3}
    attention = study.attention.select(**condition)
    deltas = attention.frame.pivot(index="sample", columns=["layer", "head"], values="entropy_delta")
    q_values = scipy.stats.false_discovery_control(scipy.stats.ttest_1samp(deltas, 0).pvalue)
    np.testing.assert_allclose(attention.summary()["q_value"], q_values)
    patching = study.patching.select(**condition, metric="kl")
    found = (
        pp.relate_heads(study.head_scores, attention, patching)
        .summary()
        .set_index(["response", "score", "scope"])
        .sort_index()
    )
    for response, values in (("entropy_delta", deltas.mean()), ("kl_recovery", patching.summary()["recovery"])):
        row = found.loc[response, "induction", "overall"]
        assert row["spearman"] == pytest.approx(
            scipy.stats.spearmanr(study.head_scores.frame["induction"], values).statistic
        )
        assert row["ci_low"] < row["ci_high"]


def planted(means, model="m", seed=0, n=32):
    """Behavior and CKA for n passages, from each perturbation's (behavior, NLL, CKA) means."""
    rng, behavior, geometry = np.random.default_rng(seed), [], []
    for kind, (most, nll, cka) in means.items():
        labels = {"model": model, "perturbation": kind, "rate": 0.3, "arm": "", "sample": range(n)}
        behavior.append(
            pd.DataFrame(labels | {m: rng.normal(nll if m == "nll_delta" else most, 0.1, n) for m in BEHAVIOR_METRICS})
        )
        geometry.append(pd.DataFrame(labels | {"layer": 0, "cka": rng.normal(cka, 0.01, n)}))
    return Comparison(
        {"behavior": pd.concat(behavior, ignore_index=True), "geometry": pd.concat(geometry, ignore_index=True)}, {}
    )


def test_convergence_names_the_metric_that_misleads():
    convergence = planted({"char": (2, 1, 0.2), "token": (1, 2, 0.6)}).convergence
    assert convergence.summary()["verdict"].value_counts().to_dict() == {"first": 6, "second": 1}
    assert convergence.misleading()["metric"].tolist() == ["nll_delta"]
    agreement = convergence.rank_agreement().set_index(["metric", "other"])["spearman"]
    assert [agreement["kl", "cka_drop"], agreement["kl", "nll_delta"]] == pytest.approx([1, -1])


def test_geometry_separates_what_behavior_cannot():
    table = planted({"char": (1, 1, 0.2), "token": (1, 1, 0.6)}).signatures.separability().set_index("features")
    assert table.loc["behavior", "ci_low"] < 0.5 < table.loc["behavior", "ci_high"]
    assert table.loc["all levels", "mean"] == 1


def test_consistency_across_scale_and_family():
    rising, falling = (
        {k: (m, i, 0.5) for i, (k, m) in enumerate(zip("abc", order, strict=True))} for order in ((1, 2, 3), (3, 2, 1))
    )
    rows = pd.concat(
        planted(means, name).to_frame() for name, means in (("s", rising), ("l", rising), ("other", falling))
    )
    table = AcrossModels(rows, {}, {}, {"s": "x", "l": "x", "other": "y"}).consistency().set_index("metric")
    assert table.loc[["kl", "nll_delta"], ["holds_across_scale", "holds_across_family"]].to_numpy().tolist() == [
        [True, False],
        [True, True],
    ]


def test_plot_heads_centres_signed_values_and_shares_one_scale():
    figure = pp.plot_heads({"a": torch.tensor([[-1.0, 0.5]], requires_grad=True), "b": np.array([[4.0, np.nan]])})
    assert (figure.layout.coloraxis.cmin, figure.layout.coloraxis.cmax) == (-4, 4)
    assert [trace.coloraxis for trace in figure.select_traces({"type": "heatmap"})] == ["coloraxis"] * 2
    assert figure.data[0].text[0][1] == "layer 0, head 1<br>0.5"
    assert pp.plot_heads(torch.ones(48, 25)).layout.coloraxis.cmin == 0
    with pytest.raises(pp.InputError, match=r"\[layer, head\]"):
        pp.plot_heads(torch.ones(3))


def test_csv_keeps_formulas_as_text_and_other_formats_keep_text_exact(tmp_path):
    cells = ["=1+1", "+a", "-b", "@c", " =d", "a\r=e", 'plain, "é"\nline']
    frame = pd.DataFrame({"text": cells, "delta": -1.5})
    for name in ("t.csv", "t.jsonl", "t.parquet"):
        save_table(frame, tmp_path / name)
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [[f"'{cell}" if i < 5 else cell, "-1.5"] for i, cell in enumerate(cells)]
    assert [json.loads(line)["text"] for line in (tmp_path / "t.jsonl").read_text("utf-8").splitlines()] == cells
    assert pd.read_parquet(tmp_path / "t.parquet")["text"].tolist() == cells


@pytest.mark.browser
@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")])
def test_export(chromium, tmp_path, suffix, start):
    pp.save_figure(pp.plot_heads(torch.eye(4)), tmp_path / f"heads.{suffix}")
    assert (tmp_path / f"heads.{suffix}").read_bytes().startswith(start)

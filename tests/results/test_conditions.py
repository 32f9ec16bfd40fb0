"""Conditions are grouped by what was asked for, and a selection narrows every conclusion."""

import pandas as pd
import pytest

import perturbprop as pp
from tests.studies import cheap

KINDS = ["delete", "case", "token"]


@pytest.fixture(scope="module")
def conditions(model, texts):
    return [pp.perturb(model, texts[:24], kind, edits=2, max_tokens=40) for kind in KINDS]


@pytest.fixture(scope="module")
def compared(model, conditions):
    return pp.compare(model, conditions, generate=0)


def test_kinds_at_one_number_of_edits_are_compared(compared, conditions):
    assert len({pairs.rate for pairs in conditions}) > 1
    kl = compared.signatures.select(metric="kl", edits=2).summary()
    assert kl["relative"].tolist() == pytest.approx((kl["mean"] / kl["mean"].max()).tolist())
    table = compared.signatures.separability()
    assert table[["edits", "chance", "n"]].to_numpy().tolist() == [[2, 1 / 3, 24]] * 3
    (heatmap,) = compared.signatures.plot().select_traces({"type": "heatmap"})
    assert len(heatmap.x) == 3
    figure = compared.geometry.plot()
    assert (len(list(figure.select_xaxes())), "2 edits" in figure.layout.title.text) == (1, True)


def test_curves_run_over_the_edits_and_never_mix_them_with_rates(model):
    task = pp.load_task("sample", 4)
    counted = [pp.perturb(model, task, kind, edits=edits) for kind in ("swap", "case") for edits in (2, 1)]

    def lines(conditions):
        figures = pp.compare(model, conditions, levels="behavior", generate=0), pp.evaluate(model, conditions)
        return [{tuple(line.x) for line in one.plot().select_traces({"mode": "lines+markers"})} for one in figures]

    assert lines(counted) == [{(1, 2)}, {(0, 1, 2)}]
    for places in lines([*counted[:2], pp.perturb(model, task, "swap", 0.1)]):
        assert places - {("clean",)} == {("swap with 1 edit",), ("swap with 2 edits",), ("swap 10%",)}
    answers = pp.evaluate(model, counted[:2])
    with pytest.raises(pp.InputError, match=r"select\(edits=...\)"):
        _ = answers.broken
    assert answers.select(edits=1).broken == pp.evaluate(model, counted[1]).broken


def test_a_study_of_edits_compares_its_kinds_as_the_calls_do(model, texts, compared, tmp_path):
    settings = {"texts": texts[:24], "perturbations": KINDS, "edits": 2, "max_tokens": 40}
    study = cheap(model, analyses=["behavior", "geometry", "attention"], **settings).run(tmp_path)
    pd.testing.assert_series_equal(study.signatures.separability()["mean"], compared.signatures.separability()["mean"])
    assert any(line.startswith("At 2 edits, the measures") for line in study.findings)
    assert study.pairs(model, "case").edits == 2


@pytest.mark.parametrize(
    ("selection", "kinds", "passages", "levels"),
    [
        ({"perturbation": KINDS[1:]}, slice(1, 3), 24, ["behavior", "geometry", "attention"]),
        ({"observation": range(16)}, slice(3), 16, ["behavior", "geometry", "attention"]),
        ({"level": "behavior"}, slice(3), 24, "behavior"),
        ({"metric": "cka_drop"}, slice(3), 24, "geometry"),
    ],
)
def test_separability_follows_the_selection(model, conditions, compared, selection, kinds, passages, levels):
    alone = pp.compare(model, [pairs[:passages] for pairs in conditions[kinds]], levels=levels, generate=0)
    selected = compared.signatures.select(**selection).separability()
    pd.testing.assert_frame_equal(selected, alone.signatures.separability())
    assert not selected.equals(compared.signatures.separability())


def test_other_conclusions_follow_the_selection_or_refuse_it(study, model, conditions):
    by_depth = study.across_models.select(perturbation="typo", rate=0.1, metric="cka_drop").by_depth()
    assert set(map(tuple, by_depth[["perturbation", "rate", "metric"]].to_numpy())) == {
        ("typo", 0.1, "cka"),
        ("typo", 0.1, "cosine"),
    }
    with pytest.raises(pp.InputError, match="cannot be narrowed by layer"):
        study.head_relation.select(layer=[0, 1])
    whole = pp.inspect_head(model, conditions[0][0], 1, 1, scores=pp.head_scores(model, conditions[0][:1]))
    part = whole.select(position=whole.frame["position"][1:4].tolist())
    assert (part.patterns == whole.patterns[:, 1:4, 1:4]).all()

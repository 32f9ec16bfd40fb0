import pytest

import perturbprop as pp
from perturbprop.paper.claims import judge
from perturbprop.paper.reproduction import paper_studies
from perturbprop.paper.verdicts import Estimate, judge_figure, judge_order
from perturbprop.study.planning.plan import Plan
from perturbprop.study.running.runner import run_plans
from tests.models import save_tiny


@pytest.mark.parametrize(
    ("found", "correlation", "verdict"),
    [
        ((0.52, 0.4, 0.6), False, "agrees"),
        ((0.55, 0.53, 0.6), False, "differs"),
        ((0.55, 0.52, 0.6), False, "inconclusive"),
        ((0.55, 0.53, 0.6), True, "agrees"),
        ((0.3, 0.2, 0.39), True, "differs"),
        ((), False, "not run"),
    ],
)
def test_verdicts_on_figures(found, correlation, verdict):
    assert judge_figure("", 0.5, Estimate(*found), correlation).verdict == verdict


def test_an_order_is_as_good_as_its_weakest_margin():
    clear, unclear, wrong = Estimate(1, 0.5, 1.5), Estimate(-2, -5, 1), Estimate(-1, -1.5, -0.5)
    verdicts = [
        judge_order("", dict(enumerate(m))).verdict
        for m in ([clear], [clear, unclear], [unclear, wrong], [clear, Estimate()])
    ]
    assert verdicts == ["agrees", "inconclusive", "differs", "not run"]


@pytest.mark.slow
def test_every_claim_is_judged_when_its_models_are_run(tmp_path):
    models = [save_tiny(tmp_path / "gpt2"), save_tiny(tmp_path / "Qwen2.5-0.5B", "qwen2")]
    studies = paper_studies(models, "sample", 2, max_tokens=20)
    studies += paper_studies(models, "sample", 32, ["behavior", "geometry", "attention", "patching"], max_tokens=20)
    results = run_plans([Plan(study.design) for study in studies], tmp_path / "out", None, None, False)
    verdicts = judge(results).set_index("claim")
    # A random model seldom has a clean-to-perturbed gap to recover. Token noise does move its argmax.
    assert verdicts.loc["Copying against divergence recovery, token", "n"] == 32
    absent = [claim for claim in verdicts.index[verdicts["verdict"] == "not run"] if "recovery" not in claim]
    assert [claim.split(", ")[-1] for claim in absent] == ["gpt2-medium", "gpt2-large", "gpt2-xl", "qwen2.5-1.5b"]
    rows = results.behavior.select(model=models[0], perturbation="word", rate=0.5).frame
    assert verdicts.loc["NLL at 50%, word", ["ours", "n"]].tolist() == pytest.approx([rows["nll_perturbed"].mean(), 32])
    heads = results.head_relation.select(perturbation="shuffle", rate=0.3, response="entropy_delta").frame
    paper_sign = heads["previous_token"].corr(-heads["value"], "spearman")
    row = results.head_relation.select(perturbation="shuffle", rate=0.3, response="entropy_delta").summary().iloc[0]
    interval = verdicts.loc["Previous-token against entropy delta, shuffle", ["ci_low", "ci_high"]].tolist()
    assert interval == pytest.approx([-row["passage_high"], -row["passage_low"]])
    assert verdicts.loc["Previous-token against entropy delta, shuffle", "ours"] == pytest.approx(paper_sign)
    with pytest.raises(pp.InputError, match="has 32 passages"):
        paper_studies(models, "sample", 33)


def test_a_rate_narrows_every_analysis():
    plans = [Plan(study.design) for study in paper_studies(["gpt2"], "sample", 1, rates=[0.05])]
    assert {series.condition.rate for plan in plans for series in plan.shards} == {0.05, None}
    assert "attack" in {series.analysis for plan in plans for series in plan.shards}
    with pytest.raises(pp.InputError, match="no rate"):
        paper_studies(["gpt2"], "sample", rates=[0.2])

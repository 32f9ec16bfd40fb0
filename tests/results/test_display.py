"""Every result prints within 100 columns, with what is constant said once."""

import pandas as pd
import pytest

import perturbprop as pp
from perturbprop.results.display import WIDTH, CompactTable


def assert_reads_well(result):
    text = repr(result)
    assert max(map(len, text.splitlines())) <= WIDTH, text
    assert "<NA>" not in text
    assert "nan" not in text.lower().split()
    assert "<table" in result._repr_html_()


def test_every_result_of_a_study_reads_well(study):
    names = [name for analysis in study.present for name in analysis.results]
    assert {"behavior", "patching", "head_relation", "signatures"} <= set(names)
    assert_reads_well(study)
    for name in names:
        try:
            result = getattr(study, name)
        except pp.InputError:  # this study has not run what the result needs
            continue
        assert_reads_well(result)


def test_every_result_of_a_task_reads_well(model):
    task = pp.load_task("sample", n=4)
    pairs = pp.perturb(model, task, "swap", edits=1)
    quiet = {"progress": False}
    circuit = pp.find_circuit(model, pairs, verify=2, **quiet)
    answers = pp.evaluate(model, pairs, generate=2, **quiet)
    for result in (
        answers,
        circuit,
        pp.faithfulness(model, pairs, "kl", circuit, sizes=[5], **quiet),
        pp.word_recovery(model, pairs, **quiet),
        pp.compare(model, pairs, generate=0, **quiet),
        pp.patch(model, pairs, ["kl", "answer_logprob"], component=["head", "mlp"], by_position="marks", **quiet),
        pp.patch(model, pairs, ablation="zero", **quiet),
        pp.patch(model, pairs, method="screened", **quiet),
    ):
        assert_reads_well(result)
        assert repr(result).count(model.name) == 1
    assert "accuracy" in repr(answers)


def test_what_is_constant_stands_above_and_intervals_stand_beside_their_numbers():
    rows = pd.DataFrame({"model": "m", "layer": [0, 1], "mean": [0.5, 0.25], "ci_low": 0.125, "ci_high": 0.75})
    assert CompactTable(rows.assign(mark=None, added_tokens=1.5)).lines() == [
        "model m, added_tokens 1.5",
        "layer  mean [95% interval]",
        "    0   0.5 [0.125, 0.75]",
        "    1  0.25 [0.125, 0.75]",
    ]


@pytest.mark.parametrize("letter", ["x", "漢"])
def test_columns_that_do_not_fit_are_named(letter):
    rows = pd.DataFrame({f"text_{number}": [letter * 60, "short"] for number in range(6)})
    lines = CompactTable(rows).lines()
    assert max(len(line) + line.count("漢") for line in lines) <= WIDTH
    assert lines[-1].startswith("Not shown: ")
    assert "text_5" in lines[-1]


@pytest.mark.browser
def test_results_display_without_scrolling_sideways(study, page):
    page.set_viewport_size({"width": 900, "height": 800})
    results = [study, study.behavior, study.attention, study.patching, study.head_relation, study.convergence]
    page.set_content("<body style='font:13px sans-serif'>" + "".join(result._repr_html_() for result in results))
    assert page.evaluate("document.documentElement.scrollWidth") <= 900

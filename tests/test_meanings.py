"""One name has one meaning in all the public calls."""

import numpy as np
import pandas as pd
import pytest

import perturbprop as pp
from tests.studies import cheap

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def pairs(model, texts):
    return pp.perturb(model, texts[:4], "token", 0.3, max_tokens=16)


@pytest.mark.parametrize("direction", ["clean_to_perturbed", "perturbed_to_clean"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_patch_that_closes_the_gap_has_a_positive_effect(model, pairs, direction, sign):
    def metric(logits):
        return sign * logits[0, -1, 5]

    sweep = pp.patch(model, pairs[:1], metric, component="residual", layers=2, direction=direction, **QUIET)
    (row,) = sweep.frame.to_dict("records")
    (summary,) = sweep.summary().to_dict("records")
    assert summary["recovery"] == pytest.approx(1, abs=1e-3)
    assert summary["effect"] == pytest.approx(abs(row["clean"] - row["perturbed"]), rel=1e-3)
    first, second = summary["effect_formula"].split(" − ")
    assert summary["effect"] == pytest.approx(row[first] - row[second])


def test_generate_0_always_writes_nothing(model, pairs, tmp_path):
    assert pp.compare(model, pairs, generate=0, **QUIET).behavior.frame["generation_divergence"].isna().all()
    with pytest.raises(pp.InputError, match="generate=0"):
        pp.patch(model, pairs, "generation_divergence", generate=0)
    with pytest.raises(pp.InputError, match="generate=0"):
        cheap(model, analyses="patching", patching={"metrics": "generation_divergence"}).run(tmp_path)

    written = pp.load_task("sample", n=2, choices=False)
    with pytest.raises(pp.InputError, match="generate=0"):
        pp.evaluate(model, pp.perturb(model, written, "swap", edits=1), generate=0)
    with pytest.raises(pp.InputError, match="generate=0"):
        pp.Study(models=model, task=written, analyses="answers", generate=0).run(tmp_path)


def test_each_role_patches_the_same_positions_by_name_and_in_turn(model):
    pairs = pp.perturb(model, pp.load_task("sample", n=3), "swap", edits=1)
    in_turn = pp.patch(model, pairs, component="residual", layers=0, by_position="marks", **QUIET).frame
    assert set(in_turn["mark"]) == {"edited_word", "next", "later", "last"}
    for role, rows in in_turn.groupby("mark"):
        by_name = pp.patch(model, pairs, component="residual", layers=0, positions=role, **QUIET).frame
        by_name = by_name[by_name["sample"].isin(rows["sample"])]
        np.testing.assert_allclose(by_name["patched"], rows["patched"], atol=1e-4)


def test_rank_names_an_order_and_never_edges(model, pairs):
    circuit = pp.find_circuit(model, pairs, verify=0, **QUIET)
    with pytest.raises(pp.InputError, match="rank"):
        pp.faithfulness(model, pairs, "kl", circuit, rank=[("input", "logits")])


def test_saving_a_comparison_keeps_every_measured_row(model, pairs, tmp_path):
    levels = pp.compare(model, pairs, generate=0, **QUIET)
    levels.save(tmp_path / "levels.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "levels.parquet"), levels.to_frame())
    for name in ("behavior", "geometry", "attention"):
        saved = pd.read_parquet(tmp_path / f"levels.{name}.parquet")
        pd.testing.assert_frame_equal(saved, getattr(levels, name).frame)

"""A user's own analysis runs in a study like a built-in one."""

import pandas as pd
import pytest
from distributed import Client

import perturbprop as pp
from perturbprop.study.running.cluster.client import local_cluster
from tests.studies import HOSTILE, assert_same_tables, cheap, watch_shards


def counting(extra, **look):
    """A user's analysis, with a value in its closure."""

    @pp.analysis(**look)
    def lengths(model, pairs):
        rows = [(pair.sample, len(pair.perturbed_tokens) + extra) for pair in pairs]
        return pd.DataFrame(rows, columns=["sample", "tokens"])

    return lengths


def test_its_rows_are_those_of_a_direct_call(model, texts, tmp_path, no_report):
    study = cheap(model, analyses=counting(0), perturbations="typo").run(tmp_path, progress=False)
    direct = counting(0)(model, pp.perturb(model, texts[:10], "typo", 0.3, max_tokens=20))
    pd.testing.assert_frame_equal(study.lengths.frame[["sample", "tokens"]], direct)
    (row,) = study.lengths.summary().to_dict("records")
    assert (row["perturbation"], row["metric"], row["n"]) == ("typo", "tokens", 10)
    assert row["ci_low"] < row["mean"] == pytest.approx(direct["tokens"].mean())


def test_it_resumes_and_is_computed_again_when_it_changes(model, tmp_path, monkeypatch, no_report):
    cheap(model, analyses=["behavior", counting(0)], passages=8).run(tmp_path, progress=False)
    computed = watch_shards(monkeypatch)
    before = cheap(model, analyses=["behavior", counting(0)]).run(tmp_path, progress=False)
    assert {shard.start for shard in computed} == {8}

    computed.clear()
    with pytest.warns(UserWarning, match="analysis lengths"):
        after = cheap(model, analyses=["behavior", counting(100)]).run(tmp_path, progress=False)
    assert {shard.series.analysis for shard in computed} == {"lengths"}
    assert (after.lengths.frame["tokens"] - before.lengths.frame["tokens"]).tolist() == [100] * 10


def test_it_has_a_section_and_opens_without_its_code(model, tmp_path):
    def findings(result):
        return f"There are {len(result.frame)} rows. {HOSTILE}"

    analysis = counting(0, title="Lengths of texts", findings=findings)
    study = cheap(model, analyses=analysis).run(tmp_path, progress=False)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Lengths of texts" in page
    assert "There are 10 rows." in page
    assert "<script>window.hacked" not in page

    opened = pp.load_study(tmp_path)
    pd.testing.assert_frame_equal(opened.lengths.summary(), study.lengths.summary())
    assert not opened.findings
    assert pp.load_study(tmp_path, analyses=[analysis]).findings == study.findings


def test_it_measures_both_arms_of_a_search(model, tmp_path, no_report):
    attack = {"passages": 2, "rates": 0.1, "candidates": 2}
    study = cheap(model, analyses=["hotflip", counting(0)], hotflip=attack).run(tmp_path, progress=False)
    arms = study.lengths.frame.groupby("perturbation")["arm"].first().to_dict()
    assert arms == {"hotflip": "attack", "hotflip_control": "control", "token": ""}


def test_rows_by_head_are_drawn_as_a_heatmap(model, tmp_path, no_report):
    def by_head(model, pairs):
        rows = [(pair.sample, layer, head, layer - head / 10) for pair in pairs for layer in (0, 1) for head in (0, 1)]
        return pd.DataFrame(rows, columns=["sample", "layer", "head", "value"])

    figure = cheap(model, analyses=by_head).run(tmp_path, progress=False).by_head.plot()
    (heatmap,) = figure.select_traces({"type": "heatmap"})
    assert [*heatmap.z[0], *heatmap.z[1]] == pytest.approx([0, -0.1, 1, 0.9])


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1, 2], "return a pandas DataFrame"),
        (pd.DataFrame({"value": [1.0]}), "no column named sample"),
        (pd.DataFrame({"sample": [99], "value": [1.0]}), "sample 99"),
        (pd.DataFrame({"sample": [0], "model": ["other"]}), "column model"),
    ],
)
def test_rows_that_cannot_be_stored_are_refused(model, tmp_path, returned, message):
    with pytest.raises(pp.InputError, match=message):
        cheap(model, analyses={"mine": lambda model, pairs: returned}).run(tmp_path, progress=False)


@pytest.mark.parametrize("name", ["behavior", "pairs", "excluded", "findings", "../up", "_hidden"])
def test_a_name_that_is_taken_or_unsafe_is_refused(name):
    with pytest.raises(pp.InputError, match="name"):
        pp.Study(analyses={name: lambda model, pairs: pd.DataFrame()})


@pytest.mark.slow
def test_it_runs_on_dask(model_folder, tmp_path):
    study = cheap(model_folder, analyses=counting(3, title="Lengths"))
    with local_cluster(1) as workers, Client(workers, set_as_default=False) as client:
        there = study.run(tmp_path / "there", client=client, progress=False)
    assert_same_tables(there, study.run(tmp_path / "here", progress=False))

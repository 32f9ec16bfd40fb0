import errno
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import perturbprop as pp
from perturbprop.study.storage.shard_files import ShardFiles
from perturbprop.study.storage.writer import locked
from tests.models import boot, save_tiny, tiny, tiny_hf
from tests.studies import assert_same_tables, cheap, shard_files, small, watch_shards


def test_a_study_gives_what_the_python_calls_give(study, model_folder, texts):
    model = pp.load_model(model_folder)
    pairs = pp.perturb(model, texts[:18], "typo", 0.3, max_tokens=24)
    direct, condition = pp.compare(model, pairs, generate=2), {"perturbation": "typo", "rate": 0.3}
    for table in ("behavior", "geometry", "dimension", "attention"):
        pd.testing.assert_frame_equal(getattr(study, table).select(**condition).frame, direct.frames[table], atol=1e-4)
    swept = study.patching.select(**condition, metric="kl").frame.drop(columns="precision")
    pd.testing.assert_frame_equal(swept, pp.patch(model, pairs[:9]).frame, atol=1e-4)
    pd.testing.assert_frame_equal(study.pairs(model, "typo", 0.3).to_frame(), pairs.to_frame())
    attack, control = pp.hotflip(model, texts[:9], 0.1, candidates=3, max_tokens=24)
    pd.testing.assert_frame_equal(
        study.attack.frame, pp.compare_attack(model, attack, control).frame.drop(columns="seed"), atol=1e-4
    )
    assert (study.folder / "report.html").exists()


@pytest.mark.slow
def test_adding_computes_only_what_is_new(model_folder, tmp_path, monkeypatch, no_report):
    out, other = tmp_path / "out", save_tiny(tmp_path / "other", "llama")
    cheap(model_folder, passages=9).run(out)
    before, computed = shard_files(out), watch_shards(monkeypatch)
    cheap(model_folder, passages=4).run(out)
    assert not computed
    larger = cheap([model_folder, other], rates=[0.3, 0.5], analyses=["behavior", "geometry"])
    results = larger.run(out)
    assert len(computed) == 2 * 2 * 3 * 2 - 2  # all but the first group's pairs and behavior
    assert before.items() <= shard_files(out).items()
    assert_same_tables(results, larger.run(tmp_path / "fresh"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_tokens": 9}, "max_tokens is 20 there and 9 here.*--out"),
        ({"texts": ["other text"]}, "the texts differ"),
        ({"generate": 2}, "generate is 0"),
    ],
)
def test_conflicts_are_refused_and_change_nothing(model_folder, tmp_path, changes, message, no_report):
    cheap(model_folder).run(tmp_path)
    manifest = (tmp_path / "manifest.json").read_bytes()
    with pytest.raises(pp.InputError, match=message):
        cheap(model_folder, **changes).run(tmp_path)
    assert (tmp_path / "manifest.json").read_bytes() == manifest


def test_a_mistaken_first_attempt_binds_nobody(model_folder, tmp_path, no_report):
    with pytest.raises(pp.InputError, match="no head 9"):
        cheap(model_folder, analyses=["behavior", "patching"], patching={"heads": 9}).run(tmp_path)
    results = cheap(model_folder, analyses=["behavior", "patching"], patching={"heads": 1}).run(tmp_path)
    assert results.complete
    assert not results.failures


def test_a_second_writer_and_a_foreign_folder_are_refused(model_folder, tmp_path):
    with locked(tmp_path), pytest.raises(pp.InputError, match="Another process"):
        cheap(model_folder).run(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(pp.InputError, match="not a study"):
        cheap(model_folder).run(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:60] + bytes(200) + data[260:]]
)
def test_a_damaged_shard_loses_no_other(study, model_folder, tmp_path, damage, no_report):
    shutil.copytree(study.folder, tmp_path, dirs_exist_ok=True)
    victim = min(tmp_path.glob("units/attention/*"))
    victim.write_bytes(damage(victim.read_bytes()))
    before = shard_files(tmp_path)
    with pytest.warns(UserWarning, match="1 attention"):
        assert len(pp.load_study(tmp_path).behavior.frame) == len(study.behavior.frame)
    assert_same_tables(small(model_folder).run(tmp_path), study)
    assert [path for path, changed in shard_files(tmp_path).items() if changed != before[path]] == [victim]


def test_a_full_disk_loses_no_shard(model_folder, tmp_path, monkeypatch, no_report):
    write, room = Path.write_bytes, iter([True])

    def filling(path, data):
        if path.parent.name == "behavior" and not next(room, False):
            write(path, data[:4])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    with monkeypatch.context() as patched, pytest.raises(pp.InputError, match="No space left"):
        patched.setattr(Path, "write_bytes", filling)
        cheap(model_folder).run(tmp_path)
    assert not list(tmp_path.rglob("*.tmp"))
    with pytest.warns(UserWarning, match="partial"):
        assert len(pp.load_study(tmp_path).behavior.frame) == 8
    assert len(cheap(model_folder).run(tmp_path).behavior.frame) == 10


def test_excluded_passages_are_stored_with_their_reason(model, texts, tmp_path):
    analyses = ["behavior", "geometry", "attention", "patching", "hotflip"]
    with pytest.warns(UserWarning, match="pairs excluded"):
        results = cheap(
            model,
            texts=[*[""] * 8, texts[0], "你好"],
            perturbations="typo",
            analyses=analyses,
            hotflip={"candidates": 2},
        ).run(tmp_path)
    assert results.behavior.select(perturbation="typo").frame["sample"].tolist() == [8]
    assert results.pairs(model, "typo", 0.3).excluded.keys() == {*range(8), 9}


@pytest.mark.parametrize(
    "sweep",
    [{"ablation": "mean"}, {"method": "screened", "top": 2}, {"component": ["head", "mlp"], "by_position": True}],
)
def test_sweeps_that_need_all_passages_match_one_call(model, texts, tmp_path, sweep, no_report):
    results = cheap(model, analyses="patching", max_tokens=8, patching=sweep).run(tmp_path)
    direct = pp.patch(model, pp.perturb(model, texts[:10], "token", max_tokens=8), **sweep)
    pd.testing.assert_frame_equal(results.patching.frame.drop(columns="precision"), direct.frame, atol=1e-5)


def test_dry_run_measures_and_writes_nothing(study, model_folder, tmp_path):
    estimate = small(model_folder).dry_run(tmp_path / "out")
    assert set(estimate["analysis"]) == {"pairs", "compare", "heads", "patching", "attack", "shortlist"}
    assert (estimate["seconds"] > 0).all()
    assert not (tmp_path / "out").exists()
    assert small(model_folder).dry_run(study.folder).empty


@pytest.mark.slow
def test_seeds_are_added_later_and_a_passage_counts_once(model, texts, tmp_path, monkeypatch):
    settings = {"analyses": ["behavior", "geometry", "attention", "patching", "hotflip"], "patching": {"layers": 2}}
    settings |= {"hotflip": {"passages": 2, "candidates": 2, "rates": 0.1}}
    cheap(model, seed=2, **settings).run(tmp_path)
    computed = watch_shards(monkeypatch)
    results = cheap(model, seeds=[0, 1, 2], **settings).run(tmp_path)
    assert {shard.series.condition.seed for shard in computed} == {0, 1}
    for name, frame in results.frames.items():
        assert set(frame["seed"]) == ({0} if name == "head_scores" else {0, 1, 2}), name

    pairs = [pp.perturb(model, texts[:10], "token", 0.3, seed, max_tokens=20) for seed in range(3)]
    kl = np.array([pp.compare(model, own, generate=0).behavior.frame["kl"] for own in pairs])
    found = results.behavior.select(perturbation="token").summary("kl")
    interval = stats.ttest_1samp(kl.mean(0), 0).confidence_interval()
    assert found[["n", "ci_low", "ci_high"]].to_numpy().tolist() == [pytest.approx([10, *interval], rel=1e-4)]
    assert interval != pytest.approx(stats.ttest_1samp(kl.ravel(), 0).confidence_interval(), rel=1e-4)
    assert set(results.patching.summary()["n"]) == {10}
    assert set(results.attack.summary()["n"]) == {2, 1}  # passages, and for dimension their one group
    assert set(results.head_relation.summary()["n"]) == {10, 2}
    pd.testing.assert_frame_equal(results.pairs(model, "token", 0.3, seed=1).to_frame(), pairs[1].to_frame())
    with pytest.raises(pp.InputError, match="choose one with seed="):
        results.pairs(model, "token", 0.3)


def test_token_ids_as_answers_need_one_tokenizer(model, tmp_path, no_report):
    pairs = [{"clean": "the cat sat on", "perturbed": "the dog sat on", "yes_idx": 5, "no_idx": 7}]
    settings = {"pairs": pairs, "correct": "yes_idx", "incorrect": "no_idx", "analyses": "patching"}
    settings |= {"patching": {"metrics": "logit_diff"}}
    other, alike = boot(tiny_hf("gpt2"), "other", vocabulary=1500), tiny("llama")[0]
    with pytest.raises(pp.InputError, match="different tokenizers"):
        pp.Study(models=[model, other], **settings).run(tmp_path)
    assert not shard_files(tmp_path)
    results = pp.Study(models=[model, alike], **settings).run(tmp_path)
    direct = pp.patch(model, pp.Pairs.from_texts(model, "the cat sat on", "the dog sat on"), pp.LogitDiff(5, 7))
    found = results.patching.select(model=model.name).frame
    assert found["patched"].tolist() == pytest.approx(direct.frame["patched"].tolist(), abs=1e-5)
    assert found["seed"].isna().all()
    with pytest.raises(pp.InputError, match="different tokenizers"):
        pp.Study(models=other, **settings).run(tmp_path)


def test_a_run_leaves_no_stale_table_or_temporary_file(model, tmp_path, monkeypatch):
    cheap(model, analyses="geometry").run(tmp_path)
    litter = [
        tmp_path / name for name in (".manifest.json.1.tmp", ".pairs.parquet.1.tmp", "units/pairs/.a.parquet.1.tmp")
    ]
    for path in (*litter, tmp_path / ".mine.tmp"):
        path.touch()
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(ShardFiles, "write", Mock(side_effect=KeyboardInterrupt))
        cheap(model, analyses="geometry", rates=0.5).run(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"manifest.json", "units", ".mine.tmp"}
    assert not any(path.exists() for path in litter)


def test_a_run_replaces_neither_its_input_nor_a_stranger(model, tmp_path, no_report):
    cheap(model).run(tmp_path)
    with pytest.raises(pp.InputError, match="is an input"):
        cheap(model, texts=tmp_path / "pairs.parquet", column="clean_text").run(tmp_path)
    (tmp_path / "patching.parquet").write_text("mine")
    with pytest.raises(pp.InputError, match="did not write"):
        cheap(model, analyses="patching").run(tmp_path)
    cheap(model, rates=0.5).run(tmp_path)
    assert (tmp_path / "patching.parquet").read_text() == "mine"

import errno
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time

import pandas as pd
import psutil
import pyarrow.parquet
import pytest
from distributed import Client

import perturbprop as pp
from perturbprop.study import plan, work
from perturbprop.study.executors import _local_cluster
from perturbprop.study.store import Store
from tests.models import save_tiny
from tests.studies import assert_same_tables, cheap, small


def unit_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("units/*/*.parquet")}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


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
    pd.testing.assert_frame_equal(study.attack.frame, pp.compare_attack(model, attack, control).frame, atol=1e-4)
    assert (study.folder / "report.html").exists()


def test_killed_ten_times_and_resumed(study, model_folder, tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(
        ["perturbprop.study.runner", "perturbprop.study.work", "transformer_lens.model_bridge"]
    )
    total = len(unit_files(study.folder))
    for moment in sorted(rng.sample(range(1, int(0.8 * total)), 10)):
        process = context.Process(target=small(model_folder).run, args=(tmp_path,), kwargs={"progress": False})
        enough = max(moment, len(unit_files(tmp_path)) + 1)
        process.start()
        wait_for(lambda enough=enough: len(list(tmp_path.glob("units/*/*.parquet"))) >= enough)
        time.sleep(rng.random() / 200)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    with pytest.warns(UserWarning, match="partial: .* units are missing"):
        assert pp.load_study(tmp_path).write_report().exists()
    assert_same_tables(small(model_folder).run(tmp_path), study)


def test_two_workers_with_one_killed_listen_on_loopback_only(study, model_folder, tmp_path):
    with _local_cluster(2) as cluster, Client(cluster) as client:
        processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
        assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
        killer = threading.Thread(
            target=lambda: (wait_for(lambda: len(unit_files(tmp_path)) > 30), processes[1].kill())
        )
        killer.start()
        client.run(lambda: __import__("torch").set_num_threads(1))
        results = small(model_folder, batch_size=3).run(tmp_path, client=client.scheduler.address)
        killer.join()
        assert processes[1].pid not in client.run(os.getpid).values()
    assert_same_tables(results, study)


def test_adding_computes_only_what_is_new(model_folder, tmp_path, monkeypatch):
    out, other = tmp_path / "out", save_tiny(tmp_path / "other", "llama")
    cheap(model_folder, passages=9).run(out)
    before, computed, perform = unit_files(out), [], work.perform
    monkeypatch.setattr(
        work,
        "perform",
        lambda source, run, task: computed.extend(task.units if task else ()) or perform(source, run, task),
    )
    cheap(model_folder, passages=4).run(out)
    assert not computed
    larger = cheap([model_folder, other], rates=[0.3, 0.5], analyses=["behavior", "geometry"])
    results = larger.run(out)
    assert len(computed) == 2 * 2 * 3 * 2 - 2  # all but the first group's pairs and behavior
    assert before.items() <= unit_files(out).items()
    assert_same_tables(results, larger.run(tmp_path / "fresh"))

    computed.clear()
    monkeypatch.setitem(plan.KINDS, "behavior", (2, ["behavior"]))
    assert pp.load_study(out).complete
    assert len(larger.run(out).behavior.frame) == 40
    assert [unit.kind for unit in computed] == ["behavior"] * 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"texts": ["other text"]}, "the texts differ"),
        ({"generate": 2}, "generate is 0"),
    ],
)
def test_conflicts_are_refused_and_change_nothing(model_folder, tmp_path, changes, message):
    cheap(model_folder).run(tmp_path)
    manifest = (tmp_path / "manifest.json").read_bytes()
    with pytest.raises(pp.InputError, match=message):
        cheap(model_folder, **changes).run(tmp_path)
    assert (tmp_path / "manifest.json").read_bytes() == manifest


def test_other_weights_under_one_name_are_refused(tmp_path):
    cheap(save_tiny(tmp_path / "model")).run(tmp_path / "out")
    with pytest.raises(pp.InputError, match="other weights"):
        cheap(save_tiny(tmp_path / "model", seed=1), rates=[0.3, 0.5]).run(tmp_path / "out")
    assert pp.load_study(tmp_path / "out").complete


def test_a_mistaken_first_attempt_binds_nobody(model_folder, tmp_path):
    with pytest.raises(pp.InputError, match="no head 9"):
        cheap(model_folder, analyses=["behavior", "patching"], patching={"heads": 9}).run(tmp_path)
    results = cheap(model_folder, analyses=["behavior", "patching"], patching={"heads": 1}).run(tmp_path)
    assert results.complete
    assert not results.failures


def test_a_second_writer_and_a_foreign_folder_are_refused(model_folder, tmp_path):
    with Store.writing(tmp_path), pytest.raises(pp.InputError, match="Another process"):
        cheap(model_folder).run(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(pp.InputError, match="not a study"):
        cheap(model_folder).run(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:60] + bytes(200) + data[260:]]
)
def test_a_damaged_unit_loses_no_other(study, model_folder, tmp_path, damage):
    shutil.copytree(study.folder, tmp_path, dirs_exist_ok=True)
    victim = min(tmp_path.glob("units/attention/*"))
    victim.write_bytes(damage(victim.read_bytes()))
    before = unit_files(tmp_path)
    with pytest.warns(UserWarning, match="1 attention"):
        assert len(pp.load_study(tmp_path).behavior.frame) == len(study.behavior.frame)
    assert_same_tables(small(model_folder).run(tmp_path), study)
    assert [path for path, changed in unit_files(tmp_path).items() if changed != before[path]] == [victim]


def test_a_full_disk_loses_no_unit(model_folder, tmp_path, monkeypatch):
    write, room = pyarrow.parquet.write_table, iter([True] * 4)

    def filling(table, path, **options):
        if not next(room, False):
            path.write_bytes(b"PAR1")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(table, path, **options)

    with monkeypatch.context() as patched, pytest.raises(pp.InputError, match="No space left"):
        patched.setattr(pyarrow.parquet, "write_table", filling)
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
def test_sweeps_that_need_all_passages_match_one_call(model, texts, tmp_path, sweep):
    results = cheap(model, analyses="patching", max_tokens=8, patching=sweep).run(tmp_path)
    direct = pp.patch(model, pp.perturb(model, texts[:10], "token", max_tokens=8), **sweep)
    pd.testing.assert_frame_equal(results.patching.frame.drop(columns="precision"), direct.frame, atol=1e-5)


def test_dry_run_measures_and_writes_nothing(study, model_folder, tmp_path):
    estimate = small(model_folder).dry_run(tmp_path / "out")
    assert set(estimate["analysis"]) == {"compare", "heads", "patching", "attack", "shortlist"}
    assert (estimate["seconds"] > 0).all()
    assert not (tmp_path / "out").exists()
    assert small(model_folder).dry_run(study.folder).empty

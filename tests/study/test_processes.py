"""Runs that are killed, and runs on Dask."""

import multiprocessing
import os
import random
import signal
import threading
import time
import urllib.request

import psutil
import pytest
import torch
from distributed import Client, Security

import perturbprop as pp
from perturbprop.study.running.cluster import client as cluster
from tests.studies import assert_same_tables, cheap, dropping, reading, shard_files, small


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
def test_killed_ten_times_during_the_work_and_resumed(study, model_folder, tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["perturbprop.study.running.runner", "transformer_lens.model_bridge"])
    total, whole = len(shard_files(study.folder)), {}
    for moment in sorted(rng.sample(range(1, int(0.7 * total)), 10)):
        process = context.Process(target=small(model_folder).run, args=(tmp_path,), kwargs={"progress": False})
        enough = max(moment, len(shard_files(tmp_path)) + 1)
        process.start()
        wait_for(lambda enough=enough: len(list(tmp_path.glob("units/*/*.parquet"))) >= enough)
        time.sleep(rng.random() / 500)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        with pytest.warns(UserWarning, match="partial: .* shards are missing"):  # so the work was not yet done
            partial = pp.load_study(tmp_path)
        files = shard_files(tmp_path)
        assert whole.items() <= files.items()
        keys = {
            shard.key
            for shards in partial.store.shards.values()
            for shard in shards
            if partial.store.files.is_whole(shard)
        }
        whole = {path: written for path, written in files.items() if path.stem in keys}
    assert partial.write_report().exists()
    assert_same_tables(small(model_folder).run(tmp_path), study)
    assert whole.items() <= shard_files(tmp_path).items()
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.fixture(scope="module")
def client():
    with cluster.local_cluster(2) as workers, Client(workers, set_as_default=False) as client:
        yield client


@pytest.mark.slow
def test_a_local_cluster_turns_strangers_away(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    # This stranger accepts any server, so it is the cluster that must refuse it.
    stranger = Security.temporary()
    stranger.tls_ca_file = client.security.tls_ca_file
    for address in (client.scheduler.address, *client.nthreads()):
        for target, security in ((address.replace("tls:", "tcp:"), None), (address, stranger)):
            with pytest.raises(OSError):
                Client(target, security=security, timeout=1, set_as_default=False)
    with Client(client.scheduler.address, security=client.security, timeout=5, set_as_default=False) as friend:
        assert friend.submit(abs, -1).result() == 1
    with pytest.raises(pp.InputError, match="credentials"), cluster.connected(None, client.scheduler.address):
        pass
    port = client.scheduler_info()["services"]["dashboard"]
    with pytest.raises(OSError, match="404"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/info/main/workers.html"
        )


@pytest.mark.slow
def test_functions_run_on_workers_with_the_threads_they_were_given(client, model_folder, tmp_path):
    def threads(logits):
        return logits[0, 0, 0] * 0 + torch.get_num_threads()

    settings = {"perturbations": dropping("e"), "analyses": ["behavior", "patching"], "seeds": [0, 1]}
    study = cheap(model_folder, **settings, patching={"metrics": reading(5), "layers": 2})
    assert_same_tables(study.run(tmp_path / "there", client=client), study.run(tmp_path / "here"))
    before = client.run(lambda: os.environ["OMP_NUM_THREADS"])
    client.run(lambda: os.environ.update(OMP_NUM_THREADS="2"))
    study = cheap(model_folder, analyses="patching", passages=1, patching={"metrics": threads, "heads": [(2, 0)]})
    found = study.run(tmp_path / "threads", client=client).patching.frame["clean"].tolist()
    client.run(lambda: os.environ.update(OMP_NUM_THREADS=min(before.values())))
    assert found == [2]


@pytest.mark.slow
def test_a_lost_worker_loses_nothing(client, study, model_folder, tmp_path):
    victim = psutil.Process(min(client.run(os.getpid).values()))
    stored_at_the_kill = []

    def kill():
        wait_for(lambda: len(shard_files(tmp_path)) > 30)
        victim.kill()
        stored_at_the_kill.append(len(shard_files(tmp_path)))

    (killer := threading.Thread(target=kill)).start()
    results = small(model_folder, batch_size=3).run(tmp_path, client=client)
    killer.join()
    assert stored_at_the_kill[0] < len(shard_files(tmp_path))
    assert_same_tables(results, study)


@pytest.mark.parametrize(
    ("environment", "workers", "threads"),
    [({}, 1, 16), ({}, 4, 4), ({"SLURM_CPUS_PER_TASK": "8"}, 1, 8), ({"OMP_NUM_THREADS": "6"}, 4, 6), ({}, 32, 1)],
)
def test_a_worker_takes_its_share_of_the_cores(monkeypatch, environment, workers, threads):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(cluster, "CPU_COUNT", 16)
    assert cluster.cluster_threads(workers) == threads

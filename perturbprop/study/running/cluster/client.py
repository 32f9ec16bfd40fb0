"""Runs work items on Dask, on a private local cluster or on the user's own."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import dask
import torch
from dask.system import CPU_COUNT
from distributed import Client, Future, LocalCluster, as_completed, get_worker
from distributed.comm import get_address_host

from perturbprop.engine.sizing import COPIES_ON_HOST
from perturbprop.errors import InputError, check_count
from perturbprop.framework.shards import WorkItem
from perturbprop.study.running.cluster.packed_job import PackedJob
from perturbprop.study.running.worker import Job, WorkResult, perform

# With only a few work items submitted for each worker, results are stored and freed as they come.
_IN_FLIGHT_PER_WORKER = 2
_CONNECT_SECONDS = 20


@contextmanager
def local_cluster(workers: int) -> Iterator[LocalCluster]:
    """Starts workers on this machine.

    Other accounts can reach 127.0.0.1 too, and a Dask client can run any code. So every connection needs the cluster's
    temporary certificate, and the status pages, which have no login, are off.
    """
    check_count("workers", workers)
    no_pages: dict[str, Any] = {f"distributed.{process}.http.routes": [] for process in ("scheduler", "worker")}
    # Dask sets its workers' one-thread limits in this process's environment, where later programs would inherit them.
    added_variables = dask.config.get("distributed.nanny.pre-spawn-environ").keys() - os.environ.keys()
    try:
        with (
            dask.config.set(no_pages),
            LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                security=True,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.ERROR,
                memory_limit=0,  # or Dask would restart a worker for holding its model
            ) as cluster,
        ):
            yield cluster
    finally:
        for name in added_variables:
            os.environ.pop(name, None)


@contextmanager
def connected(workers: int | None, client: Any) -> Iterator[Client]:
    """Yields a client of a new local cluster, or of the user's client, cluster or address."""
    if isinstance(client, Client):
        yield client
        return
    with ExitStack() as stack:
        target = client if workers is None else stack.enter_context(local_cluster(workers))
        try:
            connection = stack.enter_context(Client(target, set_as_default=False, timeout=_CONNECT_SECONDS))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler lets this client in at {target}: check the address, and for tls:// the "
                "credentials in your Dask configuration."
            ) from error
        yield connection


def run_on_cluster(
    client: Client, local_workers: int | None, job: Job, work_items: Iterable[WorkItem | None]
) -> Iterator[WorkResult]:
    """Yields each work item's result as it finishes. `local_workers` is None for the user's own cluster."""
    packed = PackedJob.of(job)
    local_threads = None if local_workers is None else max(1, torch.get_num_threads() // local_workers)
    waiting = iter(work_items)
    in_flight: set[Future] = set()
    finishing = as_completed(loop=client.loop)
    try:
        while True:
            # Workers can join and leave during a run, so they are counted each time.
            workers_by_host = Counter(map(get_address_host, client.nthreads()))
            room = _IN_FLIGHT_PER_WORKER * max(1, workers_by_host.total()) - len(in_flight)
            for work in islice(waiting, max(0, room)):
                future = client.submit(_RemoteCall(packed, work, local_threads, workers_by_host), pure=False)
                in_flight.add(future)
                finishing.add(future)
            if not in_flight:
                return
            finished = next(finishing)
            in_flight.remove(finished)
            yield finished.result()
    finally:
        client.cancel(list(in_flight))


def cluster_threads(workers_on_host: int) -> int:
    """Returns how many cores one worker of the user's cluster may use.

    Dask sets MKL_NUM_THREADS and OMP_NUM_THREADS to 1 unless the user has set them, and PyTorch obeys the first.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 1:
        return int(asked)
    allotted = int(os.environ.get("SLURM_CPUS_PER_TASK", CPU_COUNT))
    fair_share = (os.cpu_count() or 1) // workers_on_host
    return max(1, min(CPU_COUNT, allotted, fair_share))


_UNPACKED: dict[bytes, Job] = {}  # on a worker, the one job that it has unpacked and checked


@dataclass(frozen=True)
class _RemoteCall:
    """One work item as a callable, which Dask sends as it is and does not search for futures."""

    packed: PackedJob
    work: WorkItem | None
    local_threads: int | None  # None on the user's own cluster
    workers_by_host: Mapping[str, int]

    def __call__(self) -> WorkResult:
        worker = get_worker()
        workers_on_host = self.workers_by_host.get(worker.ip, 1)
        torch.set_num_threads(self.local_threads or cluster_threads(workers_on_host))
        COPIES_ON_HOST.set(workers_on_host)
        if self.packed.pickled not in _UNPACKED:
            _UNPACKED.clear()
            _UNPACKED[self.packed.pickled] = self.packed.unpack()
        job = _UNPACKED[self.packed.pickled]
        if self.local_threads is not None:
            job = _on_own_gpu(job, worker_number=int(worker.name))
        return perform(job, self.work)


def _on_own_gpu(job: Job, worker_number: int) -> Job:
    """Lets local workers take the GPUs in turn, unless the user chose a device."""
    if job.source.options["device"] not in (None, "cuda") or not torch.cuda.is_available():
        return job
    options = {**job.source.options, "device": f"cuda:{worker_number % torch.cuda.device_count()}"}
    return replace(job, source=replace(job.source, options=options))

"""Running tasks on Dask: a private local cluster or the user's own."""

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
from distributed import Client, LocalCluster, as_completed, get_worker
from distributed.comm import get_address_host

from perturbprop.errors import InputError, check_count
from perturbprop.study.cluster.parcel import Parcel
from perturbprop.study.units import Task
from perturbprop.study.worker import Job, Outcome, perform


@contextmanager
def local_cluster(workers: int) -> Iterator[LocalCluster]:
    """Workers on this machine. Other accounts can reach 127.0.0.1 too, and a Dask client can run any code.

    So every connection needs the cluster's temporary certificate, and the status pages, which have no login, are off.
    """
    check_count("workers", workers)
    no_pages: dict[str, Any] = {f"distributed.{process}.http.routes": [] for process in ("scheduler", "worker")}
    # Dask sets its workers' one-thread limits in this process's environment, where later programs would inherit them.
    added = dask.config.get("distributed.nanny.pre-spawn-environ").keys() - os.environ.keys()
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
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def connected(workers: int | None, client: Any) -> Iterator[Client]:
    """A client of a new local cluster, or of the user's client, cluster or address."""
    with ExitStack() as stack:
        target = client if workers is None else stack.enter_context(local_cluster(workers))
        try:
            own = isinstance(target, Client)
            client = target if own else stack.enter_context(Client(target, set_as_default=False, timeout=20))
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler lets this client in at {target}: check the address, and for tls:// the "
                "credentials in your Dask configuration."
            ) from error
        yield client


def run_tasks(client: Client, local_workers: int | None, job: Job, tasks: Iterable[Task | None]) -> Iterator[Outcome]:
    """Keep a few tasks per worker in flight, so that results are stored, and freed, as they come."""
    parcel = Parcel.of(job)
    threads = None if local_workers is None else max(1, torch.get_num_threads() // local_workers)
    waiting, flying = iter(tasks), as_completed(loop=client.loop)
    futures: set[Any] = set()
    try:
        while True:
            neighbours = Counter(map(get_address_host, client.nthreads()))
            for task in islice(waiting, max(0, 2 * max(1, neighbours.total()) - len(futures))):
                futures.add(future := client.submit(_Call(parcel, task, threads, neighbours), pure=False))
                flying.add(future)
            if not futures:
                return
            futures.remove(future := next(flying))
            yield future.result()
    finally:
        client.cancel(list(futures))


def cluster_threads(workers_on_host: int) -> int:
    """The cores that one worker of the user's cluster may use.

    Dask sets MKL_NUM_THREADS and OMP_NUM_THREADS to 1 unless the user has set them, and PyTorch obeys the first.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 1:
        return int(asked)
    allotted = int(os.environ.get("SLURM_CPUS_PER_TASK", CPU_COUNT))
    return max(1, min(CPU_COUNT, allotted, (os.cpu_count() or 1) // workers_on_host))


_OPENED: dict[bytes, Job] = {}  # on a worker, the one job that it has unpacked and checked


@dataclass(frozen=True)
class _Call:
    """One task as a callable, which Dask sends as it is and does not search for futures."""

    parcel: Parcel
    task: Task | None
    local_threads: int | None
    neighbours: Mapping[str, int]  # how many workers each host has

    def __call__(self) -> Outcome:
        worker = get_worker()
        torch.set_num_threads(self.local_threads or cluster_threads(self.neighbours.get(worker.ip, 1)))
        if (job := _OPENED.get(self.parcel.pickled)) is None:
            _OPENED.clear()
            job = _OPENED[self.parcel.pickled] = self.parcel.open()
        if self.local_threads and job.source.options["device"] in (None, "cuda") and torch.cuda.is_available():
            options = {**job.source.options, "device": f"cuda:{int(worker.name) % torch.cuda.device_count()}"}
            job = replace(job, source=replace(job.source, options=options))
        return perform(job, self.task)

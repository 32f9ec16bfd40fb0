"""Where tasks run: in this process, or on Dask workers."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import Any

from perturbprop.errors import InputError, check_count
from perturbprop.study.plan import Task

# From a model's source, the run's id and tasks, to each task's outcome as it finishes: see `work.perform`.
Executor = Callable[[Any, str, Iterable[Task | None]], Iterator[Any]]


@contextmanager
def executor_for(models: Iterable[Any], workers: int | None, client: Any) -> Iterator[Executor]:
    from perturbprop.study import work

    if workers is None and client is None:
        try:
            yield lambda source, run, tasks: (work.perform(source, run, task) for task in tasks)
        finally:
            work.release()
        return
    if workers is not None and client is not None:
        raise InputError("workers starts a cluster and a scheduler or client joins one: give only one of them.")
    if find_spec("distributed") is None:
        raise InputError("Workers need the dask extra: run pip install '.[dask]' in the checkout.")
    if not all(isinstance(model, str | os.PathLike) for model in models):
        raise InputError("Workers load each model themselves: give its name or folder, not a loaded model.")
    from distributed import Client

    with ExitStack() as stack:
        if workers is not None:
            client = stack.enter_context(_local_cluster(workers))
        if not isinstance(client, Client):
            try:
                client = stack.enter_context(Client(client, set_as_default=False, timeout=20))
            except (OSError, ValueError) as error:
                raise InputError(f"No Dask scheduler answers at {client}: check the address.") from error
        yield partial(_on_dask, client, workers)


def _local_cluster(workers: int) -> Any:
    from distributed import LocalCluster

    check_count("workers", workers)
    # Dask's own memory limit is off: it would restart a worker for holding its model.
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
    )


def _on_dask(
    client: Any, local_workers: int | None, source: Any, run: str, tasks: Iterable[Task | None]
) -> Iterator[Any]:
    """A few tasks per worker are in flight, so that results are stored, and freed, as they come."""
    from distributed import as_completed

    waiting, flying = iter(tasks), as_completed(loop=client.loop)
    futures: set[Any] = set()
    try:
        while True:
            room = 2 * max(1, len(client.nthreads())) - len(futures)
            for task in islice(waiting, max(0, room)):
                futures.add(future := client.submit(_Job(source, run, task, local_workers), pure=False))
                flying.add(future)
            if not futures:
                return
            futures.remove(future := next(flying))
            yield future.result()
    finally:
        client.cancel(list(futures))


class _Job:
    """One task as a callable, which Dask sends as it is and does not search for futures."""

    def __init__(self, source: Any, run: str, task: Task | None, local_workers: int | None) -> None:
        self.source, self.run, self.task, self.local_workers = source, run, task, local_workers

    def __call__(self) -> Any:
        import torch
        from distributed import get_worker

        from perturbprop.study.work import perform

        source, worker = self.source, get_worker()
        if self.local_workers is not None:
            from dask.system import CPU_COUNT

            torch.set_num_threads(max(1, CPU_COUNT // self.local_workers))
            if source.options["device"] in (None, "cuda") and torch.cuda.is_available():
                device = f"cuda:{int(worker.name) % torch.cuda.device_count()}"
                source = replace(source, options={**source.options, "device": device})
        return perform(source, self.run, self.task)

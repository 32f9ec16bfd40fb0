"""Where tasks run: in this process, or on Dask workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from perturbprop.errors import InputError
from perturbprop.study import worker
from perturbprop.study.plan import Plan
from perturbprop.study.units import Task
lazy from perturbprop.study.cluster.client import connected, run_tasks

# Runs a job's tasks, and gives each one's outcome as it finishes.
Executor = Callable[[worker.Job, Iterable[Task | None]], Iterator[worker.Outcome]]


@contextmanager
def executor_for(plans: Sequence[Plan], workers: int | None, client: Any) -> Iterator[Executor]:
    if workers is None and client is None:
        try:
            yield lambda job, tasks: (worker.perform(job, task) for task in tasks)
        finally:
            worker.release()
        return
    if workers is not None and client is not None:
        raise InputError("workers starts a cluster and a scheduler or client joins one: give only one of them.")
    if find_spec("distributed") is None or (workers is not None and find_spec("cryptography") is None):
        raise InputError("Workers need the dask extra: run pip install '.[dask]' in the checkout.")
    if any(source.is_loaded for plan in plans for source in plan.sources.values()):
        raise InputError("Workers load each model themselves: give its name or folder, not a loaded model.")
    with connected(workers, client) as connection:
        yield partial(run_tasks, connection, workers)

"""Chooses where work items run: in this process, or on Dask workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from perturbprop.errors import InputError
from perturbprop.framework.shards import WorkItem
from perturbprop.study.planning.plan import Plan
from perturbprop.study.running import worker
lazy from perturbprop.study.running.cluster.client import connected, run_on_cluster

# An executor performs a job's work items, and yields each one's result as it finishes.
type Executor = Callable[[worker.Job, Iterable[WorkItem | None]], Iterator[worker.WorkResult]]


@contextmanager
def executor_for(plans: Sequence[Plan], workers: int | None, client: Any) -> Iterator[Executor]:
    """Yields the executor that `workers` and `client` ask for, and frees its models and processes afterwards."""
    if workers is None and client is None:
        try:
            yield _run_here
        finally:
            worker.release_model()
    else:
        _check_can_distribute(plans, workers, client)
        with connected(workers, client) as connection:
            yield partial(run_on_cluster, connection, workers)


def _run_here(job: worker.Job, work_items: Iterable[WorkItem | None]) -> Iterator[worker.WorkResult]:
    for work in work_items:
        yield worker.perform(job, work)


def _check_can_distribute(plans: Sequence[Plan], workers: int | None, client: Any) -> None:
    if workers is not None and client is not None:
        raise InputError("workers starts a cluster and a scheduler or client joins one: give only one of them.")
    if find_spec("distributed") is None or (workers is not None and find_spec("cryptography") is None):
        raise InputError("Workers need the dask extra: run pip install '.[dask]' in the checkout.")
    if any(source.is_loaded for plan in plans for source in plan.sources.values()):
        raise InputError("Workers load each model themselves: give its name or folder, not a loaded model.")

"""What a worker does: keep one model loaded, and turn tasks into tables. It never touches the study's folder."""

import gc
import threading
import uuid
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perturbprop.engine.model import Model
from perturbprop.study.identity import identify
from perturbprop.study.kinds import KINDS
from perturbprop.study.settings import StudySettings
from perturbprop.study.sources import Source
from perturbprop.study.units import Tables, Task, Unit


@dataclass(frozen=True)
class Job:
    """One model's part in one run. A worker loads the model again for each job, as its files may have changed."""

    source: Source
    study: StudySettings
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Outcome(NamedTuple):
    identity: dict[str, Any]  # of the model that did the work, which may differ between machines
    tables: dict[Unit, Tables]


_LOCK = threading.RLock()  # a Dask worker may have several threads
_LOADED: dict[str, tuple[Model, dict[str, Any]]] = {}  # at most one model, with its identity, by its job's id


def perform(job: Job, task: Task | None) -> Outcome:
    """Compute a task. Without one, only load and identify the model."""
    with _LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* passages excluded")  # they go into a table
        if job.id not in _LOADED:
            release()
            model = job.source.load()
            origin = {"revision": job.source.options.get("revision"), "commit": job.source.commit()}
            _LOADED[job.id] = model, origin | identify(model)
        model, identity = _LOADED[job.id]
        return Outcome(identity, KINDS[task.units[0].series.kind].run(model, job.study, task) if task else {})


def release() -> None:
    """Free the loaded model."""
    with _LOCK:
        if _LOADED:
            _LOADED.clear()
            gc.collect()  # a bridge refers to itself, so dropping it is not enough

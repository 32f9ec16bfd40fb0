"""What a worker does: it keeps one model loaded, and turns work items into tables. It never touches the folder."""

import gc
import threading
import uuid
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

from perturbprop.engine.model import Model
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, Shard, WorkItem
from perturbprop.study.planning.model_sources import ModelSource
from perturbprop.study.provenance.model_identity import Identity, identify


@dataclass(frozen=True)
class Job:
    """One model's part in one run. A worker loads the model again for each job, as its files may have changed."""

    source: ModelSource
    study: StudyDesign
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class WorkResult(NamedTuple):
    """Each shard's tables, and the identity of the model that made them, which may differ between machines."""

    identity: Identity
    tables: dict[Shard, Frames]


_LOCK = threading.RLock()  # a Dask worker may have several threads
_LOADED: dict[str, tuple[Model, Identity]] = {}  # at most one model, under its job's id


def perform(job: Job, work: WorkItem | None) -> WorkResult:
    """Computes a work item. Without one, it only loads and identifies the model."""
    with _LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* passages excluded")  # they go into a table
        if job.id not in _LOADED:
            release_model()
            model = job.source.load()
            origin = {
                "revision": job.source.options.get("revision"),
                "commit": job.source.commit(),
                "loaded_as": job.source.loaded_as,
            }
            _LOADED[job.id] = model, origin | identify(model)
        model, identity = _LOADED[job.id]
        if work is None:
            return WorkResult(identity, {})
        analysis = job.study.analyses[work.shards[0].series.analysis]
        return WorkResult(identity, analysis.compute(model, job.study, work))


def release_model() -> None:
    """Frees the loaded model."""
    with _LOCK:
        if _LOADED:
            _LOADED.clear()
            gc.collect()  # a bridge refers to itself, so dropping it is not enough

"""The dry run: a study's plan, with a time that is measured on a small part of each analysis."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from perturbprop.framework.shards import Shard
from perturbprop.study.planning.plan import Plan
from perturbprop.study.running.worker import Job, perform, release_model
from perturbprop.study.storage.writer import Writer


def estimate(plan: Plan, folder: Path | None) -> pd.DataFrame:
    """Returns what is left to compute for each model and analysis. The shards that `folder` holds are left out."""
    writer = None if folder is None else Writer(folder, [plan])
    rows = []
    try:
        for name, source in plan.sources.items():
            job = Job(source, plan.study)
            pending = writer.pending(plan.shards_of(name)) if writer else plan.shards_of(name)
            for work_name, shards in _by_work_name(plan, pending).items():
                conditions = len({shard.series.condition for shard in shards})
                passages = max(shard.stop for shard in shards)
                rows.append((name, work_name, conditions, passages, len(shards), _seconds(plan, job, shards)))
    finally:
        release_model()
    return pd.DataFrame(rows, columns=["model", "analysis", "conditions", "passages", "shards", "seconds"])


def _by_work_name(plan: Plan, shards: Iterable[Shard]) -> dict[str, list[Shard]]:
    by_name = defaultdict(list)
    for shard in shards:
        # Measuring an attack costs a thousandth of making it, and cannot be timed before it exists.
        if shard.series.reads is None:
            by_name[plan.analysis_of(shard.series).work_name].append(shard)
    return by_name


def _seconds(plan: Plan, job: Job, shards: Sequence[Shard]) -> float:
    """Times the first samples of each perturbation, at the middle rate and one seed, and scales that by the costs."""

    def rate_and_seed(shard: Shard) -> tuple[float, int]:
        return shard.series.condition.rate or 0, shard.series.condition.seed or 0

    first_sample = min(shard.start for shard in shards)
    first_shards = [shard for shard in shards if shard.start == first_sample]
    draws = sorted(set(map(rate_and_seed, first_shards)))
    trials = [
        plan.analysis_of(shard.series).trial(plan.study, shard)
        for shard in first_shards
        if rate_and_seed(shard) == draws[len(draws) // 2]
    ]
    perform(job, None)  # loading the model is not timed
    began = time.perf_counter()
    for batch in plan.batches(trials):
        perform(job, plan.work_item(batch, stored={}))
    return (time.perf_counter() - began) * plan.cost(shards) / plan.cost(trials)

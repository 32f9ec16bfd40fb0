"""A study's plan, with a time measured on a small part of each analysis."""

import time
from collections import defaultdict
from pathlib import Path

import pandas as pd

from perturbprop.study.kinds import KINDS
from perturbprop.study.plan import Plan
from perturbprop.study.storage.writer import Writer
from perturbprop.study.units import Unit
from perturbprop.study.worker import Job, perform, release


def estimate(plan: Plan, folder: Path | None) -> pd.DataFrame:
    writer, rows = None if folder is None else Writer(folder, [plan]), []
    try:
        for name, source in plan.sources.items():
            job, by_work = Job(source, plan.study), defaultdict(list)
            for unit in writer.pending(plan.units_of(name)) if writer else plan.units_of(name):
                # Measuring an attack costs a thousandth of making it, and cannot be timed before it exists.
                if unit.series.reads is None:
                    by_work[KINDS[unit.series.kind].work or unit.series.kind].append(unit)
            for work, units in by_work.items():
                rows.append(
                    {
                        "model": name,
                        "analysis": work,
                        "conditions": len({unit.series.condition for unit in units}),
                        "passages": max(unit.stop for unit in units),
                        "units": len(units),
                        "seconds": _seconds(plan, job, units),
                    }
                )
    finally:
        release()
    return pd.DataFrame(rows, columns=["model", "analysis", "conditions", "passages", "units", "seconds"])


def _seconds(plan: Plan, job: Job, units: list[Unit]) -> float:
    """Time the first samples of each perturbation, at the middle rate and one seed, and scale that by the costs."""
    first = min(unit.start for unit in units)
    chosen = [unit for unit in units if unit.start == first]
    draws = sorted({(unit.series.condition.rate or 0, unit.series.condition.seed or 0) for unit in chosen})
    trials = [
        KINDS[unit.series.kind].trial(plan.study, unit)
        for unit in chosen
        if (unit.series.condition.rate or 0, unit.series.condition.seed or 0) == draws[len(draws) // 2]
    ]
    perform(job, None)
    began = time.perf_counter()
    for batch in plan.batches(trials):
        perform(job, plan.task(batch, {}))
    return (time.perf_counter() - began) * plan.cost(units) / plan.cost(trials)

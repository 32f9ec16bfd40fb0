"""A study's plan, with a time measured on a small part of each analysis."""

import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pandas as pd

from perturbprop.results.conclusions import LEVELS
from perturbprop.study.plan import Plan, Task, Unit, measures_attacks
from perturbprop.study.settings import Study
from perturbprop.study.store import Store
from perturbprop.study.work import Source, perform, release


def estimate(study: Study, folder: Path | None) -> pd.DataFrame:
    plan = Plan(study)
    pending = plan.units
    if folder is not None:
        store = Store(folder, create=True)
        store.adopt([plan])
        pending = store.pending(plan.units)
    tasks = defaultdict(list)
    for task in plan.tasks(pending):
        first = task.units[0]
        # Measuring an attack costs a thousandth of making it, and cannot be timed before it exists.
        if not measures_attacks(task):
            tasks[first.model, "compare" if first.kind in ("pairs", *LEVELS) else first.kind].append(task)
    rows = []
    try:
        for (model, analysis), own in tasks.items():
            source, units = Source.of(study, plan.models[model]), [unit for task in own for unit in task.units]
            perform(source, "estimate", None)
            trials = _trials(plan, analysis, own)
            began = time.perf_counter()
            for trial in trials:
                perform(source, "estimate", trial)
            scale = sum(map(_size, units)) / (sum(_size(unit) for trial in trials for unit in trial.units) or 1)
            rows.append(
                {
                    "model": model,
                    "analysis": analysis,
                    "conditions": len({(unit.perturbation, unit.rate) for unit in units}),
                    "passages": max(unit.stop for unit in units),
                    "units": len(units),
                    "seconds": (time.perf_counter() - began) * scale,
                }
            )
    finally:
        release()
    return pd.DataFrame(rows, columns=["model", "analysis", "conditions", "passages", "units", "seconds"])


def _size(unit: Unit) -> float:
    """What a unit's time is proportional to."""
    if unit.kind == "heads":
        return 1 + (unit.stop - unit.start) / 200  # the copying scores cost as much as 200 passages
    attack = unit.kind in ("attack", "shortlist")
    return (unit.stop - unit.start) * ((unit.rate or 0) if attack else 1)


def _trials(plan: Plan, analysis: str, tasks: list[Task]) -> list[Task]:
    """Small versions of the tasks: a group at one rate, one passage per perturbation, or a few steps of an attack."""
    if analysis == "compare":
        rates = sorted({unit.rate for unit in tasks[0].units}, key=lambda rate: rate or 0)
        return [plan.task([unit for unit in tasks[0].units if unit.rate == rates[len(rates) // 2]])]
    firsts = {(task.units[0].perturbation, task.units[0].variant): task.units for task in reversed(tasks)}
    size = 8 if analysis == "heads" or plan.own else 1
    trials = []
    for units in firsts.values():
        rate = min(units[0].rate or 0, 0.06) if analysis in ("attack", "shortlist") else units[0].rate
        trials.append(plan.task([replace(unit, stop=min(unit.stop, unit.start + size), rate=rate) for unit in units]))
    return trials

"""Running a study: one model at a time, every finished unit stored at once."""

import os
import traceback
import uuid
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from perturbprop.errors import InputError
from perturbprop.progress import progress_bar
from perturbprop.results.files import WriteError, save_table
from perturbprop.study.executors import Executor, executor_for
from perturbprop.study.folder import StudyResults
from perturbprop.study.plan import Plan, Task, Unit, measures_attacks
from perturbprop.study.settings import Study
from perturbprop.study.store import Conflict, Store


def run_studies(
    studies: Sequence[Study], folder: Path, workers: int | None, client: Any, progress: bool
) -> StudyResults:
    """Run studies over the same texts into one folder."""
    plans = [Plan(study) for study in studies]
    models = {name: model for plan in plans for name, model in plan.models.items()}
    errors: dict[str, Exception] = {}
    with Store.writing(folder) as store:
        before = set(store.units)
        store.adopt(plans)
        with executor_for(models.values(), workers, client) as executor:
            store.save_manifest()
            for plan, name in [(one, model) for one in plans for model in one.models]:
                if name in errors:
                    continue
                try:
                    _run_model(name, plan, store, executor, progress)
                except WriteError:
                    raise
                except Exception as error:  # whatever stops one model must not cost the others' results
                    traceback.clear_frames(error.__traceback__)  # they hold the model
                    errors[name] = error
                    if isinstance(error, Conflict):
                        store.units = [unit for unit in store.units if unit.model != name or unit in before]
                    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
                    store.manifest["failures"][name] = " ".join(cause.split())
                    store.save_manifest()
        results = StudyResults.read(store)
        for table, frame in results.frames.items():
            save_table(frame, folder / f"{table}.parquet")
        if results.frames:
            results.write_report()
    if len(errors) == len(models):
        raise next(iter(errors.values()))
    if results.frames.keys() == {"excluded"}:
        raise InputError(f"No pair is left: {results.describe_exclusions()}. Use other texts or settings.")
    for name in errors:
        warnings.warn(f"{name} failed, and the other models' results are saved. {results.failures[name]}", stacklevel=3)
    if results.has("excluded"):
        warnings.warn(f"{results.describe_exclusions()}; see the table 'excluded'.", stacklevel=3)
    return results


def _run_model(name: str, plan: Plan, store: Store, executor: Executor, progress: bool) -> None:
    from perturbprop.study.work import Source

    model, tasks = plan.models[name], plan.tasks(store.pending(unit for unit in plan.units if unit.model == name))
    from_hub = isinstance(model, str) and not os.path.isdir(model)
    same_revision = store.manifest["models"].get(name, {}).get("revision") == plan.study.revisions.get(name)
    if not tasks and from_hub and same_revision:
        return
    if isinstance(model, str):
        _check_selection(model, plan.study)
    source, run = Source.of(plan.study, model), uuid.uuid4().hex
    # Loading comes first, so that a failure or other weights show before any work is done.
    for identity, _ in executor(source, run, [None]):
        store.admit(name, identity)

    total = sum(_cost(unit, plan) for task in tasks for unit in task.units)
    with progress_bar(100, Path(name).name, progress, unit=None) as bar:
        for phase in (
            [t for t in tasks if not measures_attacks(t)],
            _with_attacks(filter(measures_attacks, tasks), store),
        ):
            for identity, done in executor(source, run, phase):
                store.admit(name, identity)
                for unit, tables in done.items():
                    store.write(unit, tables)
                bar.update(min(100 - bar.n, 100 * sum(_cost(unit, plan) for unit in done) / total))


def _check_selection(name: str, study: Study) -> None:
    """Refuse a layer or head that the model lacks, from its config alone."""
    from perturbprop.analyses.patching.sweep import select_cells
    from perturbprop.engine.loading import read_config

    sweep = study.patching
    if sweep.layers is not None or sweep.heads is not None:
        config = read_config(name, study.revisions.get(name), study.trust_remote_code)[1].get_text_config()
        select_cells(config.num_hidden_layers, config.num_attention_heads, sweep.component, sweep.layers, sweep.heads)


def _with_attacks(tasks: Iterable[Task], store: Store) -> Iterator[Task]:
    for task in tasks:
        first = task.units[0]
        attacks = [
            u
            for u in store.units
            if u.kind == "attack" and u.model == first.model and first.start <= u.start < first.stop
        ]
        yield replace(task, attacks=store.collect(attacks)[0].get("pairs", pd.DataFrame()))


def _cost(unit: Unit, plan: Plan) -> float:
    """Rough forward passes, so that the time left does not jump from one analysis to the next."""
    study = plan.study
    sweep = {"exact": 60, "screened": 18, "attribution": 4}[study.patching.method] / len(study.patching.metrics)
    shortlist = unit.variant if isinstance(unit.variant, int) else study.hotflip.candidates
    attack = 128 * (unit.rate or 0) * (5 if study.hotflip.search == "fast" else 2 + shortlist / 3)
    each = {"pairs": 0.01, "behavior": 1, "patching": sweep, "attack": attack, "shortlist": attack}.get(unit.kind, 0.5)
    return (unit.stop - unit.start) * (each + 0.01) + 120 * (unit.kind == "heads")

"""Running a study: one model at a time, every finished unit stored at once."""

import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perturbprop.errors import InputError
from perturbprop.progress import progress_bar
from perturbprop.results.files import WriteError, save_table
from perturbprop.study.executors import Executor, executor_for
from perturbprop.study.folder import StudyResults
from perturbprop.study.plan import Plan
from perturbprop.study.sources import Source
from perturbprop.study.storage.writer import Writer, locked
from perturbprop.study.worker import Job


def run_plans(plans: Sequence[Plan], folder: Path, workers: int | None, client: Any, progress: bool) -> StudyResults:
    """Run studies over the same texts into one folder, and return all that it then holds."""
    errors: dict[str, Exception] = {}
    with locked(folder):
        writer = Writer(folder, plans)
        with executor_for(plans, workers, client) as executor:
            for plan in plans:
                _check_one_tokenizer(plan, writer, executor)
            for plan, source in [(one, source) for one in plans for source in one.sources.values()]:
                if source.name in errors:
                    continue
                try:
                    _run_model(source, plan, writer, executor, progress)
                except WriteError:
                    raise
                except Exception as error:  # whatever stops one model must not cost the others' results
                    traceback.clear_frames(error.__traceback__)  # they hold the model
                    errors[source.name] = error
                    writer.fail(source.name, error)
        all_failed = errors.keys() == {name for plan in plans for name in plan.sources}
        # If no model even loaded, the folder stays just as it was.
        if writer.saved or not all_failed:
            writer.save()
            results = StudyResults.read(writer)
            for table, frame in results.frames.items():
                save_table(frame, folder / f"{table}.parquet")
            if results.frames:
                results.write_report()
    if all_failed:
        raise next(iter(errors.values()))
    if results.frames.keys() == {"excluded"}:
        raise InputError(f"No pair is left: {results.describe_exclusions()}. Use other texts or settings.")
    for name in errors:
        warnings.warn(f"{name} failed, and the other models' results are saved. {results.failures[name]}", stacklevel=3)
    if not errors and not results.complete:
        warnings.warn(f"Of what earlier runs asked for, {results.describe_missing()}: repeat those runs.", stacklevel=3)
    if results.has("excluded"):
        warnings.warn(f"{results.describe_exclusions()}; see the table 'excluded'.", stacklevel=3)
    return results


def _run_model(source: Source, plan: Plan, writer: Writer, executor: Executor, progress: bool) -> None:
    name, job = source.name, Job(source, plan.study)
    pending = writer.pending(plan.units_of(name))
    if not pending and _is_same_commit(source, writer.manifest.models.get(name, {})):
        return
    if plan.study.patching.selects_cells and (shape := source.shape()):
        plan.study.patching.check_cells(*shape)
    # Loading comes first, so that a failure or another model shows before any work is done.
    for outcome in executor(job, [None]):
        writer.admit(name, outcome.identity)
    if any(series.reads for series in writer.units):
        writer.discard_readers(pending)
        pending = writer.pending(plan.units_of(name))

    total, batches = plan.cost(pending), plan.batches(pending)
    with progress_bar(100, Path(name).name, progress, unit=None) as bar:
        for depth in sorted({plan.depth(units[0].series) for units in batches}):
            ready = (units for units in batches if plan.depth(units[0].series) == depth)
            tasks = (plan.task(units, writer.rows_read_by(units) if depth else {}) for units in ready)
            for outcome in executor(job, tasks):
                writer.admit(name, outcome.identity)
                for unit, tables in outcome.tables.items():
                    writer.files.write(unit, tables)
                bar.update(min(100 - bar.n, 100 * plan.cost(outcome.tables) / total))


def _is_same_commit(source: Source, known: dict[str, Any]) -> bool:
    """A Hub commit never changes, so a finished model need not be loaded to know it. Its remote code can change."""
    if not known.get("commit") or source.is_loaded or source.options["trust_remote_code"]:
        return False
    return (source.options["dtype"], source.commit()) == (known["dtype"], known["commit"])


def _check_one_tokenizer(plan: Plan, writer: Writer, executor: Executor) -> None:
    """Before any work, refuse answers that are token ids if the folder's models would read them as different tokens."""
    known = writer.manifest.models
    if not plan.scores_token_ids or len({*known, *plan.sources}) < 2:
        return
    vocabularies = {name: model["vocabulary"] for name, model in known.items() if "vocabulary" in model}
    for name in plan.sources.keys() - vocabularies.keys():
        for outcome in executor(Job(plan.sources[name], plan.study), [None]):
            vocabularies[name] = outcome.identity["vocabulary"]
    if len(examples := {vocabulary: name for name, vocabulary in vocabularies.items()}) > 1:
        raise InputError(
            f"The answers are token ids, and {' and '.join(sorted(examples.values()))} have different tokenizers: "
            "give the answers as text, or run only the models that the ids were made for."
        )

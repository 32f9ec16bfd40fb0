"""Runs a study: one model at a time, with every finished shard stored at once."""

import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perturbprop.errors import InputError
from perturbprop.framework.shards import Shard
from perturbprop.progress import progress_bar
from perturbprop.results.files import WriteError, save_table
from perturbprop.study.planning.model_sources import ModelSource
from perturbprop.study.planning.plan import Plan
from perturbprop.study.provenance.model_identity import Identity
from perturbprop.study.results import StudyResults
from perturbprop.study.running.executors import Executor, executor_for
from perturbprop.study.running.worker import Job
from perturbprop.study.storage.writer import Writer, locked

_USERS_CALL = 4  # the stack level at which a warning points to the line that called `Study.run`


def run_plans(plans: Sequence[Plan], folder: Path, workers: int | None, client: Any, progress: bool) -> StudyResults:
    """Runs studies over the same texts into one folder, and returns all that it then holds."""
    with locked(folder):
        writer = Writer(folder, plans)
        with executor_for(plans, workers, client) as executor:
            for plan in plans:
                _check_one_tokenizer(plan, writer, executor)
            errors = _run_models(plans, writer, executor, progress)
        have_all_failed = errors.keys() == {name for plan in plans for name in plan.sources}
        # If no model even loaded, the folder stays just as it was.
        if writer.has_saved or not have_all_failed:
            results = _write_outputs(plans, writer)
    if have_all_failed:
        raise next(iter(errors.values()))
    if results.frames.keys() == {"excluded"}:
        raise InputError(f"No pair is left: {results.describe_exclusions()}. Use other texts or settings.")
    _warn_of_gaps(results, errors)
    return results


def _run_models(plans: Sequence[Plan], writer: Writer, executor: Executor, progress: bool) -> dict[str, Exception]:
    """Runs each model of each plan, and returns the errors of those that failed."""
    errors: dict[str, Exception] = {}
    for plan in plans:
        for name, source in plan.sources.items():
            if name in errors:
                continue
            try:
                _run_model(source, plan, writer, executor, progress)
            except WriteError:
                raise
            except Exception as error:  # whatever stops one model must not cost the others' results
                traceback.clear_frames(error.__traceback__)  # they hold the model
                errors[name] = error
                writer.record_failure(name, error)
    return errors


def _run_model(source: ModelSource, plan: Plan, writer: Writer, executor: Executor, progress: bool) -> None:
    name = source.name
    pending = writer.pending(plan.shards_of(name))
    if not pending and _is_same_commit(source, writer.manifest.models.get(name, {})):
        return
    for analysis in plan.study.chosen:
        analysis.check_model(plan.study, source.shape)
    # Loading comes first, so that a failure, or another model under this name, shows before any work is done.
    job = Job(source, plan.study)
    writer.admit(name, _identify(job, executor))
    if writer.discard_readers_of(pending):
        pending = writer.pending(plan.shards_of(name))

    total_cost = plan.cost(pending)
    with progress_bar(100, Path(name).name, progress, unit=None) as bar:
        for batches in _in_rounds(plan, pending):
            work_items = (plan.work_item(batch, writer.rows_read_by(batch)) for batch in batches)
            for done in executor(job, work_items):
                writer.admit(name, done.identity)
                for shard, tables in done.tables.items():
                    writer.files.write(shard, tables)
                percent = 100 * plan.cost(done.tables) / total_cost
                bar.update(min(percent, 100 - bar.n))


def _in_rounds(plan: Plan, pending: Sequence[Shard]) -> list[list[list[Shard]]]:
    """Returns the batches of each round. A round starts once the one before is stored, since it reads those shards."""
    rounds: dict[int, list[list[Shard]]] = {}
    for batch in plan.batches(pending):
        rounds.setdefault(plan.round_of(batch[0].series), []).append(batch)
    return [rounds[number] for number in sorted(rounds)]


def _identify(job: Job, executor: Executor) -> Identity:
    (loaded,) = executor(job, [None])
    return loaded.identity


def _is_same_commit(source: ModelSource, known: Mapping[str, Any]) -> bool:
    """A Hub commit never changes, so a finished model need not be loaded to know it. Its remote code can change."""
    if not known.get("commit") or source.is_loaded or source.options["trust_remote_code"]:
        return False
    return source.loaded_as == known.get("loaded_as") and source.commit() == known["commit"]


def _check_one_tokenizer(plan: Plan, writer: Writer, executor: Executor) -> None:
    """Refuses answers that are token ids if the folder's models would read them as different tokens."""
    known = writer.manifest.models
    if not plan.scores_token_ids or len({*known, *plan.sources}) < 2:
        return
    vocabularies = {name: model["vocabulary"] for name, model in known.items() if "vocabulary" in model}
    for name in plan.sources.keys() - vocabularies.keys():
        vocabularies[name] = _identify(Job(plan.sources[name], plan.study), executor)["vocabulary"]
    one_model_of_each = {vocabulary: name for name, vocabulary in vocabularies.items()}
    if len(one_model_of_each) > 1:
        raise InputError(
            f"The answers are token ids, and {' and '.join(sorted(one_model_of_each.values()))} have different "
            "tokenizers: give the answers as text, or run only the models that the ids were made for."
        )


def _write_outputs(plans: Sequence[Plan], writer: Writer) -> StudyResults:
    """Writes the manifest, each whole table and the report."""
    writer.save()
    results = StudyResults.read(writer, [analysis for plan in plans for analysis in plan.study.analyses.values()])
    for table, frame in results.frames.items():
        save_table(frame, writer.folder / f"{table}.parquet")
    if results.frames:
        results.write_report()
    return results


def _warn_of_gaps(results: StudyResults, errors: Mapping[str, Exception]) -> None:
    messages = [f"{name} failed, and the other models' results are saved. {results.failures[name]}" for name in errors]
    if not errors and not results.complete:
        messages.append(f"Of what earlier runs asked for, {results.describe_missing()}: repeat those runs.")
    if results.has("excluded"):
        messages.append(f"{results.describe_exclusions()}; see the table 'excluded'.")
    for message in messages:
        warnings.warn(message, stacklevel=_USERS_CALL)

"""Patching sweeps: one series for each condition and metric. The metrics of a condition share their passes."""

from collections.abc import Hashable, Iterator
from typing import Any

from perturbprop.analyses.patching.patch import patch
from perturbprop.analyses.patching.sweep import Sweep, check_rows
from perturbprop.engine.architecture import unit_counts
from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.metrics.table import METRICS
from perturbprop.results.table import GROUP_SIZE
from perturbprop.study.kinds.pairs import answered, make, pairs_of
from perturbprop.study.kinds.record import Kind
from perturbprop.study.kinds.tasks import ANSWERS, answers_to, check_answers
from perturbprop.study.settings import StudySettings, SweepSettings, name_of
from perturbprop.study.units import Columns, Request, Tables, Task, Unit, conditions

DEFAULT_PASSAGES = 8  # a sweep costs thirty times the other analyses, so it gets few unless it is asked for by name
MEAN_PASSAGES = 64  # mean ablation averages over this many of the first passages


def sweep_requests(
    kind: str, study: StudySettings, sweep: SweepSettings, passages: int | None, step: int | None
) -> Iterator[Request]:
    """One series for each condition and metric, and the pairs that they run on."""
    patched = conditions(study, sweep.perturbations, sweep.rates)
    yield from (Request("pairs", condition, passages=passages) for condition in patched)
    for metric in map(name_of, sweep.metrics):
        settings = ["generate"] if metric in METRICS and METRICS[metric].of_continuations else []
        # Which questions are broken rests on all that the answers rest on.
        settings += ANSWERS.settings if sweep.broken else ()
        basis = (("kind answers", ANSWERS.version),) if sweep.broken else ()
        yield from (Request(kind, condition, metric, passages, step, settings, basis) for condition in patched)


def _requests(study: StudySettings) -> Iterator[Request]:
    sweep = study.patching
    passages = sweep.passages or (None if study.analyses else DEFAULT_PASSAGES)
    return sweep_requests("patching", study, sweep, passages, None if sweep.ranks_all_passages else GROUP_SIZE)


def check_sweep(study: StudySettings, sweep: SweepSettings, columns: Columns) -> None:
    if "logit_diff" in sweep.metrics and not ({"correct", "incorrect"} <= columns.keys() or "question" in columns):
        raise InputError(
            "The metric 'logit_diff' needs your own pairs, with columns named correct and incorrect, or a task."
        )
    if sweep.broken or "answer_logprob" in sweep.metrics:
        check_answers("Patching the broken questions" if sweep.broken else "The metric 'answer_logprob'", columns)
    on_text = [name for name, kind in PERTURBATIONS.items() if not kind.keeps_index]
    shifting = [name for name, _, _ in conditions(study, sweep.perturbations) if name in on_text]
    if "nll" in sweep.metrics and study.protocol == "aligned" and shifting:
        raise InputError(
            f"The metric 'nll' needs pairs aligned by index, and {shifting[0]} pairs are not: use 'kl' or 'clean_nll'."
        )


def pairs_to_patch(model: Model, study: StudySettings, task: Task, sweep: SweepSettings) -> tuple[Pairs, list[Any]]:
    """A task's pairs, with their answers if the metrics need them, and its units' metrics."""
    pairs = pairs_of(model, study, task, task.units[0])
    names = [str(unit.series.variant) for unit in task.units]
    if sweep.broken or any(name in METRICS and METRICS[name].answers for name in names):
        pairs = answered(pairs, task.columns)
    if pairs and sweep.broken:
        pairs = pairs.select(answers_to(model, study, [pairs]).broken)
    return pairs, [study.functions.get(f"metric {name}", name) for name in names]


def _run(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    pairs, metrics = pairs_to_patch(model, study, task, study.patching)
    if not pairs:
        return {unit: {} for unit in task.units}

    _check_whole_table(model, study, task, pairs, metrics[0])
    options = {**study.patching.arguments(), "generate": study.generate or 32}
    if task.leading["clean"]:
        options["mean_over"] = make(model, study, task.units[0].series.condition, task.leading, 0)
    result = patch(model, pairs, metrics, progress=False, **options)
    rows = result.frame.assign(precision=result.info["precision"])
    return {unit: {"patching": rows[rows["metric"] == unit.series.variant]} for unit in task.units}


def _check_whole_table(model: Model, study: StudySettings, task: Task, pairs: Pairs, metric: Any) -> None:
    """A unit is small, but opening the study reads all of them. This one's rows stand for the others'."""
    spec = study.patching
    targets = 1 if spec.together else len(spec.nodes(model.n_layers, unit_counts(model.bridge)))
    rows = Sweep(model, pairs, metric, spec).count_rows(targets)
    check_rows(rows * task.planned_samples // task.units[0].size, "This study's sweeps, judging by one part,")


def _shares(study: StudySettings, unit: Unit) -> Hashable:
    """Screening by several metrics at once would pick other cells than screening by each alone."""
    return unit.series if study.patching.ranks_all_passages else ("patching", unit.series.condition)


PATCHING = Kind(
    "patching",
    version=2,
    tables=("patching",),
    analyses=("patching",),
    requests=_requests,
    run=_run,
    cost=lambda study, unit: unit.size * study.patching.passes / len(study.patching.metrics),
    settings=("patching", "precision"),
    check=lambda study, columns: check_sweep(study, study.patching, columns),
    shares=_shares,
    # Own pairs are mostly short prompts, of which one is too quick to time.
    trial=lambda study, unit: unit._replace(
        stop=min(unit.stop, unit.start + (8 if study.own_pairs or study.patching.broken else 1))
    ),
    leading=lambda study: MEAN_PASSAGES if study.patching.needs_means else 0,
)

"""Patching sweeps: one series for each condition and metric. The metrics of a condition share their passes."""

from collections.abc import Hashable, Iterator
from typing import Any

from perturbprop.analyses.patching.patch import patch
from perturbprop.analyses.tasks.evaluation import evaluate
from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.kinds import PERTURBATIONS
from perturbprop.metrics.table import METRICS
from perturbprop.results.conclusions import GROUP_SIZE
from perturbprop.study.kinds.pairs import answered, make, pairs_of
from perturbprop.study.kinds.record import Kind
from perturbprop.study.kinds.tasks import ANSWERS, check_answers
from perturbprop.study.settings import StudySettings, name_of
from perturbprop.study.units import Columns, Request, Tables, Task, Unit, conditions

DEFAULT_PASSAGES = 8  # a sweep costs thirty times the other analyses, so it gets few unless it is asked for by name
MEAN_PASSAGES = 64  # mean ablation averages over this many of the first passages


def _requests(study: StudySettings) -> Iterator[Request]:
    sweep = study.patching
    passages = sweep.passages or (None if study.analyses else DEFAULT_PASSAGES)
    patched = conditions(study, sweep.perturbations, sweep.rates)
    yield from (Request("pairs", condition, passages=passages) for condition in patched)
    for metric in map(name_of, sweep.metrics):
        settings = ["generate"] if metric in METRICS and METRICS[metric].of_continuations else []
        # Which questions are broken rests on all that the answers rest on.
        settings += ANSWERS.settings if sweep.broken else ()
        basis = (("kind answers", ANSWERS.version),) if sweep.broken else ()
        step = None if sweep.ranks_all_passages else GROUP_SIZE
        yield from (Request("patching", condition, metric, passages, step, settings, basis) for condition in patched)


def _check(study: StudySettings, columns: Columns) -> None:
    sweep = study.patching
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


def _run(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    pairs = pairs_of(model, study, task, task.units[0])
    names, generate = [str(unit.series.variant) for unit in task.units], study.generate or 32
    if study.patching.broken or any(name in METRICS and METRICS[name].answers for name in names):
        pairs = answered(pairs, task.columns)
    if pairs and study.patching.broken:
        pairs = pairs.select(evaluate(model, pairs, generate=generate, judge=study.judge, progress=False).broken)
    if not pairs:
        return {unit: {} for unit in task.units}

    options = {**study.patching.options(), "generate": generate}
    del options["broken"]
    if task.leading["clean"]:
        options["mean_over"] = make(model, study, task.units[0].series.condition, task.leading, 0)
    metrics: list[Any] = [study.functions.get(f"metric {name}", name) for name in names]
    result = patch(model, pairs, metrics, progress=False, **options)
    rows = result.frame.assign(precision=result.info["precision"])
    return {unit: {"patching": rows[rows["metric"] == unit.series.variant]} for unit in task.units}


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
    check=_check,
    shares=_shares,
    # Own pairs are mostly short prompts, of which one is too quick to time.
    trial=lambda study, unit: unit._replace(
        stop=min(unit.stop, unit.start + (8 if study.own_pairs or study.patching.broken else 1))
    ),
    leading=lambda study: MEAN_PASSAGES if study.patching.needs_means else 0,
)

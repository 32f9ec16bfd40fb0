"""The answers to a task's questions, and word recovery."""

from collections.abc import Callable, Iterator

from perturbprop.analyses.tasks.evaluation import evaluate
from perturbprop.analyses.tasks.word_recovery import plan_trials, word_recovery
from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.results.table import matching
from perturbprop.study.kinds.pairs import answered, pairs_of
from perturbprop.study.kinds.record import Kind
from perturbprop.study.settings import StudySettings
from perturbprop.study.units import Columns, Request, Tables, Task, Unit, conditions

# Questions are short, so it takes this many to fill the engine's batches. A word's control comes from its own unit.
UNIT_SIZE = 64


def _requests(kind: str) -> Callable[[StudySettings], Iterator[Request]]:
    def requests(study: StudySettings) -> Iterator[Request]:
        for condition in conditions(study):
            yield from (Request("pairs", condition), Request(kind, condition, step=UNIT_SIZE))

    return requests


def check_answers(what: str, columns: Columns) -> None:
    if not {"question", "correct"} & columns.keys():
        raise InputError(f"{what} needs answers: give a task, or your own pairs with a column named correct.")


def _answer(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    made = {unit: answered(pairs_of(model, study, task, unit), task.columns) for unit in task.units}
    if not (usable := [pairs for pairs in made.values() if pairs]):
        return {unit: {} for unit in task.units}
    rows = evaluate(model, usable, generate=study.generate or 32, judge=study.judge, progress=False).frame
    return {unit: {"answers": matching(rows, pairs.condition)} for unit, pairs in made.items()}


def _recover(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    (unit,) = task.units
    pairs, seed = pairs_of(model, study, task, unit), unit.series.condition.seed or 0
    if not plan_trials(pairs, seed):
        return {unit: {}}
    return {unit: {"word_recovery": word_recovery(model, pairs, seed=seed, progress=False).frame}}


ANSWERS = Kind(
    "answers",
    version=1,
    tables=("answers",),
    analyses=("answers",),
    requests=_requests("answers"),
    run=_answer,
    cost=lambda study, unit: 0.3 * unit.size,
    settings=("generate", "judge"),
    check=lambda study, columns: check_answers("The analysis 'answers'", columns),
    shares=lambda study, unit: ("answers", unit.series.reads),
)
WORD_RECOVERY = Kind(
    "word_recovery",
    version=1,
    tables=("word_recovery",),
    analyses=("word_recovery",),
    requests=_requests("word_recovery"),
    run=_recover,
    cost=lambda study, unit: (0.3 if study.task is not None else 2) * unit.size,
)

"""The answers to a task's questions, and word recovery."""

from collections.abc import Callable, Iterator, Sequence

from perturbprop.analyses.tasks.evaluation import evaluate, has_written_answers
from perturbprop.analyses.tasks.word_recovery import plan_trials, word_recovery
from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.tasks.question import Question
from perturbprop.results.answers import Answers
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


def _check(study: StudySettings, columns: Columns) -> None:
    check_answers("The analysis 'answers'", columns)
    if "question" in columns:
        only_chooses = all(Question.from_json(question).choices for question in columns["question"])
    else:
        only_chooses = "incorrect" in columns
    if study.judge is not None and only_chooses:
        raise InputError("judge grades written answers, and here the model only chooses: drop it, or the choices.")


def answers_to(model: Model, study: StudySettings, conditions: Sequence[Pairs]) -> Answers:
    """A task may mix choices with written answers, so one unit may have nothing for the study's judge."""
    judge = study.judge if any(map(has_written_answers, conditions)) else None
    return evaluate(model, conditions, generate=study.generate or 32, judge=judge, progress=False)


def _answer(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    made = {unit: answered(pairs_of(model, study, task, unit), task.columns) for unit in task.units}
    if not (usable := [pairs for pairs in made.values() if pairs]):
        return {unit: {} for unit in task.units}
    rows = answers_to(model, study, usable).frame
    return {unit: {"answers": matching(rows, pairs.condition)} for unit, pairs in made.items()}


def _recover(model: Model, study: StudySettings, task: Task) -> dict[Unit, Tables]:
    (unit,) = task.units
    pairs, seed = pairs_of(model, study, task, unit), unit.series.condition.seed or 0
    if not plan_trials(pairs, seed):
        return {unit: {}}
    return {unit: {"word_recovery": word_recovery(model, pairs, seed=seed, progress=False).frame}}


ANSWERS = Kind(
    "answers",
    version=2,
    tables=("answers",),
    analyses=("answers",),
    requests=_requests("answers"),
    run=_answer,
    cost=lambda study, unit: 0.3 * unit.size,
    settings=("generate", "judge"),
    check=_check,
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

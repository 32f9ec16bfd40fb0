"""A study's texts, pairs or questions, as columns of plain values that can be hashed, sliced and sent to a worker.

`clean` holds the texts. Own pairs add `perturbed`, and perhaps `correct` and `incorrect`. A task adds `question`, with
each whole `Question` as JSON. `only` and each `mark NAME` hold one value for every sample.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from perturbprop.errors import InputError, as_list
from perturbprop.framework.settings import PAIR_COLUMNS, TASK_SETTINGS, StudySettings
from perturbprop.framework.shards import SampleColumns
from perturbprop.inputs.files.texts import load_pairs, load_texts
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.windows import one_for_each
from perturbprop.inputs.tasks.loading import load_task
from perturbprop.inputs.tasks.question import Question
from perturbprop.inputs.tasks.task import Task

_MARK_PREFIX = "mark "
_COLUMN_REFERENCE = re.compile(r"\{(.+)\}")  # as in a template, "{keyword}" stands for that column's value


class _Source(NamedTuple):
    """The columns that hold a source's samples, and a way to get any other of its columns by name."""

    columns: dict[str, Sequence[Any]]
    other_column: Callable[[str], Sequence[str]]


def read_samples(settings: StudySettings) -> SampleColumns:
    """Reads a study's texts, pairs or task, with each sample's `only` and marks."""
    columns, other_column = _read_source(settings)
    count = len(columns["clean"])

    def resolved(given: object) -> object:
        name = _referenced_column(given)
        return given if name is None else other_column(name)

    if settings.only_pattern is not None:
        columns["only"] = [{"pattern": settings.only_pattern}] * count
    elif settings.only is not None:
        columns["only"] = one_for_each(resolved(settings.only), count)
    for name, given in settings.marks.items():
        places = as_list(resolved(given))
        if len(places) not in (1, count):
            raise InputError(f"The mark {name} has {len(places)} values for {count} texts: give one, or one for each.")
        columns[_MARK_PREFIX + name] = places if len(places) == count else places * count
    return columns


def _referenced_column(given: object) -> str | None:
    """Returns `keyword` for the text `{keyword}`, and None for anything that is no such reference."""
    match = _COLUMN_REFERENCE.fullmatch(given) if isinstance(given, str) else None
    return match[1] if match else None


def _read_source(settings: StudySettings) -> _Source:
    if settings.task is not None:
        task = _read_task(settings)
        texts = [question.text for question in task]
        return _Source({"clean": texts, "question": [question.to_json() for question in task]}, task.column)

    referenced = [name for given in (settings.only, *settings.marks.values()) if (name := _referenced_column(given))]
    if isinstance(settings.pairs, Pairs):
        raise InputError("A study tokenizes for each model: give pairs=[(p.clean_text, p.perturbed_text), ...].")
    if settings.own_pairs:
        table = load_pairs(settings.pairs, **settings.model_dump(include=set(PAIR_COLUMNS)), others=referenced)
        return _Source({name: table[name] for name in PAIR_COLUMNS if name in table}, table.__getitem__)

    if referenced:
        raise InputError(
            f"Only a task or your own pairs have a column such as {referenced[0]!r}: give its values instead."
        )
    return _Source({"clean": load_texts(settings.texts, settings.n, column=settings.column)}, lambda name: ())


def _read_task(settings: StudySettings) -> Task:
    if not isinstance(settings.task, Task):
        arguments = settings.model_dump(include=set(TASK_SETTINGS), exclude_unset=True)
        return load_task(settings.task, settings.n, **arguments)
    if unused := settings.model_fields_set & {"n", *TASK_SETTINGS}:
        raise InputError(f"The task is already loaded, and is used as it is: give {min(unused)} to load_task.")
    return settings.task


def questions_of(columns: SampleColumns) -> list[Question]:
    """Returns a task's questions, or nothing for texts and pairs."""
    return [Question.from_json(question) for question in columns.get("question", ())]


def texts_of(columns: SampleColumns) -> Task | list[str]:
    """Returns what `perturb` and a search take as their texts."""
    if "question" in columns:
        return Task(tuple(questions_of(columns)))
    return list(columns["clean"])


def only_of(columns: SampleColumns) -> list[Any] | None:
    """Returns what they take as `only`."""
    if "only" not in columns:
        return None
    return [re.compile(only["pattern"]) if isinstance(only, dict) else only for only in columns["only"]]


def with_marks(pairs: Pairs, columns: SampleColumns, first_sample: int) -> Pairs:
    """Returns the pairs with the study's marks. The columns start at the sample `first_sample`."""
    marks = {}
    for name, places in columns.items():
        if name.startswith(_MARK_PREFIX):
            marks[name.removeprefix(_MARK_PREFIX)] = [places[pair.sample - first_sample] for pair in pairs]
    return pairs.mark(**marks) if marks else pairs


def with_answers(pairs: Pairs, columns: SampleColumns) -> Pairs:
    """Returns your own pairs with the answers in their file. A task's pairs have theirs already."""
    return pairs.with_answers(columns.get("correct"), columns.get("incorrect"))


def check_has_answers(needed_by: str, columns: SampleColumns) -> None:
    """Refuses samples that have no answers. `needed_by` is the subject of the error's sentence."""
    if "question" not in columns and "correct" not in columns:
        raise InputError(f"{needed_by} needs answers: give a task, or your own pairs with a column named correct.")

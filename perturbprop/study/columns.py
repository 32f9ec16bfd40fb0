"""A study's texts, pairs or questions, as columns of plain values that can be hashed, sliced and sent to a worker.

`clean` holds the texts. Own pairs add `perturbed`, and perhaps `correct` and `incorrect`. A task adds `question`, with
each whole `Question` as JSON. `only` and each `mark NAME` hold one value for every sample.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from perturbprop.errors import InputError, as_list
from perturbprop.inputs.files.texts import load_pairs, load_texts
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.windows import one_for_each
from perturbprop.inputs.tasks.question import Question
from perturbprop.inputs.tasks.task import Task, load_task
from perturbprop.study.settings import PAIR_COLUMNS, TASK_SETTINGS, StudySettings
from perturbprop.study.units import Columns

_MARK = "mark "
_COLUMN = re.compile(r"\{(.+)\}")  # as in a template, "{keyword}" stands for that column's value


def read_columns(study: StudySettings) -> Columns:
    columns, other_column = _read_source(study)
    count = len(columns["clean"])

    def each(given: Any) -> Any:
        return other_column(name) if (name := _column_name(given)) else given

    if study.only_pattern is not None:
        columns["only"] = [{"pattern": study.only_pattern}] * count
    elif study.only is not None:
        columns["only"] = one_for_each(each(study.only), count)
    for name, given in study.marks.items():
        places = as_list(each(given))
        if len(places) not in (1, count):
            raise InputError(f"The mark {name} has {len(places)} values for {count} texts: give one, or one for each.")
        columns[_MARK + name] = places * (count // len(places))
    return columns


def _column_name(given: Any) -> str | None:
    return match[1] if isinstance(given, str) and (match := _COLUMN.fullmatch(given)) else None


def _read_source(study: StudySettings) -> tuple[dict[str, Sequence[Any]], Callable[[str], Sequence[str]]]:
    """The source's own columns, and a way to get another one by its name."""
    if study.task is not None:
        task = study.task
        if not isinstance(task, Task):
            task = load_task(task, study.n, **study.model_dump(include=set(TASK_SETTINGS), exclude_unset=True))
        elif unused := study.model_fields_set & {"n", *TASK_SETTINGS}:
            raise InputError(f"The task is already loaded, and is used as it is: give {min(unused)} to load_task.")
        return {"clean": [one.text for one in task], "question": [one.to_json() for one in task]}, task.column
    wanted = list(filter(None, map(_column_name, [study.only, *study.marks.values()])))
    if isinstance(study.pairs, Pairs):
        raise InputError("A study tokenizes for each model: give pairs=[(p.clean_text, p.perturbed_text), ...].")
    if study.own_pairs:
        read = load_pairs(study.pairs, **study.model_dump(include=set(PAIR_COLUMNS)), others=wanted)
        return {name: read[name] for name in PAIR_COLUMNS if name in read}, read.__getitem__
    if wanted:
        raise InputError(f"Only a task or your own pairs have a column such as {wanted[0]!r}: give its values instead.")
    return {"clean": load_texts(study.texts, study.n, column=study.column)}, lambda name: ()


def texts_of(columns: Columns) -> Task | list[str]:
    """What `perturb` and `hotflip` take as their texts."""
    if "question" in columns:
        return Task(tuple(map(Question.from_json, columns["question"])))
    return list(columns["clean"])


def only_of(columns: Columns) -> list[Any] | None:
    """What they take as `only`."""
    if "only" not in columns:
        return None
    return [re.compile(one["pattern"]) if isinstance(one, dict) else one for one in columns["only"]]


def marked(pairs: Pairs, columns: Columns, first_sample: int) -> Pairs:
    """The pairs with the study's marks."""
    rows = [pair.sample - first_sample for pair in pairs]
    marks = {name.removeprefix(_MARK): values for name, values in columns.items() if name.startswith(_MARK)}
    return pairs.mark(**{name: [values[row] for row in rows] for name, values in marks.items()}) if marks else pairs

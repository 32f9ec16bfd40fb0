"""`load_task`: questions with answers from a file or table, under a template."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import Formatter, ascii_uppercase
from typing import Any, overload

lazy import pandas as pd

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.files.tables import Table, listing
from perturbprop.inputs.files.texts import as_passages, bundled_path, open_table
from perturbprop.inputs.tasks.answer_keys import READINGS, Reading, cell_text, read_accepted, read_answers, read_options
from perturbprop.inputs.tasks.question import Question

# In order of preference: our own names, then those of ARC, OpenBookQA, MMLU, HellaSwag and SQuAD.
_COLUMNS = {
    "question": ["question", "question_stem", "prompt", "query"],
    "answer": ["answer", "answerKey", "answers", "label", "target", "correct"],
    "choices": ["choices", "options", "endings"],
}


@dataclass(frozen=True, eq=False, repr=False)
class Task(Sequence[Question]):
    """Questions with their answers, ready for `perturb`. Make one with `load_task`.

    `columns` holds the source's other columns of text, in the order of the questions.
    """

    questions: tuple[Question, ...]
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.questions)

    @overload
    def __getitem__(self, index: int) -> Question: ...
    @overload
    def __getitem__(self, index: slice) -> Task: ...
    def __getitem__(self, index: int | slice) -> Question | Task:
        return self._rows(range(len(self))[index]) if isinstance(index, slice) else self.questions[index]

    def _rows(self, rows: Sequence[int]) -> Task:
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return replace(self, questions=tuple(self.questions[row] for row in rows), columns=columns)

    def column(self, name: str) -> list[str]:
        """Another column of the source, such as the words to give to `perturb`'s `only=`."""
        if name not in self.columns:
            raise InputError(f"The task has no other column {name!r}: it has {listing(self.columns) or 'none'}.")
        return list(self.columns[name])

    def to_frame(self) -> pd.DataFrame:
        """One row per question. `message` is the filled template, before any chat template."""
        rows = [
            {
                "sample": sample,
                "question": one.text,
                "choices": list(one.options),
                "correct": one.correct,
                "message": one.before + one.text + one.after,
            }
            for sample, one in enumerate(self)
        ]
        frame = pd.DataFrame(rows)
        return frame.assign(**{name: values for name, values in self.columns.items() if name not in frame})

    def __repr__(self) -> str:
        choices = " with choices" if any(one.options for one in self) else ""
        return f"<Task: {len(self)} questions{choices}{', as chats' if any(one.chat for one in self) else ''}>"


def load_task(
    source: Any,
    n: int | None = None,
    *,
    template: str = "{question}",
    chat: bool = False,
    system: str | None = None,
    few_shot: str = "",
    question: str | None = None,
    answer: str | None = None,
    choices: str | Sequence[str] | bool | None = None,
    answer_as: Reading | None = None,
    bos: bool | None = None,
    seed: int = 1,
) -> Task:
    """Read questions with their answers. No model is needed until the task is perturbed.

    Args:
        source: "sample" for the bundled task, or any file or table that `load_texts` reads, a list of dicts included.
        n: Take a seeded sample of this many questions, and not all of them in order.
        template: The text around `{question}`. `{choices}` lists the choices under letters, which are then scored in
            place of the choices' texts. Any other `{name}` is that column's value, and `{{` is a brace.
        chat: Make the filled template a user's message in the model's chat template.
        system: The chat's system prompt.
        few_shot: Text that stands before the template in every prompt, to the letter. A blank line follows it,
            unless it ends in white space.
        question: The column of questions, by default `question`.
        answer: The column of answers, by default `answer` or `answerKey`. An answer is a text, a list of accepted
            texts, or with choices an index from 0 or a letter.
        choices: The column of choices, or one column for each choice: by default `choices`, or `A`, `B` and so on.
            With False, the model has to write the correct choice's text without seeing or being scored on the others.
        answer_as: `index`, `letter` or `text`, for answers that could be read in more than one way; or `index_from_1`.
        bos: Whether a prompt that is no chat starts with a BOS. By default it does if the tokenizer adds one.
        seed: Of the sample that `n` takes.

    Returns:
        The task, to give to `perturb` or `hotflip` in place of texts.

    Example:
        >>> task = pp.load_task("sample", template="Question: {question}\\nAnswer:")
        >>> task = pp.load_task([{"question": "What is 2 + 2?", "answer": ["4", "four"]}], chat=True)
    """
    if n is not None:
        check_count("n", n)
    check_count("seed", seed, least=0)
    if answer_as is not None:
        check_choice("answer_as", answer_as, READINGS)
    parts = _parse(template)
    few_shot = _checked_texts(few_shot, system, chat, bos)
    source = bundled_path("task.jsonl") if isinstance(source, str) and source == "sample" else source
    table = open_table(source, [question] if question else _COLUMNS["question"], sides=1)
    if table.names is None:
        raise InputError(f"{table.origin} has no named columns: give a task the columns 'question' and 'answer'.")

    names = _column_names(table, question, answer, choices)
    texts = [cell_text(cell, table.origin, row, "question") for row, cell in enumerate(table.column(names[0]))]
    if not texts:
        raise InputError(f"{table.origin} has no questions: give at least one.")
    answers = _answers(table, names[1], names[2:], answer_as, len(texts))
    if choices is False:
        answers = [{"accepted": one["accepted"]} for one in answers]
    lettered = any(name == "choices" for _, name in parts)
    fields = {name: _field(table, name, answers) for _, name in parts if name not in (None, "question")}

    def filled(some: Sequence[tuple[str, str | None]], row: int) -> str:
        return "".join(text + (fields[name][row] if name in fields else "") for text, name in some)

    split = [name for _, name in parts].index("question") + 1
    shared: dict[str, Any] = {"lettered": lettered, "chat": chat, "system": system, "bos": bos}
    questions = []
    for row, text in enumerate(texts):
        before, after = few_shot + filled(parts[:split], row), filled(parts[split:], row)
        questions.append(Question(text, before=before, after=after, **answers[row], **shared))
    task = Task(tuple(questions), _other_columns(table, names))
    if n is None:
        return task
    if n > len(task):
        raise InputError(f"{table.origin} has {len(task)} questions, fewer than n={n}: ask for at most {len(task)}.")
    return task._rows(random.Random(int(seed)).sample(range(len(task)), n))


def _parse(template: str) -> list[tuple[str, str | None]]:
    """The template as stretches of text, each with the name of the field that follows it."""
    if not isinstance(template, str):
        raise InputError(f"template must be a text with {{question}} in it, not {type(template).__name__}.")
    try:
        parsed = list(Formatter().parse(as_passages(template)[0]))
    except ValueError as error:
        raise InputError(f"Cannot read the template ({error}): write a brace that is text twice, as {{{{.") from None
    for _, name, layout, conversion in parsed:
        if layout or conversion or name == "":
            raise InputError(
                f"The template's field {listing([name])} is more or less than a column's name: "
                "write a brace that is text twice, as {{."
            )
    if (count := sum(name == "question" for _, name, *_ in parsed)) != 1:
        raise InputError(f"The template has {{question}} {count} times: put it in once, where the question goes.")
    return [(text, name) for text, name, *_ in parsed]


def _checked_texts(few_shot: str, system: str | None, chat: bool, bos: bool | None) -> str:
    """Check the settings of the text around the template, and give the few-shot text as it stands in a prompt."""
    for name, text in (("few_shot", few_shot), ("system", system or "")):
        if not isinstance(text, str):
            raise InputError(f"{name} must be one text, not {type(text).__name__}: join its parts first.")
        as_passages(text)
    if system is not None and not chat:
        raise InputError("Only a chat has a system prompt: set chat=True, or put that text in few_shot.")
    if bos is not None and chat:
        raise InputError("A chat's template decides on its BOS: leave out bos.")
    return few_shot + "\n\n" if few_shot and not few_shot[-1].isspace() else few_shot


def _column_names(table: Table, question: str | None, answer: str | None, choices: Any) -> list[str]:
    """The columns of the questions and of the answers, followed by any of choices."""
    names = []
    for role, given in (("question", question), ("answer", answer)):
        name = given or next(filter(table.has, _COLUMNS[role]), role)
        if not table.has(name):
            raise InputError(
                f"{table.origin} has no column {name!r}: name one of {listing(table.names or ())} as the {role}."
            )
        names.append(name)
    if choices is not None and not isinstance(choices, bool):
        return [*names, *([choices] if isinstance(choices, str) else choices)]
    if listed := next(filter(table.has, _COLUMNS["choices"]), None):
        return [*names, listed]
    for pattern in ("{}", "choice {}", "option {}"):
        lettered = [pattern.format(letter) for letter in ascii_uppercase]
        count = next((i for i, name in enumerate(lettered) if name in names or not table.has(name)), len(lettered))
        if count > 1:
            return [*names, *lettered[:count]]
    return names


def _answers(
    table: Table, answer: str, choices: Sequence[str], answer_as: Reading | None, count: int
) -> list[dict[str, Any]]:
    """For each question, the fields of `Question` that hold its answers."""
    cells, columns = table.column(answer), [table.column(name) for name in choices]
    if any(len(column) != count for column in (cells, *columns)):
        raise InputError(f"{table.origin} has columns of different lengths: give each of {count} questions its answer.")
    options = [read_options([column[row] for column in columns], table.origin, row) for row in range(count)]
    indices = read_answers(cells, options, answer_as, table.origin)
    return [
        {"accepted": read_accepted(cells[row], table.origin, row)}
        if index is None
        else {"accepted": (options[row].texts[index],), "options": options[row].texts, "answer": index}
        for row, index in enumerate(indices)
    ]


def _field(table: Table, name: str, answers: Sequence[Mapping[str, Any]]) -> list[str]:
    """What each question's template gets for `{name}`."""
    if name != "choices":
        if not table.has(name):
            raise InputError(
                f"The template has the field {listing([name])}, and {table.origin} has no such column: "
                f"choose from {listing(table.names or ())}, or write a brace that is text twice."
            )
        return [cell_text(cell, table.origin, row, name) for row, cell in enumerate(table.column(name))]
    for row, one in enumerate(answers):
        if not 0 < len(one.get("options", ())) <= len(ascii_uppercase):
            raise InputError(f"The template lists {{choices}} under letters: give question {row} from 2 to 26 choices.")
    return ["\n".join(map("{}. {}".format, ascii_uppercase, one["options"], strict=False)) for one in answers]


def _other_columns(table: Table, used: Sequence[str]) -> dict[str, Sequence[str]]:
    skipped = {name.casefold() for name in used}
    columns = {name: table.values(i) for i, name in enumerate(table.names or ()) if name.casefold() not in skipped}
    return {
        name: [cell if isinstance(cell, str) else "" for cell in cells]
        for name, cells in columns.items()
        if name and any(isinstance(cell, str) for cell in cells)
    }

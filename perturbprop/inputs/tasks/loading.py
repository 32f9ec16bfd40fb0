"""`load_task`: reads questions with their answers from a file or table, and puts them under a template."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from string import ascii_uppercase
from typing import NamedTuple

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.files.passages import as_passages
from perturbprop.inputs.files.tables import SourceTable, quoted_list
from perturbprop.inputs.files.text_formats import open_table
from perturbprop.inputs.files.texts import bundled_path
from perturbprop.inputs.tasks.answer_keys import READINGS, Reading, correct_choices
from perturbprop.inputs.tasks.cells import cell_text, read_accepted, read_options
from perturbprop.inputs.tasks.question import Question
from perturbprop.inputs.tasks.task import Task
from perturbprop.inputs.tasks.template import Template

# Each column's usual names, in order of preference: ours, then those of ARC, OpenBookQA, MMLU, HellaSwag and SQuAD.
_QUESTION_COLUMNS = ("question", "question_stem", "prompt", "query")
_ANSWER_COLUMNS = ("answer", "answerKey", "answers", "label", "target", "correct")
_CHOICES_COLUMNS = ("choices", "options", "endings")
_LETTERED_COLUMNS = ("{}", "choice {}", "option {}")


class _ColumnNames(NamedTuple):
    question: str
    answer: str
    choices: list[str]  # none, one that lists them all, or one for each choice


def load_task(
    source: object,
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
    """Reads questions with their answers. No model is needed until the task is perturbed.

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
        seed: The seed of the sample that `n` takes.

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
    parsed_template = Template(template)
    _check_prompt_settings(few_shot, system, chat, bos)

    table = _open(source, question)
    names = _column_names(table, question, answer, choices)
    bare = _read_questions(table, names, answer_as)
    if choices is False:
        bare = [Question(one.text, one.accepted) for one in bare]
    prompted = _under_template(bare, parsed_template, table, few_shot)
    questions = tuple(replace(one, chat=chat, system=system, bos=bos) for one in prompted)
    task = Task(questions, _other_text_columns(table, names))
    if n is None:
        return task
    if n > len(task):
        raise InputError(f"{table.origin} has {len(task)} questions, fewer than n={n}: ask for at most {len(task)}.")
    return task.take(random.Random(int(seed)).sample(range(len(task)), n))


def _check_prompt_settings(few_shot: object, system: object, chat: bool, bos: bool | None) -> None:
    for name, text in (("few_shot", few_shot), ("system", system or "")):
        if not isinstance(text, str):
            raise InputError(f"{name} must be one text, not {type(text).__name__}: join its parts first.")
        as_passages(text)  # refuses what no tokenizer can read
    if system is not None and not chat:
        raise InputError("Only a chat has a system prompt: set chat=True, or put that text in few_shot.")
    if bos is not None and chat:
        raise InputError("A chat's template decides on its BOS: leave out bos.")


def _open(source: object, question_column: str | None) -> SourceTable:
    if isinstance(source, str) and source == "sample":
        source = bundled_path("task.jsonl")
    table = open_table(source, [question_column] if question_column else _QUESTION_COLUMNS, texts_per_line=1)
    if table.names is None:
        raise InputError(f"{table.origin} has no named columns: give a task the columns 'question' and 'answer'.")
    return table


def _column_names(
    table: SourceTable, question: str | None, answer: str | None, choices: str | Sequence[str] | bool | None
) -> _ColumnNames:
    """Returns the columns that the user named, and for the rest the usual ones."""

    def required(role: str, given: str | None, usual: Sequence[str]) -> str:
        name = given or table.first_present(usual) or role
        if not table.has(name):
            raise InputError(
                f"{table.origin} has no column {name!r}: name one of {quoted_list(table.names or ())} as the {role}."
            )
        return name

    question = required("question", question, _QUESTION_COLUMNS)
    answer = required("answer", answer, _ANSWER_COLUMNS)
    if choices is None or isinstance(choices, bool):
        return _ColumnNames(question, answer, _usual_choices_columns(table, taken=(question, answer)))
    return _ColumnNames(question, answer, [choices] if isinstance(choices, str) else list(choices))


def _usual_choices_columns(table: SourceTable, taken: Sequence[str]) -> list[str]:
    if listing_all := table.first_present(_CHOICES_COLUMNS):
        return [listing_all]
    for pattern in _LETTERED_COLUMNS:
        lettered = map(pattern.format, ascii_uppercase)
        present = list(takewhile(lambda name: table.has(name) and name not in taken, lettered))
        if len(present) > 1:
            return present
    return []


def _read_questions(table: SourceTable, names: _ColumnNames, answer_as: Reading | None) -> list[Question]:
    """Returns each question with its choices and answers, and as yet without any text around it."""
    origin = table.origin
    texts = [cell_text(cell, origin, row, "question") for row, cell in enumerate(table.column(names.question))]
    if not texts:
        raise InputError(f"{origin} has no questions: give at least one.")
    answer_cells = table.column(names.answer)
    choice_columns = [table.column(name) for name in names.choices]
    if any(len(column) != len(texts) for column in (answer_cells, *choice_columns)):
        raise InputError(f"{origin} has columns of different lengths: give each of {len(texts)} questions its answer.")

    options = [read_options([column[row] for column in choice_columns], origin, row) for row in range(len(texts))]
    questions = []
    for row, correct in enumerate(correct_choices(answer_cells, options, answer_as, origin)):
        if correct is None:
            questions.append(Question(texts[row], read_accepted(answer_cells[row], origin, row)))
        else:
            choices = options[row].texts
            questions.append(Question(texts[row], (choices[correct],), choices, correct))
    return questions


def _under_template(
    questions: Sequence[Question], template: Template, table: SourceTable, few_shot: str
) -> list[Question]:
    if few_shot and not few_shot[-1].isspace():
        few_shot += "\n\n"
    columns = {
        name: _lettered_choices(questions) if name == "choices" else _field_column(table, name)
        for name in template.fields
    }
    prompted = []
    for row, question in enumerate(questions):
        before, after = template.around_question({name: values[row] for name, values in columns.items()})
        prompted.append(replace(question, before=few_shot + before, after=after, lettered="choices" in columns))
    return prompted


def _field_column(table: SourceTable, name: str) -> list[str]:
    if not table.has(name):
        raise InputError(
            f"The template has the field {quoted_list([name])}, and {table.origin} has no such column: "
            f"choose from {quoted_list(table.names or ())}, or write a brace that is text twice."
        )
    return [cell_text(cell, table.origin, row, name) for row, cell in enumerate(table.column(name))]


def _lettered_choices(questions: Sequence[Question]) -> list[str]:
    """Returns each question's choices as lines of the form `A. text`."""
    listed = []
    for row, question in enumerate(questions):
        if not 0 < len(question.options) <= len(ascii_uppercase):
            raise InputError(f"The template lists {{choices}} under letters: give question {row} from 2 to 26 choices.")
        lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, question.options, strict=False)]
        listed.append("\n".join(lines))
    return listed


def _other_text_columns(table: SourceTable, names: _ColumnNames) -> dict[str, Sequence[str]]:
    """Returns the named columns that the task has not used and that hold any text."""
    used = {name.casefold() for name in (names.question, names.answer, *names.choices)}
    columns: dict[str, Sequence[str]] = {}
    for index, name in enumerate(table.names or ()):
        if name and name.casefold() not in used:
            cells = table.column_at(index)
            if any(isinstance(cell, str) for cell in cells):
                columns[name] = [cell if isinstance(cell, str) else "" for cell in cells]
    return columns

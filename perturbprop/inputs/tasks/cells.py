"""Reads a question's choices and accepted answers from the cells in which data sets and spreadsheets keep them."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from perturbprop.errors import InputError, to_builtin
from perturbprop.inputs.files.passages import as_passage, is_missing
from perturbprop.inputs.files.tables import quoted_list

_OPENS_LIST_OR_DICT = re.compile(r"\s*[\[{]")
# NumPy prints a list without commas, and Python would read that ['a' 'b'] as ['ab'].
_NUMPY_LIST = re.compile(r"""\s*[\[{].*[^\s,:\[{]['"]\s+['"]""", re.DOTALL)


class AnswerOptions(NamedTuple):
    """One question's choices. `labels` are the source's own names for them, which in ARC may be digits."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()


def cell_text(cell: Any, origin: str, row: int, column: str) -> str:
    """Returns a cell as text. Numbers and truth values are written out, and a missing value is empty."""
    if getattr(cell, "ndim", None) == 0:
        cell = cell.item()
    if isinstance(cell, Real) and not is_missing(cell):
        # pandas holds whole numbers as 4.0 once their column has had a gap.
        return str(cell).removesuffix(".0")
    return as_passage(cell, row, f"{origin} ({column})")


def _unpacked(cell: object) -> object:
    """Returns a cell's list or dict. A CSV file holds one as text, the way that JSON or Python writes it."""
    if not isinstance(cell, str):
        return to_builtin(cell)
    if not _OPENS_LIST_OR_DICT.match(cell):
        return cell
    parsers: list[Callable[[str], object]] = [json.loads]
    if not _NUMPY_LIST.match(cell):
        parsers.append(ast.literal_eval)
    for parse in parsers:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell


def read_options(cells: Sequence[object], origin: str, row: int) -> AnswerOptions:
    """Returns one question's choices, from one cell for each, from one cell that holds them all, or from no cell."""
    labels: Sequence[object] = ()
    if len(cells) == 1:
        cells, labels = _choices_in_one_cell(cells[0], origin, row)
    texts = [cell_text(cell, origin, row, "choices") for cell in cells]
    while texts and not texts[-1].strip():  # a question may have fewer choices than the table has columns
        texts.pop()
    if len(texts) == 1 or not all(text.strip() for text in texts):
        raise InputError(
            f"{origin}: question {row} has the choices {quoted_list(texts)}: give two or more, none empty."
        )
    label_texts = [cell_text(label, origin, row, "label") for label in labels]
    return AnswerOptions(tuple(texts), tuple(label_texts[: len(texts)]))


def _choices_in_one_cell(cell: object, origin: str, row: int) -> tuple[Sequence[object], Sequence[object]]:
    """Returns the choices that a cell lists, and their labels if it has any."""
    choices = _unpacked(cell)
    labels: object = ()
    if isinstance(choices, Mapping) and "text" in choices:  # {"text": [...], "label": [...]}
        labels = _unpacked(choices.get("label", ()))
        choices = _unpacked(choices["text"])
    elif isinstance(choices, Mapping):  # {"A": "one", "B": "two"}
        labels = list(choices)
        choices = list(choices.values())
    elif isinstance(choices, list) and all(isinstance(one, Mapping) and "text" in one for one in choices):
        labels = [one["label"] for one in choices if "label" in one]
        choices = [one["text"] for one in choices]

    if isinstance(choices, list | tuple):
        return choices, labels if isinstance(labels, list | tuple) else ()
    if cell_text(choices, origin, row, "choices").strip():
        raise InputError(
            f"{origin}: the choices of question {row} are {quoted_list([choices])}, which is no list: "
            'write them as ["one", "two"], or in columns A, B and so on.'
        )
    return (), ()


def read_accepted(cell: object, origin: str, row: int) -> tuple[str, ...]:
    """Returns the accepted answers of a question without choices: one text, a list, or SQuAD's {"text": [...]}."""
    value = _unpacked(cell)
    if isinstance(value, str) and _NUMPY_LIST.match(value):
        raise InputError(
            f'{origin}: question {row} has the answers {quoted_list([cell])}: write them as ["one", "two"].'
        )
    if isinstance(value, Mapping) and "text" in value:
        value = _unpacked(value["text"])
    # An answer such as "[1, 2]" is a text that only looks like a list of answers.
    is_list_of_texts = isinstance(value, list) and all(isinstance(answer, str) for answer in value)
    if isinstance(cell, str) and not is_list_of_texts:
        value = cell
    answers = value if isinstance(value, list | tuple) else [value]
    texts = [cell_text(answer, origin, row, "answer") for answer in answers]
    accepted = tuple(dict.fromkeys(text for text in texts if text.strip()))
    if not accepted:
        raise InputError(f"{origin}: question {row} has no answer: give it one, or remove it.")
    return accepted

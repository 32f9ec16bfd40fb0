"""A task's choices and answers, from the cells in which the usual data sets and spreadsheets keep them."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple, get_args

from perturbprop.errors import InputError
from perturbprop.inputs.files.tables import listing
from perturbprop.inputs.files.texts import as_passage

Reading = Literal["index", "letter", "text", "index_from_1"]
READINGS: tuple[Reading, ...] = get_args(Reading)
# Counting from 1 fits many files that count from 0, so it is only ever taken on request.
_UNASKED: tuple[Reading, ...] = ("index", "letter", "text")
# NumPy prints a list without commas, and Python would read that ['a' 'b'] as ['ab'].
_NUMPY_LIST = re.compile(r"""\s*[\[{].*[^\s,:\[{]['"]\s+['"]""", re.DOTALL)


class Options(NamedTuple):
    """One question's choices. `labels` are the source's own names for them, which in ARC may be digits."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()


def cell_text(cell: Any, origin: str, row: int, what: str) -> str:
    """A cell as text. Numbers and truth values are written out, and a missing value is empty."""
    cell = cell.item() if getattr(cell, "ndim", None) == 0 else cell
    if isinstance(cell, Real) and cell == cell:
        # pandas holds whole numbers as 4.0 once their column has had a gap.
        return str(cell).removesuffix(".0")
    return as_passage(cell, row, f"{origin} ({what})")


def _unpacked(cell: Any) -> Any:
    """A cell's list or dict. A CSV file holds one as text, the way that JSON or Python writes it."""
    if not isinstance(cell, str):
        return cell.tolist() if hasattr(cell, "tolist") else cell
    if re.match(r"\s*[\[{]", cell):
        for parse in [json.loads] if _NUMPY_LIST.match(cell) else [json.loads, ast.literal_eval]:
            try:
                return parse(cell.strip())  # type: ignore[operator]
            except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
                continue
    return cell


def read_options(cells: Sequence[Any], origin: str, row: int) -> Options:
    """One question's choices, from one cell for each, from one cell that holds them all, or from no cell."""
    labels: Sequence[Any] = ()
    if len(cells) == 1:
        cell = _unpacked(cells[0])
        if isinstance(cell, list) and cell and all(isinstance(one, Mapping) and "text" in one for one in cell):
            cell = {"text": [one["text"] for one in cell], "label": [one["label"] for one in cell if "label" in one]}
        if isinstance(cell, Mapping) and "text" in cell:
            cell, labels = _unpacked(cell["text"]), _unpacked(cell.get("label", ()))
        elif isinstance(cell, Mapping):
            cell, labels = list(cell.values()), list(cell)
        if not isinstance(cell, list | tuple) and cell_text(cell, origin, row, "choices").strip():
            raise InputError(
                f"{origin}: the choices of question {row} are {listing([cell])}, which is no list: "
                'write them as ["one", "two"], or in columns A, B and so on.'
            )
        cells = cell if isinstance(cell, list | tuple) else []
    texts = [cell_text(cell, origin, row, "choices") for cell in cells]
    while texts and not texts[-1].strip():  # a question may have fewer choices than the table has columns
        texts.pop()
    if len(texts) == 1 or not all(map(str.strip, texts)):
        raise InputError(f"{origin}: question {row} has the choices {listing(texts)}: give two or more, none empty.")
    names = [cell_text(label, origin, row, "label") for label in labels] if isinstance(labels, list | tuple) else []
    return Options(tuple(texts), tuple(names[: len(texts)]))


def read_accepted(cell: Any, origin: str, row: int) -> tuple[str, ...]:
    """The accepted answers of a question without choices: one text, a list, or SQuAD's {"text": [...]}."""
    value = _unpacked(cell)
    if isinstance(value, str) and _NUMPY_LIST.match(value):
        raise InputError(f'{origin}: question {row} has the answers {listing([cell])}: write them as ["one", "two"].')
    value = _unpacked(value["text"]) if isinstance(value, Mapping) and "text" in value else value
    # An answer such as "[1, 2]" is a text that only looks like a list of answers.
    if isinstance(cell, str) and not (isinstance(value, list) and all(isinstance(one, str) for one in value)):
        value = cell
    texts = [cell_text(one, origin, row, "answer") for one in (value if isinstance(value, list | tuple) else [value])]
    if not (accepted := tuple(dict.fromkeys(text for text in texts if text.strip()))):
        raise InputError(f"{origin}: question {row} has no answer: give it one, or remove it.")
    return accepted


def read_answers(
    cells: Sequence[Any], options: Sequence[Options], reading: Reading | None, origin: str
) -> list[int | None]:
    """Which choice each answer names, or None for a question without choices.

    "2" may be an index or a choice's text, and "A" a letter or a text. The reading that fits every question is taken,
    and where two readings that fit name different choices, the user is asked.
    """
    rows = {row: _readings(cells[row], one, origin, row) for row, one in enumerate(options) if one.texts}
    allowed = _UNASKED if reading is None else (reading,)
    for row in range(len(cells)) if rows else ():
        if row not in rows and re.fullmatch(r"[A-Za-z]|[0-9]{1,2}(\.0)?", str(cells[row]).strip()):
            raise InputError(
                f"{origin}: question {row} has the answer {listing([cells[row]])}, but no choices: add them."
            )
    throughout = [name for name in allowed if all(name in found for found in rows.values())]
    if "index" in throughout and all(isinstance(cells[row], Integral) for row in rows):
        throughout = ["index"]  # the source holds numbers, and not text that looks like them
    indices: list[int | None] = [None] * len(cells)
    # An answer that fits no reading is reported first, since it is why no reading fits throughout.
    for row, found in sorted(rows.items(), key=lambda item: not item[1].keys().isdisjoint(allowed)):
        named = {name: found[name] for name in throughout or allowed if name in found}
        if not named:
            raise InputError(
                f"{origin}: the answer {listing([cells[row]])} of question {row} is not among its choices "
                f"{listing(options[row].texts)}: give a choice's text, its letter, or its index from 0."
                + " To count from 1, set answer_as to 'index_from_1'."
                * ("index_from_1" in found)
            )
        if len(set(named.values())) > 1:
            raise InputError(
                f"{origin}: the answer {listing([cells[row]])} of question {row} names one choice as "
                f"{' and another as '.join(named)}: say which is meant with answer_as."
            )
        indices[row] = next(iter(named.values()))
    return indices


def _readings(cell: Any, options: Options, origin: str, row: int) -> dict[Reading, int]:
    """The choice that an answer names, under each reading that fits it."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    cell = cell[0] if isinstance(cell, list | tuple) and len(cell) == 1 else cell
    text, count = cell_text(cell, origin, row, "answer").strip(), len(options.texts)
    found: dict[Reading, int] = {}
    labels = [label.upper() for label in options.labels] or list(ascii_uppercase[:count])
    if (label := text.strip("().").upper()) in labels:
        found["letter"] = labels.index(label)
    if re.fullmatch(r"[0-9]{1,9}(\.0*)?", text) and not (found and options.labels):
        numbered: dict[Reading, int] = {"index": int(float(text)), "index_from_1": int(float(text)) - 1}
        found |= {name: index for name, index in numbered.items() if 0 <= index < count}
    for fold in (str.strip, lambda one: one.strip().casefold()):
        texts = list(map(fold, options.texts))
        if fold(text) in texts:
            found.setdefault("text", texts.index(fold(text)))
    return found

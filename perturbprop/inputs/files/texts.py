"""Passages and pairs from the bundled sample, WikiText-2, files, standard input and Python objects."""

import os
import random
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

lazy import datasets

from perturbprop.errors import InputError, check_count
from perturbprop.inputs.files.limits import MAX_PASSAGE_CHARACTERS
from perturbprop.inputs.files.tables import Table, from_object, listing
from perturbprop.inputs.files.text_formats import read_table

# The paper samples this many of the lines that have more than this many words.
_PAPER_PASSAGES, _PAPER_WORDS = 300, 128

_ID_COLUMN = re.compile(r"[\s_-]idx?\s*$", re.IGNORECASE)


def _with_ids(*names: str) -> list[str]:
    return [name + ending for ending in ("", "_idx", "_id") for name in names]


# In order of preference: our own names, then those of EAP-IG's and auto-circuit's files, and of our exports.
_PAIR_COLUMNS = {
    "clean": ["clean", "clean_text"],
    "perturbed": ["perturbed", "corrupted", "corrupt", "perturbed_text"],
    "correct": _with_ids("correct", "answers", "clean_answer"),
    "incorrect": _with_ids("incorrect", "wrong_answers", "corrupted_answer"),
}


def load_texts(source: Any, n: int | None = None, *, column: str | None = None, seed: int = 1) -> list[str]:
    """Read passages: all of them in order, or a seeded sample.

    Args:
        source: "sample", "wikitext2", "-" for standard input, the path of a TXT, CSV, TSV, JSON, JSON Lines, Parquet
            or xlsx file, an iterable of strings, a pandas Series or DataFrame, or a Hugging Face Dataset.
        n: The size of the sample.
        column: The passages' column, where a table has several that could be.
        seed: Seeds the sample.

    Returns:
        The passages.

    Example:
        >>> texts = pp.load_texts("sample", n=2)
    """
    if n is not None:
        check_count("n", n)
    check_count("seed", seed, least=0)
    if isinstance(source, str) and source in ("sample", "wikitext2"):
        if column is not None:
            raise InputError(f"{source!r} has no columns, so none is {column!r}: do not name a column.")
        if source == "wikitext2":
            return select_as_paper(_download_wikitext(), n, seed)
        source = _bundled("sample.txt").splitlines()
    table = open_table(source, [] if column is None else [column], sides=1)
    passages = _passages(table.text_column() if column is None else table.column(column), table.origin)
    if not passages:
        raise InputError(f"{table.origin} has no passages: give at least one.")
    if n is None:
        return passages
    _check_available(n, len(passages), table.origin)
    return random.Random(int(seed)).sample(passages, n)


def load_pairs(
    source: Any,
    *,
    clean: str | None = None,
    perturbed: str | None = None,
    correct: str | None = None,
    incorrect: str | None = None,
    others: Sequence[str] = (),
) -> dict[str, list[Any]]:
    """Read the "clean" and "perturbed" texts of pairs, and any "correct" and "incorrect" answers.

    Args:
        source: A file or table as for `load_texts`, or an iterable of 2-tuples or dicts. A TXT file has a tab
            between the sides.
        clean: The column of clean texts, by default `clean`.
        perturbed: That of perturbed texts, by default `perturbed`, `corrupted` or `corrupt`.
        correct: That of correct answers, by default `correct`, `answers` or `clean_answer`. A column whose name
            ends in `_idx` or `_id` holds token ids, and any other holds text.
        incorrect: That of incorrect answers, by default `incorrect`, `wrong_answers` or `corrupted_answer`.
        others: Further columns of text to read, such as the words to mark. Each comes under its own name.

    Returns:
        A dict of columns, which `Pairs.from_texts` takes as its arguments.

    Example:
        >>> pp.Pairs.from_texts(model, **pp.load_pairs("data/ioi.csv"))
    """
    given = {"clean": clean, "perturbed": perturbed, "correct": correct, "incorrect": incorrect}
    candidates = {role: _PAIR_COLUMNS[role] if name is None else [name] for role, name in given.items()}
    table = open_table(source, [*candidates["clean"], *candidates["perturbed"]], sides=2)
    if table.names is None and not any(given.values()):
        if table.width != 2 and table.values(0):
            raise InputError(f"{table.origin} has {table.width} value(s) a row: give a clean and a perturbed text.")
        table = replace(table, names=["clean", "perturbed"])
    names = {role: next(filter(table.has, options), options[0]) for role, options in candidates.items()}
    if names["clean"] == names["perturbed"]:
        raise InputError(f"clean and perturbed both name the column {names['clean']!r}: name two different columns.")
    pairs: dict[str, list[Any]] = {}
    for role, name in names.items():
        origin = f"{table.origin} ({name})"
        if role in ("clean", "perturbed"):
            pairs[role] = _passages(table.column(name), origin)
        elif given[role] or table.has(name):
            cells = [_only_item(cell) for cell in table.column(name)]
            if not given[role] and any(isinstance(cell, list) for cell in cells):
                warnings.warn(f"{origin} does not give each pair exactly one answer, and is skipped.", stacklevel=2)
            else:
                pairs[role] = _token_ids(cells, origin) if _ID_COLUMN.search(name) else _passages(cells, origin)
    pairs |= {name: _passages(table.column(name), f"{table.origin} ({name})") for name in others if name not in pairs}
    if len({len(texts) for texts in pairs.values()}) > 1:
        counts = ", ".join(f"{len(texts)} {name}" for name, texts in pairs.items())
        raise InputError(f"{table.origin} has {counts} texts: give the same number of each.")
    if not pairs["clean"]:
        raise InputError(f"{table.origin} has no pairs: give at least one.")
    return pairs


def _only_item(cell: Any) -> Any:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _token_ids(cells: Sequence[Any], origin: str) -> list[int]:
    for index, cell in enumerate(cells):
        # pandas writes whole numbers as 673.0 once their column has had a gap.
        if not re.fullmatch(r"\s*[0-9]+(\.0*)?\s*", str(cell)):
            raise InputError(f"{origin}: row {index} has {listing([cell])}, not a token id: give a whole number.")
    return [int(float(cell)) for cell in cells]


def as_passages(texts: Any) -> list[str]:
    """Check passages that are in memory. A string is one passage; a missing value keeps its place as ""."""
    if isinstance(texts, os.PathLike):
        raise InputError(f"texts is the path {str(texts)!r}: read it with load_texts first.")
    return _passages(from_object(texts, "texts").text_column(), "texts")


def select_as_paper(lines: Iterable[str], n: int | None = None, seed: int = 1) -> list[str]:
    """The first `n` of a seeded sample of 300 of the lines with over 128 words, without their line ends."""
    long = [line.rstrip("\r\n") for line in lines if len(line.split()) > _PAPER_WORDS]
    chosen = random.Random(int(seed)).sample(long, min(_PAPER_PASSAGES, len(long)))
    if n is not None:
        check_count("n", n)
        _check_available(n, len(chosen), "The paper's selection")
    return chosen[:n]


@cache
def unrelated_text() -> str:
    """The fixed text that stands in for the perturbed side in the CKA floor."""
    return _bundled("unrelated.txt").strip()


def bundled_path(name: str) -> Path:
    return Path(__file__).parents[1] / "data" / name


def _bundled(name: str) -> str:
    return bundled_path(name).read_text("utf-8")


def _download_wikitext() -> list[str]:
    try:
        return list(datasets.load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split="test")["text"])
    except Exception as error:  # The Hub's client and its HTTP library share no base class.
        raise InputError(
            f"Cannot download WikiText-2 from the Hugging Face Hub ({type(error).__name__}): "
            "check the network, or use 'sample' or a file of your own."
        ) from error


def open_table(source: Any, wanted: Sequence[str], sides: int) -> Table:
    if isinstance(source, str | os.PathLike):
        return read_table(None if source == "-" else Path(os.path.expanduser(source)), wanted, sides)
    return from_object(source, f"The {type(source).__name__}")


def _check_available(n: int, count: int, origin: str) -> None:
    if n > count:
        raise InputError(f"{origin} has {count} passages, fewer than n={n}: ask for at most {count}.")


def _passages(values: Iterable[object], origin: str) -> list[str]:
    return [as_passage(value, index, origin) for index, value in enumerate(values)]


def as_passage(value: object, index: int, origin: str) -> str:
    if not isinstance(value, str):
        # pandas' missing values are known by name, so that checking a list does not import pandas.
        if value is None or type(value).__name__ in ("NAType", "NaTType"):
            return ""
        if isinstance(value, Real) and value != value:
            return ""
        shown = " ".join(repr(value)[:80].split())
        raise InputError(
            f"{origin}: passage {index} is not text but {shown}: store it as text, or choose another column."
        )
    if len(value) > MAX_PASSAGE_CHARACTERS:
        raise InputError(
            f"{origin}: passage {index} has {len(value):,} characters, over the limit of "
            f"{MAX_PASSAGE_CHARACTERS:,}: split it into shorter passages."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{origin}: passage {index} has the lone surrogate {value[error.start]!a} at character "
            f"{error.start}: remove it, or decode the text again with the right encoding."
        ) from None
    return str(value)

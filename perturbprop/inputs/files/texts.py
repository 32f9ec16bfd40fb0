"""Loads passages and pairs from the bundled sample, WikiText-2, files, standard input and Python objects."""

import os
import random
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

lazy import datasets

from perturbprop.errors import InputError, check_count, to_builtin
from perturbprop.inputs.files.passages import column_as_passages
from perturbprop.inputs.files.tables import SourceTable, quoted_list
from perturbprop.inputs.files.text_formats import open_table

# What a loader reads: a path, the name of a built-in source, or an iterable or table in memory.
type TextSource = str | os.PathLike[str] | Iterable[object]

# The paper samples this many passages, from the lines that have more than this many words.
_PAPER_PASSAGES = 300
_PAPER_WORDS = 128

_TOKEN_ID_COLUMN = re.compile(r"[\s_-]idx?\s*$", re.IGNORECASE)
# pandas writes whole numbers as 673.0 once their column has had a gap.
_TOKEN_ID = re.compile(r"\s*[0-9]+(\.0*)?\s*")


def _with_id_columns(*names: str) -> list[str]:
    """Returns the names, followed by the names of the columns that would hold the same answers as token ids."""
    return [name + ending for ending in ("", "_idx", "_id") for name in names]


# Each key of `load_pairs`' result has its columns in order of preference: perturbprop's own names, then those of
# EAP-IG's and auto-circuit's files, and of perturbprop's exports.
_PAIR_COLUMNS = frozendict(
    clean=["clean", "clean_text"],
    perturbed=["perturbed", "corrupted", "corrupt", "perturbed_text"],
    correct=_with_id_columns("correct", "answers", "clean_answer"),
    incorrect=_with_id_columns("incorrect", "wrong_answers", "corrupted_answer"),
)


def load_texts(source: TextSource, n: int | None = None, *, column: str | None = None, seed: int = 1) -> list[str]:
    """Reads passages: all of them in order, or a seeded sample.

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
        source = bundled_path("sample.txt").read_text("utf-8").splitlines()

    if column is None:
        table = open_table(source, wanted=[], texts_per_line=1)
        cells = table.text_column()
    else:
        table = open_table(source, wanted=[column], texts_per_line=1)
        cells = table.column(column)
    passages = column_as_passages(cells, table.origin)
    if not passages:
        raise InputError(f"{table.origin} has no passages: give at least one.")

    if n is None:
        return passages
    _check_available(n, len(passages), table.origin)
    return random.Random(int(seed)).sample(passages, n)


def load_pairs(
    source: TextSource,
    *,
    clean: str | None = None,
    perturbed: str | None = None,
    correct: str | None = None,
    incorrect: str | None = None,
    others: Sequence[str] = (),
) -> dict[str, list[Any]]:
    """Reads the "clean" and "perturbed" texts of pairs, and any "correct" and "incorrect" answers.

    Args:
        source: A file or table as for `load_texts`, or an iterable of 2-tuples or dicts. A TXT file has a tab
            between the sides.
        clean: The column of clean texts, by default `clean`.
        perturbed: The column of perturbed texts, by default `perturbed`, `corrupted` or `corrupt`.
        correct: The column of correct answers, by default `correct`, `answers` or `clean_answer`. A column whose name
            ends in `_idx` or `_id` holds token ids, and any other holds text.
        incorrect: The column of incorrect answers, by default `incorrect`, `wrong_answers` or `corrupted_answer`.
        others: Further columns of text to read, such as the words to mark. Each comes under its own name.

    Returns:
        A dict of columns, which `Pairs.from_texts` takes as its arguments.

    Example:
        >>> pp.Pairs.from_texts(model, **pp.load_pairs("data/ioi.csv"))
    """
    named_by_user = {"clean": clean, "perturbed": perturbed, "correct": correct, "incorrect": incorrect}
    candidates = {key: _PAIR_COLUMNS[key] if name is None else [name] for key, name in named_by_user.items()}
    table = open_table(source, wanted=[*candidates["clean"], *candidates["perturbed"]], texts_per_line=2)
    if table.names is None and not any(named_by_user.values()):
        table = _with_side_names(table)

    # Where the table has none of the candidates, the first is the name that an error reports as missing.
    names = {key: table.first_present(options) or options[0] for key, options in candidates.items()}
    if names["clean"] == names["perturbed"]:
        raise InputError(f"clean and perturbed both name the column {names['clean']!r}: name two different columns.")

    columns: dict[str, list[Any]] = {}
    for key in ("clean", "perturbed"):
        columns[key] = _read_text_column(table, names[key])
    for key in ("correct", "incorrect"):
        answers = _read_answer_column(table, names[key], required=bool(named_by_user[key]))
        if answers is not None:
            columns[key] = answers
    for name in others:
        if name not in columns:
            columns[name] = _read_text_column(table, name)

    if len({len(cells) for cells in columns.values()}) > 1:
        counts = ", ".join(f"{len(cells)} {key}" for key, cells in columns.items())
        raise InputError(f"{table.origin} has {counts} texts: give the same number of each.")
    if not columns["clean"]:
        raise InputError(f"{table.origin} has no pairs: give at least one.")
    return columns


def _with_side_names(table: SourceTable) -> SourceTable:
    """Names the two columns of a table without a header "clean" and "perturbed"."""
    if table.width != 2 and len(table.column_at(0)) > 0:
        raise InputError(f"{table.origin} has {table.width} value(s) a row: give a clean and a perturbed text.")
    return replace(table, names=["clean", "perturbed"])


def _read_text_column(table: SourceTable, name: str) -> list[str]:
    return column_as_passages(table.column(name), f"{table.origin} ({name})")


def _read_answer_column(table: SourceTable, name: str, required: bool) -> list[str] | list[int] | None:
    """Returns a column's answers as texts or token ids, or None if it is not required and is absent or unusable."""
    if not required and not table.has(name):
        return None
    origin = f"{table.origin} ({name})"
    cells = [_unwrap_single_answer(cell) for cell in table.column(name)]
    if not required and any(isinstance(cell, list) for cell in cells):
        warnings.warn(f"{origin} does not give each pair exactly one answer, and is skipped.", stacklevel=3)
        return None
    if _TOKEN_ID_COLUMN.search(name):
        return _as_token_ids(cells, origin)
    return column_as_passages(cells, origin)


def _unwrap_single_answer(cell: object) -> object:
    """Returns the answer in a list of one answer, and any other cell as it is."""
    cell = to_builtin(cell)
    if isinstance(cell, list) and len(cell) == 1:
        return cell[0]
    return cell


def _as_token_ids(cells: Sequence[object], origin: str) -> list[int]:
    ids = []
    for row, cell in enumerate(cells):
        text = str(cell)
        if not _TOKEN_ID.fullmatch(text):
            raise InputError(f"{origin}: row {row} has {quoted_list([cell])}, not a token id: give a whole number.")
        ids.append(int(float(text)))
    return ids


def select_as_paper(lines: Iterable[str], n: int | None = None, seed: int = 1) -> list[str]:
    """Returns the first `n` of the paper's selection: a seeded sample of 300 of the lines with over 128 words."""
    long_lines = [line.rstrip("\r\n") for line in lines if len(line.split()) > _PAPER_WORDS]
    selection = random.Random(int(seed)).sample(long_lines, min(_PAPER_PASSAGES, len(long_lines)))
    if n is None:
        return selection
    check_count("n", n)
    _check_available(n, len(selection), "The paper's selection")
    return selection[:n]


@cache
def unrelated_text() -> str:
    """Returns the fixed text that takes the place of the perturbed side when CKA's floor is measured."""
    return bundled_path("unrelated.txt").read_text("utf-8").strip()


def bundled_path(name: str) -> Path:
    """Returns the path of a data file that comes with the package."""
    return Path(__file__).parents[1] / "data" / name


def _download_wikitext() -> list[str]:
    try:
        return list(datasets.load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split="test")["text"])
    except Exception as error:  # The Hub's client and its HTTP library share no base class.
        raise InputError(
            f"Cannot download WikiText-2 from the Hugging Face Hub ({type(error).__name__}): "
            "check the network, or use 'sample' or a file of your own."
        ) from error


def _check_available(n: int, available: int, origin: str) -> None:
    if n > available:
        raise InputError(f"{origin} has {available} passages, fewer than n={n}: ask for at most {available}.")

"""Files and standard input as tables. The text formats are here; `binary_files` has xlsx and Parquet."""

import csv
import io
import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from perturbprop.errors import InputError
from perturbprop.inputs.binary_files import read_parquet, read_xlsx
from perturbprop.inputs.limits import MAX_CELLS, MAX_FILE_BYTES, MAX_ROWS, check_size
from perturbprop.inputs.tables import (
    HEADER_ROWS,
    TEXT_NAMES,
    Table,
    find_header,
    from_grid,
    from_object,
    listing,
    no_header,
)

_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_DELIMITERS = ",;\t|"
# An object, or a list of objects, lists or strings. Prose that opens with a bracket is none of these.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{[]\s*"|\[\s*"[^\n]*"\s*(,\s*"|\]\s*$))')
_JSON_SPACE = re.compile(r"[ \t\r\n]*")


def read_table(path: Path | None, wanted: Sequence[str], sides: int) -> Table:
    """Read a file, or standard input for None.

    `wanted` are the column names asked for, which mark the header. A plain line holds `sides` texts.
    """
    origin, suffix = ("Standard input", "") if path is None else (repr(str(path)), path.suffix.lower())
    data = _read_bytes(path, origin)
    if not data:
        raise InputError(f"{origin} is empty: give at least one passage or pair.")
    if suffix == ".parquet":
        return read_parquet(data, origin)
    if suffix == ".xlsx":
        return read_xlsx(data, wanted, origin)
    if suffix and suffix not in _SUFFIXES:
        raise InputError(f"{origin} is of an unknown type: save it as one of {', '.join(_SUFFIXES)}.")
    text = _decode(data, origin)
    if suffix in (".csv", ".tsv"):
        return _read_delimited(text, wanted, origin, "\t" if suffix == ".tsv" else ",")
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(text, wanted, origin, whole=suffix == ".json")
    if not suffix or wanted:  # The name does not give the format, so JSON's syntax or a header may.
        if _JSON_START.match(text):
            return _read_json(text, wanted, origin, whole=True)
        if _has_header(text, wanted):
            return _read_delimited(text, wanted, origin, ",")
    return _read_lines(text, origin, sides)


def read_text(path: Path) -> str:
    """A whole text file, such as a study's settings, however it was saved."""
    origin = repr(str(path))
    data = _read_bytes(path, origin)
    return _decode(data, origin) if data else ""


def _read_bytes(path: Path | None, origin: str) -> bytes:
    try:
        if path is None:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            check_size(origin, path.stat().st_size, MAX_FILE_BYTES, "bytes")
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to check beforehand.
    except (OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {origin[:200]} ({reason}): give the path of a file, 'sample', 'wikitext2' or '-'."
        ) from None
    check_size(origin, len(data), MAX_FILE_BYTES, "bytes")
    return data


def _decode(data: bytes, origin: str) -> str:
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or decoded.contains_replacement_characters:
        raise InputError(f"{origin} has NUL characters or bytes that are not text: save it as UTF-8 text.")
    if text and not str(decoded.original_encoding).startswith("utf"):
        warnings.warn(f"{origin} is not UTF-8, and was read as {decoded.original_encoding}.", stacklevel=2)
    text = text.replace("\r\n", "\n")
    check_size(origin, text.count("\n") + text.count("\r"), MAX_ROWS, "lines")
    check_size(origin, sum(map(text.count, _DELIMITERS + "[{")), MAX_CELLS, "separators")
    return text


def _read_lines(text: str, origin: str, sides: int) -> Table:
    rows = []
    for number, line in enumerate(text.replace("\r", "\n").split("\n"), 1):
        if line.strip():
            rows.append(line.split("\t") if sides > 1 else [line])
            if len(rows[-1]) < sides or any(rows[-1][sides:]):
                raise InputError(
                    f"Line {number} of {origin} has {len(rows[-1]) - 1} tabs: put one between the clean and "
                    "the perturbed text, or add a header that names those columns."
                )
    return Table.from_rows(origin, None, rows, sides)


@contextmanager
def _long_cells() -> Iterator[None]:
    """Lift the csv module's process-wide limit on a cell for a while."""
    previous = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _rows(
    text: str, delimiter: str, origin: str, count: int | None = None, padded: bool = False
) -> dict[int, list[str]]:
    """The rows that are not blank, by their first line. A `count` makes it a lenient preview."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, strict=count is None, skipinitialspace=padded
    )
    rows, line = {}, 1
    try:
        with _long_cells():
            for row in reader:
                if any(map(str.strip, row)):
                    rows[line] = row
                if len(rows) == count:
                    break
                line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"The row at line {line} of {origin} has an unclosed or stray quote: "
            "put the whole cell in quotes, and double each quote inside it."
        ) from None
    return rows


def _preview(text: str, delimiter: str, rows: int = HEADER_ROWS) -> list[list[str]]:
    return list(_rows(text[:1_000_000], delimiter, "", rows).values())


def _delimiters(text: str, wanted: Sequence[str], usual: str, rows: int = HEADER_ROWS) -> dict[str, int]:
    """The delimiters that give the earliest and widest header, each with that header's index."""
    found = {}
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        preview = _preview(text, delimiter, rows)
        if (header := find_header(preview, wanted)) is not None:
            found[delimiter] = (header, -len(preview[header]))
    return {delimiter: rank[0] for delimiter, rank in found.items() if rank == min(found.values())}


def _has_header(text: str, wanted: Sequence[str]) -> bool:
    """Whether lines of unknown format are a table. Prose can have one wanted name between two commas."""
    if not wanted:
        return bool(_delimiters(text, TEXT_NAMES, ",", rows=1))
    return "\t" in _delimiters(text, wanted, "\t", rows=1) or all(_delimiters(text, [n], ",") for n in wanted)


def _read_delimited(text: str, wanted: Sequence[str], origin: str, usual: str) -> Table:
    """A one-column header names no delimiter, so any that leaves every row whole will do."""
    errors = []
    for delimiter, header in _delimiters(text, wanted, usual).items():
        names = _preview(text, delimiter)[header]
        padded = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        if padded:
            warnings.warn(f"{origin} pads its header, so leading spaces count only inside quotes.", stacklevel=2)
        try:
            rows = _rows(text, delimiter, origin, padded=padded)
            _check_widths(rows, header, delimiter, origin)
            return from_grid(list(rows.values()), header, origin)
        except InputError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    previews = (_preview(text, delimiter) for delimiter in usual + _DELIMITERS)
    raise no_header(max(previews, key=lambda rows: min(map(len, rows), default=0)), wanted, origin)


def _check_widths(rows: dict[int, list[str]], header: int, delimiter: str, origin: str) -> None:
    width = len(next(islice(rows.values(), header, None)))
    for line, row in islice(rows.items(), header, None):
        if len(row) != width:
            raise InputError(
                f"Line {line} of {origin} has {len(row)} cell(s) and the header has {width}: "
                f"give every row {width}, with quotes around a cell that holds {delimiter!r} or a line break."
            )


def _read_json(text: str, wanted: Sequence[str], origin: str, whole: bool) -> Table:
    """One value or many. With `whole`, a lone object may be a table and not a record."""

    def unique(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(fields)) < len(fields):
            raise InputError(f"{origin} repeats a key among {listing(record)}: keep one of each in an object.")
        return record

    decoder, values, position = json.JSONDecoder(object_pairs_hook=unique), [], 0
    try:
        while (space := _JSON_SPACE.match(text, position)) and space.end() < len(text):
            value, position = decoder.raw_decode(text, space.end())
            values.append(value)
            check_size(origin, len(values), MAX_ROWS, "rows")
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({error}): correct it, or export it again.") from None
    if len(values) == 1 and isinstance(values[0], list):
        is_row = not whole and len(wanted) == 2 and all(isinstance(item, str) for item in values[0])
        return from_object(values if is_row else values[0], origin)
    if len(values) == 1 and isinstance(values[0], dict) and whole:
        return _from_json_object(values[0], wanted, origin)
    return from_object(values, origin)


def _from_json_object(fields: dict[str, Any], wanted: Sequence[str], origin: str) -> Table:
    """A record, columns (as lists, or by index as pandas writes them), or records wrapped under one key."""
    if find_header([[key for key, value in fields.items() if isinstance(value, str)]], wanted) == 0:
        return from_object([fields], origin)
    if fields and all(isinstance(value, dict) for value in fields.values()):
        index = dict.fromkeys(key for column in fields.values() for key in column)
        if all(key.isdigit() for key in index):
            return from_object(({name: fields[name].get(key) for name in fields} for key in index), origin)
        return from_object(list(fields.values()), origin)
    lists = {key: value for key, value in fields.items() if isinstance(value, list)}
    if len(lists) == 1 and any(isinstance(item, dict | list) for item in next(iter(lists.values()))):
        return from_object(next(iter(lists.values())), origin)
    return from_object(lists or [fields], origin)

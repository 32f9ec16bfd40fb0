"""Files and standard input as tables. The text formats are here; `binary_formats` has xlsx and Parquet."""

import csv
import io
import json
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy from bs4.dammit import UnicodeDammit

from perturbprop.errors import InputError
from perturbprop.inputs.files.binary_formats import read_parquet, read_xlsx
from perturbprop.inputs.files.formulas import EXPORTED_PAIRS, unguarded
from perturbprop.inputs.files.limits import MAX_CELLS, MAX_FILE_BYTES, MAX_ROWS, check_size
from perturbprop.inputs.files.tables import (
    HEADER_ROWS,
    TEXT_NAMES,
    Table,
    find_header,
    from_grid,
    from_object,
    listing,
    names_any,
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
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(text, wanted, origin, whole=suffix == ".json")
    delimiter = _delimiter(text, wanted, "\t" if suffix in (".tsv", ".txt") else ",")
    if suffix in (".csv", ".tsv"):
        return _read_delimited(text, delimiter, wanted, origin)
    if not suffix or wanted:  # The name does not give the format, so JSON's syntax or a header may.
        if _JSON_START.match(text):
            return _read_json(text, wanted, origin, whole=True)
        # Prose can have one such name between two commas, so a header of pairs needs both.
        first = next(iter(_preview(text, delimiter)), [])
        if sum(names_any([cell], wanted or TEXT_NAMES) for cell in first) >= (1 if delimiter == "\t" else sides):
            return _read_delimited(text, delimiter, wanted, origin)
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
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if ("\0" in text and not _is_export(text)) or decoded.contains_replacement_characters:
        raise InputError(f"{origin} has NUL characters or bytes that are not text: save it as UTF-8 text.")
    if text and not str(decoded.original_encoding).startswith("utf"):
        warnings.warn(f"{origin} is not UTF-8, and was read as {decoded.original_encoding}.", stacklevel=2)
    if not _is_export(text):
        text = text.replace("\r\n", "\n")
    check_size(origin, max(text.count("\n"), text.count("\r")), MAX_ROWS, "lines")
    check_size(origin, sum(map(text.count, _DELIMITERS + "[{")), MAX_CELLS, "separators")
    return text


def _is_export(text: str) -> bool:
    """Whether this is a table of pairs that we wrote, whose cells hold a model's input to the letter."""
    return set(EXPORTED_PAIRS) <= set(re.split("[,;\r\n]", text[:2000].partition("\n")[0]))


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


def _rows(text: str, delimiter: str, origin: str, most: int | None = None, **dialect: Any) -> dict[int, list[str]]:
    """The rows that are not blank, by their first line.

    This is the csv module, as pandas fills a short row in silence and pyarrow lets an open quote swallow the rest.
    """
    reader, rows, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, **dialect), {}, 1
    limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        for row in reader:
            if any(map(str.strip, row)):
                rows[line] = row
            if len(rows) == most:
                break
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"The row at line {line} of {origin} has an unclosed or stray quote: "
            "put the whole cell in quotes, and double each quote inside it."
        ) from None
    finally:
        csv.field_size_limit(limit)
    return rows


def _preview(text: str, delimiter: str) -> list[list[str]]:
    return list(_rows(text[:1_000_000], delimiter, "", HEADER_ROWS).values())


def _delimiter(text: str, wanted: Sequence[str], usual: str) -> str:
    """The delimiter whose header has a known name; then the one that fits the most rows; then the widest."""

    def rank(delimiter: str) -> tuple[bool, int, int]:
        rows = _preview(text, delimiter) or [[]]
        header = rows[find_header(rows, wanted)]
        known = names_any(header, wanted)
        return known, sum(len(row) == len(header) for row in rows) if known or len(header) > 1 else 0, len(header)

    return max(usual + _DELIMITERS, key=rank)


def _read_delimited(text: str, delimiter: str, wanted: Sequence[str], origin: str) -> Table:
    start = _preview(text, delimiter) or [[]]
    header = find_header(start, wanted)
    names = start[header]
    if padded := len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        warnings.warn(f"{origin} pads its header, so leading spaces count only inside quotes.", stacklevel=2)
    rows = _rows(text, delimiter, origin, strict=True, skipinitialspace=padded)
    for line, row in list(rows.items())[header:]:
        if len(names) == 1:  # there is nothing to separate, so a delimiter is part of the passage
            rows[line] = [delimiter.join(row)]
        elif len(row) != len(names):
            raise InputError(
                f"Line {line} of {origin} has {len(row)} cell(s) and the header has {len(names)}: "
                f"give every row {len(names)}, with quotes around a cell that holds {delimiter!r} or a line break."
            )
    cells = [list(map(unguarded, row)) for row in rows.values()] if _is_export(text) else list(rows.values())
    return from_grid(cells, wanted, origin)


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
        is_row = not whole and len(wanted) > 1 and all(isinstance(item, str) for item in values[0])
        return from_object(values if is_row else values[0], origin)
    if len(values) == 1 and isinstance(values[0], dict) and whole:
        return _from_json_object(values[0], wanted, origin)
    return from_object(values, origin)


def _from_json_object(fields: dict[str, Any], wanted: Sequence[str], origin: str) -> Table:
    """A record, columns (as lists, or by index as pandas writes them), or records wrapped under one key."""
    if names_any([key for key, value in fields.items() if isinstance(value, str)], wanted):
        return from_object([fields], origin)
    if fields and all(isinstance(value, dict) for value in fields.values()):
        index = dict.fromkeys(key for column in fields.values() for key in column)
        if all(key.isdigit() for key in index):
            return from_object(({name: fields[name].get(key) for name in fields} for key in index), origin)
        return from_object(list(fields.values()), origin)
    lists = {key: value for key, value in fields.items() if isinstance(value, list)}
    nested = [items for items in lists.values() if any(isinstance(item, dict | list) for item in items)]
    if len(nested) == 1 and not names_any([key for key in lists if lists[key] is not nested[0]], wanted):
        return from_object(nested[0], origin)
    return from_object(lists or [fields], origin)

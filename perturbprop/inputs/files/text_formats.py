"""Opens a file or standard input, decodes its text, and hands it to the reader of its format."""

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

lazy from bs4.dammit import UnicodeDammit

from perturbprop.errors import InputError
from perturbprop.inputs.files.binary_formats import read_parquet, read_xlsx
from perturbprop.inputs.files.delimited import DELIMITERS, detect_delimiter, preview_rows, read_delimited
from perturbprop.inputs.files.formulas import is_exported_pairs
from perturbprop.inputs.files.headers import has_known_name
from perturbprop.inputs.files.json_formats import read_json, read_json_lines, starts_like_json
from perturbprop.inputs.files.limits import MAX_CELLS, MAX_FILE_BYTES, MAX_ROWS, check_size
from perturbprop.inputs.files.objects import table_from_object
from perturbprop.inputs.files.tables import TEXT_NAMES, SourceTable

_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
# Each of these characters starts a cell of a CSV or JSON file, so counting them bounds its size before it is parsed.
_SEPARATORS = DELIMITERS + "[{"


def open_table(source: object, wanted: Sequence[str], texts_per_line: int) -> SourceTable:
    """Opens whatever the user gave to a loader as a table.

    Args:
        source: A path, "-" for standard input, or a Python object that holds the texts.
        wanted: The names of the columns that the caller is going to read, which show where the header is.
        texts_per_line: How many texts a line of plain text holds: 1 for passages, and 2 for pairs.
    """
    if not isinstance(source, str | os.PathLike):
        return table_from_object(source, f"The {type(source).__name__}")
    if source == "-":
        origin = "Standard input"
        return _read_table(_read_bytes(None, origin), "", wanted, texts_per_line, origin)
    path = Path(os.path.expanduser(source))
    origin = repr(str(path))
    return _read_table(_read_bytes(path, origin), path.suffix.lower(), wanted, texts_per_line, origin)


def read_text(path: Path) -> str:
    """Returns the whole of a text file, such as a study's settings, in whichever encoding it was saved."""
    origin = repr(str(path))
    data = _read_bytes(path, origin)
    return _decode(data, origin) if data else ""


def _read_table(data: bytes, suffix: str, wanted: Sequence[str], texts_per_line: int, origin: str) -> SourceTable:
    """Reads a file's bytes in the format that its suffix names or, failing that, its content shows."""
    if not data:
        raise InputError(f"{origin} is empty: give at least one passage or pair.")
    if suffix and suffix not in _SUFFIXES:
        raise InputError(f"{origin} is of an unknown type: save it as one of {', '.join(_SUFFIXES)}.")
    if suffix == ".parquet":
        return read_parquet(data, origin)
    if suffix == ".xlsx":
        return read_xlsx(data, wanted, origin)

    text = _decode(data, origin)
    if suffix == ".json":
        return read_json(text, wanted, origin)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(text, wanted, origin)

    usual_delimiter = "\t" if suffix in (".tsv", ".txt") else ","
    delimiter = detect_delimiter(text, wanted, usual_delimiter)
    if suffix in (".csv", ".tsv"):
        return read_delimited(text, delimiter, wanted, origin)

    # A .txt file of passages is always plain lines. Otherwise JSON's syntax or a header may show another format.
    if not suffix or wanted:
        if starts_like_json(text):
            return read_json(text, wanted, origin)
        if _starts_with_header(text, delimiter, wanted, texts_per_line):
            return read_delimited(text, delimiter, wanted, origin)
    return _read_lines(text, texts_per_line, origin)


def _starts_with_header(text: str, delimiter: str, wanted: Sequence[str], texts_per_line: int) -> bool:
    first_row = preview_rows(text, delimiter)[0]
    known_names = [cell for cell in first_row if has_known_name([cell], wanted or TEXT_NAMES)]
    # Prose can have one such name between two commas, so a header of pairs needs both, unless it has tabs.
    names_needed = 1 if delimiter == "\t" else texts_per_line
    return len(known_names) >= names_needed


def _read_bytes(path: Path | None, origin: str) -> bytes:
    """Returns the bytes of a file, or of standard input for None."""
    # A pipe has no size to check beforehand, so reading stops at the first byte past the limit.
    most_bytes = MAX_FILE_BYTES + 1
    try:
        if path is None:
            data = sys.stdin.buffer.read(most_bytes)
        else:
            check_size(origin, path.stat().st_size, MAX_FILE_BYTES, "bytes")
            with path.open("rb") as file:
                data = file.read(most_bytes)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {origin[:200]} ({reason}): give the path of a file, 'sample', 'wikitext2' or '-'."
        ) from None
    check_size(origin, len(data), MAX_FILE_BYTES, "bytes")
    return data


def _decode(data: bytes, origin: str) -> str:
    """Returns a file's text, with Windows line ends made plain. It refuses one that is binary or too large to parse."""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    # An export holds a model's exact input, so its NUL characters and line ends are kept.
    is_export = is_exported_pairs(text)
    has_stray_nul = "\0" in text and not is_export
    if has_stray_nul or decoded.contains_replacement_characters:
        raise InputError(f"{origin} has NUL characters or bytes that are not text: save it as UTF-8 text.")
    if text and not str(decoded.original_encoding).startswith("utf"):
        warnings.warn(f"{origin} is not UTF-8, and was read as {decoded.original_encoding}.", stacklevel=2)
    if not is_export:
        text = text.replace("\r\n", "\n")
    check_size(origin, max(text.count("\n"), text.count("\r")), MAX_ROWS, "lines")
    check_size(origin, sum(map(text.count, _SEPARATORS)), MAX_CELLS, "separators")
    return text


def _read_lines(text: str, texts_per_line: int, origin: str) -> SourceTable:
    """Reads plain lines without a header. A tab separates the texts of a pair, and is part of a passage."""
    rows = []
    for number, line in enumerate(text.replace("\r", "\n").split("\n"), start=1):
        if not line.strip():
            continue
        cells = line.split("\t") if texts_per_line > 1 else [line]
        extra_cells = cells[texts_per_line:]
        if len(cells) < texts_per_line or any(extra_cells):
            raise InputError(
                f"Line {number} of {origin} has {len(cells) - 1} tabs: put one between the clean and "
                "the perturbed text, or add a header that names those columns."
            )
        rows.append(cells)
    return SourceTable.from_rows(origin, None, rows, texts_per_line)

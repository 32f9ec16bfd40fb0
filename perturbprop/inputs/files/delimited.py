"""Reads CSV and TSV text as a table, and detects which delimiter it uses.

`wanted` has the names of the columns that the caller is going to read, which help to find the header.
"""

import csv
import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from perturbprop.errors import InputError
from perturbprop.inputs.files.formulas import is_exported_pairs, unescape_formula
from perturbprop.inputs.files.headers import HEADER_ROWS, find_header, has_known_name, table_under_header
from perturbprop.inputs.files.limits import MAX_FILE_BYTES
from perturbprop.inputs.files.tables import SourceTable

DELIMITERS = ",;\t|"
_PREVIEW_CHARACTERS = 1_000_000


class _DelimiterFit(NamedTuple):
    """How well a delimiter fits a file. Fits compare as tuples do, so an earlier field outweighs a later one."""

    header_has_known_name: bool
    rows_as_wide_as_header: int
    header_width: int


def detect_delimiter(text: str, wanted: Sequence[str], usual: str) -> str:
    """Returns the delimiter that fits the text best. `usual`, the one that the file's name suggests, wins a tie."""

    def fit(delimiter: str) -> _DelimiterFit:
        rows = preview_rows(text, delimiter)
        header = rows[find_header(rows, wanted)]
        is_known = has_known_name(header, wanted)
        rows_as_wide = sum(1 for row in rows if len(row) == len(header))
        if not is_known and len(header) <= 1:
            # A delimiter that the text lacks makes every row one cell wide, which is no evidence for it.
            rows_as_wide = 0
        return _DelimiterFit(is_known, rows_as_wide, len(header))

    return max([usual, *DELIMITERS], key=fit)


def preview_rows(text: str, delimiter: str) -> list[list[str]]:
    """Returns the first rows, among which the header must be. A blank text has one row without cells."""
    rows = _parse(text[:_PREVIEW_CHARACTERS], delimiter, origin="", max_rows=HEADER_ROWS)
    return list(rows.values()) if rows else [[]]


def read_delimited(text: str, delimiter: str, wanted: Sequence[str], origin: str) -> SourceTable:
    """Reads the text as a table with a header. A row with more or fewer cells than the header is refused."""
    preview = preview_rows(text, delimiter)
    header_index = find_header(preview, wanted)
    names = preview[header_index]
    is_padded = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    if is_padded:
        warnings.warn(f"{origin} pads its header, so leading spaces count only inside quotes.", stacklevel=2)

    rows_by_line = _parse(text, delimiter, origin, strict=True, skip_leading_spaces=is_padded)
    for line, row in list(rows_by_line.items())[header_index:]:
        if len(names) == 1:
            # With one column there is nothing to separate, so a delimiter is part of the passage.
            rows_by_line[line] = [delimiter.join(row)]
        elif len(row) != len(names):
            raise InputError(
                f"Line {line} of {origin} has {len(row)} cell(s) and the header has {len(names)}: "
                f"give every row {len(names)}, with quotes around a cell that holds {delimiter!r} or a line break."
            )

    rows = list(rows_by_line.values())
    if is_exported_pairs(text):
        rows = [list(map(unescape_formula, row)) for row in rows]
    return table_under_header(rows, wanted, origin)


def _parse(
    text: str,
    delimiter: str,
    origin: str,
    *,
    max_rows: int | None = None,
    strict: bool = False,
    skip_leading_spaces: bool = False,
) -> dict[int, list[str]]:
    """Returns the rows that are not blank, each under the number of its first line.

    It uses the csv module, as pandas fills a short row in silence and pyarrow lets an open quote swallow the rest.
    """
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, strict=strict, skipinitialspace=skip_leading_spaces)
    rows = {}
    line = 1
    # The module's limit on a cell's size holds for the whole process, so it is put back afterwards.
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        for row in reader:
            if any(map(str.strip, row)):
                rows[line] = row
            if len(rows) == max_rows:
                break
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"The row at line {line} of {origin} has an unclosed or stray quote: "
            "put the whole cell in quotes, and double each quote inside it."
        ) from None
    finally:
        csv.field_size_limit(previous_limit)
    return rows

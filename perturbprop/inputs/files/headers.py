"""Finds the header among the rows of a CSV file or a sheet, and makes a table of the rows under it.

Throughout, `wanted` has the names of the columns that the caller is going to read. It is empty where the user named
no column of passages.
"""

import warnings
from collections import Counter
from collections.abc import Sequence

from perturbprop.errors import InputError
from perturbprop.inputs.files.tables import (
    TEXT_NAMES,
    SourceRow,
    SourceTable,
    has_words,
    is_blank,
    normalize_name,
    quoted_list,
)

# A header is looked for in this many rows that are not blank.
HEADER_ROWS = 12
# These names only show that a row is a header, and not the first passage.
_USUAL_NAMES = (
    *TEXT_NAMES,
    "prompt",
    "sentence",
    "question",
    "review",
    "comment",
    "content",
    "document",
    "body",
    "input",
)


def table_under_header(rows: Sequence[SourceRow], wanted: Sequence[str], origin: str) -> SourceTable:
    """Makes a table from the rows that are not blank. Any above the header are skipped, with a warning."""
    if not rows:
        raise InputError(f"{origin} is empty: give a file with a header and at least one row.")
    header_index = find_header(rows, wanted)
    header = rows[header_index]
    if not wanted and could_be_data(header, wanted):
        raise InputError(
            f"{origin} has the columns {quoted_list(header)}: choose the one that holds the passages with column= "
            "or --column. If that row is data, add a header that calls their column 'text'."
        )
    if header_index > 0:
        title = next(cell for cell in rows[0] if not is_blank(cell))
        warnings.warn(
            f"{origin}: skipped {header_index} row(s) above the header, from {quoted_list([title])}.", stacklevel=2
        )
    width = max(map(len, rows[header_index:]))
    names = ["" if cell is None else str(cell) for cell in header]
    names += [""] * (width - len(names))
    return SourceTable.from_rows(origin, names, rows[header_index + 1 :], width)


def find_header(rows: Sequence[SourceRow], wanted: Sequence[str]) -> int:
    """Returns the index of the header: the first row that fills the table, so that titles above it are passed over.

    A row with a known name needs no other cells. In a single column, which every row fills, only such a name tells.
    """
    filled_by_row = [_filled_columns(row) for row in rows[:HEADER_ROWS]]
    times_filled = Counter(column for filled in filled_by_row for column in filled)
    table_columns = sorted(column for column, times in times_filled.items() if times > 1)
    # The first column may be unnamed, as an index is.
    must_be_named = set(table_columns[1:])

    for index, filled in enumerate(filled_by_row):
        fills_table = bool(must_be_named) and must_be_named <= filled
        if fills_table or has_known_name(rows[index], wanted):
            return index
    return 0


def has_known_name(row: SourceRow, wanted: Sequence[str]) -> bool:
    """Returns whether a row has a wanted name or, where none is wanted, a usual name for a column of passages."""
    known_names = set(map(normalize_name, wanted or _USUAL_NAMES))
    return not known_names.isdisjoint(map(normalize_name, row))


def could_be_data(header: SourceRow, wanted: Sequence[str]) -> bool:
    """Returns whether a header may be the first passage: it has no known name, and is a lone cell or holds a number."""
    if has_known_name(header, wanted):
        return False
    cells = [cell for cell in header if not is_blank(cell)]
    return len(cells) < 2 or not all(map(has_words, cells))


def _filled_columns(row: SourceRow) -> set[int]:
    return {column for column, cell in enumerate(row) if not is_blank(cell)}

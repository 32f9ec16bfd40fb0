"""Every source of texts as named columns, and the choice of the columns to read."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any

from perturbprop.errors import InputError
from perturbprop.inputs.files.limits import MAX_ROWS, check_size

# A column with one of these names holds the passages, whatever the other columns are.
TEXT_NAMES = ("text", "texts", "passage", "passages")
# These only show that a row is a header, and not the first passage.
USUAL_NAMES = (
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
# A header is looked for in this many rows that are not blank.
HEADER_ROWS = 12

_NUMBER = re.compile(r"[-+\d.,:/\s]*")

Row = Sequence[Any]


@dataclass(frozen=True)
class Table:
    """Columns that are read on demand. `names` is None where the source has only positions."""

    origin: str
    names: Sequence[str] | None
    width: int
    values: Callable[[int], Sequence[Any]]

    @classmethod
    def from_rows(cls, origin: str, names: Sequence[str] | None, rows: Sequence[Row], width: int) -> Table:
        return cls(origin, names, width, lambda i: [row[i] if i < len(row) else None for row in rows])

    def has(self, name: str) -> bool:
        return _fold(name) in map(_fold, self.names or ())

    def column(self, name: str) -> Sequence[Any]:
        """The column of that name, in any letter case."""
        if self.names is None:
            raise InputError(f"{self.origin} has no named columns, so none is {name!r}: do not name a column.")
        found = [i for i, other in enumerate(self.names) if _fold(other) == _fold(name)]
        found = [i for i in found if self.names[i] == name] or found
        if not found:
            raise InputError(f"{self.origin} has no column {name!r}: choose from {listing(self.names)}.")
        if len(found) > 1:
            raise InputError(f"{self.origin} has {len(found)} columns named {name!r}: rename all but one.")
        return self.values(found[0])

    def text_column(self) -> Sequence[Any]:
        """The only column, the one named as text, or the only one that holds more than numbers."""
        if self.width == 1:
            return self.values(0)
        if self.names is None:
            raise InputError(f"{self.origin} has {self.width} values a row: give one passage a row.")
        named = [name for name in TEXT_NAMES if self.has(name)]
        if len(named) == 1:
            return self.column(named[0])
        worded = list(islice((i for i in range(self.width) if any(map(_has_words, self.values(i)))), 2))
        if len(worded) != 1:
            raise InputError(
                f"{self.origin} has the columns {listing(self.names)}: "
                "choose the one that holds the passages with column= or --column."
            )
        return self.values(worded[0])


def from_object(source: Any, origin: str) -> Table:
    """A DataFrame, a Hugging Face Dataset, a mapping of columns, or an iterable of strings, dicts or rows."""
    if hasattr(source, "iloc") and source.ndim == 2:
        names = [str(name) for name in source.columns]
        return Table(origin, names, len(names), lambda i: source.iloc[:, i].tolist())
    if isinstance(source, Mapping):
        if any(hasattr(value, "column_names") for value in source.values()):
            raise InputError(f"{origin} has the splits {listing(source)}: pass one of them.")
        columns = list(source.values())
        return Table(origin, [str(name) for name in source], len(columns), lambda i: _items(columns[i], origin))
    if hasattr(source, "column_names") and hasattr(source, "num_rows"):
        check_size(origin, source.num_rows, MAX_ROWS, "rows")
        names = source.column_names
        return Table(origin, names, len(names), lambda i: _items(source[names[i]][:], origin))

    items = _items(source, origin)
    if items and isinstance(items[0], Mapping):
        return _from_records(items, origin)
    if items and isinstance(items[0], list | tuple):
        for index, item in enumerate(items):
            if not isinstance(item, list | tuple) or len(item) != len(items[0]):
                raise InputError(f"Item {index} of {origin} is unlike item 0: give each {len(items[0])} values.")
        return Table.from_rows(origin, None, items, len(items[0]))
    return Table(origin, None, 1, lambda _: items)


def from_grid(rows: Sequence[Row], wanted: Sequence[str], origin: str) -> Table:
    """The rows of a CSV file or a sheet that are not blank, under their header."""
    if not rows:
        raise InputError(f"{origin} is empty: give a file with a header and at least one row.")
    header = find_header(rows, wanted)
    if not wanted and could_be_data(rows[header], wanted):
        raise InputError(
            f"{origin} has the columns {listing(rows[header])}: choose the one that holds the passages with column= "
            "or --column. If that row is data, add a header that calls their column 'text'."
        )
    if header:
        title = next(cell for cell in rows[0] if not is_blank(cell))
        warnings.warn(f"{origin}: skipped {header} row(s) above the header, from {listing([title])}.", stacklevel=2)
    width = max(map(len, rows[header:]))
    names = ["" if cell is None else str(cell) for cell in rows[header]]
    return Table.from_rows(origin, names + [""] * (width - len(names)), rows[header + 1 :], width)


def find_header(rows: Sequence[Row], wanted: Sequence[str]) -> int:
    """Which row is the header: the first that fills the table, so that titles above it are passed over.

    The first column may be unnamed, as an index is. A row with a wanted name needs no others, and in a single
    column, which every row fills, only such a name tells.
    """
    filled = [{i for i, cell in enumerate(row) if not is_blank(cell)} for row in rows[:HEADER_ROWS]]
    columns = sorted(i for i in set[int]().union(*filled) if sum(i in row for row in filled) > 1)
    needed = set(columns[1:])
    return next((i for i, row in enumerate(filled) if (needed and row >= needed) or names_any(rows[i], wanted)), 0)


def names_any(row: Row, wanted: Sequence[str]) -> bool:
    """Whether a row has a wanted name or, where none is wanted, a usual one."""
    return not set(map(_fold, row)).isdisjoint(map(_fold, wanted or USUAL_NAMES))


def could_be_data(header: Row, wanted: Sequence[str]) -> bool:
    """Whether a row with no known name may be the first passage: it is a lone cell, or holds a number."""
    cells = [cell for cell in header if not is_blank(cell)]
    return not names_any(header, wanted) and (len(cells) < 2 or not all(map(_has_words, cells)))


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def listing(names: Iterable[object]) -> str:
    """Names for a message: quoted, escaped and short."""
    shown = [repr(name if len(name) <= 40 else name[:37] + "...") for name in map(str, islice(names, 31))]
    return ", ".join(shown[:30]) + (" and more" if len(shown) > 30 else "")


def _items(source: Any, origin: str) -> list[Any]:
    if isinstance(source, str):
        return [source]
    # A set's order changes from run to run, and passages are known by their index.
    if isinstance(source, bytes | bytearray | Set | Mapping) or not isinstance(source, Iterable):
        raise InputError(f"Cannot read {origin} from a {type(source).__name__} value: give a list of strings.")
    if hasattr(source, "tolist"):
        source = source.tolist()
    items = list(islice(source, MAX_ROWS + 1))
    check_size(origin, len(items), MAX_ROWS, "rows")
    return items


def _from_records(records: Sequence[Any], origin: str) -> Table:
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"Item {index} of {origin} is unlike item 0: give every item named fields.")
    spellings: dict[str, list[Any]] = {}
    for key in dict.fromkeys(key for record in records for key in record):
        spellings.setdefault(_fold(key), []).append(key)
    # "Text" in one record and "text" in the next are one column, unless some record has both.
    columns: list[list[Any]] = []
    for keys in spellings.values():
        distinct = len(keys) > 1 and any(len(record.keys() & keys) > 1 for record in records)
        columns += [[key] for key in keys] if distinct else [keys]

    def values(i: int) -> list[Any]:
        return [next((record[key] for key in columns[i] if key in record), None) for record in records]

    return Table(origin, [str(keys[0]) for keys in columns], len(columns), values)


def _fold(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(name)[:200]).strip().casefold()


def _has_words(cell: Any) -> bool:
    return isinstance(cell, str) and not _NUMBER.fullmatch(cell)

"""Defines `SourceTable`, the one form in which every file and Python object reaches the loaders."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from perturbprop.errors import InputError

# A column with one of these names holds the passages, whatever the other columns are.
TEXT_NAMES = ("text", "texts", "passage", "passages")

_NUMBER_OR_DATE = re.compile(r"[-+\d.,:/\s]*")
_MOST_NAMES_SHOWN = 30
_LONGEST_NAME_SHOWN = 40  # characters

type SourceRow = Sequence[object]


@dataclass(frozen=True)
class SourceTable:
    """The columns of a file or object that the user gave. A column is read only when it is asked for.

    Attributes:
        origin: What error messages call the source, such as its quoted path.
        names: The columns' names, or None where the source has no header.
        width: The number of columns.
        column_at: Reads the cells of the column with a given index.
    """

    origin: str
    names: Sequence[str] | None
    width: int
    column_at: Callable[[int], Sequence[object]]

    @classmethod
    def from_rows(cls, origin: str, names: Sequence[str] | None, rows: Sequence[SourceRow], width: int) -> SourceTable:
        """Makes a table of rows. The cells that a short row lacks are None."""

        def column_at(index: int) -> list[object]:
            return [row[index] if index < len(row) else None for row in rows]

        return cls(origin, names, width, column_at)

    def has(self, name: str) -> bool:
        """Returns whether there is a column of that name, in any letter case."""
        return normalize_name(name) in map(normalize_name, self.names or ())

    def first_present(self, names: Iterable[str]) -> str | None:
        """Returns the first of the names that the table has a column for, if it has any."""
        return next(filter(self.has, names), None)

    def column(self, name: str) -> Sequence[object]:
        """Returns the column of that name. One that is spelt exactly so is preferred to one in another letter case."""
        if self.names is None:
            raise InputError(f"{self.origin} has no named columns, so none is {name!r}: do not name a column.")
        matches = [index for index, other in enumerate(self.names) if other == name]
        if not matches:
            matches = [index for index, other in enumerate(self.names) if normalize_name(other) == normalize_name(name)]
        if not matches:
            raise InputError(f"{self.origin} has no column {name!r}: choose from {quoted_list(self.names)}.")
        if len(matches) > 1:
            raise InputError(f"{self.origin} has {len(matches)} columns named {name!r}: rename all but one.")
        return self.column_at(matches[0])

    def text_column(self) -> Sequence[object]:
        """Returns the passages: the only column, the one named as text, or the only one with more than numbers."""
        if self.width == 1:
            return self.column_at(0)
        if self.names is None:
            raise InputError(f"{self.origin} has {self.width} values a row: give one passage a row.")

        text_names = [name for name in TEXT_NAMES if self.has(name)]
        if len(text_names) == 1:
            return self.column(text_names[0])

        # Reading a column can be slow, so the search stops at the second that has words.
        with_words = (index for index in range(self.width) if any(map(has_words, self.column_at(index))))
        candidates = list(islice(with_words, 2))
        if len(candidates) != 1:
            raise InputError(
                f"{self.origin} has the columns {quoted_list(self.names)}: "
                "choose the one that holds the passages with column= or --column."
            )
        return self.column_at(candidates[0])


def normalize_name(name: object) -> str:
    """Returns a column's name in a form that is the same for "Clean Text", "clean_text" and "clean-text"."""
    # Any cell may be tried as a name, so a long passage is cut short first.
    return re.sub(r"[\s_-]+", " ", str(name)[:200]).strip().casefold()


def is_blank(cell: object) -> bool:
    """Returns whether a cell is missing or holds only white space."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def has_words(cell: object) -> bool:
    """Returns whether a cell is text, and more than a number, a date or a time."""
    return isinstance(cell, str) and not _NUMBER_OR_DATE.fullmatch(cell)


def quoted_list(names: Iterable[object]) -> str:
    """Returns names or cells as an error message shows them: quoted, escaped and shortened."""
    shown: list[str] = []
    for name in map(str, names):
        if len(shown) == _MOST_NAMES_SHOWN:
            return ", ".join(shown) + " and more"
        if len(name) > _LONGEST_NAME_SHOWN:
            name = name[: _LONGEST_NAME_SHOWN - len("...")] + "..."
        shown.append(repr(name))
    return ", ".join(shown)

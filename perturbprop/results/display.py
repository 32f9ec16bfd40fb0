"""Shows a result's rows within 100 columns, as lines of text or as HTML.

A summary has too many columns to read at once. So what all rows share stands once above the table, each interval
stands beside its number, and the columns that still do not fit are named underneath.
"""

import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import pandas as pd

from perturbprop.inputs.display import as_html, html_table, visible
from perturbprop.results.conditions import AMOUNT

WIDTH = 100  # columns of a terminal
SHOWN_ROWS = 20
_MOST_FOLDED_ROWS = 500  # further rows of an HTML table, which open on a click
_LONGEST_TEXT = 28  # characters of one cell
_GUTTER = "  "


class Column(NamedTuple):
    """One column as text. Numbers are aligned to the right, and anything else to the left."""

    name: str
    cells: list[str]
    is_number: bool = False

    @property
    def width(self) -> int:
        return max(map(_width, [self.name, *self.cells]))


class CompactTable:
    """The rows of a result, reduced to what fits the width.

    Args:
        frame: Rows with the most important columns to the left.
        heading: A line to stand above everything else.
        most_rows: How many rows are shown at once.
    """

    def __init__(self, frame: pd.DataFrame, heading: str = "", most_rows: int = SHOWN_ROWS) -> None:
        frame = _without_empty_columns(frame)
        shared = _shared_columns(frame)
        table = frame.drop(columns=[*shared, "reason"], errors="ignore")
        columns = _with_intervals(table.head(most_rows + _MOST_FOLDED_ROWS))

        self.most_rows = most_rows
        self.row_count = len(frame)
        self.columns = _fitting(columns, most_rows)
        self.above = [heading, ", ".join(f"{name} {format_cell(frame[name].iloc[0])}" for name in shared)]
        self.below = list(_reasons(frame))
        if left_out := [column.name for column in columns[len(self.columns) :]]:
            self.below.append(f"Not shown: {', '.join(left_out)}. See .summary().")

    def lines(self) -> list[str]:
        """Returns the table as lines for a terminal."""
        lines = _wrapped(self.above)
        lines += aligned_lines([column._replace(cells=column.cells[: self.most_rows]) for column in self.columns])
        if self.row_count > self.most_rows:
            lines.append(f"… and {self.row_count - self.most_rows:,} more rows")
        return lines + _wrapped(self.below)

    def html(self) -> str:
        """Returns the table as HTML for a notebook."""
        cells = pd.DataFrame({column.name: column.cells for column in self.columns})
        return _paragraph(self.above) + table_html(cells, self.most_rows, self.row_count) + _paragraph(self.below)


def format_cell(value: object) -> str:
    """Returns a cell as text: nothing for a missing value, and three significant digits for a fraction."""
    if pd.isna(value):
        return ""
    if not isinstance(value, float):
        return visible(str(value))
    # A column of whole numbers turns into floats where any is missing, and neuron 1234 must not become 1.23e+03.
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def text_columns(frame: pd.DataFrame) -> list[Column]:
    """Returns each column that has any value, as text."""
    return [
        Column(visible(str(name)), list(map(format_cell, values)), pd.api.types.is_numeric_dtype(values))
        for name, values in _without_empty_columns(frame).items()
    ]


def aligned_lines(columns: Sequence[Column]) -> list[str]:
    """Returns a line of names and a line for each row, with every column padded to one width."""
    padded_columns = []
    for column in columns:
        width = column.width
        padded = []
        for text in (column.name, *column.cells):
            padding = " " * (width - _width(text))
            padded.append(padding + text if column.is_number else text + padding)
        padded_columns.append(padded)
    return [_GUTTER.join(row).rstrip() for row in zip(*padded_columns, strict=True)]


def table_html(frame: pd.DataFrame, most_rows: int, row_count: int | None = None) -> str:
    """Returns the first rows as an HTML table, and further ones that open on a click.

    Args:
        frame: The rows.
        most_rows: How many are shown at once.
        row_count: How many rows there are in all, if `frame` has only the first.
    """

    def table(rows: pd.DataFrame) -> str:
        headings = [as_html(str(name)) for name in rows]
        body = [[as_html(format_cell(value)) for value in row] for row in rows.itertuples(index=False)]
        return html_table(headings, body)

    shown = table(frame.head(most_rows))
    folded = frame.iloc[most_rows : most_rows + _MOST_FOLDED_ROWS]
    if folded.empty:
        return shown
    remaining = (row_count or len(frame)) - most_rows
    label = f"{len(folded)} more rows"
    if remaining > len(folded):
        label += f", of {remaining:,}"
    return f"{shown}<details><summary>{label}</summary>{table(folded)}</details>"


def is_empty(values: pd.Series) -> bool:
    """Returns whether a column holds nothing but missing values and empty texts."""
    return bool((values.isna() | values.isin([""])).all())


def _without_empty_columns(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[[name for name, values in frame.items() if not is_empty(values)]]


def _shared_columns(frame: pd.DataFrame) -> list[str]:
    """Returns the columns that have one value in every row. Intervals and a lone row's numbers stay in the table."""
    of_intervals = {name for low, others in _intervals(frame).items() for name in (low, *others)}
    shared = []
    for name, values in frame.items():
        is_measured = pd.api.types.is_float_dtype(values) and name not in _AMOUNTS
        stays = name == "reason" or name in of_intervals or (is_measured and len(frame) == 1)
        if not stays and values.nunique(dropna=False) == 1:
            shared.append(name)
    # A table of labels and counts alone would otherwise be left with no column.
    return shared if len(shared) < len(frame.columns) else []


_AMOUNTS = frozenset({*AMOUNT, "seed"})  # labels that are stored as floats, since they can be missing


def _intervals(frame: pd.DataFrame) -> dict[str, tuple[str | None, str]]:
    """Finds the intervals. Returns, by the column of each lower end, those of its estimate and of its upper end.

    An interval follows its estimate directly. One that follows another interval has no estimate of its own.
    """
    names = list(map(str, frame))
    intervals: dict[str, tuple[str | None, str]] = {}
    for before, name in pairwise(names):
        high = f"{name.removesuffix('_low')}_high"
        if name.endswith("_low") and high in names:
            intervals[name] = (None if before.endswith("_high") else before), high
    return intervals


def _with_intervals(frame: pd.DataFrame) -> list[Column]:
    """Returns the columns as text, with each interval in its estimate's column, as in `0.42 [0.31, 0.55]`."""
    columns = {column.name: column for column in text_columns(frame)}
    for low, (estimate, high) in _intervals(frame).items():
        if low not in columns or high not in columns:  # only rows that are never shown have this interval
            continue
        ends = zip(columns[low].cells, columns.pop(high).cells, strict=True)
        brackets = Column(low.removesuffix("_low"), [f"[{start}, {end}]" if start else "" for start, end in ends])
        if estimate in columns:
            # The estimates are aligned among themselves, so that the eye can run down them.
            numbers = columns[estimate].cells
            width = max(map(len, numbers))
            cells = [f"{one:>{width}} {around}".rstrip() for one, around in zip(numbers, brackets.cells, strict=True)]
            columns[estimate] = Column(f"{estimate} [95% interval]", cells)
            del columns[low]
        else:
            columns[low] = brackets
    return list(columns.values())


def _fitting(columns: Sequence[Column], shown_rows: int) -> list[Column]:
    """Returns as many of the leftmost columns as fit the width, with long texts cut short."""
    fitting: list[Column] = []
    used = 0
    for column in columns:
        if not column.is_number and not column.name.endswith("interval]"):
            column = column._replace(cells=list(map(_cut_short, column.cells)))
        used += column._replace(cells=column.cells[:shown_rows]).width
        if used > WIDTH:
            break
        fitting.append(column)
        used += len(_GUTTER)
    return fitting


def _cut_short(text: str) -> str:
    """Leaves out the middle of a long text, since two models' names may differ at either end."""
    if len(text) <= _LONGEST_TEXT:
        return text
    kept = _LONGEST_TEXT // 2
    return f"{text[: kept - 1]}…{text[-kept:]}"


def _reasons(frame: pd.DataFrame) -> Iterator[str]:
    """Yields each reason why numbers are missing once, since a column of such sentences would fill the width."""
    if "reason" not in frame:
        return
    for reason, count in frame["reason"].value_counts().items():
        if reason:
            rows = "every row" if count == len(frame) else f"{count:,} of {len(frame):,} rows"
            yield f"In {rows}: {reason}."


def _width(text: str) -> int:
    """Returns how many columns a text takes in a terminal, where Chinese characters and most emoji take two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def wrap(text: str, indent: str = "") -> list[str]:
    """Returns a text as lines that fit the width. Every line but the first starts with `indent`."""
    text = visible(text)
    # `textwrap` counts characters, so a text that has wide ones is given half of the room.
    room = WIDTH if _width(text) == len(text) else WIDTH // 2
    return textwrap.wrap(text, room, subsequent_indent=indent)


def _wrapped(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in wrap(text)]


def _paragraph(texts: Iterable[str]) -> str:
    lines = [as_html(text) for text in texts if text]
    return f"<p>{'<br>'.join(lines)}</p>" if lines else ""

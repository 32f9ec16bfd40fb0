"""What every result has in common: tidy rows, a summary with intervals, a figure and a notebook display."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, as_list, check_choice
from perturbprop.inputs.display import as_html, html_table
from perturbprop.maths import stats
from perturbprop.maths.ranges import ANY, Range
from perturbprop.results.amounts import AMOUNT, as_asked
from perturbprop.results.files import save_table
from perturbprop.results.ranges import range_of

CONDITION = ["model", "perturbation", *AMOUNT]
GROUP_SIZE = 8  # consecutive passages that are pooled for their dimension, held out together, and stored together
_MOST_FOLDED = 500  # rows of a displayed table that open on a click
POOLED = "pooled seeds"  # a key of `info`: the seeds are repeats of one condition, as in a study


def condition_keys(frame: pd.DataFrame, info: Mapping[str, Any]) -> list[str]:
    """The columns that tell conditions apart. Unless seeds are pooled, each is a condition of its own."""
    return [key for key in (CONDITION if info.get(POOLED) else [*CONDITION, "seed"]) if key in frame]


def split(frame: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """The rows of each value of the keys, in order of appearance. A missing key counts as a value."""
    for values, rows in frame.groupby(list(keys), dropna=False, sort=False):
        yield dict(zip(keys, values, strict=True)), rows


def matching(frame: pd.DataFrame, wanted: Mapping[str, Any]) -> pd.DataFrame:
    """Rows whose columns hold the wanted value, or one of a list of values."""
    for name, value in wanted.items():
        frame = frame[frame[name].isin(value if isinstance(value, list | tuple | range) else [value])]
    return frame


def spread(
    frame: pd.DataFrame, cells: Sequence[str], column: str, unit: str = "sample"
) -> tuple[pd.DataFrame, Float[np.ndarray, "unit cell"]]:
    """The distinct cells, sorted, and a matrix of one column's values.

    Absent rows are NaN. The rows that a unit has for one cell, one for each seed, are averaged.
    """
    index = frame.groupby(list(cells), dropna=False).ngroup().to_numpy() if cells else np.zeros(len(frame), int)
    units, first = pd.factorize(frame[unit], sort=True)[0], np.unique(index, return_index=True)[1]
    numbers, shape = frame[column].to_numpy(float), (units.max() + 1, len(first))
    places, present = np.ravel_multi_index((units, index), shape), ~np.isnan(numbers)
    sums, counts = (np.bincount(places, part, np.prod(shape)) for part in (np.where(present, numbers, 0), present))
    with stats.quiet():
        values = (sums / counts).reshape(shape)
    return frame[list(cells)].iloc[first].reset_index(drop=True), values


def describe(values: Float[np.ndarray, "unit cell"], within: Range = ANY) -> dict[str, np.ndarray]:
    """Each cell's mean with its 95% interval, for a quantity of this range."""
    low, high = within.mean_interval(values)
    with stats.quiet():
        mean, median = np.nanmean(values, 0), np.nanmedian(values, 0)
    return {"mean": mean, "ci_low": low, "ci_high": high, "median": median, "n": (~np.isnan(values)).sum(0)}


def significance(values: Float[np.ndarray, "unit cell"], within: Range = ANY) -> dict[str, np.ndarray]:
    """A test of each cell's mean against zero, with false discovery over the cells held to 5%."""
    p_values = within.p_values(values)
    q_values = stats.false_discovery(p_values)
    return {"p_value": p_values, "q_value": q_values, "significant": q_values <= 0.05}


def stacked(parts: Sequence[pd.DataFrame], first: Sequence[str] = (*CONDITION, "seed")) -> pd.DataFrame:
    """The parts as one table, with the columns `first` in front."""
    frame = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return frame[[*(name for name in first if name in frame), *(name for name in frame if name not in first)]]


def middle_rate(rows: pd.DataFrame) -> float:
    """NaN if no condition was asked for by its rate."""
    rates = sorted(as_asked(rows)["rate"].dropna().unique())
    return rates[len(rates) // 2] if rates else float("nan")


def table_html(frame: pd.DataFrame, most: int = 20) -> str:
    """The first `most` rows, and further ones that open on a click."""

    def cell(value: Any) -> str:
        if pd.isna(value):
            return ""
        return f"{value:.3g}" if isinstance(value, float) else as_html(str(value))

    def table(rows: pd.DataFrame) -> str:
        headings = [as_html(str(name)) for name in frame]
        return html_table(headings, (map(cell, row) for row in rows.itertuples(index=False)))

    if (rest := frame.iloc[most : most + _MOST_FOLDED]).empty:
        return table(frame)
    cut = f", of {len(frame) - most:,}" if len(frame) - most > len(rest) else ""
    return f"{table(frame.head(most))}<details><summary>{len(rest)} more rows{cut}</summary>{table(rest)}</details>"


class Result(ABC):
    info: Mapping[str, Any]

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Tidy rows."""

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """Means, with 95% intervals in `ci_low` and `ci_high`."""

    @abstractmethod
    def plot(self) -> Figure:
        """A Plotly figure, not yet shown."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as .csv, .parquet or .jsonl."""
        save_table(self.to_frame(), path)

    def highlights(self) -> pd.DataFrame:
        """The rows that the display shows, most telling first."""
        return self.summary()

    def _heading(self) -> str:
        return f"{type(self).__name__}: " + ", ".join(f"{k} {v}" for k, v in self.info.items() if v)

    def _shown(self) -> pd.DataFrame:
        rows = self.highlights()
        return rows.drop(columns=[key for key in AMOUNT if key in rows and rows[key].isna().all()])

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self._shown().to_string(index=False, max_rows=20)}"

    def _repr_html_(self) -> str:
        return f"<p>{as_html(self._heading())}</p>{table_html(self._shown())}"


@dataclass(frozen=True, eq=False, repr=False)
class Table(Result):
    """Rows from one or more conditions. `info` says how they were computed."""

    frame: pd.DataFrame
    info: Mapping[str, Any]

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    @property
    def condition_keys(self) -> list[str]:
        return condition_keys(self.frame, self.info)

    def select(self, **wanted: Any) -> Self:
        """The rows whose columns hold these values, as in `select(perturbation="typo", rate=[0.3, 0.5])`."""
        for name in wanted:
            check_choice("column", name, list(self.frame))
        rows = matching(self.frame, wanted)
        if rows.empty:
            raise InputError(f"No row has {wanted}: see .to_frame() for what there is.")
        return replace(self, frame=rows.reset_index(drop=True))


class Measurements(Table):
    """A table with one row per unit and cell, and one column per metric."""

    unit: ClassVar[str] = "sample"
    cells: ClassVar[Sequence[str]] = ()
    headline: ClassVar[Sequence[str]]  # what `summary` gives unless asked for other metrics
    tested: ClassVar[bool] = False

    def summary(self, metric: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Each metric's mean per condition and cell. `n` counts the values that are not missing."""
        metrics = [m for m in self.headline if self._has(m)] if metric is None else as_list(metric)
        labels = {*self.condition_keys, "seed", self.unit, *self.cells}
        for name in metrics:
            check_choice(
                "metric", name, [column for column in self.frame.select_dtypes("number") if column not in labels]
            )
        parts = []
        for condition, rows in split(self.frame, self.condition_keys):
            for name in metrics or self.headline:
                cells, values = spread(rows, self.cells, name, self.unit)
                tests = significance(values) if self.tested and name.endswith("_delta") else {}
                parts.append(cells.assign(**condition, metric=name, **describe(values, range_of(name)), **tests))
        return stacked(parts)

    def _has(self, metric: str) -> bool:
        return metric in self.frame and bool(self.frame[metric].notna().any())


def largest_first(summary: pd.DataFrame, column: str) -> pd.DataFrame:
    return summary.sort_values(column, key=abs, ascending=False, kind="stable")

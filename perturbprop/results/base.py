"""What every result offers: tidy rows, a summary with intervals, a figure, a display and a file."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, as_list, check_choice
from perturbprop.results.conditions import condition_keys
from perturbprop.results.display import CompactTable
from perturbprop.results.files import check_table_path, save_table
from perturbprop.results.frames import grouped, pivot_cells, rows_where, stacked
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import describe, significance


class Result(ABC):
    """What an analysis returns. `info` says how it was computed."""

    info: Mapping[str, Any]

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Returns the tidy rows."""

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """Returns means, with their 95% intervals in `ci_low` and `ci_high`."""

    @abstractmethod
    def plot(self) -> Figure:
        """Returns a Plotly figure, not yet shown."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_frame()` to a file.

        Args:
            path: Ends in .csv, .parquet or .jsonl.
        """
        save_table(self.to_frame(), path)

    def highlights(self) -> pd.DataFrame:
        """Returns the rows that the display shows: the most telling rows first, and the main columns to the left."""
        return self.summary()

    def _display(self) -> CompactTable:
        rows = self.highlights()
        facts = []
        for name, value in self.info.items():
            if name in rows:  # the table says it already
                continue
            if value is True:
                facts.append(name)
            elif value:
                facts.append(f"{name} {value}")
        return CompactTable(rows, f"{type(self).__name__}: {', '.join(facts)}")

    def __repr__(self) -> str:
        return "\n".join(self._display().lines())

    def _repr_html_(self) -> str:
        return self._display().html()


@dataclass(frozen=True, eq=False, repr=False)
class Table(Result):
    """A result that is one data frame, with the rows of one or more conditions."""

    frame: pd.DataFrame
    info: Mapping[str, Any]

    def to_frame(self) -> pd.DataFrame:
        return self.frame.copy()

    @property
    def condition_keys(self) -> list[str]:
        """The columns that tell this result's conditions apart."""
        return condition_keys(self.frame, self.info)

    def select(self, **wanted: object) -> Self:
        """Returns the same kind of result for some of the rows.

        Args:
            **wanted: For each column, a value or a list of values, as in `select(layer=3, rate=[0.3, 0.5])`.
        """
        for name in wanted:
            check_choice("column", name, list(self.frame))
        rows = rows_where(self.frame, wanted)
        if rows.empty:
            raise InputError(f"No row has {wanted}: see .to_frame() for what there is.")
        return replace(self, frame=rows.reset_index(drop=True))


class Measurements(Table):
    """A table with one row for each observation and cell, and one column for each metric."""

    observation: ClassVar[str] = "sample"  # the column that tells independent observations apart
    cell_keys: ClassVar[Sequence[str]] = ()  # the columns that tell one observation's rows apart
    main_metrics: ClassVar[Sequence[str]]  # what `summary` gives unless it is asked for others
    tests_deltas: ClassVar[bool] = False  # whether the summary tests each cell's change against zero

    def summary(self, metric: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Returns each metric's mean for each condition and cell. `n` counts the values that are not missing.

        Args:
            metric: One or more columns of numbers. By default the main ones.
        """
        metrics = self._metrics_to_summarize(metric)
        parts = []
        for condition, rows in grouped(self.frame, self.condition_keys):
            for name in metrics:
                cells, values = pivot_cells(rows, self.cell_keys, name, self.observation)
                columns = describe(values, range_of(name))
                if self.tests_deltas and name.endswith("_delta"):
                    columns |= significance(values)
                parts.append(cells.assign(**condition, metric=name, **columns))
        return stacked(parts)

    def has_values(self, metric: str) -> bool:
        """Returns whether any row has a value of this metric."""
        return metric in self.frame and bool(self.frame[metric].notna().any())

    def _metrics_to_summarize(self, asked: str | Sequence[str] | None) -> Sequence[str]:
        if asked is None:
            return [name for name in self.main_metrics if self.has_values(name)] or self.main_metrics
        labels = {*self.condition_keys, "seed", self.observation, *self.cell_keys}
        available = [column for column in self.frame.select_dtypes("number") if column not in labels]
        for name in as_list(asked):
            check_choice("metric", name, available)
        return as_list(asked) or self.main_metrics


@dataclass(frozen=True, eq=False, repr=False)
class Tables(Result):
    """A result that holds several data frames by name, as a comparison and a study do."""

    frames: Mapping[str, pd.DataFrame]
    info: Mapping[str, Any]

    def has(self, name: str) -> bool:
        """Returns whether there is a table of this name, with any rows."""
        return name in self.frames and not self.frames[name].empty

    def table[Kind: Table](self, kind: type[Kind], name: str) -> Kind:
        """Returns the named table as a result of this kind."""
        if not self.has(name):
            raise InputError(f"There is no {name} table here: run the analysis that makes it.")
        return kind(self.frames[name], self.info)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_frame()` to a file, and beside it every table that those rows were derived from.

        Args:
            path: Ends in .csv, .parquet or .jsonl. For `levels.csv`, the table `behavior` goes to
                `levels.behavior.csv`.
        """
        target = check_table_path(path)
        super().save(target)
        for name, frame in self.frames.items():
            save_table(frame, target.with_suffix(f".{name}{target.suffix}"))

"""The rows of a user's own analysis, summarized and drawn without knowing what they mean."""

from collections.abc import Sequence
from functools import cached_property

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.engine.model import Model
from perturbprop.errors import InputError, as_list, check_choice
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.maths.ranges import ANY, SHARE
from perturbprop.results.base import Table
from perturbprop.results.conditions import AMOUNT, CONDITION
from perturbprop.results.figures import heatmaps
from perturbprop.results.figures.curves import condition_lines, draw_curve
from perturbprop.results.figures.labels import plain, titled
from perturbprop.results.figures.layout import facets, name_axes, panels
from perturbprop.results.frames import grouped, pivot_cells, stacked
from perturbprop.results.summaries import describe

_PAIR_KEYS = [*CONDITION, "seed", "arm", "sample"]  # the columns that say which pair a row belongs to
_SUMMARY_COLUMNS = ("metric", "mean", "ci_low", "ci_high", "median", "n")


def checked_rows(returned: object, name: str, model: Model, pairs: Pairs) -> pd.DataFrame:
    """Returns what a user's function gave for some pairs, once it is known to be rows that a study can store."""
    if not isinstance(returned, pd.DataFrame):
        raise InputError(f"The analysis {name} returned {type(returned).__name__}: return a pandas DataFrame.")
    rows = returned.reset_index(drop="sample" not in returned.index.names)
    if rows.empty:
        return rows
    if "sample" not in rows:
        raise InputError(f"The analysis {name} returned no column named sample: put each `pair.sample` there.")
    if strangers := set(rows["sample"]) - {pair.sample for pair in pairs}:
        raise InputError(
            f"The analysis {name} returned the sample {strangers.pop()!r}, which it was not given. A study hands it a "
            "few pairs at a time: use `pair.sample`, and not the pair's place in the list."
        )
    for column, label in {"model": model.name, **pairs.condition}.items():
        # The rows of a built-in result have these columns already, with the right values.
        if column in rows and not rows[column].isin([label]).all() and not (column == "rate" and pairs.edits):
            raise InputError(f"The analysis {name} returned a column {column}, which a study fills itself: rename it.")
    if not all(isinstance(column, str) for column in rows) or rows.columns.has_duplicates:
        raise InputError(f"The analysis {name} returned the columns {list(rows)}: give each a name of its own.")
    for column, values in rows.select_dtypes("object").items():
        if any(hasattr(value, "detach") for value in values):
            raise InputError(f"The analysis {name} returned tensors in the column {column}: use `.item()` on each.")
    return rows


class OwnResult(Table):
    """The rows of your own analysis, after the columns that name their model and condition."""

    @cached_property
    def cell_keys(self) -> list[str]:
        """The columns that tell one pair's rows apart: as few of the leftmost as that takes, never one of fractions."""
        keys = [key for key in _PAIR_KEYS if key in self.frame]
        cell_keys: list[str] = []
        distinct = len(self.frame.drop_duplicates(keys))
        for column in self.frame.drop(columns=keys).select_dtypes(["integer", "str", "category"]):
            if distinct == len(self.frame):
                break
            finer = len(self.frame.drop_duplicates([*keys, *cell_keys, column]))
            if finer > distinct and column not in _SUMMARY_COLUMNS:
                cell_keys.append(column)
                distinct = finer
        return cell_keys

    @property
    def value_columns(self) -> list[str]:
        """The columns of numbers or truth values that are summarized."""
        numeric = self.frame.select_dtypes(["number", "bool"])
        return [column for column in numeric if column not in (*_PAIR_KEYS, *self.cell_keys)]

    @property
    def can_be_drawn(self) -> bool:
        return bool(self.value_columns) and (len(self.cell_keys) <= 1 or self.cell_keys == ["layer", "head"])

    def summary(self, metric: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Returns each column's mean over the samples, for each condition and cell, with its 95% interval.

        Args:
            metric: One or more columns. By default all that hold numbers or truth values.
        """
        columns = self.value_columns if metric is None else as_list(metric)
        for column in columns:
            check_choice("metric", column, self.value_columns)
        parts = []
        for condition, rows in grouped(self.frame, self.condition_keys):
            for column in columns:
                cells, values = pivot_cells(rows, self.cell_keys, column)
                within = SHARE if pd.api.types.is_bool_dtype(rows[column]) else ANY
                parts.append(cells.assign(**condition, metric=column, **describe(values, within)))
        return stacked(parts)

    def plot(self, metric: str | Sequence[str] | None = None) -> Figure:
        """Draws the means: by condition, against the one column that tells cells apart, or as heatmaps of heads.

        Args:
            metric: As for `summary`.
        """
        if not self.can_be_drawn:
            raise InputError("These rows have no default figure: draw .summary() yourself.")
        # The column is renamed so that a name such as `kl` is not taken for the built-in metric.
        summary = self.summary(metric).rename(columns={"metric": "column"})
        if len(self.cell_keys) == 2:
            return _head_grids(summary)
        return _curves(summary, next(iter(self.cell_keys), None))


def _head_grids(summary: pd.DataFrame) -> Figure:
    subtitle, frames = facets(summary, ["model", "perturbation", "rate", "column"])
    scales = {title: plain(rows["column"].iloc[0]) for title, rows in frames.items()}
    signed = bool((summary["mean"] < 0).any())
    return heatmaps.grids(frames, "mean", titled("Mean of each head", subtitle), scales, signed)


def _curves(summary: pd.DataFrame, x_key: str | None) -> Figure:
    subtitle, frames = facets(summary.drop(columns="seed", errors="ignore"), ["model", "column"])
    figure, places = panels(list(frames), titled("Mean over the samples", subtitle))
    for frame, place in zip(frames.values(), places, strict=True):
        for line, rows in condition_lines(summary.loc[frame.index], [*AMOUNT, "seed"]):
            if x_key is None:
                draw_curve(figure, place, [line.name], rows, line)
            elif pd.api.types.is_numeric_dtype(rows[x_key]):
                draw_curve(figure, place, rows[x_key], rows, line)
            else:
                draw_curve(figure, place, map(plain, rows[x_key]), rows, line)
        name_axes(figure, place, plain(x_key or ""), plain(frame["column"].iloc[0]))
    return figure.update_layout(showlegend=x_key is not None)

"""Selecting, grouping and reshaping the tidy data frames that results hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.maths import stats
from perturbprop.results.conditions import CONDITION

# The values that some columns have in a group of rows, such as {"model": "gpt2", "rate": 0.3}.
type Labels = dict[str, Any]


def grouped(frame: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[Labels, pd.DataFrame]]:
    """Yields each combination of the keys' values with its rows, in order of appearance. Missing counts as a value."""
    for values, rows in frame.groupby(list(keys), dropna=False, sort=False):
        yield dict(zip(keys, values, strict=True)), rows


def rows_where(frame: pd.DataFrame, wanted: Mapping[str, object]) -> pd.DataFrame:
    """Returns the rows whose columns hold the wanted value, or one of a list of values."""
    for name, value in wanted.items():
        accepted = value if isinstance(value, list | tuple | range) else [value]
        frame = frame[frame[name].isin(accepted)]
    return frame


def varying(frame: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    """Returns those of the keys whose columns hold more than one value."""
    return [key for key in keys if key in frame and frame[key].nunique(dropna=False) > 1]


def pivot_cells(
    frame: pd.DataFrame, cell_keys: Sequence[str], column: str, observation: str = "sample"
) -> tuple[pd.DataFrame, Float[np.ndarray, "observation cell"]]:
    """Arranges one column's values as a matrix, with a row for each observation and a column for each cell.

    Where an observation has several rows for a cell, one for each seed, they are averaged. Where it has none, the
    matrix holds NaN.

    Args:
        frame: Tidy rows.
        cell_keys: The columns that tell cells apart, such as `layer` and `head`. With none there is one cell.
        column: The column that holds the values.
        observation: The column that tells independent observations apart.

    Returns:
        The distinct cells in sorted order, and the matrix.
    """
    if cell_keys:
        cell_of_row = frame.groupby(list(cell_keys), dropna=False).ngroup().to_numpy()
    else:
        cell_of_row = np.zeros(len(frame), int)
    _, first_row_of_cell = np.unique(cell_of_row, return_index=True)
    observation_of_row, _ = pd.factorize(frame[observation], sort=True)
    shape = (observation_of_row.max() + 1, len(first_row_of_cell))

    values = frame[column].to_numpy(float)
    present = ~np.isnan(values)
    places = np.ravel_multi_index((observation_of_row, cell_of_row), shape)
    sums = np.bincount(places, np.where(present, values, 0), np.prod(shape))
    counts = np.bincount(places, present, np.prod(shape))
    with stats.quiet():
        means = (sums / counts).reshape(shape)
    return frame[list(cell_keys)].iloc[first_row_of_cell].reset_index(drop=True), means


def stacked(parts: Sequence[pd.DataFrame], first: Sequence[str] = (*CONDITION, "seed")) -> pd.DataFrame:
    """Returns the parts' rows as one frame, with the columns `first` in front."""
    if not parts:
        return pd.DataFrame()
    frame = pd.concat(parts, ignore_index=True)
    leading = [name for name in first if name in frame]
    others = [name for name in frame if name not in first]
    return frame[leading + others]


def largest_first(frame: pd.DataFrame, column: str) -> pd.DataFrame:
    """Returns the rows sorted by the size of a column's values, whatever their sign."""
    return frame.sort_values(column, key=abs, ascending=False, kind="stable")

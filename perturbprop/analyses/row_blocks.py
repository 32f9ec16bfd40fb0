"""Collects a result's rows a block at a time, as arrays, since a data frame for each passage would be slow."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

type RowBlock = dict[str, np.ndarray]  # some rows, as one flat array for each column


def broadcast(**columns: object) -> RowBlock:
    """Makes rows of columns that broadcast against each other, as NumPy arrays do."""
    arrays = np.broadcast_arrays(*map(_as_array, columns.values()))
    return {name: array.flatten() for name, array in zip(columns, arrays, strict=True)}


def _as_array(values: object) -> np.ndarray:
    array = values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    # Texts become objects, since NumPy's own strings take four bytes a character in every row.
    return array.astype(object) if array.dtype.kind == "U" else array


class RowBlocks:
    """Blocks with the same columns, joined as they come.

    Small arrays that outlive the activations around them fragment the heap, which then grows by megabytes with every
    passage. Joining blocks of like size keeps about log n of them, for n log n of copying.
    """

    def __init__(self, blocks: Iterable[RowBlock] = ()) -> None:
        self.parts: list[RowBlock] = []
        self.count = 0
        for block in blocks:
            self.add(block)

    def add(self, block: RowBlock) -> None:
        self.parts.append(block)
        self.count += 1
        # As in a binary counter, there is one part for each set bit of the count.
        last = self.count.bit_count() - 1
        self.parts[last:] = [_joined(self.parts[last:])]

    def to_frame(self, **labels: object) -> pd.DataFrame:
        """Returns all the rows, after columns that hold the constant `labels`. Floats become float64."""
        if not self.parts:
            return pd.DataFrame()
        columns = {
            name: values.astype(float) if values.dtype == np.float32 else values
            for name, values in _joined(self.parts).items()
        }
        return pd.DataFrame({**labels, **columns})


def _joined(blocks: Sequence[RowBlock]) -> RowBlock:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

"""Collecting result rows a block at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

Columns = dict[str, Any]


def broadcast(**columns: Any) -> Columns:
    """Rows from columns that broadcast against each other, as NumPy arrays do."""
    arrays = [value.cpu().numpy() if isinstance(value, Tensor) else np.asarray(value) for value in columns.values()]
    # Objects, since NumPy's own strings take four bytes a character in every row.
    arrays = [array.astype(object) if array.dtype.kind == "U" else array for array in arrays]
    return dict(zip(columns, (array.flatten() for array in np.broadcast_arrays(*arrays)), strict=True))


class Rows:
    """Blocks with the same columns, joined as they come.

    Small arrays that outlive the activations around them split the heap, which then grows by megabytes with every
    passage. Joining blocks of like size keeps about log n of them, for n log n of copying.
    """

    def __init__(self, blocks: Iterable[Columns] = ()) -> None:
        self.parts: list[Columns] = []
        self.count = 0
        for one in blocks:
            self.add(one)

    def add(self, rows: Columns) -> None:
        self.parts.append(rows)
        self.count += 1
        # Like a binary counter: there is one part for each set bit of the count.
        first = self.count.bit_count() - 1
        self.parts[first:] = [_joined(self.parts[first:])]

    def to_frame(self, **labels: Any) -> pd.DataFrame:
        """One table, after columns that hold the constant `labels`."""
        if not self.parts:
            return pd.DataFrame()
        columns = _joined(self.parts).items()
        return pd.DataFrame(labels | {name: x.astype(float) if x.dtype == np.float32 else x for name, x in columns})


def _joined(blocks: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([one[name] for one in blocks]) for name in blocks[0]}

"""Collecting result rows a block at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

Block = dict[str, Any]


def block(**columns: Any) -> Block:
    """Rows from columns that broadcast against each other, as NumPy arrays do."""
    arrays = [value.cpu().numpy() if isinstance(value, Tensor) else np.asarray(value) for value in columns.values()]
    # Objects, since NumPy's own strings take four bytes a character in every row.
    arrays = [array.astype(object) if array.dtype.kind == "U" else array for array in arrays]
    return dict(zip(columns, (array.flatten() for array in np.broadcast_arrays(*arrays)), strict=True))


def to_frame(blocks: Iterable[Block], **labels: Any) -> pd.DataFrame:
    """One table from blocks with the same columns, after columns that hold the constant `labels`."""
    parts = list(blocks)
    if not parts:
        return pd.DataFrame()
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    wide = {name: values.astype(float) if values.dtype == np.float32 else values for name, values in columns.items()}
    return pd.DataFrame({**labels, **wide})

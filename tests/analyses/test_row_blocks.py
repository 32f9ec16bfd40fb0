import math

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from perturbprop.analyses.row_blocks import RowBlocks, broadcast


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_rows_keep_their_order_in_few_arrays(sizes):
    rows = RowBlocks(broadcast(sample=i, layer=np.arange(size), reason="x" * i) for i, size in enumerate(sizes))
    expected = [("m", i, layer, "x" * i) for i, size in enumerate(sizes) for layer in range(size)]
    assert list(rows.to_frame(model="m").itertuples(index=False, name=None)) == expected
    assert len(rows.parts) <= 1 + math.log2(len(sizes))


def test_a_later_block_may_widen_a_column():
    frame = RowBlocks(broadcast(value=value) for value in (1, 2, 0.5, math.nan)).to_frame()
    pd.testing.assert_series_equal(frame["value"], pd.Series([1, 2, 0.5, math.nan], name="value"))

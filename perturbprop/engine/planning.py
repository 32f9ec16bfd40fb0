"""Decides which rows share a batch, so that there are few batches and little work is wasted on padding."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from perturbprop.engine.batch import Row

# Given a sequence's full length and the position that it starts at, returns the most rows that a batch may have.
type BatchSizeRule = Callable[[int, int], int]


def plan_batches(
    rows: Sequence[Row], batch_size: BatchSizeRule, max_padding: int, context: int, mixes_stages: bool
) -> Iterator[list[int]]:
    """Yields the indices of the rows in each batch, in order of stage.

    The rows are grouped by length, then by the layer that they resume at. Each group is cut into even batches.

    Args:
        rows: The sequences to run.
        batch_size: Limits the number of rows in a batch.
        max_padding: How many positions of needless work cost as much as one more batch does. With 0, no row is padded.
        context: The most positions that a batch may span, padding on both sides included.
        mixes_stages: Whether the engine lets each row join a pass at its own stage.
    """
    for bucket in _length_buckets(rows, max_padding, context):
        longest = rows[bucket[0]].length
        latest_start = max(rows[index].start for index in bucket)
        for group in _stage_groups(rows, bucket, max_padding, mixes_stages):
            n_batches = math.ceil(len(group) / batch_size(latest_start + longest, latest_start))
            for batch in np.array_split(group, n_batches):
                yield batch.tolist()


def _length_buckets(rows: Sequence[Row], max_padding: int, context: int) -> list[list[int]]:
    """Groups the indices of rows that are close enough in length to be padded to the longest, which comes first."""
    longest_first = sorted(range(len(rows)), key=lambda index: (-rows[index].length, rows[index].start))
    buckets: list[list[int]] = []
    # These three describe the last bucket.
    longest = 0
    padding = 0
    latest_start = 0
    for (length, start), alike in groupby(longest_first, lambda index: (rows[index].length, rows[index].start)):
        indices = list(alike)
        padding += len(indices) * (longest - length)
        latest_start = max(latest_start, start)
        if buckets and padding <= max_padding and latest_start + longest <= context:
            buckets[-1].extend(indices)
        else:
            buckets.append(indices)
            longest = length
            padding = 0
            latest_start = start
    return buckets


def _stage_groups(rows: Sequence[Row], bucket: Sequence[int], max_padding: int, mixes_stages: bool) -> list[list[int]]:
    """Splits a bucket into groups of rows that can share a pass, each in order of stage.

    Rows that run from their tokens never share one with rows that resume at a stage. An engine that cannot mix stages
    runs a whole batch from its first row's layer, so there later layers join a group only while it is too small to be
    worth a batch of its own.
    """
    longest = rows[bucket[0]].length
    from_tokens = sorted(index for index in bucket if rows[index].stage is None)
    resumed = [index for index in bucket if rows[index].stage is not None]
    resumed.sort(key=lambda index: (rows[index].stage, index))

    groups: list[list[int]] = []
    for _, same_layer in groupby(resumed, lambda index: rows[index].first_layer):
        if groups and (mixes_stages or len(groups[-1]) * longest < max_padding):
            groups[-1].extend(same_layer)
        else:
            groups.append(list(same_layer))
    return [from_tokens, *groups] if from_tokens else groups

"""Rows of work, and how rows of different pairs, lengths and starts share a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.engine.activations import Hooks, Run, chained

Heads = Float[Tensor, "batch pos head d_head"]


class Intervention(Protocol):
    """A change to one row's pass, such as a `Patch`."""

    @property
    def first(self) -> int:
        """The first position that must be run for it to act."""

    @property
    def stage(self) -> int:
        """The first stage that must be run for it to act: see `Node.stage`."""

    @staticmethod
    def hooks(placed: Sequence[tuple[int, Any]], batch: Batch) -> Hooks:
        """Hooks that apply each intervention of this kind to its row of the batch."""


class Row(NamedTuple):
    """One sequence to run. With a `base`, only what can differ from that run is computed."""

    tokens: Int[Tensor, " pos"]
    base: Run | None = None
    start: int = 0  # the positions before this one are the base's
    stage: int | None = None  # everything before this stage is the base's too; None runs from the tokens
    patches: Sequence[Intervention] = ()
    read: Int[np.ndarray, " read"] | None = None  # the increasing positions whose output is wanted, from `start` on

    @property
    def length(self) -> int:
        return len(self.tokens) - self.start


class Group(NamedTuple):
    """Neighbouring rows that resume one run at one position."""

    rows: slice
    base: Run
    start: int


class Past:
    """The keys and values of the positions before each row's start, padded on the left to one width."""

    def __init__(self, groups: Sequence[Group], starts: Int[np.ndarray, " batch"], device: torch.device) -> None:
        self.groups, self.width = groups, int(starts.max())
        real = np.arange(self.width) >= self.width - starts[:, None]
        self.real: Bool[Tensor, "batch width"] | None = None if real.all() else torch.from_numpy(real).to(device)

    def _buffer(self, name: str, layer: int, like: Heads, room: int) -> Heads:
        """The rows' past, with room for more positions after it."""
        batch, _, heads, d_head = like.shape
        buffer = like.new_empty(batch, heads, self.width + room, d_head).transpose(1, 2)
        if self.real is not None:
            buffer[:, : self.width] = 0
        for rows, base, start in self.groups:
            if start and rows.start < batch:
                buffer[rows, self.width - start : self.width] = base[name, layer][:start]
        return buffer

    def extended(self, name: str, layer: int, new: Heads) -> Heads:
        """One layer's `keys` or `values`, past and new, for as many of the first rows as `new` has."""
        buffer = self._buffer(name, layer, new, new.shape[1])
        buffer[:, self.width :] = new
        return buffer


class Transcript(Past):
    """A past that keeps what it is extended by, as generation needs."""

    def __init__(self, past: Past, steps: int) -> None:
        self.groups, self.width, self.real = past.groups, past.width, past.real
        self.steps, self.buffers = steps, dict[tuple[str, int], Heads]()

    def extended(self, name: str, layer: int, new: Heads) -> Heads:
        if (name, layer) not in self.buffers:
            self.buffers[name, layer] = self._buffer(name, layer, new, self.steps)
        buffer = self.buffers[name, layer][:, : self.width + 1]
        buffer[:, -1:] = new
        return buffer

    def advance(self) -> None:
        self.width += 1
        if self.real is not None:
            self.real = torch.nn.functional.pad(self.real, (0, 1), value=True)


@dataclass(frozen=True)
class Batch:
    """Each row's tokens from its start on. Padding is on the right, where causal attention never reads it."""

    rows: Sequence[Row]
    tokens: Int[Tensor, "batch pos"]
    positions: Int[Tensor, "#batch pos"]
    groups: Sequence[Group]
    past: Past | None

    @classmethod
    def of(cls, rows: Sequence[Row], device: torch.device) -> Batch:
        starts, ends = np.array([(row.start, len(row.tokens)) for row in rows]).T
        positions = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
        tokens = np.stack([row.tokens.numpy()[own] for row, own in zip(rows, positions, strict=True)])
        groups, first = [], 0
        for (base, start), same in groupby(rows, lambda row: (row.base, row.start)):
            count = len(list(same))
            groups += [] if base is None else [Group(slice(first, first + count), base, start)]
            first += count
        positions = positions[:1] if (positions == positions[0]).all() else positions
        past = Past(groups, starts, device) if starts.any() else None
        return cls(rows, torch.from_numpy(tokens).to(device), torch.from_numpy(positions).to(device), groups, past)

    @cached_property
    def read(self) -> Int[Tensor, "batch read"] | None:
        """Where each row's wanted outputs lie, padded with the last. None if that is everywhere."""
        width = self.tokens.shape[1]
        wanted = [np.arange(width) if row.read is None else row.read - row.start for row in self.rows]
        count = max(map(len, wanted))
        places = np.stack([own[np.minimum(np.arange(count), len(own) - 1)] for own in wanted])
        return None if count == width and (places == np.arange(width)).all() else torch.from_numpy(places)

    def at_read(self, values: Float[Tensor, "batch pos *width"]) -> Float[Tensor, "batch read *width"]:
        return values if self.read is None else values[torch.arange(len(values))[:, None], self.read]

    def resumed(self, activation: str, layer: int, rows: slice) -> Float[Tensor, "rows pos *width"]:
        """The bases' values of an activation at these rows' positions."""
        example = self.groups[0].base[activation, layer]
        values = example.new_zeros(rows.stop - rows.start, self.tokens.shape[1], *example.shape[1:])
        for own, base, start in self.groups:
            first, stop = max(own.start, rows.start) - rows.start, min(own.stop, rows.stop) - rows.start
            if first < stop:
                later = base[activation, layer][start:]
                values[first:stop, : len(later)] = later
        return values

    def patch_hooks(self) -> Hooks:
        by_kind = defaultdict(list)
        for index, row in enumerate(self.rows):
            for patch in row.patches:
                by_kind[type(patch)].append((index, patch))
        return chained(*(kind.hooks(placed, self) for kind, placed in by_kind.items()))


def planned(
    rows: Sequence[Row], size: Callable[[int, int], int], slack: int, context: int, staggered: bool
) -> Iterator[list[int]]:
    """The rows' indices in batches, each in order of stage.

    Args:
        rows: What is to be run.
        size: From a sequence's length and start to the most rows that a batch may have.
        slack: How many positions of needless work cost as much as one more batch does. None are padded at 0.
        context: The most positions that a batch may span, padding on both sides included.
        staggered: Whether the engine lets rows join a batch at different stages.
    """
    for bucket in _buckets(rows, slack, context):
        length, start = rows[bucket[0]].length, max(rows[index].start for index in bucket)
        bucket.sort(key=lambda index: (-1 if rows[index].stage is None else rows[index].stage, index))
        # Rows that run from their tokens cannot join others later. Nor, without staggering, can any.
        parts: list[list[int]] = []
        for layer, same in groupby(bucket, lambda index: None if (stage := rows[index].stage) is None else stage // 2):
            joins = parts and layer is not None and rows[parts[-1][0]].stage is not None
            if joins and (staggered or len(parts[-1]) * length < slack):
                parts[-1] += same
            else:
                parts.append(list(same))
        for part in parts:
            count = -(-len(part) // size(start + length, start))
            yield from (indices.tolist() for indices in np.array_split(part, count))


def _buckets(rows: Sequence[Row], slack: int, context: int) -> list[list[int]]:
    """Indices of rows that are near enough in length to be padded to the longest, which comes first."""
    buckets: list[list[int]] = []
    longest = padding = widest = 0
    order = sorted(range(len(rows)), key=lambda index: (-rows[index].length, rows[index].start))
    for (length, start), same in groupby(order, lambda index: (rows[index].length, rows[index].start)):
        indices = list(same)
        padding, widest = padding + len(indices) * (longest - length), max(widest, start)
        if buckets and padding <= slack and widest + longest <= context:
            buckets[-1] += indices
        else:
            buckets.append(indices)
            longest, padding, widest = length, 0, start
    return buckets

"""Describes one sequence to run (`Row`), and lays out several of them for one forward pass (`Batch`)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import Hooks, Run, chained
from perturbprop.engine.kv_cache import KVCache, SharedPrefix
from perturbprop.engine.transfers import upload
from perturbprop.graph.sites import layer_of_stage


class Intervention(Protocol):
    """A change to one row's forward pass, such as a `Patch`."""

    @property
    def first(self) -> int:
        """The first position that must be run for the change to act."""

    @property
    def stage(self) -> int:
        """The first stage that must be run for the change to act. `graph.sites` defines the stages."""

    @staticmethod
    def hooks(placed: Sequence[tuple[int, Any]], batch: Batch) -> Hooks:
        """Returns the hooks that apply all of a batch's interventions of this class.

        Args:
            placed: Each intervention, after the index of its row in the batch.
            batch: The batch that is about to run.
        """


class Row(NamedTuple):
    """One sequence to run, as a row of a batch. With a `base`, only what can differ from that run is computed.

    Attributes:
        tokens: The whole sequence, on the CPU.
        base: An earlier run that this one resumes.
        start: The first position to run. The earlier ones come from the base, as a KV cache.
        stage: The first stage to run, whose input comes from the base. With None, the pass begins at the tokens.
        patches: The changes to make during the pass.
        read: The positions whose output is wanted, in increasing order and none before `start`. None reads all that
            are run.
    """

    tokens: Int[Tensor, " pos"]
    base: Run | None = None
    start: int = 0
    stage: int | None = None
    patches: Sequence[Intervention] = ()
    read: Int[np.ndarray, " read"] | None = None

    @property
    def length(self) -> int:
        """How many positions are run."""
        return len(self.tokens) - self.start

    @property
    def read_positions(self) -> Int[np.ndarray, " read"]:
        return np.arange(self.start, len(self.tokens)) if self.read is None else self.read

    @property
    def n_read(self) -> int:
        return self.length if self.read is None else len(self.read)

    @property
    def first_layer(self) -> int:
        """The first block of which any part is run."""
        return 0 if self.stage is None else layer_of_stage(self.stage)


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass: rows that may differ in their base, start and length.

    Attributes:
        rows: The rows, in order of stage.
        tokens: Each row's tokens from its start on. A short row repeats its last token on the right, where causal
            attention never reads it.
        positions: Each token's position in its whole sequence. If all rows agree, there is only one row of them.
        prefixes: Which rows resume which run, and where.
        kv_cache: The keys and values of the positions before the rows' starts, or None if all rows start at 0.
    """

    rows: Sequence[Row]
    tokens: Int[Tensor, "batch pos"]
    positions: Int[Tensor, "#batch pos"]
    prefixes: Sequence[SharedPrefix]
    kv_cache: KVCache | None

    @classmethod
    def of(cls, rows: Sequence[Row], device: torch.device) -> Batch:
        """Pads the rows to one length, and puts their tokens on the device."""
        starts = np.array([row.start for row in rows])
        ends = np.array([len(row.tokens) for row in rows])
        offsets = np.arange((ends - starts).max())
        positions = np.minimum(starts[:, None] + offsets, ends[:, None] - 1)
        tokens = np.stack([row.tokens.numpy()[chosen] for row, chosen in zip(rows, positions, strict=True)])
        if (positions == positions[0]).all():
            positions = positions[:1]

        prefixes = _shared_prefixes(rows)
        return cls(
            rows=rows,
            tokens=upload(tokens, device),
            positions=upload(positions, device),
            prefixes=prefixes,
            kv_cache=KVCache(prefixes, starts, device) if starts.any() else None,
        )

    @classmethod
    def of_one_step(cls, tokens: Int[Tensor, " batch"], positions: Int[Tensor, " batch"], kv_cache: KVCache) -> Batch:
        """Returns the batch of one generation step. Its tokens are on the device, so its rows only hold a place."""
        placeholder = Row(torch.zeros(1, dtype=torch.long))
        return cls([placeholder] * len(tokens), tokens[:, None], positions[:, None], (), kv_cache)

    @cached_property
    def _read_columns(self) -> Int[Tensor, "batch read"] | None:
        """The columns of `tokens` that each row reads, padded with its last. None if all rows read every column."""
        width = self.tokens.shape[1]
        every_column = np.arange(width)
        wanted = [every_column if row.read is None else row.read - row.start for row in self.rows]
        slots = np.arange(max(len(columns) for columns in wanted))
        padded = np.stack([columns.take(slots, mode="clip") for columns in wanted])
        if len(slots) == width and (padded == every_column).all():
            return None
        return upload(padded, self.tokens.device)

    @property
    def reads_everything(self) -> bool:
        return self._read_columns is None

    def at_read(self, values: Float[Tensor, "batch pos *width"]) -> Float[Tensor, "batch read *width"]:
        """Returns the values at the positions that each row reads."""
        if self._read_columns is None:
            return values
        rows = torch.arange(len(values), device=values.device)[:, None]
        return values[rows, self._read_columns]

    def spread_from_read(self, values: Float[Tensor, "batch read *width"]) -> Float[Tensor, "batch pos *width"]:
        """Undoes `at_read`, with zeros at the positions that are not read."""
        if self._read_columns is None:
            return values
        # A row's padding repeats its last column. It goes to a spare one, or gradients would count that column again.
        width = self.tokens.shape[1]
        is_padding = F.pad(self._read_columns.diff() == 0, (1, 0))
        columns = self._read_columns.masked_fill(is_padding, width)
        rows = torch.arange(len(values), device=values.device)[:, None]
        spread = values.new_zeros(len(values), width + 1, *values.shape[2:])
        spread[rows, columns] = values
        return spread[:, :width]

    def places(
        self, positions_by_row: Sequence[tuple[int, Int[np.ndarray, " _chosen"]]]
    ) -> tuple[Int[np.ndarray, " entry"], Int[np.ndarray, " entry"]]:
        """Returns the row and the column in the batch of each of some rows' positions."""
        rows, positions = zip(*positions_by_row, strict=True)
        counts = [len(chosen) for chosen in positions]
        starts = np.repeat([self.rows[row].start for row in rows], counts)
        return np.repeat(rows, counts), np.concatenate(positions) - starts

    def base_activation(self, activation: str, layer: int, rows: slice) -> Float[Tensor, "rows pos *width"]:
        """Returns an activation of some rows as their bases kept it, from each row's start on and padded with zeros."""
        example = self.prefixes[0].base[activation, layer]
        values = example.new_zeros(rows.stop - rows.start, self.tokens.shape[1], *example.shape[1:])
        for prefix in self.prefixes:
            # These bound the rows that are both asked for and share this prefix, counted from the first asked for.
            first = max(prefix.rows.start, rows.start) - rows.start
            stop = min(prefix.rows.stop, rows.stop) - rows.start
            if first < stop:
                after_prefix = prefix.base[activation, layer][prefix.length :]
                values[first:stop, : len(after_prefix)] = after_prefix
        return values

    def patch_hooks(self) -> Hooks:
        """Returns the hooks that apply every row's patches."""
        by_class = defaultdict(list)
        for index, row in enumerate(self.rows):
            for patch in row.patches:
                by_class[type(patch)].append((index, patch))
        hooks = [patch_class.hooks(placed, self) for patch_class, placed in by_class.items()]
        return chained(*hooks)


def _shared_prefixes(rows: Sequence[Row]) -> list[SharedPrefix]:
    """Groups the neighbouring rows that resume the same run at the same position."""
    prefixes = []
    first = 0
    for (base, start), alike in groupby(rows, lambda row: (row.base, row.start)):
        stop = first + len(list(alike))
        if base is not None:
            prefixes.append(SharedPrefix(slice(first, stop), base, length=start))
        first = stop
    return prefixes

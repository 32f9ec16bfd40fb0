"""KV caches for batches whose rows resume different runs at different positions."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.engine.activations import Run
from perturbprop.engine.transfers import upload
from perturbprop.graph.sites import hook_name

type Heads = Float[Tensor, "batch pos head d_head"]
type KeysOrValues = Literal["keys", "values"]


class SharedPrefix(NamedTuple):
    """Neighbouring rows of a batch that take their first `length` positions from the same run, `base`."""

    rows: slice
    base: Run
    length: int


class KVCache:
    """A read-only KV cache of the positions before each row's start.

    It stores no keys or values itself, but copies them from the rows' bases when a layer asks for them.

    Attributes:
        prefixes: Where each row's keys and values come from.
        width: How many positions are cached. Shorter prefixes are padded on the left to this width.
        mask: True where a position is real and not padding, or None if no row is padded.
    """

    def __init__(
        self, prefixes: Sequence[SharedPrefix], starts: Int[np.ndarray, " batch"], device: torch.device
    ) -> None:
        self.prefixes = prefixes
        self.width = int(starts.max())
        n_padding = self.width - starts
        is_real = np.arange(self.width) >= n_padding[:, None]
        self.mask: Bool[Tensor, "batch width"] | None = None
        if not is_real.all():
            self.mask = upload(is_real, device)

    def extended(self, name: KeysOrValues, layer: int, new: Heads) -> Heads:
        """Returns one layer's cached keys or values, followed by the `new` ones.

        `new` may cover only the first rows of the batch, since the others can join the pass at a later stage.
        """
        n_rows, n_new = new.shape[:2]
        buffer = _empty_heads(new, n_rows, self.width + n_new)
        if self.mask is not None:
            buffer[:, : self.width] = 0
        for rows, base, length in self.prefixes:
            if length > 0 and rows.start < n_rows:
                buffer[rows, self.width - length : self.width] = base[name, layer][:length]
        buffer[:, self.width :] = new
        return buffer


class GrowingKVCache(KVCache):
    """A KV cache that grows by one position at each generation step, and that rows can join and leave.

    The rows are aligned on the right, so that all of them write a step's keys and values into the same column.

    Args:
        names: The hook names of every layer's keys and values.
        device: Where the mask is needed.

    Attributes:
        lengths: How many positions each row has cached.
        room: For how many more steps there is room.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self.names = names
        self.device = device
        self.prefixes = ()
        self.width = 0
        self.room = 0
        self.lengths: Int[np.ndarray, " batch"] = np.zeros(0, dtype=np.int64)
        self._buffers: dict[str, Heads] = {}
        self._is_real: Bool[Tensor, "batch column"] | None = None

    @property
    def mask(self) -> Bool[Tensor, "batch width"] | None:  # type: ignore[override]
        if (self.lengths == self.width).all():
            return None
        if self._is_real is None:
            n_padding = self.width - self.lengths
            self._is_real = upload(np.arange(self.width + self.room) >= n_padding[:, None], self.device)
        return self._is_real[:, : self.width]

    def lay_out(self, joining: Sequence[dict[str, Tensor]], room: int) -> None:
        """Moves the rows into new buffers, which have room for some steps and no more padding than they need.

        Args:
            joining: For each row to add, its keys and values by hook name. They are taken out as they are copied, so
                that only one layer's exist twice.
            room: How many steps the buffers must take.
        """
        n_present = len(self.lengths)
        joining_lengths = [len(history[self.names[0]]) for history in joining]
        lengths = np.array([*self.lengths, *joining_lengths])
        width = int(lengths.max())
        n_moved = min(width, self.width)
        for name in self.names:
            old = self._buffers.pop(name, None)
            like = joining[0][name] if old is None else old
            buffer = _empty_heads(like, len(lengths), width + room)
            buffer[:, : width - int(lengths.min())] = 0
            if old is not None:
                buffer[:n_present, width - n_moved : width] = old[:n_present, self.width - n_moved : self.width]
            for row, history in enumerate(joining, start=n_present):
                buffer[row, width - lengths[row] : width] = history.pop(name)
            self._buffers[name] = buffer
        self.lengths = lengths
        self.width = width
        self.room = room
        self._is_real = None

    def remove(self, row: int) -> None:
        """Takes a row out. The last row takes its place."""
        last = len(self.lengths) - 1
        if row != last:
            for buffer in self._buffers.values():
                buffer[row, : self.width] = buffer[last, : self.width]
        if last == 0:
            self._buffers.clear()
        self.lengths[row] = self.lengths[last]
        self.lengths = self.lengths[:last]
        self._is_real = None

    def extended(self, name: KeysOrValues, layer: int, new: Heads) -> Heads:
        """Stores one layer's keys or values of the current step, and returns those of all positions so far."""
        so_far = self._buffers[hook_name(name, layer)][: len(new), : self.width + 1]
        so_far[:, -1:] = new
        return so_far

    def advance(self) -> None:
        """Ends a step, so that its position counts as cached."""
        self.width += 1
        self.lengths += 1
        self.room -= 1


def _empty_heads(like: Float[Tensor, "*batch head d_head"], n_rows: int, n_positions: int) -> Heads:
    """Returns a new tensor in whose memory heads come before positions, which is how attention reads them."""
    n_heads, d_head = like.shape[-2:]
    return like.new_empty(n_rows, n_heads, n_positions, d_head).transpose(1, 2)

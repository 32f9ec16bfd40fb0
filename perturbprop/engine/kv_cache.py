"""KV caches for batches whose rows resume different runs at different positions."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.engine.activations import Run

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
            self.mask = torch.from_numpy(is_real).to(device)

    def extended(self, name: KeysOrValues, layer: int, new: Heads) -> Heads:
        """Returns one layer's cached keys or values, followed by the `new` ones.

        `new` may cover only the first rows of the batch, since the others can join the pass at a later stage.
        """
        buffer = self._filled_buffer(name, layer, like=new, room=new.shape[1])
        buffer[:, self.width :] = new
        return buffer

    def _filled_buffer(self, name: KeysOrValues, layer: int, like: Heads, room: int) -> Heads:
        """Returns a new tensor of the cached positions, followed by `room` positions that are not initialized."""
        n_rows, _, n_heads, d_head = like.shape
        # In memory, heads come before positions, which is the order in which attention reads them.
        buffer = like.new_empty(n_rows, n_heads, self.width + room, d_head).transpose(1, 2)
        if self.mask is not None:
            buffer[:, : self.width] = 0
        for rows, base, length in self.prefixes:
            if length > 0 and rows.start < n_rows:
                buffer[rows, self.width - length : self.width] = base[name, layer][:length]
        return buffer


class GrowingKVCache(KVCache):
    """A KV cache that starts as `prefill`, and grows by one position at each of at most `steps` generation steps."""

    def __init__(self, prefill: KVCache, steps: int) -> None:
        self.prefixes = prefill.prefixes
        self.width = prefill.width
        self.mask = prefill.mask
        self._steps = steps
        self._buffers: dict[tuple[KeysOrValues, int], Heads] = {}

    def extended(self, name: KeysOrValues, layer: int, new: Heads) -> Heads:
        """Stores one layer's keys or values of the current step, and returns those of all positions so far."""
        if (name, layer) not in self._buffers:
            self._buffers[name, layer] = self._filled_buffer(name, layer, like=new, room=self._steps)
        so_far = self._buffers[name, layer][:, : self.width + 1]
        so_far[:, -1:] = new
        return so_far

    def advance(self) -> None:
        """Ends a step, so that its position counts as cached."""
        self.width += 1
        if self.mask is not None:
            self.mask = F.pad(self.mask, (0, 1), value=True)

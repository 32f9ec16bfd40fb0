"""Activation patching: overwrites a node's activation at some positions with values from another run."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from torch import Tensor

from perturbprop.engine.activations import Hooks
from perturbprop.engine.batch import Batch
from perturbprop.engine.transfers import upload_together
from perturbprop.graph.sites import Node, Site

# Patches, each after the index of its row in the batch.
type PlacedPatches = Sequence[tuple[int, Patch]]


class Patch(NamedTuple):
    """An `Intervention` that overwrites one node at some positions.

    Attributes:
        node: What is overwritten.
        positions: Where it is overwritten, in increasing order.
        source: The activation that the values come from, with all of its heads or neurons, laid out as in a `Run`.
        source_positions: For each of `positions`, the position in `source` whose value it takes.
    """

    node: Node
    positions: Int[np.ndarray, " chosen"]
    source: Tensor
    source_positions: Int[np.ndarray, " chosen"]

    @property
    def first(self) -> int:
        return 0 if self.node.site.spans_keys else int(self.positions[0])

    @property
    def stage(self) -> int:
        return self.node.stage

    @staticmethod
    def hooks(placed: PlacedPatches, batch: Batch) -> Hooks:
        # All patches from one source become one indexed copy, and all the copies' indices are sent to the device
        # together, so that the number of operations does not grow with the number of rows.
        by_hook_and_source = defaultdict(list)
        for row, patch in placed:
            by_hook_and_source[patch.node.hook, id(patch.source)].append((row, patch))
        groups = list(by_hook_and_source.values())
        uploaded = upload_together([_indices(same_source, batch) for same_source in groups], batch.tokens.device)

        by_hook = defaultdict(list)
        for same_source, indices in zip(groups, uploaded, strict=True):
            _, patch = same_source[0]
            by_hook[patch.node.hook].append(_Copy(patch.node.site, patch.source, indices))
        return {name: partial(_apply_patches, copies) for name, copies in by_hook.items()}


class _Indices[Array](NamedTuple):
    """Each of these has one entry for every position of some patches."""

    rows: Array
    columns: Array
    source_positions: Array
    heads_or_neurons: Array


class _Copy(NamedTuple):
    """The patches of a batch that share a site and a source."""

    site: Site
    source: Tensor
    indices: _Indices[Tensor]


def by_position(site: Site, values: Tensor) -> Tensor:
    """Returns a view of a site's values, with or without a batch axis, in which positions come before heads."""
    return values.transpose(-3, -2) if site.spans_keys else values


def _indices(placed: PlacedPatches, batch: Batch) -> _Indices[np.ndarray]:
    rows, columns = batch.places([(row, patch.positions) for row, patch in placed])
    source_positions = np.concatenate([patch.source_positions for _, patch in placed])
    numbers = np.concatenate([np.full(len(patch.positions), patch.node.number or 0) for _, patch in placed])
    return _Indices(rows, columns, source_positions, numbers)


def _apply_patches(copies: Sequence[_Copy], activation: Tensor) -> Tensor:
    """Returns a patched copy of a batch's activation."""
    patched = activation.clone()
    for site, source, indices in copies:
        part = (indices.heads_or_neurons,) if site.divided_into else ()
        values = by_position(site, source)[indices.source_positions, *part]
        target = by_position(site, patched)
        if site.spans_keys:
            # The batch may be padded to more keys than the source has, and no real position attends to those.
            target = target[..., : values.shape[-1]]
        target[indices.rows, indices.columns, *part] = values.to(patched.dtype)
    return patched

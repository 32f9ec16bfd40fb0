"""Activation patching: overwrites a node's activation at some positions with values from another run."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from perturbprop.engine.activations import Hooks
from perturbprop.engine.batch import Batch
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
        # All patches from one source become one indexed copy, so that the number of operations does not grow with the
        # number of rows.
        by_hook_and_source = defaultdict(list)
        for row, patch in placed:
            by_hook_and_source[patch.node.hook, id(patch.source)].append((row, patch))
        by_hook = defaultdict(list)
        for (name, _), same_source in by_hook_and_source.items():
            by_hook[name].append(same_source)
        return {name: partial(_apply_patches, by_source, batch) for name, by_source in by_hook.items()}


def by_position(site: Site, values: Tensor) -> Tensor:
    """Returns a view of a site's values, with or without a batch axis, in which positions come before heads."""
    return values.transpose(-3, -2) if site.spans_keys else values


def _apply_patches(by_source: Sequence[PlacedPatches], batch: Batch, activation: Tensor) -> Tensor:
    """Returns a patched copy of a batch's activation."""
    patched = activation.clone()
    for same_source in by_source:
        _copy_from_source(same_source, batch, patched)
    return patched


def _copy_from_source(placed: PlacedPatches, batch: Batch, activation: Tensor) -> None:
    """Writes patches that share a site and a source into the activation, in place."""
    rows, patches = zip(*placed, strict=True)
    site = patches[0].node.site
    source = by_position(site, patches[0].source)

    # Each of these arrays has one entry for every position of every patch.
    counts = [len(patch.positions) for patch in patches]
    starts = np.repeat([batch.rows[row].start for row in rows], counts)
    columns = np.concatenate([patch.positions for patch in patches]) - starts
    target_index = [np.repeat(rows, counts), columns]
    source_index = [np.concatenate([patch.source_positions for patch in patches])]
    if site.divided_into is not None:
        heads_or_neurons = np.repeat([patch.node.number for patch in patches], counts)
        target_index.append(heads_or_neurons)
        source_index.append(heads_or_neurons)

    values = source[tuple(map(torch.from_numpy, source_index))]
    target = by_position(site, activation)
    if site.spans_keys:
        # The batch may be padded to more keys than the source has, and no real position attends to those.
        target = target[..., : values.shape[-1]]
    target[tuple(map(torch.from_numpy, target_index))] = values.to(activation.dtype)

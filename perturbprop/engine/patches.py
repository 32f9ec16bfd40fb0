"""Setting a node to given values at given positions."""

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


class Patch(NamedTuple):
    """At each of the increasing `positions`, `node` takes its value at the matching one of `places` in `source`."""

    node: Node
    positions: Int[np.ndarray, " chosen"]
    source: Tensor  # the whole site, laid out as in a `Run`
    places: Int[np.ndarray, " chosen"]

    @property
    def first(self) -> int:
        return 0 if self.node.site.spans_keys else int(self.positions[0])

    @property
    def stage(self) -> int:
        return self.node.stage

    @staticmethod
    def hooks(placed: Sequence[tuple[int, Patch]], batch: Batch) -> Hooks:
        # All patches from one source are one indexed copy, so that a batch costs a few operations, not one a row.
        copies: dict[str, dict[int, list[tuple[int, Patch]]]] = defaultdict(lambda: defaultdict(list))
        for row, patch in placed:
            copies[patch.node.hook][id(patch.source)].append((row, patch))
        return {name: partial(_copied, list(sources.values()), batch) for name, sources in copies.items()}


def by_position(site: Site, values: Tensor) -> Tensor:
    """A view of a site's values, with or without a batch axis, in which positions come before heads."""
    return values.transpose(-3, -2) if site.spans_keys else values


def _copied(copies: Sequence[Sequence[tuple[int, Patch]]], batch: Batch, activation: Tensor) -> Tensor:
    activation = activation.clone()
    for copy in copies:
        rows, patches = zip(*copy, strict=True)
        site, counts = patches[0].node.site, [len(patch.positions) for patch in patches]
        starts = np.repeat([batch.rows[row].start for row in rows], counts)
        into = [np.repeat(rows, counts), np.concatenate([patch.positions for patch in patches]) - starts]
        out_of = [np.concatenate([patch.places for patch in patches])]
        if site.unit:
            units = np.repeat([patch.node.unit for patch in patches], counts)
            into, out_of = [*into, units], [*out_of, units]
        values = by_position(site, patches[0].source)[tuple(map(torch.from_numpy, out_of))]
        # The batch may be padded to more keys than the source has, and no real position attends to those.
        target = by_position(site, activation)[..., : values.shape[-1]] if site.spans_keys else activation
        target[tuple(map(torch.from_numpy, into))] = values.to(activation.dtype)
    return activation

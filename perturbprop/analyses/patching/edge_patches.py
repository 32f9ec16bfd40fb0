"""Patches targets that are made of edges, exactly. A target is some edges, or one mask of edges."""

from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.patching.edge_interventions import EdgePatch, Rewiring
from perturbprop.analyses.patching.exact import CellFilter, ExactPatching, Target, every_cell
from perturbprop.analyses.patching.residual_stream import Activations, ResidualStream
from perturbprop.analyses.patching.sweep import Procedure
from perturbprop.analyses.patching.trial import PositionPairs, Trial
from perturbprop.engine.batch import Intervention
from perturbprop.engine.memory import FLOAT32_BYTES
from perturbprop.engine.transfers import as_index
from perturbprop.graph.edges import INPUT, EdgeMask, Graph
from perturbprop.graph.sites import Node
from perturbprop.inputs.pairs.pair import Side

type SenderChanges = Float[Tensor, "sender pos d_model"]


def exact_edge_procedure(
    stream: ResidualStream,
    targets: Sequence[Target],
    description: str,
    generate: int = 0,
    is_chosen: CellFilter = every_cell,
) -> Procedure:
    """Returns the procedure that runs the model once for each of these targets."""
    engine = stream.engine
    most_rows = None
    floats_per_position = stream.floats_per_position
    if any(_needs_rewiring(stream.graph, target) for target in targets if target):
        most_rows = partial(_most_rewired_rows, stream)
        floats_per_position = 0  # a rewired pass holds the senders' changes itself
    exact = ExactPatching(
        engine,
        targets,
        generate=generate,
        is_chosen=is_chosen,
        make_patches=_EdgePatchMaker(stream),
        most_rows=most_rows,
    )
    return Procedure(description, exact, stream.sender_names, len(targets), floats_per_position=floats_per_position)


def _most_rewired_rows(stream: ResidualStream, length: int, start: int) -> int:
    engine = stream.engine
    n_positions = length - start
    # A row has its mask of edges in bytes, on the host and on the device, and each head's own copy of the stream.
    mask_floats = 2 * stream.graph.all_edges.size // FLOAT32_BYTES
    by_head_floats = 4 * engine.n_heads * engine.d_model
    floats = mask_floats + n_positions * (stream.floats_per_position + by_head_floats)
    # Every layer reads all the senders' changes again, so a small batch is the faster.
    for_speed = max(1, engine.batch_positions // 4 // n_positions)
    return min(for_speed, engine.fitting(floats + engine.working_floats(length, start)))


def sender_changes(stream: ResidualStream, trial: Trial, positions: PositionPairs) -> SenderChanges:
    """Returns each sender's output in the other run, less its output in the run that is patched."""

    def activations(side: Side) -> Activations:
        index = as_index(positions[:, side], stream.engine.device)
        return {name: trial.runs[side].activations[name][index] for name in stream.sender_names}

    other = activations(trial.side.other)
    own = activations(trial.side)
    parts: Iterator[Tensor]
    if stream.rescales_attention:
        parts = map(torch.sub, stream.sender_outputs(other), stream.sender_outputs(own), strict=True)
    else:  # the outputs are linear in the activations, so one product will do
        parts = stream.sender_outputs({name: other[name] - own[name] for name in own})

    # The parts are written into their places as they come, since they are too large to hold twice.
    changes = own[INPUT.hook].new_empty(len(stream.graph.senders), len(positions), stream.engine.d_model)
    first = 0
    for part in parts:
        changes[first : first + part.shape[1]] = part.transpose(0, 1)
        first += part.shape[1]
    return changes


def as_mask(graph: Graph, target: Target) -> EdgeMask:
    if isinstance(target[0], np.ndarray):
        return target[0]
    mask = np.zeros_like(graph.all_edges)
    for sender, receiver in target:
        mask[graph.senders[sender], graph.receivers[receiver]] = True
    return mask


def _needs_rewiring(graph: Graph, target: Target) -> bool:
    """Returns whether patching some of these edges may change the senders of others."""
    if isinstance(target[0], np.ndarray):
        return True
    last_sender = max(graph.senders[edge.sender] for edge in target)
    return last_sender >= min(graph.n_senders_before(edge.receiver) for edge in target)


class _EdgePatchMaker:
    """Makes a target's interventions. It keeps the senders' changes of each trial and place, which targets share."""

    def __init__(self, stream: ResidualStream) -> None:
        self.stream = stream
        self.changes: WeakKeyDictionary[Trial, dict[int, SenderChanges]] = WeakKeyDictionary()

    def __call__(self, trial: Trial, target: Target, positions: PositionPairs) -> list[Intervention]:
        graph = self.stream.graph
        own_positions = positions[:, trial.side]
        if _needs_rewiring(graph, target):
            other = trial.side.other
            return [
                Rewiring(self.stream, as_mask(graph, target), own_positions, trial.runs[other], positions[:, other])
            ]

        changes_by_place = self.changes.setdefault(trial, {})
        if id(positions) not in changes_by_place:  # a trial keeps one array for each of its places
            changes_by_place[id(positions)] = sender_changes(self.stream, trial, positions)
        gains: dict[Node, Tensor] = {}
        for sender, receiver in target:
            change = changes_by_place[id(positions)][graph.senders[sender]]
            gains[receiver] = gains[receiver] + change if receiver in gains else change
        return [EdgePatch(self.stream, receiver, own_positions, gain) for receiver, gain in gains.items()]

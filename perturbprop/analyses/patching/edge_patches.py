"""Patches targets that are made of edges, exactly. A target is some edges, or one mask of edges."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.patching.edge_interventions import EdgePatch, Rewiring
from perturbprop.analyses.patching.exact import CellFilter, ExactPatching, Target, every_cell
from perturbprop.analyses.patching.residual_stream import Activations, ResidualStream
from perturbprop.analyses.patching.sweep import Procedure
from perturbprop.analyses.patching.trial import PositionPairs, Trial
from perturbprop.engine.batch import Intervention
from perturbprop.graph.edges import EdgeMask, Graph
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
    batch_positions = None
    floats_per_position = stream.floats_per_position
    if any(_needs_rewiring(stream.graph, target) for target in targets if target):
        # A rewired pass holds every sender's change itself, and reads them all again at every layer.
        batch_positions = min(engine.fitting(2 * stream.floats_per_position), engine.batch_positions // 4)
        floats_per_position = 0
    exact = ExactPatching(
        engine,
        targets,
        generate=generate,
        is_chosen=is_chosen,
        make_patches=_EdgePatchMaker(stream),
        batch_positions=batch_positions,
    )
    return Procedure(description, exact, stream.sender_names, len(targets), floats_per_position=floats_per_position)


def sender_changes(stream: ResidualStream, trial: Trial, positions: PositionPairs) -> SenderChanges:
    """Returns each sender's output in the other run, less its output in the run that is patched."""

    def activations(side: Side) -> Activations:
        return {name: trial.runs[side].activations[name][positions[:, side]] for name in stream.sender_names}

    other = activations(trial.side.other)
    own = activations(trial.side)
    if stream.rescales_attention:
        changes = stream.sender_outputs(other) - stream.sender_outputs(own)
    else:  # the outputs are linear in the activations, so one product will do
        changes = stream.sender_outputs({name: other[name] - own[name] for name in own})
    return changes.transpose(0, 1).contiguous()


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

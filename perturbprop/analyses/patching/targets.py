"""`Targets`: turns the chosen nodes into what is patched at once, and into the columns that name each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perturbprop.analyses.patching.exact import Target
from perturbprop.analyses.patching.options import PatchOptions
from perturbprop.engine.base import Engine
from perturbprop.errors import InputError
from perturbprop.graph.edges import Edge, Graph, node_name
from perturbprop.graph.sites import Node


class Targets(NamedTuple):
    """The targets of one sweep.

    Attributes:
        nodes: The nodes that each target is named by: one, or under `together` all.
        patched: What each target patches: those nodes, or their edges. It is empty if the model lacks the node.
        hooks: The activations that hold the nodes.
    """

    nodes: list[tuple[Node, ...]]
    patched: list[Target]
    hooks: list[str]

    @classmethod
    def of(cls, engine: Engine, chosen: Sequence[Node], options: PatchOptions, graph: Graph | None) -> Targets:
        """Returns the targets of the chosen nodes, or with a graph, those of their paths into the receivers."""
        known_hooks = engine.bridge.hook_dict
        parts: dict[Node, Target]
        if graph is None:
            parts = {node: (node,) if node.hook in known_hooks else () for node in chosen}
        else:
            parts = _paths(graph, options, chosen)
        present = [node for node in parts if node.hook in known_hooks]
        for hook in {node.component: node.hook for node in present}.values():  # one layer stands for all
            engine.check_writable(hook)

        groups: list[tuple[Node, ...]] = [tuple(parts)] if options.together else [(node,) for node in parts]
        patched = [tuple(part for node in group for part in parts[node]) for group in groups]
        return cls(groups, patched, list(dict.fromkeys(node.hook for node in present)))

    def labels(self) -> dict[str, np.ndarray]:
        """Returns the columns that name each target."""
        rows = list(map(_label, self.nodes))
        columns = ["component", "layer", "head"]
        if any("neuron" in row for row in rows):
            columns.append("neuron")
        return {name: np.array([row.get(name) for row in rows], dtype=object) for name in columns}


def _label(nodes: Sequence[Node]) -> dict[str, object]:
    if len(nodes) > 1:  # a set has no one layer or head
        return {"component": "+".join(dict.fromkeys(node.component for node in nodes))}
    (node,) = nodes
    number_column = "neuron" if node.site.divided_into == "neuron" else "head"
    return {"component": node.component, "layer": node.layer, number_column: node.number}


def _paths(graph: Graph, options: PatchOptions, nodes: Sequence[Node]) -> dict[Node, Target]:
    """Returns each node's edges into the receivers. One that comes after them all is left out, unless it was named."""
    receiver_names = options.receivers or ()
    receivers = [graph.node("receiver", name) for name in receiver_names]
    layers_were_named = options.layers is not None or any(isinstance(head, tuple) for head in options.heads or ())
    paths: dict[Node, Target] = {}
    for node in nodes:
        senders = graph.heads(node.layer) if node.component == "attention" else [node]
        if senders[0] not in graph.senders:
            raise InputError(f"This model has no {node.component} to send from: choose another component.")
        edges = [
            Edge(sender, receiver) for sender in senders for receiver in receivers if graph.joins(sender, receiver)
        ]
        if edges:
            paths[node] = tuple(edges)
        elif layers_were_named or not paths:
            raise InputError(
                f"{', '.join(receiver_names)} does not come after {node_name(senders[0])}, so no path joins "
                "them: choose an earlier sender or a later receiver."
            )
    return paths

"""Path patching: the edges from the chosen senders to the chosen receivers."""

from collections.abc import Sequence

from perturbprop.analyses.patching.specification import Specification
from perturbprop.errors import InputError
from perturbprop.graph.edges import Edge, Graph, name_of
from perturbprop.graph.sites import Node


def paths(graph: Graph, spec: Specification, nodes: Sequence[Node]) -> dict[Node, tuple[Edge, ...]]:
    """Each node's edges into the receivers. One that comes after them all is left out, unless it was named."""
    receivers, found = [graph.node("receiver", name) for name in spec.receivers or ()], {}
    named = spec.layers is not None or any(isinstance(head, tuple) for head in spec.heads or ())
    for node in nodes:
        senders = graph.heads(node.layer) if node.component == "attention" else [node]
        if senders[0] not in graph.senders:
            raise InputError(f"This model has no {node.component} to send from: choose another component.")
        if edges := tuple(Edge(sender, end) for sender in senders for end in receivers if graph.joins(sender, end)):
            found[node] = edges
        elif named or not found:
            raise InputError(
                f"{', '.join(spec.receivers or ())} does not come after {name_of(senders[0])}, so no path joins "
                "them: choose an earlier sender or a later receiver."
            )
    return found

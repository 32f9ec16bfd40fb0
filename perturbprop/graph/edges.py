"""The graph of a model's residual stream, under the names that EAP-IG and the MIB benchmark use.

Senders write to the stream: `input`, each head (`a9.h6`) and each MLP (`m8`). Receivers read it: each head's query,
key and value (`a9.h6<q>`), each MLP, and `logits`. An edge joins a sender to every later receiver.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from perturbprop.errors import InputError
from perturbprop.graph.sites import Node

INPUT = Node("embedding", 0)

type EdgeMask = Bool[np.ndarray, "sender receiver"]  # a set of edges
type End = Literal["sender", "receiver"]


class Edge(NamedTuple):
    """One sender's direct input to one receiver. As a receiver, the logits are the last block's `residual`."""

    sender: Node
    receiver: Node


def node_name(node: Node) -> str:
    """Returns a sender's or receiver's name, such as `a9.h6`, `a9.h6<q>` or `m8`."""
    match node.component:
        case "embedding":
            return "input"
        case "residual":
            return "logits"
        case "mlp":
            return f"m{node.layer}"
        case "head":
            return f"a{node.layer}.h{node.number}"
        case _:
            return f"a{node.layer}.h{node.number}<{node.component}>"


@dataclass(frozen=True)
class Graph:
    """A model's senders and receivers, each in the order in which the model reaches them.

    Attributes:
        n_layers: The number of blocks.
        n_heads: The number of query heads in each.
        n_kv_heads: The number of key and value heads, which is smaller under grouped-query attention.
        has_mlps: Whether the blocks have MLPs.
        parallel: Whether a block's MLP reads the block's input, and so none of that block's heads.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    has_mlps: bool
    parallel: bool

    def heads(self, layer: int, component: str = "head") -> list[Node]:
        """Returns a layer's heads as senders, or with `q`, `k` or `v` as receivers."""
        count = self.n_kv_heads if component in ("k", "v") else self.n_heads
        return [Node(component, layer, head) for head in range(count)]

    def _mlps(self, layer: int) -> list[Node]:
        return [Node("mlp", layer)] if self.has_mlps else []

    @property
    def logits(self) -> Node:
        return Node("residual", self.n_layers - 1)

    @cached_property
    def senders(self) -> dict[Node, int]:
        """Each sender, with its row in a mask."""
        nodes = [INPUT]
        for layer in range(self.n_layers):
            nodes += [*self.heads(layer), *self._mlps(layer)]
        return {node: index for index, node in enumerate(nodes)}

    @cached_property
    def receivers(self) -> dict[Node, int]:
        """Each receiver, with its column in a mask."""
        nodes: list[Node] = []
        for layer in range(self.n_layers):
            nodes += [*self.heads(layer, "q"), *self.heads(layer, "k"), *self.heads(layer, "v"), *self._mlps(layer)]
        return {node: index for index, node in enumerate([*nodes, self.logits])}

    def n_senders_before(self, receiver: Node) -> int:
        """Returns how many senders come before a receiver. It has an edge from each."""
        if receiver == self.logits:
            return len(self.senders)
        senders_per_layer = self.n_heads + 1 if self.has_mlps else self.n_heads
        count = 1 + receiver.layer * senders_per_layer
        if receiver.component == "mlp" and not self.parallel:
            count += self.n_heads
        return count

    def joins(self, sender: Node, receiver: Node) -> bool:
        """Returns whether there is an edge from the sender to the receiver."""
        return self.senders[sender] < self.n_senders_before(receiver)

    @cached_property
    def all_edges(self) -> EdgeMask:
        """Every edge. Tables of edges are in the order of this mask's true entries."""
        limits = np.array([self.n_senders_before(receiver) for receiver in self.receivers])
        return np.arange(len(self.senders))[:, None] < limits

    @property
    def n_edges(self) -> int:
        return int(self.all_edges.sum())

    def edges(self, indices: Int[np.ndarray, " edge"]) -> list[Edge]:
        """Returns the edges with these places in a table of all edges."""
        senders = list(self.senders)
        receivers = list(self.receivers)
        entries = np.argwhere(self.all_edges)[indices]
        return [Edge(senders[sender], receivers[receiver]) for sender, receiver in entries.tolist()]

    @cached_property
    def _nodes_by_name(self) -> dict[End, dict[str, Node]]:
        return {
            "sender": {node_name(node): node for node in self.senders},
            "receiver": {node_name(node): node for node in self.receivers},
        }

    def node(self, end: End, name: str) -> Node:
        """Returns the sender or the receiver of this name."""
        if name in self._nodes_by_name[end]:
            return self._nodes_by_name[end][name]
        examples = "input, a0.h0" if end == "sender" else "logits, a0.h0<q>, a0.h0<k>, a0.h0<v>"
        if self.has_mlps:
            examples += " or m0"
        shape = f"{self.n_layers} layers of {self.n_heads} heads"
        if self.n_kv_heads < self.n_heads:
            shape += f" ({self.n_kv_heads} for keys and values)"
        raise InputError(
            f"The model has no {end} {name!r}: use names such as {examples}, with {shape}, counted from 0."
        )

    def entry(self, sender: str, receiver: str) -> tuple[int, int]:
        """Returns a named edge's row and column in a mask."""
        edge = Edge(self.node("sender", sender), self.node("receiver", receiver))
        if not self.joins(*edge):
            raise InputError(
                f"{receiver} does not come after {sender}, so no edge joins them: choose a later receiver."
            )
        return self.senders[edge.sender], self.receivers[edge.receiver]

    @cached_property
    def _feeds(self) -> Bool[np.ndarray, "receiver sender"]:
        """Which senders each receiver is an input of. A key or value head serves all the query heads of its group."""
        feeds = np.zeros((len(self.receivers), len(self.senders)), dtype=bool)
        group_size = self.n_heads // self.n_kv_heads
        for receiver, index in self.receivers.items():
            if receiver.component == "mlp":
                feeds[index, self.senders[receiver]] = True
            elif receiver.number is not None:
                count = 1 if receiver.component == "q" else group_size
                first = self.senders[Node("head", receiver.layer, receiver.number * count)]
                feeds[index, first : first + count] = True
        return feeds

    def pruned(self, kept: EdgeMask) -> EdgeMask:
        """Drops the edges of nodes that no kept edge enters, or that none leaves, until no such node is left."""
        while True:
            sender_has_input = kept.any(0) @ self._feeds
            sender_has_input[self.senders[INPUT]] = True
            receiver_has_output = self._feeds @ kept.any(1)
            receiver_has_output[self.receivers[self.logits]] = True
            fewer = kept & sender_has_input[:, None] & receiver_has_output
            if (fewer == kept).all():
                return kept
            kept = fewer

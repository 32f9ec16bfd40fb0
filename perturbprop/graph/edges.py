"""The graph of a model's residual stream, under the names that EAP-IG and the MIB benchmark use.

Senders write to the stream: `input`, each head (`a9.h6`) and each MLP (`m8`). Receivers read it: each head's query,
key and value (`a9.h6<q>`), each MLP, and `logits`. An edge joins a sender to every later receiver.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from perturbprop.errors import InputError
from perturbprop.graph.sites import Node

INPUT = Node("embedding", 0)
Mask = Bool[np.ndarray, "sender receiver"]


class Edge(NamedTuple):
    """As a receiver, the logits are the last block's `residual`."""

    sender: Node
    receiver: Node


def name_of(node: Node) -> str:
    if node.unit is not None:
        return f"a{node.layer}.h{node.unit}" + ("" if node.component == "head" else f"<{node.component}>")
    return {"embedding": "input", "mlp": f"m{node.layer}", "residual": "logits"}[node.component]


@dataclass(frozen=True)
class Graph:
    """Senders and receivers, each in the order in which the model reaches them."""

    n_layers: int
    n_heads: int
    n_kv_heads: int  # under grouped-query attention, keys and values belong to these
    has_mlps: bool
    parallel: bool  # a block's MLP reads the block's input, and so none of its heads

    def heads(self, layer: int, component: str = "head") -> list[Node]:
        count = self.n_kv_heads if component in ("k", "v") else self.n_heads
        return [Node(component, layer, head) for head in range(count)]

    def _mlp(self, layer: int) -> list[Node]:
        return [Node("mlp", layer)] * self.has_mlps

    @property
    def logits(self) -> Node:
        return Node("residual", self.n_layers - 1)

    @cached_property
    def senders(self) -> dict[Node, int]:
        nodes = [INPUT, *(node for layer in range(self.n_layers) for node in self.heads(layer) + self._mlp(layer))]
        return {node: index for index, node in enumerate(nodes)}

    @cached_property
    def receivers(self) -> dict[Node, int]:
        nodes: list[Node] = []
        for layer in range(self.n_layers):
            nodes += [*self.heads(layer, "q"), *self.heads(layer, "k"), *self.heads(layer, "v"), *self._mlp(layer)]
        return {node: index for index, node in enumerate([*nodes, self.logits])}

    def reach(self, receiver: Node) -> int:
        """How many senders come before a receiver. It has an edge from each."""
        if receiver == self.logits:
            return len(self.senders)
        own_heads = self.n_heads if receiver.component == "mlp" and not self.parallel else 0
        return 1 + receiver.layer * (self.n_heads + self.has_mlps) + own_heads

    def joins(self, sender: Node, receiver: Node) -> bool:
        return self.senders[sender] < self.reach(receiver)

    @cached_property
    def mask(self) -> Mask:
        """Every edge. Tables of edges are in the order of its true entries."""
        return np.arange(len(self.senders))[:, None] < np.array(list(map(self.reach, self.receivers)))

    def edges(self, indices: Int[np.ndarray, " edge"]) -> list[Edge]:
        senders, receivers, places = list(self.senders), list(self.receivers), np.argwhere(self.mask)[indices]
        return [Edge(senders[sender], receivers[receiver]) for sender, receiver in places.tolist()]

    @cached_property
    def _named(self) -> dict[str, dict[str, Node]]:
        roles = {"sender": self.senders, "receiver": self.receivers}
        return {role: {name_of(node): node for node in nodes} for role, nodes in roles.items()}

    def node(self, role: str, name: str) -> Node:
        """The `sender` or `receiver` of this name."""
        if name not in self._named[role]:
            heads = {"sender": "input, a0.h0", "receiver": "logits, a0.h0<q>, a0.h0<k>, a0.h0<v>"}[role]
            grouped = f" ({self.n_kv_heads} for keys and values)" * (self.n_kv_heads < self.n_heads)
            raise InputError(
                f"The model has no {role} {name!r}: use names such as {heads}{' or m0' * self.has_mlps}, "
                f"with {self.n_layers} layers of {self.n_heads} heads{grouped}, counted from 0."
            )
        return self._named[role][name]

    def place(self, sender: str, receiver: str) -> tuple[int, int]:
        """A named edge's entry in a mask."""
        edge = Edge(self.node("sender", sender), self.node("receiver", receiver))
        if not self.joins(*edge):
            raise InputError(
                f"{receiver} does not come after {sender}, so no edge joins them: choose a later receiver."
            )
        return self.senders[edge.sender], self.receivers[edge.receiver]

    @cached_property
    def _feeds(self) -> Bool[np.ndarray, "receiver sender"]:
        """Which senders each receiver is an input of. A key or value head serves all the query heads of its group."""
        feeds, group = np.zeros(self.mask.T.shape, dtype=bool), self.n_heads // self.n_kv_heads
        for (component, layer, unit), index in list(self.receivers.items())[:-1]:
            if unit is None:
                feeds[index, self.senders[Node("mlp", layer)]] = True
            else:
                first, count = self.senders[Node("head", layer, 0)], 1 if component == "q" else group
                feeds[index, first + unit * count : first + (unit + 1) * count] = True
        return feeds

    def pruned(self, kept: Mask) -> Mask:
        """Without the edges of nodes that no kept edge enters, or that none leaves, until no such node is left."""
        while True:
            entered, left = kept.any(0) @ self._feeds, self._feeds @ kept.any(1)
            entered[0] = left[-1] = True  # the input and the logits
            if ((fewer := kept & entered[:, None] & left) == kept).all():
                return kept
            kept = fewer

"""Patching edges, on any engine: a receiver's input gains (a sender's output in the other run - in this one).

That is added before the receiver's norm. A head's query, say, is then q_proj(norm(stream + change)), for it alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.patching.stream import READ_AT, Stream
from perturbprop.engine.activations import Hooks, Run, chained, keeping
from perturbprop.engine.batch import Batch
from perturbprop.graph.edges import INPUT, Mask
from perturbprop.graph.sites import Node, hook_name, hook_names


class EdgePatch(NamedTuple):
    """Edges into one receiver from senders that are as in the unpatched run, so that the change is known."""

    stream: Stream
    receiver: Node
    positions: Int[np.ndarray, " chosen"]
    change: Float[Tensor, "chosen d_model"]

    @property
    def first(self) -> int:
        return int(self.positions[0])

    @property
    def stage(self) -> int:
        return 2 * self.receiver.layer + (self.receiver.component == "residual")

    @staticmethod
    def hooks(placed: Sequence[tuple[int, EdgePatch]], batch: Batch) -> Hooks:
        by_site, seen = defaultdict(list), dict[str, Tensor]()
        for row, patch in placed:
            by_site[patch.receiver[:2]].append((row, patch))
        changed = {
            hook_name(READ_AT.get(kind, "resid_post"), layer): partial(_received, own, batch, seen)
            for (kind, layer), own in by_site.items()
        }
        watched = hook_names(["resid_pre", "attn_out"], {layer for kind, layer in by_site if kind in READ_AT})
        return chained(keeping(watched, seen), changed)


def _received(placed: Sequence[tuple[int, EdgePatch]], batch: Batch, seen: dict[str, Tensor], values: Tensor) -> Tensor:
    rows, patches = zip(*placed, strict=True)
    stream, (kind, layer, _) = patches[0].stream, patches[0].receiver
    counts = [len(patch.positions) for patch in patches]
    starts = np.repeat([batch.rows[row].start for row in rows], counts)
    where = tuple(
        map(torch.from_numpy, (np.repeat(rows, counts), np.concatenate([p.positions for p in patches]) - starts))
    )
    change = torch.cat([patch.change for patch in patches])
    if kind in READ_AT:
        norm, before = stream.norm(kind, layer), stream.input_of(kind, layer, seen)[where]
        change = norm(before + change) - norm(before)
    if kind in ("q", "k", "v"):
        heads = torch.from_numpy(np.repeat([patch.receiver.unit for patch in patches], counts))
        change = einsum(change, stream.reads(kind, layer), "t m, h d m -> t h d")[torch.arange(len(heads)), heads]
        where = (*where, heads)
    values = values.clone()
    values[where] += change
    return values


class Rewiring(NamedTuple):
    """Any set of edges. Their senders may have been changed by other edges, so each change is found in the pass."""

    stream: Stream
    edges: Mask
    positions: Int[np.ndarray, " chosen"]
    other: Run
    places: Int[np.ndarray, " chosen"]  # the positions' counterparts in the other run

    @property
    def first(self) -> int:
        return int(self.positions[0])

    @property
    def stage(self) -> int:
        return 0

    @staticmethod
    def hooks(placed: Sequence[tuple[int, Rewiring]], batch: Batch) -> Hooks:
        return _RewiredPass([patch for _, patch in placed], batch).hooks()


class _RewiredPass:
    """A batch with one `Rewiring` in every row."""

    def __init__(self, patches: Sequence[Rewiring], batch: Batch) -> None:
        assert len(patches) == len(batch.rows)
        self.patches, self.batch, self.stream, self.graph = patches, batch, patches[0].stream, patches[0].stream.graph
        engine, (rows, width) = self.stream.engine, batch.tokens.shape
        self.weights = torch.from_numpy(np.stack([patch.edges.T for patch in patches])).to(engine.device, engine.dtype)
        self.changes = self.weights.new_empty(rows, len(self.graph.senders), width, engine.d_model)
        self.seen: dict[str, Tensor] = {}

    def hooks(self) -> Hooks:
        layers, graph = range(self.graph.n_layers), self.graph
        sending: dict[str, Any] = {INPUT.hook: partial(self._send, INPUT)}
        receiving: dict[str, Any] = {hook_name("resid_post", layers[-1]): self._receive_logits}
        for layer in layers:
            sending[hook_name("attn_out", layer)] = partial(self._send_heads, layer)
            if graph.has_mlps:
                sending[hook_name("mlp_out", layer)] = partial(self._send, Node("mlp", layer))
            receiving |= {hook_name(READ_AT[k], layer): partial(self._receive, k, layer) for k in self.stream.kinds}
        return chained(keeping(hook_names(["resid_pre", "z", "attn_out"], layers), self.seen), sending, receiving)

    def _other(self, name: str, own: Tensor) -> Tensor:
        """An activation with the other run's values at the patched positions."""
        values = own.clone()
        for index, (row, patch) in enumerate(zip(self.batch.rows, self.patches, strict=True)):
            values[index, patch.positions - row.start] = patch.other.activations[name][patch.places]
        return values

    def _send(self, sender: Node, own: Tensor) -> Tensor:
        self.changes[:, self.graph.senders[sender]] = self._other(sender.hook, own) - own
        return own

    def _send_heads(self, layer: int, added: Tensor) -> Tensor:
        z, outputs = hook_name("z", layer), partial(self.stream.head_outputs, layer)
        if self.stream.scaled:
            other = {name: self._other(name, self.seen[name]) for name in (z, hook_name("attn_out", layer))}
            change = outputs(other) - outputs(self.seen)
        else:
            change = outputs({z: self._other(z, self.seen[z]) - self.seen[z]})
        first = self.graph.senders[Node("head", layer, 0)]
        self.changes[:, first : first + self.graph.n_heads] = change.transpose(1, 2)
        return added

    def _arriving(self, first: Node, count: int) -> Float[Tensor, "batch receiver pos d_model"]:
        """What `count` receivers, from `first` on, gain."""
        start, reach = self.graph.receivers[first], self.graph.reach(first)
        summed = self.weights[:, start : start + count, :reach] @ self.changes[:, :reach].flatten(2)
        return summed.unflatten(2, self.changes.shape[2:])

    def _receive(self, kind: str, layer: int, values: Tensor) -> Tensor:
        norm, before = self.stream.norm(kind, layer), self.stream.input_of(kind, layer, self.seen)
        if kind == "mlp":
            return norm(before + self._arriving(Node("mlp", layer), 1)[:, 0])
        heads = self.graph.heads(layer, kind)
        change = norm(self._arriving(heads[0], len(heads)).add_(before[:, None])) - norm(before)[:, None]
        return values + einsum(change, self.stream.reads(kind, layer), "b h p m, h d m -> b p h d")

    def _receive_logits(self, values: Tensor) -> Tensor:
        return values + self._arriving(self.graph.logits, 1)[:, 0]

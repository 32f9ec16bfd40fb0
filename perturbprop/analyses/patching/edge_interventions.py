"""Patches edges, on any engine: a receiver's input gains (a sender's output in the other run - in this one).

That is added before the receiver's norm. A head's query, say, is then q_proj(norm(stream + change)), for it alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.analyses.patching.residual_stream import RECEIVED_AT, Activations, ResidualStream
from perturbprop.engine.activations import Hook, Hooks, Run, chained, keeping
from perturbprop.engine.batch import Batch
from perturbprop.engine.transfers import as_index, upload, upload_together
from perturbprop.graph.edges import INPUT, EdgeMask
from perturbprop.graph.sites import Node, hook_name, hook_names, stage_after_attention, stage_at_input


class EdgePatch(NamedTuple):
    """An `Intervention` on edges into one receiver, whose senders no patch reaches, so that their change is known."""

    stream: ResidualStream
    receiver: Node
    positions: Int[np.ndarray, " chosen"]
    change: Float[Tensor, "chosen d_model"]

    @property
    def first(self) -> int:
        return int(self.positions[0])

    @property
    def stage(self) -> int:
        # Any receiver but the logits needs to see its block's input, from which its own is worked out.
        if self.receiver.component == "residual":
            return stage_after_attention(self.receiver.layer)
        return stage_at_input(self.receiver.layer)

    @staticmethod
    def hooks(placed: Sequence[tuple[int, EdgePatch]], batch: Batch) -> Hooks:
        by_site = defaultdict(list)
        for row, patch in placed:
            by_site[patch.receiver.component, patch.receiver.layer].append((row, patch))
        uploaded = upload_together([_indices(same_site, batch) for same_site in by_site.values()], batch.tokens.device)

        watched: dict[str, Tensor] = {}
        watched_layers = {layer for kind, layer in by_site if kind in RECEIVED_AT}
        receiving = {}
        for ((kind, layer), same_site), indices in zip(by_site.items(), uploaded, strict=True):
            patches = [patch for _, patch in same_site]
            name = hook_name(RECEIVED_AT.get(kind, "resid_post"), layer)
            receiving[name] = partial(_with_changes, patches, indices, watched)
        return chained(keeping(hook_names(["resid_pre", "attn_out"], watched_layers), watched), receiving)


class _Indices[Array](NamedTuple):
    """Each of these has one entry for every position of some patches."""

    rows: Array
    columns: Array
    heads: Array


def _indices(placed: Sequence[tuple[int, EdgePatch]], batch: Batch) -> _Indices[np.ndarray]:
    rows, columns = batch.places([(row, patch.positions) for row, patch in placed])
    heads = np.concatenate([np.full(len(patch.positions), patch.receiver.number or 0) for _, patch in placed])
    return _Indices(rows, columns, heads)


def _with_changes(
    patches: Sequence[EdgePatch], indices: _Indices[Tensor], watched: Activations, values: Tensor
) -> Tensor:
    """Returns a copy of what one site's receivers make of the stream, with their edges' changes in it."""
    stream = patches[0].stream
    kind, layer, _ = patches[0].receiver
    index = [indices.rows, indices.columns]
    change = torch.cat([patch.change for patch in patches])

    if kind in RECEIVED_AT:
        norm = stream.norm(kind, layer)
        residual = stream.input_of(kind, layer, watched)[*index]
        change = norm(residual + change) - norm(residual)
    if kind in ("q", "k", "v"):
        weights = stream.input_weights(kind, layer)
        in_every_head = einsum(change, weights, "entry d_model, head d_head d_model -> entry head d_head")
        change = in_every_head[torch.arange(len(change), device=change.device), indices.heads]
        index.append(indices.heads)
    values = values.clone()
    values[*index] += change
    return values


class Rewiring(NamedTuple):
    """An `Intervention` on any set of edges. One edge may change another's sender, so each change is found in the pass.

    Attributes:
        stream: The model's wiring.
        edges: The edges that carry the other run's values.
        positions: Where they do.
        other: The other run.
        other_positions: The positions' counterparts in it.
    """

    stream: ResidualStream
    edges: EdgeMask
    positions: Int[np.ndarray, " chosen"]
    other: Run
    other_positions: Int[np.ndarray, " chosen"]

    @property
    def first(self) -> int:
        return int(self.positions[0])

    @property
    def stage(self) -> int:
        return stage_at_input(0)

    @staticmethod
    def hooks(placed: Sequence[tuple[int, Rewiring]], batch: Batch) -> Hooks:
        return _RewiredPass([patch for _, patch in placed], batch).hooks()


class _Source(NamedTuple):
    """Where some rows of a batch find the other run's values."""

    rows: slice
    columns: slice | Int[Tensor, " chosen"]
    other: Run
    other_positions: slice | Int[Tensor, " chosen"]


class _RewiredPass:
    """A batch with one `Rewiring` in every row.

    As the pass reaches each sender, it notes how that sender's output would change in the other run. Each receiver
    then gains the sum of the changes of those senders whose edges into it are patched.
    """

    def __init__(self, patches: Sequence[Rewiring], batch: Batch) -> None:
        assert len(patches) == len(batch.rows)
        self.stream = patches[0].stream
        self.graph = self.stream.graph
        self.watched: dict[str, Tensor] = {}

        engine = self.stream.engine
        n_rows, n_positions = batch.tokens.shape
        masks = np.stack([patch.edges.T for patch in patches])
        self.is_patched: Bool[Tensor, "batch receiver sender"] = upload(masks, engine.device)
        shape = (n_rows, len(self.graph.senders), n_positions, engine.d_model)
        self.changes = torch.empty(shape, dtype=engine.dtype, device=engine.device)

        # The rows of one pair are neighbours, and take the same values from the other run.
        self.sources: list[_Source] = []
        first = 0
        for _, alike in groupby(patches, lambda patch: (patch.other, patch.positions.tobytes())):
            rows = slice(first, first + len(list(alike)))
            patch = patches[first]
            columns = as_index(patch.positions - batch.rows[first].start, engine.device)
            self.sources.append(_Source(rows, columns, patch.other, as_index(patch.other_positions, engine.device)))
            first = rows.stop

    def hooks(self) -> Hooks:
        layers = range(self.graph.n_layers)
        sending: dict[str, Hook] = {INPUT.hook: partial(self._send, INPUT)}
        receiving: dict[str, Hook] = {self.graph.logits.hook: self._receive_logits}
        for layer in layers:
            sending[hook_name("attn_out", layer)] = partial(self._send_heads, layer)
            if self.graph.has_mlps:
                sending[hook_name("mlp_out", layer)] = partial(self._send, Node("mlp", layer))
            for kind in self.stream.receiver_kinds:
                receiving[hook_name(RECEIVED_AT[kind], layer)] = partial(self._receive, kind, layer)
        watching = keeping(hook_names(["resid_pre", "z", "attn_out"], layers), self.watched)
        return chained(watching, sending, receiving)

    def _in_other_run(self, name: str, own: Tensor) -> Tensor:
        """Returns a copy of an activation, with the other run's values at the patched positions."""
        values = own.clone()
        for rows, columns, other, other_positions in self.sources:
            values[rows, columns] = other.activations[name][other_positions]
        return values

    def _send(self, sender: Node, output: Tensor) -> Tensor:
        self.changes[:, self.graph.senders[sender]] = self._in_other_run(sender.hook, output) - output
        return output

    def _send_heads(self, layer: int, attention_output: Tensor) -> Tensor:
        z = hook_name("z", layer)
        if self.stream.rescales_attention:
            other = {name: self._in_other_run(name, self.watched[name]) for name in (z, hook_name("attn_out", layer))}
            change = self.stream.head_outputs(layer, other) - self.stream.head_outputs(layer, self.watched)
        else:  # the outputs are linear in z, so one product will do
            change = self.stream.head_outputs(layer, {z: self._in_other_run(z, self.watched[z]) - self.watched[z]})
        first = self.graph.senders[Node("head", layer, 0)]
        self.changes[:, first : first + self.graph.n_heads] = change.transpose(1, 2)
        return attention_output

    def _gains(self, receivers: Sequence[Node]) -> Float[Tensor, "batch receiver pos d_model"]:
        """Returns what the inputs of some neighbouring receivers gain."""
        first = self.graph.receivers[receivers[0]]
        n_senders = self.graph.n_senders_before(receivers[0])
        is_patched = self.is_patched[:, first : first + len(receivers), :n_senders]
        gains = is_patched.to(self.changes.dtype) @ self.changes[:, :n_senders].flatten(2)
        return gains.unflatten(2, self.changes.shape[2:])

    def _receive(self, kind: str, layer: int, values: Tensor) -> Tensor:
        norm = self.stream.norm(kind, layer)
        residual = self.stream.input_of(kind, layer, self.watched)
        if kind == "mlp":
            return norm(residual + self._gains([Node("mlp", layer)])[:, 0])
        residual_by_head = self._gains(self.graph.heads(layer, kind)).add_(residual[:, None])
        change = norm(residual_by_head) - norm(residual)[:, None]
        weights = self.stream.input_weights(kind, layer)
        return values + einsum(change, weights, "batch head pos d_model, head d_head d_model -> batch pos head d_head")

    def _receive_logits(self, residual: Tensor) -> Tensor:
        return residual + self._gains([self.graph.logits])[:, 0]

"""Measuring edges on a few trials: exactly, or all at once from gradients."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.patching.estimates import traced
from perturbprop.analyses.patching.exact import Exact, Target, Values
from perturbprop.analyses.patching.interventions import EdgePatch, Rewiring
from perturbprop.analyses.patching.stream import READ_AT, Stream
from perturbprop.analyses.patching.sweep import Work
from perturbprop.analyses.patching.trial import Rows, Trial
from perturbprop.engine.base import Trace
from perturbprop.engine.batch import Intervention
from perturbprop.graph.edges import Graph, Mask
from perturbprop.graph.sites import Node, hook_name


def sender_changes(stream: Stream, trial: Trial, rows: Rows) -> Float[Tensor, "sender row d_model"]:
    """Each sender's output in the other run, less that in the run that is patched."""
    into = trial.spec.into
    other, own = (
        {name: trial.runs[side].activations[name][rows[:, side]] for name in stream.sender_names}
        for side in (1 - into, into)
    )
    if stream.scaled:
        return (stream.sender_outputs(other) - stream.sender_outputs(own)).transpose(0, 1).contiguous()
    return stream.sender_outputs({name: other[name] - own[name] for name in own}).transpose(0, 1).contiguous()


class EdgePatches:
    """Makes the interventions of a target: some edges, or one mask of edges."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.changes: WeakKeyDictionary[Trial, dict[int, Tensor]] = WeakKeyDictionary()

    def __call__(self, trial: Trial, target: Target, rows: Rows) -> list[Intervention]:
        graph, into = self.stream.graph, trial.spec.into
        if rewires(graph, target):
            mask = as_mask(self.stream, target)
            return [Rewiring(self.stream, mask, rows[:, into], trial.runs[1 - into], rows[:, 1 - into])]
        known, gained = self.changes.setdefault(trial, {}), dict[Node, Tensor]()
        if id(rows) not in known:
            known[id(rows)] = sender_changes(self.stream, trial, rows)
        for sender, receiver in target:
            change = known[id(rows)][graph.senders[sender]]
            gained[receiver] = gained[receiver] + change if receiver in gained else change
        return [EdgePatch(self.stream, receiver, rows[:, into], change) for receiver, change in gained.items()]


def rewires(graph: Graph, target: Target) -> bool:
    """Whether patching some of these edges may change the senders of others."""
    if isinstance(target[0], np.ndarray):
        return True
    return max(graph.senders[edge.sender] for edge in target) >= min(graph.reach(edge.receiver) for edge in target)


def as_mask(stream: Stream, target: Target) -> Mask:
    if isinstance(target[0], np.ndarray):
        return target[0]
    graph, mask = stream.graph, np.zeros_like(stream.graph.mask)
    mask[[graph.senders[edge.sender] for edge in target], [graph.receivers[edge.receiver] for edge in target]] = True
    return mask


def exact_work(stream: Stream, targets: Sequence[Target], description: str, **options: object) -> Work:
    """`options` are those of `Exact`."""
    rewired = any(rewires(stream.graph, target) for target in targets if target)
    # A rewired pass holds every sender's change, and reads them again at every layer.
    most = min(stream.engine.fitting(2 * stream.floats), stream.engine.batch_positions // 4) if rewired else None
    exact = Exact(stream.engine, targets, patches=EdgePatches(stream), positions=most, **options)  # type: ignore[arg-type]
    return Work(description, exact, stream.sender_names, len(targets), floats=0 if rewired else stream.floats)


class EdgeEstimates:
    """Every edge's patch to first order: (the sender's change) . (the gradient at the receiver's input).

    With `targets`, each gets the sum over its own edges. Without, every edge is a target.
    """

    def __init__(self, stream: Stream, steps: int | None, targets: Sequence[Target] | None = None) -> None:
        self.stream, self.graph, self.steps = stream, stream.graph, steps
        self.masks = None if targets is None else [np.nonzero(as_mask(stream, target)) for target in targets]
        self.size = int(self.graph.mask.sum()) if targets is None else len(targets)

    def work(self) -> Work:
        name = "integrated" if self.steps else "attribution"
        return Work(name, self, self.stream.sender_names, 0, results=self.size)

    def __call__(self, trials: Sequence[Trial]) -> list[Values]:
        found = {t: np.tile(t.baselines[t.spec.into], (self.size, len(t.places), 1)) for t in trials}
        for trial, traces in traced(self.stream.engine, trials, self.stream.receiver_names, self.steps):
            for place, rows in enumerate(trial.places.values()):
                if len(rows):
                    scores = self._scores(trial, traces, rows).cpu().numpy()
                    summed = (
                        scores[self.graph.mask] if self.masks is None else [scores[own].sum(0) for own in self.masks]
                    )
                    found[trial][:, place, trial.columns] += summed
        return list(found.values())

    def _scores(self, trial: Trial, traces: Sequence[Trace], rows: Rows) -> Float[Tensor, "sender receiver score"]:
        graph, changes = self.graph, sender_changes(self.stream, trial, rows).flatten(1).float()
        count, positions = len(trial.columns), torch.from_numpy(rows[:, trial.spec.into] - traces[0].start)
        scores = changes.new_zeros(len(graph.senders), len(graph.receivers), count)

        def gradient(name: str) -> Float[Tensor, "step score pos *width"]:
            return torch.stack([trace.gradients[name][:count, positions] for trace in traces])

        def fill(first: Node, gradients: Float[Tensor, "receiver score pos d_model"]) -> None:
            start, reach = graph.receivers[first], graph.reach(first)
            found = changes[:reach] @ gradients.flatten(2).flatten(0, 1).float().T
            scores[:reach, start : start + len(gradients)] = found.view(reach, len(gradients), count)

        for layer in range(graph.n_layers):
            names = hook_name("resid_pre", layer), hook_name("attn_out", layer)
            seen = {name: torch.stack([trace.activations[name][positions] for trace in traces]) for name in names}
            heads = [
                einsum(
                    gradient(hook_name(kind, layer)), self.stream.reads(kind, layer), "t s p h d, h d m -> h t s p m"
                )
                for kind in "qkv"
            ]
            fill(Node("q", layer, 0), self._before_norm("q", layer, seen, torch.cat(heads)))
            if graph.has_mlps:
                after = gradient(hook_name(READ_AT["mlp"], layer))[None]
                fill(Node("mlp", layer), self._before_norm("mlp", layer, seen, after))
        fill(graph.logits, gradient(graph.logits.hook).mean(0)[None])
        return scores

    def _before_norm(
        self, kind: str, layer: int, seen: dict[str, Tensor], after: Float[Tensor, "receiver step score pos d_model"]
    ) -> Float[Tensor, "receiver score pos d_model"]:
        """The gradients at each receiver's own input, from those after its norm, averaged over the steps."""
        with torch.enable_grad():
            inputs = self.stream.input_of(kind, layer, seen)[:, None].expand_as(after).requires_grad_()
            return torch.autograd.grad(self.stream.norm(kind, layer)(inputs), inputs, after)[0].mean(1)

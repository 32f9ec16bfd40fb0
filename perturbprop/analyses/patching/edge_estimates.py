"""Edge attribution patching: estimates every edge at once, as (the sender's change) · (the receiver's gradient)."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.patching.edge_patches import as_mask, sender_changes
from perturbprop.analyses.patching.estimates import HELD_PASSES_SHARE, backward_passes
from perturbprop.analyses.patching.exact import CellValues, Target
from perturbprop.analyses.patching.residual_stream import RECEIVED_AT, Activations, ResidualStream
from perturbprop.analyses.patching.sweep import Procedure
from perturbprop.analyses.patching.trial import PositionPairs, Trial
from perturbprop.engine.base import BackwardPass
from perturbprop.engine.transfers import as_index
from perturbprop.graph.sites import Node, hook_name

type _ByStep = Float[Tensor, "receiver step metric pos d_model"]
type _InputGradients = Float[Tensor, "receiver metric pos d_model"]

_THROUGH_WEIGHTS = "step metric pos head d_head, head d_head d_model -> head step metric pos d_model"

# Taking gradients through a norm makes about this many tensors of their size.
_TENSORS_PER_NORM = 8


class EdgeEstimates:
    """Estimates edges' patches to first order.

    Args:
        stream: The model's wiring.
        steps: How many gradients to average, or None for the run's own.
        targets: Sets of edges, each of which gets the sum over its own. Without any, every edge is a target.
    """

    def __init__(self, stream: ResidualStream, steps: int | None, targets: Sequence[Target] | None = None) -> None:
        self.stream = stream
        self.graph = stream.graph
        self.steps = steps
        self.n_targets = self.graph.n_edges if targets is None else len(targets)
        self.entries = None if targets is None else [np.nonzero(as_mask(self.graph, target)) for target in targets]

    def procedure(self) -> Procedure:
        description = "integrated" if self.steps else "attribution"
        names = self.stream.sender_names
        return Procedure(description, self, names, values_per_place=self.n_targets, held_share=HELD_PASSES_SHARE)

    def __call__(self, trials: Sequence[Trial]) -> list[CellValues]:
        values = {trial: trial.unpatched_values(self.n_targets) for trial in trials}
        for trial, passes in backward_passes(self.stream.engine, trials, self.stream.receiver_names, self.steps):
            for place_index, positions in enumerate(trial.places.values()):
                if not len(positions):
                    continue
                by_edge = self._changes(trial, passes, positions).cpu().numpy()
                by_edge *= len(passes) / (self.steps or 1)
                if self.entries is None:
                    by_target = by_edge[self.graph.all_edges]
                else:
                    by_target = np.stack([by_edge[entries].sum(0) for entries in self.entries])
                values[trial][:, place_index, trial.scored_columns] += by_target
        return list(values.values())

    def _changes(
        self, trial: Trial, passes: Sequence[BackwardPass], positions: PositionPairs
    ) -> Float[Tensor, "sender receiver metric"]:
        """Returns every edge's estimate, averaged over these passes. It is summed over a few positions at a time."""
        graph = self.graph
        engine = self.stream.engine
        n_metrics = len(trial.scored)
        changes = torch.zeros(len(graph.senders), len(graph.receivers), n_metrics, device=engine.device)
        of_one_layer = _TENSORS_PER_NORM * 3 * graph.n_heads * len(passes) * n_metrics * engine.d_model
        at_once = engine.fitting(self.stream.floats_per_position + of_one_layer, HELD_PASSES_SHARE)
        for start in range(0, len(positions), at_once):
            self._add_changes(changes, trial, passes, positions[start : start + at_once])
        return changes

    def _add_changes(
        self,
        changes: Float[Tensor, "sender receiver metric"],
        trial: Trial,
        passes: Sequence[BackwardPass],
        positions: PositionPairs,
    ) -> None:
        graph = self.graph
        n_metrics = len(trial.scored)
        columns = as_index(positions[:, trial.side] - passes[0].start, changes.device)
        sent = sender_changes(self.stream, trial, positions).flatten(1).float()

        def gradient_at(hook: str) -> Float[Tensor, "step metric pos *width"]:
            return torch.stack([backward.gradients[hook][:n_metrics, columns] for backward in passes])

        def fill(first_receiver: Node, gradients: _InputGradients) -> None:
            # One product gives the edges from all earlier senders into some neighbouring receivers.
            first = graph.receivers[first_receiver]
            n_senders = graph.n_senders_before(first_receiver)
            products = sent[:n_senders] @ gradients.flatten(2).flatten(0, 1).float().T
            changes[:n_senders, first : first + len(gradients)] += products.view(n_senders, len(gradients), n_metrics)

        for layer in range(graph.n_layers):
            residuals = {
                hook: torch.stack([backward.activations[hook][columns] for backward in passes])
                for hook in (hook_name("resid_pre", layer), hook_name("attn_out", layer))
            }
            # Queries, keys and values all read the same norm, and are neighbours in that order.
            of_heads = [
                einsum(gradient_at(hook_name(kind, layer)), self.stream.input_weights(kind, layer), _THROUGH_WEIGHTS)
                for kind in ("q", "k", "v")
            ]
            fill(Node("q", layer, 0), self._through_norm("q", layer, residuals, torch.cat(of_heads)))
            if graph.has_mlps:
                of_mlp = gradient_at(hook_name(RECEIVED_AT["mlp"], layer))[None]
                fill(Node("mlp", layer), self._through_norm("mlp", layer, residuals, of_mlp))
        fill(graph.logits, gradient_at(graph.logits.hook).mean(0)[None])

    def _through_norm(self, kind: str, layer: int, residuals: Activations, after_norm: _ByStep) -> _InputGradients:
        """Returns the gradient at each receiver's own input, from that after its norm, averaged over the steps."""
        with torch.enable_grad():
            inputs = self.stream.input_of(kind, layer, residuals)[:, None].expand_as(after_norm).requires_grad_()
            (before_norm,) = torch.autograd.grad(self.stream.norm(kind, layer)(inputs), inputs, after_norm)
        return before_norm.mean(1)

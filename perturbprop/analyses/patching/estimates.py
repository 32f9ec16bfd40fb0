"""Attribution patching: estimates every patch at once, as (other value - own value) · gradient."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.patching.exact import CellValues, Target
from perturbprop.analyses.patching.trial import Trial
from perturbprop.engine.activations import Run, spans_keys
from perturbprop.engine.architecture import node_counts
from perturbprop.engine.base import BackwardPass, Engine
from perturbprop.engine.batch import Row
from perturbprop.engine.patches import Patch, by_position
from perturbprop.engine.transfers import as_index, constant, download, select
from perturbprop.graph.edges import INPUT
from perturbprop.graph.sites import Site
from perturbprop.inputs.pairs.pair import Side

# The finished passes of a trial may take this share of the memory budget, and so may the work that is done on them.
HELD_PASSES_SHARE = 0.2


def backward_passes(
    engine: Engine, trials: Sequence[Trial], names: Sequence[str], steps: int | None
) -> Iterator[tuple[Trial, list[BackwardPass]]]:
    """Yields the gradients, in the run that is patched, of each trial that has something to patch.

    With `steps` there are so many passes, whose gradients are to be averaged (Hanna et al. 2024). Their input
    embeddings lie 0, 1, ..., steps - 1 parts in `steps` of the way from the other side's to the run's own. If memory is
    short, a trial comes several times, each time with some of its passes.
    """
    rows = []
    scorings = []
    trial_of_row = []
    for trial in trials:
        if len(trial.patched_positions) and trial.scored:
            # If the perturbed side has not been run, this is its run, and it resumes the clean one.
            base = trial.runs.get(trial.side, trial.runs[Side.CLEAN])
            own_rows = _rows(trial, base, names, steps)
            rows += own_rows
            scorings += [trial.scoring(trial.side, base)] * len(own_rows)
            trial_of_row += [trial] * len(own_rows)

    n_left = Counter(trial_of_row)
    held: dict[Trial, list[BackwardPass]] = defaultdict(list)
    for index, backward in engine.backward_passes(rows, scorings, names):
        trial = trial_of_row[index]
        held[trial].append(backward)
        n_left[trial] -= 1
        pass_floats = sum(values.numel() for values in [*backward.activations.values(), *backward.gradients.values()])
        if n_left[trial] == 0 or len(held[trial]) >= engine.fitting(pass_floats, HELD_PASSES_SHARE):
            yield trial, held.pop(trial)


def _rows(trial: Trial, base: Run, names: Sequence[str], steps: int | None) -> list[Row]:
    tokens = trial.pair.tokens[trial.side]
    # Integration changes every embedding that differs, and not only those at the patched positions.
    changed = trial.patched_positions if steps is None else trial.differing
    start = 0 if any(map(spans_keys, names)) else int(changed[0, trial.side])
    if trial.side not in trial.runs:
        start = min(start, trial.pair.shared_prefix)
    if steps is None:
        return [Row(tokens, base, start)]
    return [Row(tokens, base, start, stage=0, patches=[_interpolation(trial, step / steps)]) for step in range(steps)]


def _interpolation(trial: Trial, share: float) -> Patch:
    """Returns the patch that sets the embeddings this share of the way from the other side's to the run's own."""

    def embeddings(side: Side) -> Float[Tensor, "pos d_model"]:
        return select(trial.runs[side].activations[INPUT.hook], trial.differing[:, side])

    between = embeddings(trial.side.other).lerp(embeddings(trial.side), share)
    return Patch(INPUT, trial.differing[:, trial.side], between, np.arange(len(between)))


class NodeEstimates:
    """Estimates each target's patch at each place, to first order, from one backward pass for each metric.

    Every node of the targets' sites is estimated, and a target's estimate is the sum over its own nodes.
    """

    def __init__(self, engine: Engine, targets: Sequence[Target], steps: int | None) -> None:
        self.engine = engine
        self.steps = steps
        self.n_targets = len(targets)
        self.sites: dict[str, Site] = {node.hook: node.site for target in targets for node in target}

        # The estimates of all those nodes lie side by side, and each hook's begin at its offset.
        counts = node_counts(engine.bridge)
        offsets = {}
        n_nodes = 0
        for hook, site in self.sites.items():
            offsets[hook] = n_nodes
            n_nodes += counts[site.divided_into] if site.divided_into else 1
        self.target_indices = np.array([index for index, target in enumerate(targets) for _ in target])
        self.node_indices = np.array([offsets[node.hook] + (node.number or 0) for target in targets for node in target])

    def __call__(self, trials: Sequence[Trial]) -> list[CellValues]:
        changes: dict[Trial, Tensor] = {}
        baselines = {}
        for trial, passes in backward_passes(self.engine, trials, list(self.sites), self.steps):
            share_of_steps = len(passes) / (self.steps or 1)
            changes[trial] = changes.get(trial, 0) + share_of_steps * self._changes(trial, passes)
            if trial.side not in trial.runs:  # this pass was that side's unpatched run
                baselines[trial] = passes[0].scores[: len(trial.scored)]
        changes, baselines = download((changes, baselines))
        for trial, scores in baselines.items():
            trial.baselines[trial.side, trial.scored_columns] = scores

        all_values = []
        for trial in trials:
            values = trial.unpatched_values(self.n_targets)
            if trial in changes:
                by_target = np.zeros((self.n_targets, len(trial.places), len(trial.scored)))
                np.add.at(by_target, self.target_indices, changes[trial].numpy()[self.node_indices])
                values[..., trial.scored_columns] += by_target
            all_values.append(values)
        return all_values

    def _changes(self, trial: Trial, passes: Sequence[BackwardPass]) -> Float[Tensor, "node place metric"]:
        by_node = torch.cat([self._changes_at_site(trial, passes, hook) for hook in self.sites], dim=-1)
        patched = trial.patched_positions[:, trial.side]
        membership = np.stack([np.isin(patched, positions[:, trial.side]) for positions in trial.places.values()])
        is_at_place = constant(membership, by_node.device).float()
        return einsum(by_node, is_at_place, "metric pos node, place pos -> node place metric")

    def _changes_at_site(
        self, trial: Trial, passes: Sequence[BackwardPass], hook: str
    ) -> Float[Tensor, "metric pos node"]:
        site = self.sites[hook]
        positions = trial.patched_positions[:, trial.side]
        columns = as_index(positions - passes[0].start, self.engine.device)
        if self.steps is None:
            own = by_position(site, passes[0].activations[hook])[columns]
            gradient = passes[0].gradients[hook]
        else:
            own = select(by_position(site, trial.runs[trial.side].activations[hook]), positions)
            gradient = torch.stack([backward.gradients[hook] for backward in passes]).mean(0)
        source, source_positions = trial.source(hook, trial.patched_positions)
        difference = select(by_position(site, source), source_positions).float() - own
        product = by_position(site, gradient)[: len(trial.scored), columns] * difference
        n_metrics, n_positions = product.shape[:2]
        n_nodes = product.shape[2] if site.divided_into else 1
        return product.reshape(n_metrics, n_positions, n_nodes, -1).sum(-1)

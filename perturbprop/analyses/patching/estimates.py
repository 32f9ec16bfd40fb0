"""Estimating every patch at once, as (other value - own value) . gradient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.patching.exact import Target, Values
from perturbprop.analyses.patching.trial import Trial
from perturbprop.engine.activations import spans_keys
from perturbprop.engine.base import Engine, Trace
from perturbprop.engine.batch import Row
from perturbprop.engine.patches import Patch, by_position
from perturbprop.graph.edges import INPUT


def traced(
    engine: Engine, trials: Sequence[Trial], names: Sequence[str], steps: int | None
) -> Iterator[tuple[Trial, list[Trace]]]:
    """The gradients of each trial that has something to patch, in the run that is patched.

    With `steps` there are so many traces, to be averaged (Hanna et al. 2024). Their input embeddings lie 0, 1, ...,
    steps - 1 parts in `steps` of the way from the other side's to the run's own.
    """
    rows, owners, scorings = [], [], []
    for trial in trials:
        if not len(trial.active) or not trial.scored:
            continue
        into, tokens = trial.spec.into, trial.pair.tokens[trial.spec.into]
        first = 0 if any(map(spans_keys, names)) else int((trial.active if steps is None else trial.aligned)[0, into])
        # If the perturbed side has not been run, this is its run, and it resumes the clean one.
        base = trial.runs.get(into, trial.runs[0])
        start = first if into in trial.runs else min(first, trial.pair.shared)
        own = [Row(tokens, base, start)]
        if steps is not None:
            own = [Row(tokens, base, start, 0, [_between(trial, step / steps)]) for step in range(steps)]
        rows += own
        owners += [trial] * len(own)
        scorings += [trial.scoring(into, base)] * len(own)
    found: dict[Trial, list[Trace]] = defaultdict(list)
    for index, trace in engine.traces(rows, scorings, names):
        found[trial := owners[index]].append(trace)
        if len(found[trial]) == (steps or 1):
            yield trial, found.pop(trial)


def _between(trial: Trial, share: float) -> Patch:
    """The embeddings that lie this share of the way from the other side's to the run's own."""
    rows, into = trial.aligned, trial.spec.into
    other, own = (trial.runs[side].activations[INPUT.hook][rows[:, side]] for side in (1 - into, into))
    return Patch(INPUT, rows[:, into], other.lerp(own, share), np.arange(len(rows)))


class Estimates:
    """Each target's patch at each place, to first order, from one backward pass a metric."""

    def __init__(self, engine: Engine, targets: Sequence[Target], counts: dict[str, int], steps: int | None) -> None:
        self.engine, self.steps, self.size = engine, steps, len(targets)
        self.sites = {node.hook: node.site for target in targets for node in target}
        # The estimates of all nodes of these sites lie side by side, and a target's is the sum over its own nodes.
        widths = [counts[site.unit] if site.unit else 1 for site in self.sites.values()]
        offsets = dict(zip(self.sites, np.cumsum([0, *widths]).tolist(), strict=False))
        members = [
            (index, offsets[node.hook] + (node.unit or 0)) for index, nodes in enumerate(targets) for node in nodes
        ]
        self.owners, self.members = np.array(members).T

    def __call__(self, trials: Sequence[Trial]) -> list[Values]:
        changes = {}
        for trial, traces in traced(self.engine, trials, list(self.sites), self.steps):
            changes[trial] = self._changes(trial, traces)
            if trial.spec.into not in trial.runs:
                trial.baselines[trial.spec.into, trial.columns] = traces[0].scores[: len(trial.columns)].cpu()
        found = [np.tile(trial.baselines[trial.spec.into], (self.size, len(trial.places), 1)) for trial in trials]
        for trial, values in zip(trials, found, strict=True):
            if trial in changes:
                total = np.zeros((*values.shape[:2], len(trial.columns)))
                np.add.at(total, self.owners, changes[trial].cpu().numpy()[self.members])
                values[..., trial.columns] += total
        return found

    def _changes(self, trial: Trial, traces: Sequence[Trace]) -> Float[Tensor, "node place score"]:
        into, parts = trial.spec.into, []
        positions = torch.from_numpy(trial.active[:, into] - traces[0].start)
        for name, site in self.sites.items():
            source, places = trial.source(name, trial.active)
            if self.steps is None:
                own, gradient = by_position(site, traces[0].activations[name])[positions], traces[0].gradients[name]
            else:
                own = by_position(site, trial.runs[into].activations[name])[trial.active[:, into]]
                gradient = torch.stack([trace.gradients[name] for trace in traces]).mean(0)
            step = by_position(site, source)[places].float() - own
            product = by_position(site, gradient)[: len(trial.columns), positions] * step
            parts.append(product.reshape(*product.shape[:2], product.shape[2] if site.unit else 1, -1).sum(-1))
        inside = np.stack([np.isin(trial.active[:, into], rows[:, into]) for rows in trial.places.values()])
        return torch.einsum("srn,pr->nps", torch.cat(parts, -1), torch.from_numpy(inside).to(parts[0]))

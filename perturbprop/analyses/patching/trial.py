"""One pair, ready to be patched any number of times: its positions, its runs, and how a run of it is scored."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.patching.specification import Specification
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Scoring
from perturbprop.engine.batch import Row
from perturbprop.engine.patches import Patch
from perturbprop.engine.readout import Prediction
from perturbprop.errors import InputError
from perturbprop.graph.sites import Node
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.metrics.record import Metric, Subject

Rows = Int[np.ndarray, "n 2"]  # (clean, perturbed) positions. An ablation's unaligned ones have -1 for the other side.
Place = int | str | None  # in a sweep by position, a clean position or a mark's name
WHOLE_TEXT = ("all", "edited", "untouched")


def ends_aligned(pair: Pair) -> bool:
    return pair.alignment[-1:].tolist() == [[len(pair.clean_tokens) - 1, len(pair.perturbed_tokens) - 1]]


class Trial:
    """`pair` is `prompt`, or `prompt` with an answer appended. Marks and negative positions refer to the prompt."""

    def __init__(self, prompt: Pair, pair: Pair, metrics: Sequence[Metric], spec: Specification) -> None:
        self.prompt, self.pair, self.metrics, self.spec = prompt, pair, metrics, spec
        self.scored = [metric for metric in metrics if metric.score and len(metric.reads(pair, 0))]
        self.columns = [metrics.index(metric) for metric in self.scored]
        self.runs: dict[int, Run] = {}
        self.baselines = np.full((2, len(metrics)), np.nan)  # each metric on each side's unpatched run
        self.means: Mapping[str, Tensor] = {}  # for an ablation by a mean: each site's, by position

    @cached_property
    def _alignment(self) -> Rows:
        rows = self.pair.alignment.numpy()
        if not any(metric.reads_end for metric in self.metrics) or ends_aligned(self.pair):
            return rows
        last = np.array([[len(side) - 1 for side in self.pair.tokens]])
        return np.concatenate([rows[(rows < last).all(1)], last])

    @cached_property
    def aligned(self) -> Rows:
        """The aligned positions from the first edit on, whichever of them are patched."""
        return self._alignment[self._alignment.max(1) >= self.pair.shared]

    @cached_property
    def _selected(self) -> Rows:
        pair, wanted, into, rows = self.pair, self.spec.positions, self.spec.into, self._alignment
        if self.spec.ablation:  # it needs no value from the other run, and so reaches every position of its own
            whole = np.full((len(pair.tokens[into]), 2), -1)
            whole[:, into], whole[rows[:, into]] = np.arange(len(whole)), rows
            rows = whole
        if not isinstance(wanted, str):
            return self._at(rows, wanted)
        if wanted not in WHOLE_TEXT or wanted in self.prompt.marks:
            return self._at(rows, self.prompt.regions().get(wanted, []))
        same = (rows >= 0).all(1) & (pair.clean_tokens.numpy()[rows[:, 0]] == pair.perturbed_tokens.numpy()[rows[:, 1]])
        return {"all": rows, "edited": rows[~same], "untouched": rows[same]}[wanted]

    def _at(self, rows: Rows, positions: Sequence[int]) -> Rows:
        resolved = [position + len(self.prompt.clean_tokens) * (position < 0) for position in positions]
        return rows[np.isin(rows[:, 0], resolved) & (rows[:, 0] >= 0)]

    @cached_property
    def places(self) -> dict[Place, Rows]:
        """What is patched at a time, by name. A position that was asked for from the end keeps that name.

        Before the first edit both sides hold the same values. Patching one into the other does nothing there, so those
        rows are left out, and a place may be empty.
        """
        rows, spec = self._selected, self.spec
        places: dict[Place, Rows] = {None: rows}
        if spec.by_position:
            positions = rows[rows[:, 0] >= 0, 0].tolist() if isinstance(spec.positions, str) else sorted(spec.positions)
            named: dict[Place, list[int]] = {one: [one] for one in positions}
            if spec.by_position == "marks":  # an answer of several tokens is read at positions of its own, too
                named = {name: list(own) for name, own in self.prompt.regions().items()}
                named.setdefault("answer", list(range(len(self.prompt.clean_tokens), len(self.pair.clean_tokens))))
            places = {name: own for name, chosen in named.items() if len(own := self._at(rows, chosen))}
        return {name: own if spec.ablation else own[own.max(1) >= self.pair.shared] for name, own in places.items()}

    @cached_property
    def active(self) -> Rows:
        """The rows of all places, in the order of the run that is patched."""
        rows = np.concatenate([np.empty((0, 2), int), *self.places.values()])
        return rows[np.unique(rows[:, self.spec.into], return_index=True)[1]]

    def source(self, hook: str, rows: Rows) -> tuple[Tensor, Int[np.ndarray, " n"]]:
        """The tensor that a site's new values come from, and each row's place in it."""
        into = self.spec.into
        if self.spec.ablation is None:
            return self.runs[1 - into].activations[hook], rows[:, 1 - into]
        # A pooled mean has two places, position 0 and all later ones, and zero has one.
        return self.means[hook], np.minimum(rows[:, into], len(self.means[hook]) - 1)

    def patch(self, node: Node, rows: Rows) -> Patch:
        return Patch(node, rows[:, self.spec.into], *self.source(node.hook, rows))

    def scoring(self, side: int, known: Run) -> Scoring:
        """How a run of one side is scored. Wherever such a run is not computed, it equals `known`."""
        reads = [metric.reads(self.pair, side).contiguous() for metric in self.scored]
        read, subject = torch.cat(reads).unique(), Subject(self.pair, side, self.runs[0].prediction)

        def score(prediction: Prediction) -> Float[Tensor, "*row metric"]:
            scores = []
            for metric, own in zip(self.scored, reads, strict=True):
                assert metric.score is not None
                part = prediction if len(own) == len(read) else prediction.at(torch.searchsorted(read, own))
                scores.append(metric.score(part, subject))
                if prediction.output.requires_grad and not scores[-1].requires_grad:
                    raise InputError(f"The metric {metric.name!r} has no gradient: use method='exact'.")
            return torch.stack(scores, -1)

        return Scoring(read.numpy(), known.prediction, any(metric.argmax for metric in self.scored), score)


def run_trials(engine: Engine, trials: Sequence[Trial], names: Sequence[str], perturbed: bool = True) -> None:
    """Give the trials their unpatched runs and baselines. The perturbed side resumes the clean one at its first edit.

    Without `perturbed`, that side is left to the caller, unless it is the clean one.
    """
    metrics, names = [metric for trial in trials for metric in trial.scored], [*names, *engine.resume_names]
    argmax, gradient = (
        any(one.argmax for one in metrics),
        any(one.gradient == "not at the clean run" for one in metrics),
    )
    clean = engine.run([trial.pair.clean_tokens for trial in trials], names, argmax, gradient)
    for trial, run in zip(trials, clean, strict=True):
        trial.runs = {0: run, 1: run} if trial.pair.unchanged else {0: run}
        for metric in trial.metrics:
            if metric.check:
                metric.check(Subject(trial.pair, 0, run.prediction))
    changed = [trial for trial in trials if 1 not in trial.runs and (perturbed or not len(trial.active))]
    rows = [Row(t.pair.perturbed_tokens, t.runs[0], min(t.pair.shared, len(t.pair.tokens[1]) - 1)) for t in changed]
    for trial, run in zip(changed, engine.run(rows, names, argmax), strict=True):
        trial.runs[1] = run
    for trial in trials:
        for side, run in trial.runs.items() if trial.scored else ():
            scoring = trial.scoring(side, run)
            trial.baselines[side, trial.columns] = scoring.score(
                run.prediction.at(torch.from_numpy(scoring.read))
            ).cpu()

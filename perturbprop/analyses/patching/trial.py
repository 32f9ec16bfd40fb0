"""`Trial`: one pair, ready to be patched any number of times. It holds the pair's places, runs and baselines."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from perturbprop.analyses.patching.options import PatchOptions
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Row
from perturbprop.engine.patches import Patch
from perturbprop.engine.readout import Prediction
from perturbprop.engine.scoring import Scoring
from perturbprop.engine.transfers import download
from perturbprop.errors import InputError
from perturbprop.graph.sites import Node
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.inputs.pairs.regions import EDIT_SELECTIONS
from perturbprop.metrics.record import Metric
from perturbprop.metrics.scored_run import ScoredRun

# Each row is a clean position and its perturbed counterpart. An ablation also reaches positions that have none.
type PositionPairs = Int[np.ndarray, "n 2"]
_NO_COUNTERPART = -1

# A clean position or a mark's name, in a sweep by position. None stands for all chosen positions at once.
type Place = int | str | None


def ends_are_aligned(pair: Pair) -> bool:
    """Returns whether the two sides' last positions are aligned with each other."""
    return pair.alignment[-1:].tolist() == [[len(pair.clean_tokens) - 1, len(pair.perturbed_tokens) - 1]]


class Trial:
    """One pair under the metrics that read the same tokens.

    Attributes:
        prompt: The user's pair, to which marks and negative positions refer.
        pair: What is run: the prompt, or the prompt with an answer appended for teacher forcing.
        metrics: The metrics. Arrays of values have a column for each.
        options: The sweep's options.
        side: The side that is patched.
        scored: The metrics that read predictions, and that find any to read in this pair.
        scored_columns: Their columns.
        runs: Each side's unpatched run, while the trial is being measured.
        baselines: Each metric's value on each side's unpatched run.
        noise: How far rounding alone moves each metric, where that has been measured, and otherwise 0.
        ablation_values: For an ablation, each site's values by position.
    """

    def __init__(self, prompt: Pair, pair: Pair, metrics: Sequence[Metric], options: PatchOptions) -> None:
        self.prompt = prompt
        self.pair = pair
        self.metrics = metrics
        self.options = options
        self.side = options.patched_side
        self.scored = [metric for metric in metrics if metric.score and len(metric.reads(pair, Side.CLEAN))]
        self.scored_columns = [metrics.index(metric) for metric in self.scored]
        self.runs: dict[Side, Run] = {}
        self.baselines = np.full((len(Side), len(metrics)), np.nan)
        self.noise = np.zeros(len(metrics))
        self.ablation_values: Mapping[str, Tensor] = {}

    # Where it is patched

    @cached_property
    def _alignment(self) -> PositionPairs:
        """The pair's alignment. A metric that reads the last positions adds those, so that they can be patched."""
        alignment = self.pair.alignment.numpy()
        if ends_are_aligned(self.pair) or not any(metric.reads_last_position for metric in self.metrics):
            return alignment
        last = np.array([[len(tokens) - 1 for tokens in self.pair.tokens]])
        return np.concatenate([alignment[(alignment < last).all(1)], last])

    def _from_first_edit(self, positions: PositionPairs) -> PositionPairs:
        """Before the first edit both sides hold the same values, so patching one into the other does nothing there."""
        return positions[positions.max(1) >= self.pair.shared_prefix]

    @cached_property
    def differing(self) -> PositionPairs:
        """All aligned positions from the first edit on, whichever of them are patched."""
        return self._from_first_edit(self._alignment)

    @cached_property
    def _reachable(self) -> PositionPairs:
        """An ablation needs no value from the other run, and so reaches every position of its own side."""
        if not self.options.ablation:
            return self._alignment
        length = len(self.pair.tokens[self.side])
        positions = np.full((length, len(Side)), _NO_COUNTERPART)
        positions[:, self.side] = np.arange(length)
        positions[self._alignment[:, self.side]] = self._alignment
        return positions

    @cached_property
    def _selected(self) -> PositionPairs:
        """The positions that the option `positions` chooses."""
        wanted = self.options.positions
        if not isinstance(wanted, str):
            return self._at_clean_positions(self._reachable, wanted)
        if wanted not in EDIT_SELECTIONS:
            return self._at_clean_positions(self._reachable, self.prompt.regions().get(wanted, []))
        if wanted == "all":
            return self._reachable
        is_untouched = self._hold_the_same_token(self._reachable)
        return self._reachable[is_untouched if wanted == "untouched" else ~is_untouched]

    def _hold_the_same_token(self, positions: PositionPairs) -> Bool[np.ndarray, " n"]:
        clean, perturbed = (self.pair.tokens[side].numpy()[positions[:, side]] for side in Side)
        return (positions != _NO_COUNTERPART).all(1) & (clean == perturbed)

    def _at_clean_positions(self, positions: PositionPairs, wanted: Sequence[int]) -> PositionPairs:
        prompt_length = len(self.prompt.clean_tokens)
        from_start = [position + prompt_length if position < 0 else position for position in wanted]
        clean = positions[:, Side.CLEAN]
        return positions[np.isin(clean, from_start) & (clean >= 0)]

    @cached_property
    def places(self) -> dict[Place, PositionPairs]:
        """The positions that are patched at a time, by name. A place that lies before the first edit is empty."""
        places: dict[Place, PositionPairs] = {}
        if self.options.by_position:
            for name, clean_positions in self._named_positions().items():
                if len(positions := self._at_clean_positions(self._selected, clean_positions)):
                    places[name] = positions
        else:
            places[None] = self._selected
        if self.options.ablation:
            return places
        return {name: self._from_first_edit(positions) for name, positions in places.items()}

    def _named_positions(self) -> Mapping[int | str, Sequence[int]]:
        if self.options.by_position == "marks":
            named: dict[int | str, Sequence[int]] = {}
            named.update(self.prompt.regions().items())
            # An answer of several tokens is read at positions of its own, too.
            named.setdefault("answer", range(len(self.prompt.clean_tokens), len(self.pair.clean_tokens)))
            return named
        if isinstance(self.options.positions, str):
            clean = self._selected[:, Side.CLEAN]
            return {position: [position] for position in clean[clean >= 0].tolist()}
        # A position that was asked for from the end keeps that name, so that it lines up across pairs.
        return {position: [position] for position in sorted(self.options.positions)}

    @cached_property
    def patched_positions(self) -> PositionPairs:
        """The positions of all places together, in the order of the side that is patched."""
        positions = np.concatenate([np.empty((0, len(Side)), int), *self.places.values()])
        _, first_occurrences = np.unique(positions[:, self.side], return_index=True)
        return positions[first_occurrences]

    # What it is patched with, and how it is scored

    def source(self, hook: str, positions: PositionPairs) -> tuple[Tensor, Int[np.ndarray, " n"]]:
        """Returns the tensor that a site's new values come from, and where in it each position's value is."""
        if self.options.ablation is None:
            other = self.side.other
            return self.runs[other].activations[hook], positions[:, other]
        # A pooled mean has two entries, for position 0 and for all later ones, and zero has one.
        values = self.ablation_values[hook]
        return values, np.minimum(positions[:, self.side], len(values) - 1)

    def patch(self, node: Node, positions: PositionPairs) -> Patch:
        return Patch(node, positions[:, self.side], *self.source(node.hook, positions))

    def unpatched_values(self, n_targets: int) -> Float[np.ndarray, "target place metric"]:
        """Returns the patched side's baseline for every cell, which is right for any cell that changes nothing."""
        return np.tile(self.baselines[self.side], (n_targets, len(self.places), 1))

    def scoring(self, side: Side, known: Run) -> Scoring:
        """Returns how a run of one side is scored. Wherever such a run is not computed, it equals `known`."""
        read_by_metric = [metric.reads(self.pair, side).contiguous() for metric in self.scored]
        read = torch.cat(read_by_metric).unique()
        run = ScoredRun(self.pair, side, self.runs[Side.CLEAN].prediction)

        def score(prediction: Prediction) -> Float[Tensor, "*row metric"]:
            scores = []
            for metric, positions in zip(self.scored, read_by_metric, strict=True):
                assert metric.score is not None
                reads_all = len(positions) == len(read)
                values = metric.score(
                    prediction if reads_all else prediction.at(torch.searchsorted(read, positions)), run
                )
                if prediction.output.requires_grad and not values.requires_grad:
                    raise InputError(f"The metric {metric.name!r} has no gradient: use method='exact'.")
                scores.append(values)
            return torch.stack(scores, -1)

        return Scoring(read.numpy(), known.prediction, any(metric.needs_argmax for metric in self.scored), score)


def run_unpatched(engine: Engine, trials: Sequence[Trial], kept_names: Sequence[str], with_perturbed: bool) -> None:
    """Gives the trials their unpatched runs and baselines. The perturbed side resumes the clean one at its first edit.

    Args:
        engine: Runs the model.
        trials: The trials.
        kept_names: The activations that the runs must keep.
        with_perturbed: If False, the caller runs the perturbed side of each trial that has anything to patch.
    """
    names = [*kept_names, *engine.resume_names]
    metrics = [metric for trial in trials for metric in trial.scored]
    argmax = any(metric.needs_argmax for metric in metrics)
    is_kl_reference = any(metric.is_flat_at_clean_run for metric in metrics)

    clean_runs = engine.run([trial.pair.clean_tokens for trial in trials], names, argmax, gradient=is_kl_reference)
    waiting = []
    for trial, run in zip(trials, clean_runs, strict=True):
        trial.runs = {Side.CLEAN: run}
        for metric in trial.metrics:
            if metric.check:
                metric.check(ScoredRun(trial.pair, Side.CLEAN, run.prediction))
        if trial.pair.unchanged:
            trial.runs[Side.PERTURBED] = run
        elif with_perturbed or not len(trial.patched_positions):
            waiting.append(trial)

    for trial, run in zip(waiting, engine.run(list(map(_perturbed_row, waiting)), names, argmax), strict=True):
        trial.runs[Side.PERTURBED] = run
    scored = [trial for trial in trials if trial.scored]
    for trial, baselines in zip(scored, download(list(map(_baselines, scored))), strict=True):
        for side, scores in baselines.items():
            trial.baselines[side, trial.scored_columns] = scores


def _perturbed_row(trial: Trial) -> Row:
    tokens = trial.pair.perturbed_tokens
    return Row(tokens, trial.runs[Side.CLEAN], start=min(trial.pair.shared_prefix, len(tokens) - 1))


def _baselines(trial: Trial) -> dict[Side, Float[Tensor, " metric"]]:
    baselines = {}
    for side, run in trial.runs.items():
        scoring = trial.scoring(side, run)
        baselines[side] = scoring.score(run.prediction.at(scoring.read))
    return baselines

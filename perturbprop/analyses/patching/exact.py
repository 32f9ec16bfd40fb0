"""Exact patching: runs the model once for each cell of each pair.

Each such run resumes the unpatched one, at the first patched position and the first patched layer.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from perturbprop.analyses.patching.trial import Place, PositionPairs, Trial
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Intervention, Row
from perturbprop.engine.generation import CACHE_SHARE, Prompt, generate
from perturbprop.engine.low_precision.differences import NAME as LOW_PRECISION_NAME
from perturbprop.engine.low_precision.differences import LowPrecision
from perturbprop.engine.low_precision.sweep import score_near
from perturbprop.engine.memory import in_batches
from perturbprop.engine.planning import BatchSizeRule
from perturbprop.engine.scoring import Scoring
from perturbprop.graph.sites import Node
from perturbprop.inputs.pairs.pair import Side

type CellValues = Float[np.ndarray, "target place metric"]
type Target = tuple[Any, ...]  # what is patched at once: some nodes, some edges, or one mask of edges
type CellFilter = Callable[[int, Place], bool]  # says whether to run the target with this index at this place
type MakePatches = Callable[[Trial, Target, PositionPairs], list[Intervention]]
type _CellRows = Mapping[tuple[int, int], Row]  # by the indices of a target and of a place

# bfloat16 differences have a fixed cost for each pair, which pays off from this many cells and scored positions on.
_FEWEST_CELLS_FOR_LOW_PRECISION = 16
_FEWEST_POSITIONS_FOR_LOW_PRECISION = 24


def every_cell(target: int, place: Place) -> bool:
    return True


def node_patches(trial: Trial, target: Target, positions: PositionPairs) -> list[Intervention]:
    return [trial.patch(node, positions) for node in target]


class _WaitingCell(NamedTuple):
    """A run that shares its batch with other trials', and where its scores go."""

    row: Row
    scoring: Scoring
    values: Float[np.ndarray, " metric"]
    columns: list[int]


class ExactPatching:
    """Scores each target at each place of a few trials.

    Args:
        engine: Runs the model.
        targets: What is patched.
        precision: Whether bfloat16 differences may be used where they pay (`auto`), must be, or must not be.
        generate: The length of a continuation, for a metric that reads one.
        is_chosen: Says which cells are run. The others keep their baseline.
        make_patches: Gives the interventions of a target.
        most_rows: Limits the rows of one batch, if they must be fewer than the engine would take.

    Attributes:
        precision_used: The lowest precision that any cell has been run in.
    """

    def __init__(
        self,
        engine: Engine,
        targets: Sequence[Target],
        precision: str = "float32",
        generate: int = 0,
        is_chosen: CellFilter = every_cell,
        make_patches: MakePatches = node_patches,
        most_rows: BatchSizeRule | None = None,
    ) -> None:
        self.engine = engine
        self.targets = targets
        self.generate = generate
        self.is_chosen = is_chosen
        self.make_patches = make_patches
        self.most_rows = most_rows
        self.low_precision = LowPrecision.of(engine, precision)
        self.low_precision_failures = Counter[Hashable]()
        self.precision_used = engine.precision

    def __call__(self, trials: Sequence[Trial]) -> list[CellValues]:
        all_values = []
        waiting: list[_WaitingCell] = []
        for trial in trials:
            rows = self._rows(trial)
            # This also sets those metrics' baselines, so it must come before the values are filled with them.
            continuation_scores = self._score_continuations(trial, list(rows.values()))
            values = trial.unpatched_values(len(self.targets))
            all_values.append(values)
            for column, scores in continuation_scores.items():
                for cell, score in zip(rows, scores, strict=True):
                    values[cell][column] = score
            if not rows or not trial.scored:
                continue
            scoring = trial.scoring(trial.side, trial.runs[trial.side])
            if self._suits_low_precision(trial, rows, scoring):
                self._score_in_low_precision(trial, rows, scoring, values)
            else:
                waiting += [
                    _WaitingCell(row, scoring, values[cell], trial.scored_columns) for cell, row in rows.items()
                ]

        waiting_scores = self.engine.score(
            [cell.row for cell in waiting], [cell.scoring for cell in waiting], self.most_rows
        )
        for waiting_cell, own_scores in zip(waiting, waiting_scores, strict=True):
            waiting_cell.values[waiting_cell.columns] = own_scores[: len(waiting_cell.columns)]
        return all_values

    def _rows(self, trial: Trial) -> _CellRows:
        """Returns the run of each cell. One that can change nothing has none."""
        base = trial.runs[trial.side]
        rows = {}
        for place_index, (place, positions) in enumerate(trial.places.items()):
            if not len(positions):
                continue
            for target_index, target in enumerate(self.targets):
                if target and self.is_chosen(target_index, place):
                    patches = self.make_patches(trial, target, positions)
                    start = min(patch.first for patch in patches)
                    stage = min(patch.stage for patch in patches)
                    rows[target_index, place_index] = Row(base.tokens, base, start, stage, patches)
        return rows

    def _suits_low_precision(self, trial: Trial, rows: _CellRows, scoring: Scoring) -> bool:
        """bfloat16 differences serve many single heads, whose effects are small, scored over many positions."""
        if self.low_precision is None or not all(metric.is_smooth_mean for metric in trial.scored):
            return False
        targets = [self.targets[target_index] for target_index, _ in rows]
        if not all(isinstance(part, Node) for target in targets for part in target):
            return False
        start = min(row.start for row in rows.values())
        pays_off = (
            all(len(target) == 1 and target[0].component == "head" for target in targets)
            and len(rows) >= _FEWEST_CELLS_FOR_LOW_PRECISION
            and (scoring.read >= start).sum() >= _FEWEST_POSITIONS_FOR_LOW_PRECISION
        )
        length = len(trial.pair.tokens[trial.side]) - start
        return bool(self.low_precision.forced or pays_off) and self.low_precision.fits(length, len(trial.scored))

    def _score_in_low_precision(self, trial: Trial, rows: _CellRows, scoring: Scoring, values: CellValues) -> None:
        assert self.low_precision is not None
        self.precision_used = LOW_PRECISION_NAME
        # Under these keys, a cell that failed in low precision is recognised in later pairs.
        places = list(trial.places)
        keys = [(target_index, places[place_index]) for target_index, place_index in rows]
        scores = score_near(self.low_precision, list(rows.values()), scoring, keys, self.low_precision_failures)
        for cell, own_scores in zip(rows, scores, strict=True):
            values[cell][trial.scored_columns] = own_scores

    def _score_continuations(self, trial: Trial, rows: Sequence[Row]) -> dict[int, list[float]]:
        """Returns, by column, each row's score under the metrics that read a continuation, and sets their baselines."""
        measures = {index: one.of_continuations for index, one in enumerate(trial.metrics) if one.of_continuations}
        if not measures:
            return {}
        engine = self.engine
        # Both sides get the steps that the longer has room for.
        steps = min(self.generate, engine.context + 1 - trial.pair.longest)

        def prefill(batch: Sequence[Row]) -> list[Run]:
            # The KV cache needs every layer, so these runs cannot resume at a later one.
            return engine.run([row._replace(stage=None) for row in batch], engine.prefix_names)

        floats_per_row = engine.kept_floats(trial.pair.longest, engine.prefix_names)
        batch_size = min(engine.batch_size(trial.pair.longest), engine.fitting(floats_per_row, 1 - CACHE_SHARE))
        patched_runs = chain.from_iterable(in_batches(rows, batch_size, prefill))
        runs = chain([trial.runs[side] for side in Side], patched_runs)
        continuations = generate(engine, map(Prompt, runs), steps)
        unpatched = continuations[: len(Side)]
        patched = continuations[len(Side) :]

        clean = unpatched[Side.CLEAN]
        scores = {}
        for column, measure in measures.items():
            trial.baselines[:, column] = [measure(trial.pair, clean, one, engine.stop_tokens) for one in unpatched]
            scores[column] = [measure(trial.pair, clean, one, engine.stop_tokens) for one in patched]
        return scores

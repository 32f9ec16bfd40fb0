"""Exact patching: running the model once for each cell of each pair."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from perturbprop.analyses.patching.trial import Place, Rows, Trial
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Intervention, Row
from perturbprop.engine.low_precision.differences import NAME, LowPrecision
from perturbprop.engine.low_precision.sweep import score_near
from perturbprop.engine.memory import in_batches
from perturbprop.graph.sites import Node

Values = Float[np.ndarray, "target place metric"]
Target = tuple[Any, ...]  # what is patched at once: nodes, or edges
Chosen = Callable[[int, Place], bool]


def node_patches(trial: Trial, target: Target, rows: Rows) -> list[Intervention]:
    return [trial.patch(node, rows) for node in target]


class Exact:
    """Scores each target at each place of a few trials. Their rows share batches, of at most `positions`."""

    def __init__(
        self,
        engine: Engine,
        targets: Sequence[Target],
        precision: str = "float32",
        generate: int = 32,
        chosen: Chosen = lambda *_: True,
        patches: Callable[[Trial, Target, Rows], list[Intervention]] = node_patches,
        positions: int | None = None,
    ) -> None:
        self.engine, self.targets, self.generate, self.chosen, self.patches = engine, targets, generate, chosen, patches
        self.low, self.failures = LowPrecision.of(engine, precision), Counter[Hashable]()
        self.precision, self.positions = engine.precision, positions

    def __call__(self, trials: Sequence[Trial]) -> list[Values]:
        found, waiting = [], []
        for trial in trials:
            cells = self._cells(trial)
            continued = self._continued(trial, list(cells.values()))
            values = np.tile(trial.baselines[trial.spec.into], (len(self.targets), len(trial.places), 1))
            found.append(values)
            for column, distances in continued.items():
                for cell, score in zip(cells, distances, strict=True):
                    values[(*cell, column)] = score
            if not cells or not trial.scored:
                continue
            scoring = trial.scoring(trial.spec.into, trial.runs[trial.spec.into])
            if self.low is not None and self._suits(trial, cells, scoring.read):
                self.precision, names = NAME, list(trial.places)
                scores = score_near(
                    self.low, [*cells.values()], scoring, [(t, names[p]) for t, p in cells], self.failures
                )
                for cell, own in zip(cells, scores, strict=True):
                    values[cell][trial.columns] = own
            else:
                waiting += [(row, scoring, values[cell], trial.columns) for cell, row in cells.items()]
        if waiting:
            rows, scorings, outputs, columns = zip(*waiting, strict=True)
            for output, own, row_scores in zip(
                outputs, columns, self.engine.score(rows, scorings, self.positions), strict=True
            ):
                output[own] = row_scores[: len(own)]
        return found

    def _cells(self, trial: Trial) -> dict[tuple[int, int], Row]:
        """The run of each target and place. Those that can change nothing have none."""
        base, cells = trial.runs[trial.spec.into], {}
        for place, (name, rows) in enumerate(trial.places.items()):
            for index, target in enumerate(self.targets) if len(rows) else ():
                if target and self.chosen(index, name):
                    patches = self.patches(trial, target, rows)
                    start, stage = min(patch.first for patch in patches), min(patch.stage for patch in patches)
                    cells[index, place] = Row(base.tokens, base, start, stage, patches)
        return cells

    def _suits(self, trial: Trial, cells: dict[tuple[int, int], Row], read: np.ndarray) -> bool:
        """bfloat16 differences serve many single heads, whose effects are small, scored over many positions."""
        assert self.low is not None
        start, targets = min(row.start for row in cells.values()), [self.targets[index] for index, _ in cells]
        if not all(m.averaged for m in trial.scored) or not all(isinstance(one, Node) for t in targets for one in t):
            return False
        small = all(len(target) == 1 and target[0].component == "head" for target in targets)
        pays = small and len(cells) >= 16 and int((read >= start).sum()) >= 24
        length = len(trial.pair.tokens[trial.spec.into]) - start
        return (self.low.forced or pays) and self.low.fits(length, len(trial.scored))

    def _continued(self, trial: Trial, rows: Sequence[Row]) -> dict[int, list[float]]:
        """By column, the scores of the metrics that read a continuation. Their baselines are filled in too."""
        metrics = {column: one.of_continuations for column, one in enumerate(trial.metrics) if one.of_continuations}
        if not metrics:
            return {}
        engine, pair = self.engine, trial.pair
        # Both sides get the steps that the longer has room for.
        steps = min(self.generate, engine.context + 1 - max(map(len, pair.tokens)))

        def work(batch: Sequence[Row]) -> list[list[int]]:
            return engine.generate(engine.run([row._replace(stage=None) for row in batch], engine.prefix_names), steps)

        size = min(48, engine.fitting(2 * engine.kept_floats(max(map(len, pair.tokens)) + steps, engine.prefix_names)))
        texts = engine.generate([trial.runs[0], trial.runs[1]], steps)
        texts += [text for batch in in_batches(rows, size, work) for text in batch]
        scores = {
            i: [score(pair, texts[0], text, engine.stop_tokens) for text in texts] for i, score in metrics.items()
        }
        for column, own in scores.items():
            trial.baselines[:, column] = own[:2]
        return {column: own[2:] for column, own in scores.items()}

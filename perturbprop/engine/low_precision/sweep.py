"""Scores many patches of one run in low precision, and corrects the scores for the rounding.

A linear map's rounding error e = dy - W dx moves a score by about g . e, where dx and dy are the changes of the map's
input and output, and g is the score's gradient at the output. Since g . W dx = (W^T g) . dx, and W^T g is the gradient
at the input, two dot products give g . e without the exact product W dx.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.kernels.linear import Linear
from perturbprop.engine.low_precision.differences import InputAndOutput, LowPrecision, Neighbourhood
from perturbprop.engine.scoring import Scoring

# The error left in a score grows with the rounding that was taken out (the root sum of squares over the maps), and
# with how far the gradient has moved from the known run's (the root of the largest KL at any position). Past this
# limit on their product, the row is run again in float32. docs/performance.md gives the errors that remain.
MAX_RISK = 4.5e-5
# A cell that has failed in bfloat16 this many times more often than it has passed goes straight to float32.
_MAX_NET_FAILURES = 2

type ScoresByRow = dict[int, Float[np.ndarray, " score"]]


def score_near(
    low_precision: LowPrecision,
    rows: Sequence[Row],
    scoring: Scoring,
    cells: Sequence[Hashable],
    failures: Counter[Hashable],
) -> list[Float[np.ndarray, " score"]]:
    """Approximates `Engine.score` for patched rows that share one base.

    Each row is tried in bfloat16, and is run again in float32 if too much error may be left in its scores.

    Args:
        low_precision: The engine's weights in low precision.
        rows: The patched runs.
        scoring: How to score them. Autograd must be able to differentiate it.
        cells: For each row, a key for what it patches, which stays the same from one pair to the next.
        failures: For each cell, its failures in bfloat16 less its successes. This call updates the counts.
    """
    rows = [scoring.prepare(row)._replace(read=None) for row in rows]
    earliest_start = min(row.start for row in rows)
    unpatched = rows[0]._replace(start=earliest_start, stage=None, patches=())
    scorer = _CorrectedScorer(low_precision, unpatched, scoring)

    def score_in_batches(indices: Sequence[int], score_rows: Callable[[Sequence[Row]], ScoresByRow]) -> ScoresByRow:
        """Scores the rows at these indices, and keys the scores by the same indices."""

        def work(chosen: Sequence[int], batch: Batch) -> ScoresByRow:
            common_start = min(row.start for row in batch.rows)
            by_member = score_rows([row._replace(start=common_start) for row in batch.rows])
            row_indices = [indices[choice] for choice in chosen]
            return {row_indices[member]: row_scores for member, row_scores in by_member.items()}

        found: ScoresByRow = {}
        for batch_scores in low_precision.engine.batched([rows[index] for index in indices], work):
            found.update(batch_scores)
        return found

    tried = [index for index, cell in enumerate(cells) if failures[cell] < _MAX_NET_FAILURES]
    scores = score_in_batches(tried, scorer.bfloat16_scores)
    failures.update({cells[index]: -1 if index in scores else 1 for index in tried})

    remaining = [index for index in range(len(rows)) if index not in scores]
    scores |= score_in_batches(remaining, scorer.float32_scores)
    return [scores[index] for index in range(len(rows))]


class _CorrectedScorer:
    """Scores variants of the run `known`, whose gradients it uses to correct their rounding.

    The rows that it is given at once must share one start.
    """

    def __init__(self, low_precision: LowPrecision, known: Row, scoring: Scoring) -> None:
        self.engine = low_precision.engine
        self.scoring = scoring
        with torch.enable_grad():
            self.nearby = Neighbourhood(low_precision, known)
            self.gradients = self._known_gradients()
        self.nearby.detach()

    def _known_gradients(self) -> dict[Linear, InputAndOutput]:
        """Returns each score's gradient at every map's input and output. The scores take the batch's axis."""
        nearby = self.nearby
        positions = self._scored_positions(nearby.start) - nearby.start
        prediction = nearby.readout.first_order(nearby.output[:, positions], positions)
        scores = self.scoring(prediction)[0]

        tensors = [tensor for input_and_output in nearby.recorded.values() for tensor in input_and_output]
        by_score = [list(torch.autograd.grad(score, tensors, retain_graph=True)) for score in scores]

        def take_next() -> Tensor:
            # Popping frees each gradient as soon as it has been copied.
            return torch.cat([remaining.pop(0) for remaining in by_score])

        return {linear: InputAndOutput(input=take_next(), output=take_next()) for linear in nearby.recorded}

    def _scored_positions(self, start: int) -> Int[Tensor, " read"]:
        """Returns the scored positions from `start` on."""
        return torch.from_numpy(self.scoring.read[self.scoring.read >= start])

    def bfloat16_scores(self, rows: Sequence[Row]) -> ScoresByRow:
        """Runs the rows in bfloat16, and returns the corrected scores of those whose risk is within `MAX_RISK`."""
        errors_by_map: list[Float[Tensor, "joined_row score"]] = []

        def measure_error(linear: Linear, window: slice, change: InputAndOutput) -> None:
            gradient = self.gradients[linear]
            exact_effect = change.input.flatten(1) @ gradient.input[:, window].flatten(1).T
            rounded_effect = change.output.flatten(1) @ gradient.output[:, window].flatten(1).T
            errors_by_map.append(rounded_effect - exact_effect)

        start = rows[0].start
        scored = self._scored_positions(start)
        positions = scored - self.nearby.start
        output = self.nearby.forward(rows, measure_error)[:, scored - start]
        kl = self.nearby.readout.estimate_kl(output, positions)

        # A row has no error at the maps before its stage, where it had not joined the pass.
        errors: Float[Tensor, "row map score"] = pad_sequence(errors_by_map)
        rounding = errors.norm(dim=1).amax(-1)
        gradient_drift = kl.abs().amax(1).sqrt()
        safe = (rounding * gradient_drift <= MAX_RISK).nonzero()[:, 0]
        if len(safe) == 0:
            return {}
        prediction = self.nearby.readout.accurate(output[safe], positions, kl[safe])
        scores = self.scoring(prediction) - errors[safe].sum(1)
        return dict(zip(safe.tolist(), scores.cpu().numpy(), strict=True))

    def float32_scores(self, rows: Sequence[Row]) -> ScoresByRow:
        """Runs the rows' layers in float32. The vocabulary is still summed in low precision where the KL is small."""
        start = rows[0].start
        scored = self._scored_positions(start)
        positions = scored - self.nearby.start
        output = self.engine.forward(Batch.of(rows, self.engine.device), {})[:, scored - start]
        kl = self.nearby.readout.estimate_kl(output, positions)
        scores = self.scoring(self.nearby.readout.accurate(output, positions, kl))
        return dict(enumerate(scores.cpu().numpy()))

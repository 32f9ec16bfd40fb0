"""Scoring many patches of one run in low precision, and taking the rounding back out of the scores.

A map's rounding error e moves a score by about g . e, where g is the score's gradient at the map's output. As
g . W dx = (W^T g) . dx, two dot products give that without the exact product W dx.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from perturbprop.engine.base import Scoring
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.kernels import Linear
from perturbprop.engine.low_precision.differences import Ends, LowPrecision, Neighbourhood

# The error left in a score grows with the rounding that was taken out (the root sum of squares over the maps), and
# with how far the gradient has moved from the known run's (the root of the largest KL at any position). Past this
# limit on their product, the row is run again in float32. docs/performance.md gives the errors that remain.
RISK = 4.5e-5
Scores = dict[int, Float[np.ndarray, " score"]]


def score_near(
    low: LowPrecision, rows: Sequence[Row], scoring: Scoring, cells: Sequence[Hashable], failures: Counter[Hashable]
) -> list[Float[np.ndarray, " score"]]:
    """What `Engine.score` gives for rows of one base, under a scoring that has a gradient.

    Args:
        low: The engine's weights in low precision.
        rows: The patched runs.
        scoring: What is wanted of them.
        cells: For each row, a name for what it patches, which holds from one pair to the next.
        failures: By cell, how many more of its tries were too risky than not. One that mostly fails skips its try.
    """
    rows = [scoring.row(row)._replace(read=None) for row in rows]
    near = _Corrected(low, rows[0]._replace(start=min(row.start for row in rows), stage=None, patches=()), scoring)
    scores: Scores = {}

    def fill(indices: Sequence[int], method: Callable[[Sequence[Row]], Scores]) -> None:
        def work(chosen: Sequence[int], batch: Batch) -> Scores:
            start = min(row.start for row in batch.rows)
            found = method([row._replace(start=start) for row in batch.rows])
            return {indices[chosen[place]]: values for place, values in found.items()}

        for found in low.engine.batched([rows[index] for index in indices], work):
            scores.update(found)

    tried = [index for index, cell in enumerate(cells) if failures[cell] < 2]
    fill(tried, near.safe_scores)
    failures.update({cells[index]: -1 if index in scores else 1 for index in tried})
    fill([index for index in range(len(rows)) if index not in scores], near.float32_scores)
    return [scores[index] for index in range(len(rows))]


class _Corrected:
    def __init__(self, low: LowPrecision, known: Row, scoring: Scoring) -> None:
        self.engine, self.scoring = low.engine, scoring
        with torch.enable_grad():
            self.near = near = Neighbourhood(low, known)
            read = self._read(known.start) - known.start
            scores = scoring(near.readout.tangent(near.output[:, read], read))[0]
            ends = [end for both in near.ends.values() for end in both]
            found = [list(torch.autograd.grad(score, ends, retain_graph=True)) for score in scores]
        joined = [torch.cat([one.pop(0) for one in found]) for _ in ends]  # each is freed as it is copied
        self.gradients = {linear: Ends(*joined[2 * i : 2 * i + 2]) for i, linear in enumerate(near.ends)}
        near.detach()

    def _read(self, start: int) -> Tensor:
        return torch.from_numpy(self.scoring.read[self.scoring.read >= start])

    def safe_scores(self, rows: Sequence[Row]) -> Scores:
        """The scores of those rows whose remaining error is small enough."""
        by_map: list[Float[Tensor, "joined score"]] = []

        def measure(linear: Linear, places: slice, change: Ends) -> None:
            x, y = (
                values.flatten(1) @ gradient[:, places].flatten(1).T
                for values, gradient in zip(change, self.gradients[linear], strict=True)
            )
            by_map.append(y - x)

        read, readout = self._read(rows[0].start), self.near.readout
        output, places = self.near.forward(rows, measure)[:, read - rows[0].start], read - self.near.start
        errors, kl = pad_sequence(by_map), readout.estimate(output, places)
        safe = (errors.norm(dim=1).amax(-1) * kl.abs().amax(1).sqrt() <= RISK).nonzero()[:, 0]
        if not len(safe):
            return {}
        scores = self.scoring(readout.close(output[safe], places, kl[safe])) - errors[safe].sum(1)
        return dict(zip(safe.tolist(), scores.cpu().numpy(), strict=True))

    def float32_scores(self, rows: Sequence[Row]) -> Scores:
        """With the layers in float32. The vocabulary is still summed in low precision where the KL is small."""
        read, readout = self._read(rows[0].start), self.near.readout
        output = self.engine.forward(Batch.of(rows, self.engine.device), {})[:, read - rows[0].start]
        places = read - self.near.start
        return dict(
            enumerate(self.scoring(readout.close(output, places, readout.estimate(output, places))).cpu().numpy())
        )

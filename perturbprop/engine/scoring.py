"""Turns the outputs of patched runs into scores, such as the values of a sweep's metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.batch import Row
from perturbprop.engine.readout import Prediction, Readout


@dataclass(frozen=True, eq=False)
class Scoring:
    """A rule that scores variants of one known run from their predictions at some positions.

    A variant is run only from its start on. At the scored positions before that, the known run's predictions stand in.

    Attributes:
        read: The positions that are scored, in increasing order.
        known: The known run's predictions, at every position.
        argmax: Whether the scores need each position's likeliest token.
        score: Computes the scores from the predictions at all the positions in `read`.
    """

    read: Int[np.ndarray, " read"]
    known: Prediction
    argmax: bool
    score: Callable[[Prediction], Float[Tensor, "row score"]]

    def prepare(self, row: Row) -> Row:
        """Returns the row, set to read the scored positions from its start on.

        The start is moved back if necessary, so that the row runs at least one of them and no tensor is empty.
        """
        start = min(row.start, int(self.read[-1]))
        n_earlier = self.read.searchsorted(start)
        return row._replace(start=start, read=self.read[n_earlier:])

    def __call__(self, computed: Prediction) -> Float[Tensor, "row score"]:
        """Returns the scores, given the predictions at the last few of the scored positions."""
        n_computed = computed.output.shape[-2]
        earlier_positions = self.read[:-n_computed]
        if len(earlier_positions) == 0:
            return self.score(computed)
        earlier = self.known.at(earlier_positions)
        return self.score(computed.after(earlier))


def score_batch(
    readout: Readout, output: Float[Tensor, "batch read width"], rows: Sequence[Row], scorings: Sequence[Scoring]
) -> Float[Tensor, "batch score"]:
    """Scores each row of a batch by its own scoring. Rows that have fewer scores than others are padded with zeros."""
    prediction = readout.predict(output, argmax=any(scoring.argmax for scoring in scorings))

    # Neighbouring rows that share a scoring and read equally many positions are scored in one call.
    keys = [(scoring, row.n_read) for scoring, row in zip(scorings, rows, strict=True)]
    parts = []
    first = 0
    for (scoring, n_read), alike in groupby(keys):
        stop = first + len(list(alike))
        parts.append(scoring(prediction.at(slice(n_read), slice(first, stop))))
        first = stop

    n_scores = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(part, (0, n_scores - part.shape[1])) for part in parts])

"""HotFlip's greedy search on one passage (Ebrahimi et al. 2018, as Chan et al. 2026 apply it).

At each position, the gradient of the loss shortlists some tokens. Those are run, and the best replaces the present
token if it raises the true loss.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.hotflip.options import HotflipOptions
from perturbprop.engine.architecture import affine
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.kernels.products import product
from perturbprop.engine.low_precision.differences import NAME as LOW_PRECISION_NAME
from perturbprop.engine.low_precision.differences import LowPrecision, Neighbourhood
from perturbprop.engine.readout import Prediction
from perturbprop.engine.scoring import Scoring
from perturbprop.graph.sites import EMBEDDING

# The fast search scores its shortlist on this many following tokens, and then runs this many of the best in full.
LOOKAHEAD = 4
VERIFIED = 3
# A candidate whose bfloat16 loss is this near the best is run in float32. It is in nats, summed over the passage.
MARGIN = 0.25
# bfloat16 differences have a fixed cost, which pays off from this many candidates, and positions to run, on.
_FEWEST_CANDIDATES_FOR_LOW_PRECISION = 10
_FEWEST_POSITIONS_FOR_LOW_PRECISION = 400

type Candidates = Int[Tensor, " candidate"]


class Flip(NamedTuple):
    """What one step tried. Both losses are means over the tokens that count, with the best candidate and afterwards."""

    position: int
    old_token: int
    new_token: int
    candidate_loss: float
    loss: float
    accepted: bool


class GreedySearch:
    """The present tokens of one passage, and the loss of each token that the objective counts.

    Args:
        engine: Runs the model.
        tokens: The clean passage.
        positions: All the positions that will be visited.
        options: How to search.
        insertable: The ids that may be put in.
        low_precision: The means for bfloat16 differences, if they may be used.

    Attributes:
        run: The run of the present tokens, which holds for the first `n_valid` positions. A step reads only those
            before its own, so after a flip the later ones are run again only as far as a step needs them.
        weights: Whether each token's loss counts. Entry t belongs to token t + 1, as it does in `losses`.
        evaluated: How many token positions have been run for candidates: the cost, on any machine.
    """

    def __init__(
        self,
        engine: Engine,
        tokens: Tokens,
        positions: Sequence[int],
        options: HotflipOptions,
        insertable: Int[Tensor, " token"],
        low_precision: LowPrecision | None = None,
    ) -> None:
        self.engine = engine
        self.options = options
        self.insertable = insertable
        self.low_precision = low_precision
        self.precision_used = engine.precision
        self.embedding, _ = affine(engine.bridge.embed)
        self.evaluated = 0

        self.tokens = tokens.clone()
        self.last = len(tokens) - 1
        self.run = engine.run([tokens], engine.prefix_names)[0]
        self.n_valid = len(tokens)
        self.weights = torch.ones(self.last, device=engine.device)
        if options.objective == "untouched":
            self.weights[[position - 1 for position in positions if position > 0]] = 0
        self.losses = self.run.prediction.at(slice(-1)).surprisal(tokens[1:]) * self.weights
        self.loss = float(self.losses.sum())

    def step(self, position: int) -> Flip:
        """Tries the shortlist at one position, and keeps the best candidate if it raises the true loss."""
        self._run_up_to(position)
        own_losses = self.own_losses(position)
        candidates = self._finalists(position, self.shortlist(position, own_losses), own_losses)
        losses = self._losses_with(position, candidates, own_losses, stop=self.last)
        totals = losses.sum(1)
        best = int(totals.argmax())

        old_token = int(self.tokens[position])
        new_token = int(candidates[best])
        total = float(totals[best])
        accepted = total > self.loss
        if accepted:
            self.tokens[position] = new_token
            self.n_valid = position
            self.losses = losses[best]
            self.loss = total
        n_counted = max(1.0, float(self.weights.sum()))
        return Flip(position, old_token, new_token, total / n_counted, self.loss / n_counted, accepted)

    def _length_for(self, stop: int) -> int:
        """Returns how many tokens to run for the outputs before `stop`. A user's hooks must see the whole sequence."""
        return len(self.tokens) if self.engine.needs_whole_sequences else stop

    def _run_up_to(self, position: int) -> None:
        if self.n_valid < position:
            length = self._length_for(position)
            row = Row(self.tokens[:length].clone(), self.run, start=self.n_valid)
            self.run = self.engine.run([row], self.engine.prefix_names)[0]
            self.n_valid = length

    # The shortlist

    def own_losses(self, position: int) -> Float[Tensor, " vocab"]:
        """Returns every token's own loss at a position, which the previous position's logits give without a run."""
        if position == 0:
            return torch.zeros(self.engine.d_vocab, device=self.engine.device)
        logits = self.run.prediction.at(slice(position - 1, position)).logits()[0]
        return -logits.log_softmax(-1) * self.weights[position - 1]

    def gradient(self, position: int) -> Float[Tensor, " d_embedding"]:
        """Returns the gradient of the later tokens' loss at the row of the embedding matrix that a position reads."""
        row = self.embedding[self.tokens[position]].float()
        if position == self.last:
            return torch.zeros_like(row)

        def total_loss(prediction: Prediction) -> Float[Tensor, "1 1"]:
            return self._weighted_losses(prediction, position, self.last).sum(-1, keepdim=True)

        scoring = Scoring(np.arange(position, self.last), self.run.prediction, argmax=False, score=total_loss)
        ((_, backward),) = self.engine.backward_passes([Row(self.tokens, self.run, position)], [scoring], [EMBEDDING])
        column = position - backward.start
        embedded = backward.activations[EMBEDDING][column].float()
        # Gemma's embedding module multiplies each row by the root of the width. A row of zeros shows no scale.
        scale = (embedded.norm() / row.norm()).nan_to_num(1)
        return backward.gradients[EMBEDDING][0, column].float() * scale

    def shortlist(self, position: int, own_losses: Float[Tensor, " vocab"]) -> Candidates:
        """Returns the tokens whose embeddings lie farthest along the gradient."""
        allowed = self.insertable[self.insertable != int(self.tokens[position])]
        scores = product(self.gradient(position)[None], self.embedding)[0, allowed]
        size = min(self.options.candidates, len(allowed))
        if self.options.search == "fast":
            # The gradient sees only the later tokens' losses. Half of the places go by the whole predicted loss.
            by_whole_loss = (scores + own_losses[allowed]).topk((size + 1) // 2).indices
            scores[by_whole_loss] = torch.inf
        return allowed[scores.topk(size).indices]

    # Scoring candidates

    def _finalists(self, position: int, candidates: Candidates, own_losses: Float[Tensor, " vocab"]) -> Candidates:
        """Returns the candidates that are run in full and in float32: all, unless a cheaper look rules some out."""
        if self.options.search == "fast" and self.last - position > LOOKAHEAD and len(candidates) > VERIFIED:
            totals = self._losses_with(position, candidates, own_losses, stop=position + LOOKAHEAD).sum(1)
            return candidates[totals.topk(VERIFIED).indices]
        nearby = self._neighbourhood(position, len(candidates))
        if nearby is None:
            return candidates
        self.precision_used = LOW_PRECISION_NAME
        totals = self._losses_with(position, candidates, own_losses, self.last, nearby).sum(1)
        # An overflow says nothing about the loss, so such a candidate is verified too.
        has_overflowed = ~totals.isfinite()
        best = totals.masked_fill(has_overflowed, -torch.inf).max()
        return candidates[has_overflowed | (totals >= best - MARGIN)]

    def _neighbourhood(self, position: int, n_candidates: int) -> Neighbourhood | None:
        """Returns the means to run candidates as bfloat16 differences from the present tokens, if that pays off."""
        n_later = self.last - position
        if self.low_precision is None or n_later == 0:
            return None
        pays_off = (
            n_candidates >= _FEWEST_CANDIDATES_FOR_LOW_PRECISION
            and n_candidates * n_later >= _FEWEST_POSITIONS_FOR_LOW_PRECISION
        )
        if (self.low_precision.forced or pays_off) and self.low_precision.fits(n_later):
            return Neighbourhood(self.low_precision, Row(self.tokens[:-1], self.run, position))
        return None

    def _losses_with(
        self,
        position: int,
        candidates: Candidates,
        own_losses: Float[Tensor, " vocab"],
        stop: int,
        nearby: Neighbourhood | None = None,
    ) -> Float[Tensor, "candidate token"]:
        """Returns the loss of every token up to token `stop`, with each candidate at the position."""
        up_to_position = self.losses[:position].repeat(len(candidates), 1)
        if position > 0:
            up_to_position[:, -1] = own_losses[candidates]
        return torch.cat([up_to_position, self._later_losses(position, candidates, stop, nearby)], 1)

    def _later_losses(
        self, position: int, candidates: Candidates, stop: int, nearby: Neighbourhood | None
    ) -> Float[Tensor, "candidate later"]:
        engine = self.engine
        read = np.arange(position, stop)
        losses = torch.zeros(len(candidates), len(read), device=engine.device)
        if not len(read):
            return losses
        sequences = self.tokens[: self._length_for(stop)].repeat(len(candidates), 1)
        sequences[:, position] = candidates.cpu()

        def work(indices: Sequence[int], batch: Batch) -> tuple[Sequence[int], Tensor]:
            if nearby is None:
                prediction = engine.readout.predict(engine.forward(batch, {}))
            else:
                prediction = nearby.readout.rough(nearby.forward(batch.rows), torch.arange(len(read)))
            return indices, self._weighted_losses(prediction, position, stop)

        self.evaluated += losses.numel()
        rows = [Row(sequence, self.run, position, read=read) for sequence in sequences]
        for indices, batch_losses in engine.batched(rows, work):
            losses[list(indices)] = batch_losses
        return losses

    def _weighted_losses(self, prediction: Prediction, position: int, stop: int) -> Float[Tensor, "row later"]:
        """Returns the losses of the tokens after `position` and up to `stop`, from the predictions before them."""
        return prediction.surprisal(self.tokens[position + 1 : stop + 1]) * self.weights[position:stop]

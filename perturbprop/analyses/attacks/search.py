"""HotFlip's greedy search on one passage (Ebrahimi et al. 2018, as Chan et al. 2026 apply it)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.architecture import affine
from perturbprop.engine.base import Engine, Scoring
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.kernels import product
from perturbprop.engine.low_precision.differences import NAME, LowPrecision, Neighbourhood
from perturbprop.engine.readout import Prediction
from perturbprop.graph.sites import EMBEDDING

LOOKAHEAD = 4
VERIFIED = 3
# In nats, summed over the passage. A candidate whose bfloat16 loss is this near the best is run in float32.
MARGIN = 0.25
Candidates = Int[Tensor, " candidate"]


@dataclass(frozen=True)
class Strategy:
    candidates: int
    search: str
    objective: str
    precision: str
    ordinary: Int[Tensor, " token"]  # the ids that may be inserted


class Search:
    """The current tokens of one passage, and the loss of each token that the objective counts.

    `run` holds for the first `valid` positions. A step reads only the positions before its own, so after a flip the
    later ones are run again only as far as a step needs them.
    """

    def __init__(
        self,
        engine: Engine,
        tokens: Int[Tensor, " pos"],
        positions: Sequence[int],
        strategy: Strategy,
        low: LowPrecision | None = None,
    ) -> None:
        self.low = low
        self.engine, self.strategy, self.precision = engine, strategy, engine.precision
        self.embedding = affine(engine.bridge.embed)[0]
        self.run = engine.run([tokens], engine.prefix_names)[0]
        self.tokens, self.valid = self.run.tokens.clone(), len(tokens)
        # Entry t of the weights and the losses belongs to token t + 1.
        self.weights = torch.ones(len(tokens) - 1, device=engine.device)
        if strategy.objective == "untouched":
            self.weights[[position - 1 for position in positions if position]] = 0
        self.losses = self.run.prediction.at(slice(-1)).surprisal(tokens[1:]) * self.weights
        self.loss = float(self.losses.sum())
        self.evaluated = 0  # token positions run for candidates: the cost, on any machine

    def gradient(self, position: int) -> Float[Tensor, " d_embedding"]:
        """Of the summed loss, with respect to the row of the embedding matrix that `position` reads.

        Earlier tokens' losses have none.
        """
        row = self.embedding[self.tokens[position]].float()
        if position == len(self.weights):
            return torch.zeros_like(row)

        def total(prediction: Prediction) -> Float[Tensor, "1 1"]:
            return self._losses(prediction, position, len(self.weights)).sum(-1, keepdim=True)

        scoring = Scoring(np.arange(position, len(self.weights)), self.run.prediction, False, total)
        ((_, trace),) = self.engine.traces([Row(self.tokens, self.run, position)], [scoring], [EMBEDDING])
        embedded, gradient = (
            x[..., position - trace.start, :] for x in (trace.activations[EMBEDDING], trace.gradients[EMBEDDING][0])
        )
        # Gemma's embedding module multiplies each row by the root of the width. A row of zeros shows no scale.
        return gradient.float() * (embedded.float().norm() / row.norm()).nan_to_num(1)

    def _losses(self, prediction: Prediction, position: int, stop: int) -> Float[Tensor, "row later"]:
        """Of the tokens after `position` and up to `stop`, given the predictions just before them."""
        return prediction.surprisal(self.tokens[position + 1 : stop + 1]) * self.weights[position:stop]

    def own_losses(self, position: int) -> Float[Tensor, " vocab"]:
        """Every token's own loss at `position`, which the previous position's logits give without a run."""
        if not position:
            return torch.zeros(self.engine.d_vocab, device=self.engine.device)
        logits = self.run.prediction.at(slice(position - 1, position)).logits()[0]
        return -logits.log_softmax(-1) * self.weights[position - 1]

    def shortlist(self, position: int, own_losses: Float[Tensor, " vocab"]) -> Candidates:
        embedding = self.embedding
        allowed = self.strategy.ordinary[self.strategy.ordinary != int(self.tokens[position])]
        scores = product(self.gradient(position)[None].to(embedding.dtype), embedding)[0, allowed].float()
        size = min(self.strategy.candidates, len(allowed))
        if self.strategy.search == "fast":
            # The gradient sees only the later tokens' losses. Half of the places go by the whole predicted loss.
            scores[(scores + own_losses[allowed]).topk((size + 1) // 2).indices] = torch.inf
        return allowed[scores.topk(size).indices]

    def _length(self, stop: int) -> int:
        """How many tokens to run for the outputs before `stop`."""
        return len(self.tokens) if self.engine.user_hooks else stop

    def _later_losses(
        self, position: int, candidates: Candidates, stop: int, near: Neighbourhood | None
    ) -> Float[Tensor, "candidate later"]:
        """With each candidate at `position`, the losses of the tokens after it, up to token `stop`."""
        engine, read = self.engine, np.arange(position, stop)
        losses = torch.zeros(len(candidates), len(read), device=engine.device)
        if not len(read):
            return losses
        tokens = self.tokens[: self._length(stop)].repeat(len(candidates), 1)
        tokens[:, position] = candidates.cpu()

        def work(indices: Sequence[int], batch: Batch) -> tuple[Sequence[int], Tensor]:
            if near is None:
                prediction = engine.readout.predict(engine.forward(batch, {}))
            else:
                prediction = near.readout.rough(near.forward(batch.rows), torch.arange(len(read)))
            return indices, self._losses(prediction, position, stop)

        self.evaluated += losses.numel()
        for indices, found in engine.batched([Row(own, self.run, position, read=read) for own in tokens], work):
            losses[list(indices)] = found
        return losses

    def step(self, position: int) -> dict[str, Any]:
        """Try the shortlist at one position, keep the best if it raises the true loss, and say what happened."""
        engine, end, old = self.engine, len(self.weights), int(self.tokens[position])
        if self.valid < position:
            length = self._length(position)
            row = Row(self.tokens[:length].clone(), self.run, self.valid)
            self.run, self.valid = engine.run([row], engine.prefix_names)[0], length
        own_losses = self.own_losses(position)
        candidates = self.shortlist(position, own_losses)
        earlier = self.losses[:position].repeat(len(candidates), 1)
        if position:
            earlier[:, -1] = own_losses[candidates]

        def losses(chosen: Tensor, stop: int, near: Neighbourhood | None = None) -> Float[Tensor, "chosen scored"]:
            return torch.cat([earlier[chosen], self._later_losses(position, candidates[chosen], stop, near)], 1)

        chosen = torch.arange(len(candidates), device=engine.device)
        if self.strategy.search == "fast" and end - position > LOOKAHEAD and len(chosen) > VERIFIED:
            chosen = losses(chosen, position + LOOKAHEAD).sum(1).topk(VERIFIED).indices
        elif (near := self._near(position, len(chosen))) is not None:
            estimates = losses(chosen, end, near).sum(1).nan_to_num(torch.inf, torch.inf, torch.inf)
            # An overflow says nothing about the loss, so it is verified too.
            chosen = chosen[estimates >= estimates.masked_fill(estimates.isinf(), -torch.inf).max() - MARGIN]
            self.precision = NAME
        true = losses(chosen, end)
        totals = true.sum(1)
        winner = int(totals.argmax())
        new, total = int(candidates[chosen[winner]]), float(totals[winner])
        accepted = total > self.loss
        if accepted:
            self.tokens[position] = new
            self.valid, self.losses, self.loss = position, true[winner], total
        counted = max(1.0, float(self.weights.sum()))
        return {
            "position": position,
            "old_token": old,
            "new_token": new,
            "candidate_loss": total / counted,
            "loss": self.loss / counted,
            "accepted": accepted,
        }

    def _near(self, position: int, candidates: int) -> Neighbourhood | None:
        """The runs near the current one, if so many candidates repay making them."""
        later, low = len(self.weights) - position, self.low
        if low and later and (low.forced or (candidates >= 10 and later * candidates >= 400)) and low.fits(later):
            return Neighbourhood(low, Row(self.tokens[:-1], self.run, position))
        return None

"""HotFlip's greedy search on one passage (Ebrahimi et al. 2018, as Chan et al. 2026 apply it)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.behavior import token_losses
from perturbprop.engine.activations import EMBEDDING, Run
from perturbprop.engine.base import Engine
from perturbprop.engine.kernels import product
from perturbprop.engine.memory import in_batches
from perturbprop.engine.weights import affine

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
        self, engine: Engine, tokens: Int[Tensor, " pos"], positions: Sequence[int], strategy: Strategy
    ) -> None:
        self.engine, self.strategy, self.precision = engine, strategy, engine.precision
        self.embedding = affine(engine.bridge.embed)[0]
        self.run = engine.run([tokens], engine.generate_names)[0]
        self.tokens, self.valid = self.run.tokens.clone(), len(tokens)
        # Entry t of the weights and the losses belongs to token t + 1.
        self.weights = torch.ones(len(tokens) - 1, device=engine.device)
        if strategy.objective == "untouched":
            self.weights[[position - 1 for position in positions if position]] = 0
        self.losses = token_losses(self.run) * self.weights
        self.loss = float(self.losses.sum())
        self.evaluated = 0  # token positions run for candidates: the cost, on any machine

    def gradient(self, position: int) -> Float[Tensor, " d_embedding"]:
        """Of the summed loss, with respect to the row of the embedding matrix that `position` reads.

        Earlier tokens' losses have none.
        """
        row = self.embedding[self.tokens[position]].float()
        if position == len(self.weights):
            return torch.zeros_like(row)

        def loss(rest: Run) -> list[Tensor]:
            return [(token_losses(rest) * self.weights[position:]).sum()]

        run, (gradients,) = self.engine.gradients(self.tokens, [EMBEDDING], loss, self.run, position)
        # Gemma's embedding module multiplies each row by the root of the width. A row of zeros shows no scale.
        scale = (run.activations[EMBEDDING][0].float().norm() / row.norm()).nan_to_num(1)
        return gradients[EMBEDDING][0].float() * scale

    def own_losses(self, position: int) -> Float[Tensor, " vocab"]:
        """Every token's own loss at `position`, which the previous position's logits give without a run."""
        if not position:
            return torch.zeros(self.engine.d_vocab, device=self.engine.device)
        logits = self.run.prediction.at(slice(position - 1, position)).logits()[0]
        return -logits.log_softmax(-1) * self.weights[position - 1]

    def shortlist(self, position: int, own_losses: Float[Tensor, " vocab"]) -> Candidates:
        embedding = self.embedding
        allowed = self.strategy.ordinary[self.strategy.ordinary != self.tokens[position]]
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
        self, engine: Engine, position: int, candidates: Candidates, stop: int
    ) -> Float[Tensor, "candidate later"]:
        """With each candidate at `position`, the losses of the tokens after it, up to token `stop`."""
        current, length = self.tokens, self._length(stop)
        if stop == position:
            return torch.zeros(len(candidates), 0, device=engine.device)

        def work(batch: Any) -> Tensor:
            tokens = current[:length].repeat(len(batch), 1)
            tokens[:, position] = batch
            output = engine.forward(tokens, {}, self.run, position)[:, : stop - position]
            prediction = engine.predict(output, torch.arange(position, stop))
            return prediction.surprisal(current[position + 1 : stop + 1]) * self.weights[position:stop]

        self.evaluated += len(candidates) * (stop - position)
        return torch.cat(list(in_batches(candidates, engine.batch_size(length, position), work)))  # type: ignore[arg-type]

    def step(self, position: int) -> dict[str, Any]:
        """Try the shortlist at one position, keep the best if it raises the true loss, and say what happened."""
        engine, end, old = self.engine, len(self.weights), int(self.tokens[position])
        if self.valid < position:
            length = self._length(position)
            self.run, self.valid = engine.rerun(self.run, self.tokens[:length].clone(), self.valid), length
        own_losses = self.own_losses(position)
        candidates = self.shortlist(position, own_losses)
        earlier = self.losses[:position].repeat(len(candidates), 1)
        if position:
            earlier[:, -1] = own_losses[candidates]

        def losses(engine: Engine, chosen: Tensor, stop: int) -> Float[Tensor, "chosen scored"]:
            return torch.cat([earlier[chosen], self._later_losses(engine, position, candidates[chosen], stop)], 1)

        chosen = torch.arange(len(candidates), device=engine.device)
        if self.strategy.search == "fast" and end - position > LOOKAHEAD and len(chosen) > VERIFIED:
            chosen = losses(engine, chosen, position + LOOKAHEAD).sum(1).topk(VERIFIED).indices
        elif (near := self._near(position, len(chosen))) is not engine:
            estimates = losses(near, chosen, end).sum(1).nan_to_num(torch.inf, torch.inf, torch.inf)
            # An overflow says nothing about the loss, so it is verified too.
            chosen = chosen[estimates >= estimates.masked_fill(estimates.isinf(), -torch.inf).max() - MARGIN]
            self.precision = near.precision
        true = losses(engine, chosen, end)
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

    def _near(self, position: int, candidates: int) -> Engine:
        later, precision = len(self.weights) - position, self.strategy.precision
        if later and (
            precision == "bfloat16" or (precision == "auto" and candidates >= 10 and later * candidates >= 400)
        ):
            return self.engine.near(replace(self.run, tokens=self.tokens), position, forced=precision == "bfloat16")
        return self.engine

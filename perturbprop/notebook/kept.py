"""Keeps what has been computed for a model, for as long as its weights and hooks stay the same."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.heads.result import HeadScores
from perturbprop.analyses.heads.scores import head_scores
from perturbprop.engine.architecture import user_hooks
from perturbprop.engine.borrowing import lock_of
from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.files.texts import load_texts
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.maths.metrics import merge_keys

KEPT_BYTES = 1 << 30  # beyond this, the patterns of the oldest pairs are dropped
_SCORED_PASSAGES = 8


class PairAttention(NamedTuple):
    """Every head's attention on both sides of one pair.

    Attributes:
        patterns: The attention between aligned tokens, with keys summed into the spans that end at them.
        received: For each side, the attention that each single token gets, summed over the queries.
    """

    patterns: Float[Tensor, "side layer head query key"]
    received: list[Float[Tensor, "layer head key"]]


def state_of(model: Model) -> Hashable:
    """Returns a value that changes when the model's weights or hooks do.

    What a hook does cannot be read, so its effect on a few tokens stands in for it.
    """
    with lock_of(model.bridge):  # or another thread's patches would pass for the user's hooks
        hook_keys = tuple(hook.key for hook in user_hooks(model.bridge))
        if not hook_keys:
            return model.weight_sketch()
        with model.session() as engine:
            (run,) = engine.run([torch.arange(1, min(24, engine.context))])
        return model.weight_sketch(), hook_keys, run.prediction.output.cpu().numpy().tobytes()


class KeptRuns:
    """The head scores and attention patterns of a model in one state. It keeps no reference to the model."""

    def __init__(self, state: Hashable) -> None:
        self.state = state
        self._scores: dict[str, HeadScores] = {}
        self._attention: OrderedDict[Hashable, PairAttention] = OrderedDict()

    def scores(self, model: Model, protocol: str) -> HeadScores:
        """Returns the heads' scores on the bundled sample."""
        if protocol not in self._scores:
            texts = load_texts("sample")[:_SCORED_PASSAGES]
            window = min(128, model.bridge.cfg.n_ctx - 1)
            self._scores[protocol] = head_scores(model, texts, protocol=protocol, max_tokens=window, progress=False)
        return self._scores[protocol]

    def attention(self, model: Model, pair: Pair) -> PairAttention:
        """Returns every head's attention on this pair."""
        key = tuple(part.numpy().tobytes() for part in (*pair.tokens, pair.alignment))
        if key not in self._attention:
            while sum(kept.patterns.nbytes for kept in self._attention.values()) > KEPT_BYTES:
                self._attention.popitem(last=False)
            self._attention[key] = _run_pair(model, pair)
        return self._attention[key]


def _run_pair(model: Model, pair: Pair) -> PairAttention:
    n_aligned = len(pair.alignment)
    if not n_aligned:
        raise InputError("No token of this pair is aligned, so there is nothing to lay side by side.")
    patterns = torch.full((len(Side), model.n_layers, model.n_heads, n_aligned, n_aligned), torch.nan)
    received = [torch.zeros(model.n_layers, model.n_heads, len(tokens)) for tokens in pair.tokens]
    with model.session() as engine:
        names = hook_names(["pattern"], engine.attention_layers)
        # One side is run at a time, and each layer is freed as it is merged, since long texts' patterns take gigabytes.
        for side in Side:
            span_ends = pair.alignment[:, side].to(engine.device)
            (run,) = engine.run([pair.tokens[side]], names)
            for layer, name in zip(engine.attention_layers, names, strict=True):
                rows = run.activations.pop(name)[:, span_ends].float()
                patterns[side, layer] = merge_keys(rows, span_ends)
                received[side][layer] = rows.sum(1)
    return PairAttention(patterns, received)

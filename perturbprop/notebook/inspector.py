"""`inspect_head`: shows one head on one pair, from runs that are kept so that the next head is instant."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.heads.copying import TOP_K, OVCircuits, why_undefined
from perturbprop.analyses.heads.result import HeadScores, check_same_model
from perturbprop.engine.architecture import layers_with
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.engine.transfers import constant
from perturbprop.errors import InputError, check_index
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.maths.metrics import span_entropy
from perturbprop.notebook.inspection import HeadInspection
from perturbprop.notebook.kept import KeptRuns, state_of
from perturbprop.results.frames import rows_where

SOURCES = 3  # how many of each side's most attended tokens are put through the OV circuit

_KEPT_BY_BRIDGE: WeakKeyDictionary[torch.nn.Module, KeptRuns] = WeakKeyDictionary()


def inspect_head(
    model: ModelLike, pair: Pair, layer: int, head: int, *, scores: HeadScores | None = None
) -> HeadInspection:
    """Shows one head on one pair: clean and perturbed attention, entropy per token, its scores and what it promotes.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pair: One pair, such as `pairs[0]`.
        layer: The head's layer, from 0.
        head: Its number in that layer, from 0.
        scores: The result of `head_scores` for this model. Without it, the first call scores the bundled sample.

    Returns:
        One row per aligned token, with `patterns`, `scores` and `promoted`.

    Example:
        >>> pp.inspect_head(model, pairs[0], layer=0, head=1).plot()
    """
    model = as_model(model)
    model.check(pair, single=True)
    check_index("layer", layer, model.n_layers)
    check_index("head", head, model.n_heads)
    state = state_of(model)
    kept = _KEPT_BY_BRIDGE.get(model.bridge)
    if kept is None or kept.state != state:
        kept = KeptRuns(state)
        _KEPT_BY_BRIDGE[model.bridge] = kept
    return Inspector(model, pair.protocol, scores, kept).inspect(pair, layer, head)


def token_entropy(patterns: Float[Tensor, "*batch query key"]) -> Float[Tensor, "*batch query"]:
    """Returns each aligned token's entropy. The first token has only itself to attend to, and so has none."""
    entropy = span_entropy(patterns, torch.arange(patterns.shape[-1]), first=1)
    return F.pad(entropy, (1, 0), value=torch.nan)


class Inspector:
    """Makes the inspections of one model in one state, for `inspect_head` and for the explorer."""

    def __init__(self, model: Model, protocol: str, given_scores: HeadScores | None, kept: KeptRuns) -> None:
        if given_scores is not None:
            if not isinstance(given_scores, HeadScores):
                raise InputError(f"scores must be the result of pp.head_scores, not a {type(given_scores).__name__}.")
            check_same_model(given_scores.frame, model.name, model.n_layers, model.n_heads, "scores")
        self.model = model
        self.protocol = protocol
        self.given_scores = given_scores
        self.kept = kept

    @property
    def scores(self) -> HeadScores:
        return self.given_scores or self.kept.scores(self.model, self.protocol)

    def inspect(self, pair: Pair, layer: int, head: int) -> HeadInspection:
        attention_layers = layers_with(self.model.bridge, "pattern")
        if layer not in attention_layers:
            raise InputError(f"Layer {layer} of {self.model.name} has no attention: choose from {attention_layers}.")
        patterns = self.kept.attention(self.model, pair).patterns[:, layer, head]
        info = {
            "model": self.model.name,
            "layer": layer,
            "head": head,
            "heads": self.model.n_layers * self.model.n_heads,
        }
        return HeadInspection(
            _token_rows(pair, patterns),
            info,
            patterns=patterns.numpy().copy(),
            scores=rows_where(self._ranked_scores, {"layer": layer, "head": head}),
            promoted=self._promoted(pair, layer, head),
        )

    @cached_property
    def _ranked_scores(self) -> pd.DataFrame:
        return self.scores.summary()

    def _promoted(self, pair: Pair, layer: int, head: int) -> pd.DataFrame:
        """Returns what the head's OV circuit promotes for each of the tokens that it attends to most."""
        columns = ["side", "position", "token", "promotes"]
        if why_undefined(self.model.bridge):
            return pd.DataFrame(columns=columns)
        sources = self._most_attended(pair, layer, head)
        vocabulary = pair.vocabulary
        with self.model.session() as engine:
            logits = OVCircuits(engine, self.protocol).logits(layer, head, constant(list(sources), engine.device))
        promoted = logits[:, : vocabulary.size].topk(TOP_K).indices.tolist()
        rows = [
            (side.label, position, vocabulary.label([token]), vocabulary.labels(top_tokens))
            for (token, (side, position)), top_tokens in zip(sources.items(), promoted, strict=True)
        ]
        return pd.DataFrame(rows, columns=columns)

    def _most_attended(self, pair: Pair, layer: int, head: int) -> dict[int, tuple[Side, int]]:
        """Returns the side and position of each most attended token, leaving out the attention sink at position 0."""
        received = self.kept.attention(self.model, pair).received
        sources: dict[int, tuple[Side, int]] = {}
        for side in Side:
            positions = received[side][layer, head, 1:].argsort(descending=True)[:SOURCES] + 1
            for position in positions.tolist():
                sources.setdefault(int(pair.tokens[side][position]), (side, position))
        return sources


def _token_rows(pair: Pair, patterns: Float[Tensor, "side query key"]) -> pd.DataFrame:
    """Returns a row for each aligned token, with one head's entropy there on both sides."""
    clean_entropy, perturbed_entropy = token_entropy(patterns).double().numpy()
    is_compared = np.zeros(len(pair.alignment), dtype=bool)
    is_compared[pair.compared_rows] = True
    return pd.DataFrame(
        {
            "position": pair.alignment[:, Side.CLEAN].numpy(),
            "perturbed_position": pair.alignment[:, Side.PERTURBED].numpy(),
            "clean_token": pair.span_labels(Side.CLEAN),
            "perturbed_token": pair.span_labels(Side.PERTURBED),
            "edited": (pair.edit_distance == 0).numpy(),
            "compared": is_compared,
            "entropy_clean": clean_entropy,
            "entropy_perturbed": perturbed_entropy,
            "entropy_delta": perturbed_entropy - clean_entropy,
        }
    )

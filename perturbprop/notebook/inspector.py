"""`inspect_head`: one head on one pair, from runs that are kept so that the next head is instant."""

from collections import OrderedDict
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.copying import TOP, OVCircuits, undefined_circuit
from perturbprop.analyses.heads import head_scores
from perturbprop.engine.architecture import layers_with, user_hooks
from perturbprop.engine.borrowing import lock_of
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError, check_index
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.files.texts import load_texts
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.maths.metrics import merge_keys, span_entropy
from perturbprop.results.heads import HeadScores, check_model
from perturbprop.results.inspection import HeadInspection

KEPT_BYTES = 1 << 30
SOURCES = 3  # how many of each side's most attended tokens are put through the OV circuit
Patterns = Float[Tensor, "side layer head query key"]


class Attended(NamedTuple):
    patterns: Patterns  # between aligned tokens, with keys summed into the spans that end at them
    received: list[Float[Tensor, "layer head key"]]  # by side: each single token's attention, summed over the queries


def state_of(model: Model) -> tuple[Any, ...]:
    """Changes when the model's weights do. What a hook does cannot be read, so its effect on a few tokens stands in."""
    with lock_of(model.bridge):  # or another thread's patches would pass for the user's hooks
        hooks = [hook.key for hook in user_hooks(model.bridge)]
        if not hooks:
            return model.weight_sketch()
        with model.session() as engine:
            (run,) = engine.run([torch.arange(1, min(24, engine.context))])
        return *model.weight_sketch(), *hooks, run.prediction.output.cpu().numpy().tobytes()


class Kept:
    """What has been computed for a model, for as long as its `state_of` stays the same."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.scores: dict[str, HeadScores] = {}
        self.attended: OrderedDict[Any, Attended] = OrderedDict()


class Inspector:
    def __init__(self, model: Model, protocol: str, scores: HeadScores | None, kept: Kept) -> None:
        if scores is not None:
            if not isinstance(scores, HeadScores):
                raise InputError(f"scores must be the result of pp.head_scores, not a {type(scores).__name__}.")
            check_model(scores.frame, model.name, model.n_layers, model.n_heads, "scores")
        self.model, self.protocol, self.given, self.kept = model, protocol, scores, kept

    @cached_property
    def scores(self) -> HeadScores:
        if self.given is None and self.protocol not in self.kept.scores:
            window = min(128, self.model.bridge.cfg.n_ctx - 1)
            self.kept.scores[self.protocol] = head_scores(
                self.model, load_texts("sample")[:8], protocol=self.protocol, max_tokens=window, progress=False
            )
        return self.given or self.kept.scores[self.protocol]

    def attended(self, pair: Pair) -> Attended:
        key, kept = tuple(part.numpy().tobytes() for part in (*pair.tokens, pair.alignment)), self.kept.attended
        if key not in kept:
            if not len(pair.alignment):
                raise InputError("No token of this pair is aligned, so there is nothing to lay side by side.")
            while kept and sum(old.patterns.nbytes for old in kept.values()) > KEPT_BYTES:
                kept.popitem(last=False)
            heads = self.model.n_layers, self.model.n_heads
            merged = torch.full((2, *heads, *[len(pair.alignment)] * 2), torch.nan)
            received = [torch.zeros(*heads, len(tokens)) for tokens in pair.tokens]
            with self.model.session() as engine:
                names = hook_names(["pattern"], engine.attention_layers)
                # A side at a time, and each layer freed as it is merged: long texts' patterns take gigabytes.
                for side, ends in enumerate(pair.alignment.to(engine.device).T):
                    patterns = engine.run([pair.tokens[side]], names)[0].activations
                    for layer, name in zip(engine.attention_layers, names, strict=True):
                        rows = patterns.pop(name)[:, ends].float()
                        merged[side, layer], received[side][layer] = merge_keys(rows, ends), rows.sum(1)
            kept[key] = Attended(merged, received)
        return kept[key]

    def entropy(
        self, pair: Pair, layer: Any = slice(None), head: Any = slice(None)
    ) -> Float[Tensor, "side *heads span"]:
        """Per aligned token. The first has only itself to attend to, and so none."""
        patterns = self.attended(pair).patterns[:, layer, head]
        return torch.nn.functional.pad(
            span_entropy(patterns, torch.arange(patterns.shape[-1]), 1), (1, 0), value=torch.nan
        )

    def inspect(self, pair: Pair, layer: int, head: int) -> HeadInspection:
        if layer not in (attending := layers_with(self.model.bridge, "pattern")):
            raise InputError(f"Layer {layer} of {self.model.name} has no attention: choose from {attending}.")
        patterns, entropy = (
            self.attended(pair).patterns[:, layer, head],
            self.entropy(pair, layer, head).double().numpy(),
        )
        rows = np.arange(len(pair.alignment))
        frame = pd.DataFrame(
            {
                "position": pair.alignment[:, 0].numpy(),
                "perturbed_position": pair.alignment[:, 1].numpy(),
                "clean_token": pair.span_labels(0),
                "perturbed_token": pair.span_labels(1),
                "edited": (pair.edit_distance == 0).numpy(),
                "compared": np.isin(rows, rows[pair.compared_rows]),
                "entropy_clean": entropy[0],
                "entropy_perturbed": entropy[1],
                "entropy_delta": entropy[1] - entropy[0],
            }
        )
        scores = self._score_table[(self._score_table["layer"] == layer) & (self._score_table["head"] == head)]
        info = {
            "model": self.model.name,
            "layer": layer,
            "head": head,
            "heads": self.model.n_layers * self.model.n_heads,
        }
        return HeadInspection(frame, info, patterns.numpy().copy(), scores, self._promoted(pair, layer, head))

    @cached_property
    def _score_table(self) -> pd.DataFrame:
        return self.scores.summary()

    def _promoted(self, pair: Pair, layer: int, head: int) -> pd.DataFrame:
        """What the OV circuit promotes for the most attended tokens, apart from the sink at position 0."""
        columns = ["side", "position", "token", "promotes"]
        if undefined_circuit(self.model.bridge):
            return pd.DataFrame(columns=columns)
        sources: dict[int, tuple[str, int]] = {}
        for name, tokens, received in zip(
            ("clean", "perturbed"), pair.tokens, self.attended(pair).received, strict=True
        ):
            for position in (received[layer, head, 1:].argsort(descending=True)[:SOURCES] + 1).tolist():
                sources.setdefault(int(tokens[position]), (name, position))
        circuits, vocabulary = OVCircuits(self.model.bridge, self.protocol), pair.vocabulary
        with torch.no_grad():
            best = (
                circuits.logits(layer, head, torch.tensor(list(sources), dtype=torch.long))[:, : vocabulary.size]
                .topk(TOP)
                .indices
            )
        rows = [
            (*where, vocabulary.label([token]), vocabulary.labels(top))
            for (token, where), top in zip(sources.items(), best.tolist(), strict=True)
        ]
        return pd.DataFrame(rows, columns=columns)


_KEPT: WeakKeyDictionary[Any, Kept] = WeakKeyDictionary()


def inspect_head(
    model: ModelLike, pair: Pair, layer: int, head: int, *, scores: HeadScores | None = None
) -> HeadInspection:
    """One head on one pair: clean and perturbed attention, entropy per token, its scores and what it promotes.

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
    if model.bridge not in _KEPT or _KEPT[model.bridge].state != state:
        _KEPT[model.bridge] = Kept(state)
    return Inspector(model, pair.protocol, scores, _KEPT[model.bridge]).inspect(pair, layer, head)

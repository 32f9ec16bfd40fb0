"""What a perturbation does to the residual stream: CKA, and the cosine per token."""

import math
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.rows import Columns, Rows, broadcast
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError, check_count
from perturbprop.graph.sites import FINAL_NORM, hook_names
from perturbprop.inputs.files.texts import unrelated_text
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.maths.metrics import centred_gram, cosine, gram_alignment, kept_dimensions
from perturbprop.results.comparison import FARTHEST, PropagationMap

FEWEST_POSITIONS = 16
States = Float[Tensor, "layer pos d_model"]


class Residuals:
    """Reads and measures the residual stream after each block, as one protocol defines it."""

    def __init__(self, engine: Engine, protocol: str, drop: int) -> None:
        check_count("drop_dimensions", drop, least=0)
        if drop >= engine.d_model:
            raise InputError(f"drop_dimensions={drop} leaves none of the model's {engine.d_model}: lower it.")
        self.engine, self.protocol, self.drop = engine, protocol, drop
        self.names = hook_names(["resid_post"], range(engine.n_layers))
        if protocol == "paper" and FINAL_NORM in engine.bridge.hook_dict:
            self.names[-1] = FINAL_NORM
        self._unrelated: Run | None = None
        self._known: WeakKeyDictionary[Run, Any] = WeakKeyDictionary()

    def states(self, run: Run, positions: Int[Tensor, " pos"]) -> States:
        rows: Any = positions
        if len(positions) and int(positions[-1] - positions[0]) == len(positions) - 1:
            rows = slice(int(positions[0]), int(positions[-1]) + 1)
        return torch.stack([run.activations[name][rows] for name in self.names]).float()

    @cached_property
    def _unrelated_tokens(self) -> Int[Tensor, " pos"]:
        """The fixed text, repeated if the context is longer."""
        tokenization = Tokenization.of(self.engine.bridge, self.protocol)
        ids = tokenization.vocabulary.encode([unrelated_text()])[0].ids
        return torch.tensor([*tokenization.prefix, *np.resize(ids, tokenization.room).tolist()])

    def unrelated(self, positions: Int[Tensor, " pos"]) -> States:
        needed = int(positions[-1]) + 1 if len(positions) else 2
        if self._unrelated is None or len(self._unrelated.tokens) < needed:
            # Some slack, so that slightly longer pairs do not each cost a run.
            self._unrelated = self.engine.run([self._unrelated_tokens[: needed + needed // 8]], self.names)[0]
        return self.states(self._unrelated, positions)

    def kept(self, pair: Pair, clean: Run) -> Float[Tensor, "layer 1 d_model"]:
        """Dimensions to keep. Too few compared positions cannot rank them, so the whole clean side then does."""
        few = len(pair.compared) < FEWEST_POSITIONS
        positions = torch.arange(1, len(clean.tokens)) if few else pair.compared[:, 0]
        return kept_dimensions(self.states(clean, positions), self.drop)

    def _cka(self, gram: Tensor | None, other: States) -> Float[Tensor, " layer"]:
        if gram is None:
            return torch.full((len(other),), math.nan, dtype=torch.float64)
        return gram_alignment(gram, centred_gram(other, self.protocol == "aligned"))

    def _clean_side(self, pair: Pair, clean: Run) -> tuple[Tensor, States, Tensor | None, Tensor, Tensor]:
        """The kept dimensions, the states in them, their Gram matrices, and the floors of CKA and the cosine.

        The next condition often compares the same positions, so the last answer is kept while the run lives.
        """
        positions, known = self._known.get(clean, (None, None))
        if positions is None or not torch.equal(positions, pair.compared):
            kept = self.kept(pair, clean)
            before, gram = self.states(clean, pair.compared[:, 0]).mul_(kept), None
            unrelated = self.unrelated(pair.compared[:, 1]).mul_(kept)
            if len(pair.compared) >= FEWEST_POSITIONS:
                gram = centred_gram(before, self.protocol == "aligned")
            known = kept, before, gram, self._cka(gram, unrelated), cosine(before, unrelated).cpu()
            self._known[clean] = pair.compared, known
        return known

    def measure(self, pair: Pair, clean: Run, perturbed: Run) -> tuple[Columns, Columns]:
        """The pair's `geometry` and `propagation` rows."""
        kept, before, gram, floor, far = self._clean_side(pair, clean)
        layers, after = np.arange(len(before)), self.states(perturbed, pair.compared[:, 1]).mul_(kept)
        cka = self._cka(gram, after)
        reason = "a layer does not vary over the positions" if cka.isnan().any() else ""
        reason = f"CKA needs {FEWEST_POSITIONS} compared positions" if gram is None else reason
        cosines = cosine(before, after).cpu()
        geometry = broadcast(
            sample=pair.sample,
            layer=layers,
            cka=cka,
            cka_floor=floor,
            cosine=cosines.mean(-1),
            cosine_floor=far.mean(-1),
            reason=reason,
        )
        distance = pair.edit_distance[pair.compared_rows].clamp_max(FARTHEST)
        found = distance[distance >= 0].unique()
        member = (distance[:, None] == found).float()
        change, unrelated = ((1 - values) @ member / member.sum(0) for values in (cosines, far))
        return geometry, broadcast(
            sample=pair.sample, layer=layers[:, None], distance=found, change=change, change_floor=unrelated
        )


def propagation(model: ModelLike, pair: Pair, *, drop_dimensions: int = 5) -> PropagationMap:
    """Where one pair's change enters and how far it spreads.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pair: One pair, such as `pairs[0]`.
        drop_dimensions: How many dimensions of the largest variance to leave out, as they would swamp the cosine.

    Returns:
        The cosine between the two sides' states at every layer and aligned token.

    Example:
        >>> pp.propagation(model, pairs[0]).plot()
    """
    model = as_model(model)
    model.check(pair, single=True)
    with model.session() as engine:
        residuals = Residuals(engine, pair.protocol, drop_dimensions)
        clean, perturbed = engine.run([pair.clean_tokens, pair.perturbed_tokens], residuals.names)
        kept = residuals.kept(pair, clean)
        old, new = pair.alignment.T
        before = residuals.states(clean, old) * kept
        cosines, far = (
            cosine(before, after * kept) for after in (residuals.states(perturbed, new), residuals.unrelated(new))
        )
    rows = broadcast(
        sample=pair.sample,
        layer=np.arange(len(cosines))[:, None],
        position=old,
        perturbed_position=new,
        clean_token=pair.span_labels(0),
        perturbed_token=pair.span_labels(1),
        distance=pair.edit_distance,
        cosine=cosines,
        cosine_floor=far,
        change=1 - cosines,
    )
    return PropagationMap(Rows([rows]).to_frame(model=model.name), model.describe(engine))

"""Measures what a perturbation does to the residual stream: CKA over a whole text, and the cosine for each token.

Each measure has a *floor*: its value with an unrelated text in place of the perturbed one.
"""

import math
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.levels.token_figures import FARTHEST
from perturbprop.analyses.row_blocks import RowBlock, broadcast
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.errors import InputError
from perturbprop.graph.sites import FINAL_NORM, hook_names
from perturbprop.inputs.files.texts import unrelated_text
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.maths.metrics import centred_gram, cosine, gram_alignment, kept_dimensions

FEWEST_POSITIONS = 16  # with fewer points than this, CKA and the dimension are mostly noise

type States = Float[Tensor, "layer pos d_model"]
type DimensionMask = Float[Tensor, "layer 1 d_model"]
type Grams = Float[Tensor, "layer pos pos"]


class _CleanSide(NamedTuple):
    """All that a pair's measures need of the clean run and the unrelated text, at the positions `compared`."""

    compared: Int[Tensor, "n 2"]
    mask: DimensionMask
    states: States
    grams: Grams | None  # None if there are too few positions for CKA
    cka_floor: Float[Tensor, " layer"]
    cosine_floor: Float[Tensor, "layer pos"]


class Residuals:
    """Reads and measures the residual stream after each block, as one protocol defines it."""

    def __init__(self, engine: Engine, protocol: str, drop_dimensions: int) -> None:
        if drop_dimensions >= engine.d_model:
            raise InputError(
                f"drop_dimensions={drop_dimensions} leaves none of the model's {engine.d_model}: lower it."
            )
        self.engine = engine
        self.protocol = protocol
        self.drop_dimensions = drop_dimensions
        self.names = hook_names(["resid_post"], range(engine.n_layers))
        # The paper reads Hugging Face's hidden states, the last of which follows the final norm.
        if protocol == "paper" and FINAL_NORM in engine.bridge.hook_dict:
            self.names[-1] = FINAL_NORM
        self._unrelated_run: Run | None = None
        self._clean_sides: WeakKeyDictionary[Run, _CleanSide] = WeakKeyDictionary()

    def states(self, run: Run, positions: Int[Tensor, " pos"]) -> States:
        """Returns a copy of a run's residuals at some positions, which are in increasing order."""
        are_consecutive = len(positions) > 0 and int(positions[-1] - positions[0]) == len(positions) - 1
        rows = slice(int(positions[0]), int(positions[-1]) + 1) if are_consecutive else positions  # a slice is faster
        return torch.stack([run.activations[name][rows] for name in self.names]).float()

    @cached_property
    def _unrelated_tokens(self) -> Tokens:
        """The fixed text, repeated until it fills the context."""
        tokenization = Tokenization.of(self.engine.bridge, self.protocol)
        ids = tokenization.vocabulary.encode([unrelated_text()])[0].ids
        return torch.tensor([*tokenization.prefix, *np.resize(ids, tokenization.room).tolist()])

    def unrelated_states(self, positions: Int[Tensor, " pos"]) -> States:
        """Returns the residuals of the unrelated text at some positions."""
        needed = int(positions[-1]) + 1 if len(positions) else 2
        if self._unrelated_run is None or len(self._unrelated_run.tokens) < needed:
            # An eighth more is run, so that slightly longer pairs do not each cost another run.
            tokens = self._unrelated_tokens[: needed + needed // 8]
            self._unrelated_run = self.engine.run([tokens], self.names)[0]
        return self.states(self._unrelated_run, positions)

    def dimension_mask(self, pair: Pair, clean: Run) -> DimensionMask:
        """Returns 0 for the dimensions of largest clean variance, and 1 for the others."""
        if len(pair.compared) >= FEWEST_POSITIONS:
            positions = pair.compared[:, Side.CLEAN]
        else:  # too few to rank the dimensions, so the whole clean side does that
            positions = torch.arange(1, len(clean.tokens))
        return kept_dimensions(self.states(clean, positions), self.drop_dimensions)

    def _grams(self, states: States) -> Grams:
        return centred_gram(states, self.protocol == "aligned")

    def _cka(self, clean_grams: Grams | None, states: States) -> Float[Tensor, " layer"]:
        if clean_grams is None:
            return torch.full((len(states),), math.nan, dtype=torch.float64)
        return gram_alignment(clean_grams, self._grams(states))

    def _clean_side(self, pair: Pair, clean: Run) -> _CleanSide:
        """The next condition often compares the same positions, so the last answer is kept while the run lives."""
        known = self._clean_sides.get(clean)
        if known is not None and torch.equal(known.compared, pair.compared):
            return known
        mask = self.dimension_mask(pair, clean)
        states = self.states(clean, pair.compared[:, Side.CLEAN]).mul_(mask)
        unrelated = self.unrelated_states(pair.compared[:, Side.PERTURBED]).mul_(mask)
        grams = self._grams(states) if len(pair.compared) >= FEWEST_POSITIONS else None
        cosine_floor = cosine(states, unrelated).cpu()
        side = _CleanSide(pair.compared, mask, states, grams, self._cka(grams, unrelated), cosine_floor)
        self._clean_sides[clean] = side
        return side

    def measure(self, pair: Pair, clean: Run, perturbed: Run) -> tuple[RowBlock, RowBlock]:
        """Returns the pair's rows of the tables `geometry` and `propagation`."""
        clean_side = self._clean_side(pair, clean)
        states = self.states(perturbed, pair.compared[:, Side.PERTURBED]).mul_(clean_side.mask)
        cka = self._cka(clean_side.grams, states)
        cosines = cosine(clean_side.states, states).cpu()
        reason = ""
        if clean_side.grams is None:
            reason = f"CKA needs {FEWEST_POSITIONS} compared positions"
        elif cka.isnan().any():
            reason = "a layer does not vary over the positions"
        geometry = broadcast(
            sample=pair.sample,
            layer=np.arange(len(states)),
            cka=cka,
            cka_floor=clean_side.cka_floor,
            cosine=cosines.mean(-1),
            cosine_floor=clean_side.cosine_floor.mean(-1),
            reason=reason,
        )
        return geometry, _change_by_distance(pair, cosines, clean_side.cosine_floor)


def _change_by_distance(pair: Pair, cosines: Float[Tensor, "layer pos"], floor: Float[Tensor, "layer pos"]) -> RowBlock:
    """Averages 1 - cosine over the positions that are equally far from the last edit."""
    distance_of_position = pair.edit_distance[pair.compared_rows].clamp_max(FARTHEST)
    distances = distance_of_position[distance_of_position >= 0].unique()
    membership = (distance_of_position[:, None] == distances).float()
    counts = membership.sum(0)
    return broadcast(
        sample=pair.sample,
        layer=np.arange(len(cosines))[:, None],
        distance=distances,
        change=(1 - cosines) @ membership / counts,
        change_floor=(1 - floor) @ membership / counts,
    )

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
from perturbprop.engine.transfers import as_index
from perturbprop.errors import InputError
from perturbprop.graph.sites import FINAL_NORM, hook_names
from perturbprop.inputs.files.texts import unrelated_text
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.maths.metrics import centred_gram, cosine, gram_alignment, gram_matrix, kept_dimensions

FEWEST_POSITIONS = 16  # with fewer points than this, CKA and the dimension are mostly noise

type States = Float[Tensor, "layer pos d_model"]
type DimensionMask = Float[Tensor, "layer 1 d_model"]
type Grams = Float[Tensor, "layer pos pos"]


class Likeness(NamedTuple):
    """What says how like the clean states some others are, at the compared positions."""

    grams: Grams | None  # the others' own, or None if there are too few positions for CKA
    cosines: Float[Tensor, "layer pos"]


class GeometryMeasures(NamedTuple):
    """All of a pair's geometry that is computed on the model's device."""

    clean_grams: Grams | None
    perturbed: Likeness
    unrelated: Likeness


class _CleanSide(NamedTuple):
    """All that a pair's measures need of the clean run and the unrelated text, at the positions `compared`."""

    compared: Int[Tensor, "n 2"]
    mask: DimensionMask
    states: States
    grams: Grams | None
    unrelated: Likeness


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
        rows = as_index(positions, self.engine.device)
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

    def _clean_side(self, pair: Pair, clean: Run) -> _CleanSide:
        """The next condition often compares the same positions, so the last answer is kept while the run lives."""
        known = self._clean_sides.get(clean)
        if known is not None and torch.equal(known.compared, pair.compared):
            return known
        mask = self.dimension_mask(pair, clean)
        states = self.states(clean, pair.compared[:, Side.CLEAN]).mul_(mask)
        unrelated = self.unrelated_states(pair.compared[:, Side.PERTURBED]).mul_(mask)
        side = _CleanSide(pair.compared, mask, states, _grams(states), _likeness(states, unrelated))
        self._clean_sides[clean] = side
        return side

    def measure(self, pair: Pair, clean: Run, perturbed: Run) -> GeometryMeasures:
        """Does the part of a pair's measures that needs its states."""
        clean_side = self._clean_side(pair, clean)
        states = self.states(perturbed, pair.compared[:, Side.PERTURBED]).mul_(clean_side.mask)
        return GeometryMeasures(clean_side.grams, _likeness(clean_side.states, states), clean_side.unrelated)


def _grams(states: States) -> Grams | None:
    return gram_matrix(states) if states.shape[1] >= FEWEST_POSITIONS else None


def _likeness(clean: States, other: States) -> Likeness:
    return Likeness(_grams(other), cosine(clean, other))


def geometry_rows(pair: Pair, measures: GeometryMeasures) -> tuple[RowBlock, RowBlock]:
    """Returns a pair's rows of the tables `geometry` and `propagation`, from its measures on the host."""
    clean_grams, perturbed, unrelated = measures
    n_layers = len(perturbed.cosines)
    reason = ""
    if clean_grams is None or perturbed.grams is None or unrelated.grams is None:
        cka = cka_floor = torch.full((n_layers,), math.nan)
        reason = f"CKA needs {FEWEST_POSITIONS} compared positions"
    else:
        debiased = pair.protocol == "aligned"
        clean_centred = centred_gram(clean_grams, debiased)
        cka = gram_alignment(clean_centred, centred_gram(perturbed.grams, debiased))
        cka_floor = gram_alignment(clean_centred, centred_gram(unrelated.grams, debiased))
        if cka.isnan().any():
            reason = "a layer does not vary over the positions"
    geometry = broadcast(
        sample=pair.sample,
        layer=np.arange(n_layers),
        cka=cka,
        cka_floor=cka_floor,
        cosine=perturbed.cosines.mean(-1),
        cosine_floor=unrelated.cosines.mean(-1),
        reason=reason,
    )
    return geometry, _change_by_distance(pair, perturbed.cosines, unrelated.cosines)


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

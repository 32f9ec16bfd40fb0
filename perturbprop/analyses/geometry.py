"""What a perturbation does to the residual stream: CKA, cosine per token, and intrinsic dimension."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.rows import Block, block, to_frame
from perturbprop.engine.activations import FINAL_NORM, Run, hook_names
from perturbprop.engine.base import Engine
from perturbprop.engine.model import as_model
from perturbprop.errors import InputError, check_count
from perturbprop.inputs.pairs import Pair, common_prefix
from perturbprop.inputs.texts import unrelated_text
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.maths.metrics import centred_gram, cosine, gram_alignment, kept_dimensions, twonn
from perturbprop.results.comparison import FARTHEST, PropagationMap

FEWEST_POSITIONS = 16
CLOUD_SIZE = 500
States = Float[Tensor, "layer pos d_model"]


class Residuals:
    """Reads and measures the residual stream after each block, as one protocol defines it."""

    def __init__(self, engine: Engine, protocol: str, drop: int) -> None:
        check_count("drop_dimensions", drop, least=0)
        if drop >= engine.d_model:
            raise InputError(f"drop_dimensions={drop} leaves none of the model's {engine.d_model}: lower it.")
        self.engine, self.protocol, self.drop = engine, protocol, drop
        self.names = hook_names(["resid_post"], range(engine.n_layers))
        if protocol == "paper":
            self.names[-1] = FINAL_NORM
        self._unrelated: Run | None = None

    def states(self, run: Run, positions: Int[Tensor, " pos"]) -> States:
        return torch.stack([run.activations[name] for name in self.names])[:, positions].float()

    @cached_property
    def _unrelated_tokens(self) -> Int[Tensor, " pos"]:
        """The fixed text, repeated if the context is longer."""
        tokenization = Tokenization.of(self.engine.bridge, self.protocol)
        ids = tokenization.vocabulary.encode([unrelated_text()])[0].ids
        return torch.tensor([*tokenization.prefix, *np.resize(ids, tokenization.room).tolist()])

    def unrelated(self, positions: Int[Tensor, " pos"]) -> States:
        needed = int(positions[-1]) + 1
        if self._unrelated is None or len(self._unrelated.tokens) < needed:
            # Some slack, so that slightly longer pairs do not each cost a run.
            self._unrelated = self.engine.run([self._unrelated_tokens[: needed + needed // 8]], self.names)[0]
        return self.states(self._unrelated, positions)

    def kept(self, pair: Pair, clean: Run, compared: States) -> Float[Tensor, "layer 1 d_model"]:
        """Dimensions to keep. Too few compared positions cannot rank them, so the whole clean side then does."""
        few = len(pair.compared) < FEWEST_POSITIONS
        return kept_dimensions(
            self.states(clean, torch.arange(1, len(clean.tokens))) if few else compared, self.drop
        )

    def measure(self, pair: Pair, clean: Run, before: States, after: States) -> tuple[Block, Block]:
        """The pair's `geometry` and `propagation` rows, from both sides' states at the compared positions."""
        layers, kept = np.arange(len(before)), self.kept(pair, clean, before)
        before, after = before * kept, after * kept
        cka = floor = torch.full((len(layers),), math.nan)
        reason = f"CKA needs {FEWEST_POSITIONS} compared positions"
        if len(pair.compared) >= FEWEST_POSITIONS:
            debiased, unrelated = self.protocol == "aligned", self.unrelated(pair.compared[:, 1]).mul_(kept)
            gram = centred_gram(before, debiased)
            cka, floor = (gram_alignment(gram, centred_gram(side, debiased)) for side in (after, unrelated))
            reason = "a layer does not vary over the positions" if cka.isnan().any() else ""
        cosines = cosine(before, after).cpu()
        geometry = block(
            sample=pair.sample, layer=layers, cka=cka, cka_floor=floor, cosine=cosines.mean(-1), reason=reason
        )
        distance = pair.edit_distance[pair.compared_rows].clamp_max(FARTHEST)
        found = distance[distance >= 0].unique()
        member = (distance[:, None] == found).float()
        change = (1 - cosines) @ member / member.sum(0)
        return geometry, block(sample=pair.sample, layer=layers[:, None], distance=found, change=change)


class Cloud:
    """The seeded points of one group of passages. They are chosen from the tokens, before anything is run."""

    def __init__(self, group: int, pairs: Sequence[Pair]) -> None:
        self.group, self.points = group, dict[int, tuple[States, States]]()
        fresh = []
        for index, pair in enumerate(pairs):
            # A state depends only on the tokens so far, so a repeated prefix is a repeated point.
            clean = max((common_prefix(pair.clean_tokens, p.clean_tokens) for p in pairs[:index]), default=0)
            perturbed = max(
                (common_prefix(pair.perturbed_tokens, p.perturbed_tokens) for p in pairs[:index]), default=0
            )
            rows = (pair.compared >= torch.tensor([clean, perturbed])).all(1).nonzero()[:, 0]
            fresh.extend((pair.sample, row) for row in rows.tolist())
        self.repeated = sum(len(pair.compared) for pair in pairs) - len(fresh)
        chosen = np.array(fresh, dtype=int).reshape(-1, 2)[
            np.sort(np.random.default_rng(0).permutation(len(fresh))[:CLOUD_SIZE])
        ]
        self.rows = {pair.sample: torch.from_numpy(chosen[chosen[:, 0] == pair.sample, 1]) for pair in pairs}
        self.result: Block | None = None

    def add(self, pair: Pair, before: States, after: States) -> None:
        """Take this pair's points. The last pair of the group sets `result`, and frees them."""
        if self.result is not None:
            return
        rows = self.rows[pair.sample]
        self.points[pair.sample] = before[:, rows], after[:, rows]
        if len(self.points) < len(self.rows):
            return
        sides = [torch.cat(side, 1) for side in zip(*self.points.values(), strict=True)]
        size = sides[0].shape[1]
        enough = size >= FEWEST_POSITIONS
        clean, perturbed = (
            np.array([twonn(layer) if enough else math.nan for layer in side]) for side in sides
        )
        self.result = block(
            group=self.group,
            layer=np.arange(len(clean)),
            id_clean=clean,
            id_perturbed=perturbed,
            id_delta=perturbed - clean,
            points=size,
            repeated=self.repeated,
            reason="" if enough else f"dimension needs {FEWEST_POSITIONS} distinct points",
        )
        self.points.clear()


def propagation(model: Any, pair: Pair, *, drop_dimensions: int = 5) -> PropagationMap:
    """Where one pair's change enters and how far it spreads: the cosine at every layer and aligned token."""
    model = as_model(model)
    model.check(pair, single=True)
    with model.session() as engine:
        residuals = Residuals(engine, pair.protocol, drop_dimensions)
        clean, perturbed = engine.run([pair.clean_tokens, pair.perturbed_tokens], residuals.names)
        kept = residuals.kept(pair, clean, residuals.states(clean, pair.compared[:, 0]))
        old, new = pair.alignment.T
        cosines = cosine(residuals.states(clean, old) * kept, residuals.states(perturbed, new) * kept)
    rows = block(
        sample=pair.sample,
        layer=np.arange(len(cosines))[:, None],
        position=old,
        perturbed_position=new,
        clean_token=pair.span_labels(0),
        perturbed_token=pair.span_labels(1),
        distance=pair.edit_distance,
        cosine=cosines,
        change=1 - cosines,
    )
    return PropagationMap(to_frame([rows], model=model.name), model.describe(engine))

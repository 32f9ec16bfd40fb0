"""The intrinsic dimension of the residual stream, on points pooled from each group of passages."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from perturbprop.analyses.geometry import FEWEST_POSITIONS, Residuals, States
from perturbprop.analyses.rows import Columns, broadcast
from perturbprop.engine.activations import Run
from perturbprop.inputs.pairs.pair import Pair, common_prefix
from perturbprop.maths.metrics import twonn
from perturbprop.results.table import GROUP_SIZE

CLOUD_SIZE = 500


class Cloud:
    """The seeded points of one group of passages. They are chosen from the tokens, before anything is run.

    The conditions of a group share `measured`, so that a cloud of the same states is measured once.
    """

    def __init__(self, group: int, pairs: Sequence[Pair], measured: dict[Any, Float[np.ndarray, " layer"]]) -> None:
        self.group, self.measured = group, measured
        fresh: list[tuple[int, ...]] = []
        for index, pair in enumerate(pairs):
            # A state depends only on the tokens so far, so a repeated prefix is a repeated point.
            seen = [
                max((common_prefix(pair.tokens[side], other.tokens[side]) for other in pairs[:index]), default=0)
                for side in (0, 1)
            ]
            fresh += [
                (pair.sample, *row) for row in pair.compared[(pair.compared >= torch.tensor(seen)).all(1)].tolist()
            ]
        self.repeated = sum(len(pair.compared) for pair in pairs) - len(fresh)
        order = np.sort(np.random.default_rng(0).permutation(len(fresh))[:CLOUD_SIZE])
        chosen = torch.tensor(fresh, dtype=torch.long).reshape(-1, 3)[torch.from_numpy(order)]
        self.size = len(chosen)
        self.positions = {pair.sample: chosen[chosen[:, 0] == pair.sample, 1:].T for pair in pairs}
        self.keys = [
            tuple((p.tokens[side].numpy().tobytes(), *self.positions[p.sample][side].tolist()) for p in pairs)
            for side in (0, 1)
        ]
        self.points: dict[int, list[States]] = {}
        self.result: Columns | None = None

    def _dimension(self, side: int) -> Float[np.ndarray, " layer"]:
        if self.keys[side] not in self.measured:
            layers = zip(*(sides[side] for sides in self.points.values()), strict=True)
            enough = self.size >= FEWEST_POSITIONS
            self.measured[self.keys[side]] = np.array(
                [twonn(torch.cat(layer)) if enough else math.nan for layer in layers]
            )
        return self.measured[self.keys[side]]

    def add(self, pair: Pair, runs: Sequence[Run], residuals: Residuals) -> None:
        """Take this pair's points. The last pair of the group sets `result`, and frees them."""
        if self.result is not None:
            return
        self.points[pair.sample] = list(map(residuals.states, runs, self.positions[pair.sample], strict=True))
        if len(self.points) < len(self.positions):
            return
        clean, perturbed = self._dimension(0), self._dimension(1)
        self.result = broadcast(
            group=self.group,
            layer=np.arange(len(clean)),
            id_clean=clean,
            id_perturbed=perturbed,
            id_delta=perturbed - clean,
            points=self.size,
            repeated=self.repeated,
            reason="" if self.size >= FEWEST_POSITIONS else f"dimension needs {FEWEST_POSITIONS} distinct points",
        )
        self.points.clear()


class Clouds:
    """Each condition's cloud of each group, held from the group's first pair to its last, whatever the batches."""

    def __init__(self, samples: Sequence[int], conditions: Sequence[Mapping[int, Pair]]) -> None:
        groups = [tuple(samples[start : start + GROUP_SIZE]) for start in range(0, len(samples), GROUP_SIZE)]
        # A last, incomplete group is left out, unless it is the only one.
        self.groups = {sample: group for group in groups if len(group) == len(groups[0]) for sample in group}
        self.conditions, self.open = conditions, dict[tuple[int, tuple[int, ...]], Cloud]()
        self.measured: dict[tuple[int, ...], dict[Any, Any]] = defaultdict(dict)

    def add(self, condition: int, pair: Pair, runs: Sequence[Run], residuals: Residuals) -> None:
        if (group := self.groups.get(pair.sample)) is None:
            return
        if (condition, group) not in self.open:
            pairs = [self.conditions[condition][sample] for sample in group if sample in self.conditions[condition]]
            self.open[condition, group] = Cloud(group[0] // GROUP_SIZE, pairs, self.measured[group])
        self.open[condition, group].add(pair, runs, residuals)

    def finished(self) -> list[tuple[int, Columns]]:
        """The condition and the rows of each cloud that has become whole since the last call."""
        done = [(key[0], cloud.result) for key, cloud in self.open.items() if cloud.result]
        self.open = {key: cloud for key, cloud in self.open.items() if not cloud.result}
        self.measured.clear()  # the open clouds keep their own
        return done

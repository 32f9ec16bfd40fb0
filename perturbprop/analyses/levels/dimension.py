"""Estimates the intrinsic dimension of the residual stream, on points that are pooled from each group of passages."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import batched

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.levels.geometry import FEWEST_POSITIONS, Residuals, States
from perturbprop.analyses.row_blocks import RowBlock, broadcast
from perturbprop.engine.activations import Run
from perturbprop.inputs.pairs.pair import Pair, Side, common_prefix
from perturbprop.maths.metrics import twonn
from perturbprop.results.conditions import GROUP_SIZE

CLOUD_SIZE = 500  # the most points of one estimate

type Dimensions = Float[np.ndarray, " layer"]
type _Group = tuple[int, ...]  # its samples


class PointCloud:
    """The seeded points of one group of passages. They are chosen from the tokens, before anything is run.

    Args:
        group: The group's number.
        pairs: Its pairs under one condition.
        measured: The estimates so far, which the group's conditions share, so that equal states are measured once.
    """

    def __init__(self, group: int, pairs: Sequence[Pair], measured: dict[Hashable, Dimensions]) -> None:
        self.group = group
        self.pairs = pairs
        self.measured = measured

        distinct = _distinct_points(pairs)
        self.n_repeated = sum(len(pair.compared) for pair in pairs) - len(distinct)
        chosen_rows = np.sort(np.random.default_rng(0).permutation(len(distinct))[:CLOUD_SIZE])
        chosen = distinct[torch.from_numpy(chosen_rows)]
        self.size = len(chosen)
        # For each sample, these hold its chosen positions on each side, and once it has been run, their states.
        self.positions = {pair.sample: chosen[chosen[:, 0] == pair.sample, 1:].T for pair in pairs}
        self.states: dict[int, Sequence[States]] = {}
        self.result: RowBlock | None = None

    def add(self, pair: Pair, states: Sequence[States]) -> None:
        """Takes this pair's points on each side. The last pair of the group sets `result`, and frees them."""
        if self.result is not None:
            return
        self.states[pair.sample] = states
        if len(self.states) < len(self.pairs):
            return
        clean = self._dimensions(Side.CLEAN)
        perturbed = self._dimensions(Side.PERTURBED)
        self.result = broadcast(
            group=self.group,
            layer=np.arange(len(clean)),
            id_clean=clean,
            id_perturbed=perturbed,
            id_delta=perturbed - clean,
            points=self.size,
            repeated=self.n_repeated,
            reason="" if self.size >= FEWEST_POSITIONS else f"dimension needs {FEWEST_POSITIONS} distinct points",
        )
        self.states.clear()

    def _dimensions(self, side: Side) -> Dimensions:
        # The same tokens and positions give the same states.
        key = tuple(
            (pair.tokens[side].numpy().tobytes(), *self.positions[pair.sample][side].tolist()) for pair in self.pairs
        )
        if key not in self.measured:
            by_layer = zip(*(sides[side] for sides in self.states.values()), strict=True)
            has_enough = self.size >= FEWEST_POSITIONS
            self.measured[key] = np.array([twonn(torch.cat(states)) if has_enough else math.nan for states in by_layer])
        return self.measured[key]


def _distinct_points(pairs: Sequence[Pair]) -> Int[Tensor, "point 3"]:
    """Returns the sample and both positions of each compared place, unless an earlier pair has the same state there.

    A state depends only on the tokens so far, so a repeated prefix is a repeated point, which TwoNN cannot use.
    """
    points = []
    for index, pair in enumerate(pairs):
        repeated_lengths = [
            max((common_prefix(pair.tokens[side], other.tokens[side]) for other in pairs[:index]), default=0)
            for side in Side
        ]
        is_new = (pair.compared >= torch.tensor(repeated_lengths)).all(1)
        points += [(pair.sample, *positions) for positions in pair.compared[is_new].tolist()]
    return torch.tensor(points, dtype=torch.long).reshape(-1, 3)


class PointClouds:
    """Each condition's cloud of each group, held from the group's first pair to its last, whatever the batches."""

    def __init__(self, samples: Sequence[int], conditions: Sequence[Mapping[int, Pair]]) -> None:
        groups = list(batched(samples, GROUP_SIZE, strict=False))
        # A last, incomplete group is left out, unless it is the only one.
        self.group_of = {sample: group for group in groups if len(group) == len(groups[0]) for sample in group}
        self.conditions = conditions
        self.open: dict[tuple[int, _Group], PointCloud] = {}
        self.measured: dict[_Group, dict[Hashable, Dimensions]] = defaultdict(dict)

    def points(self, condition_index: int, pair: Pair, runs: Sequence[Run], residuals: Residuals) -> list[States]:
        """Returns each side's states at the positions that the pair's cloud needs, or nothing if it is in no cloud."""
        group = self.group_of.get(pair.sample)
        if group is None:
            return []
        if (condition_index, group) not in self.open:
            condition = self.conditions[condition_index]
            pairs = [condition[sample] for sample in group if sample in condition]
            self.open[condition_index, group] = PointCloud(group[0] // GROUP_SIZE, pairs, self.measured[group])
        positions = self.open[condition_index, group].positions[pair.sample]
        return [residuals.states(runs[side], positions[side]) for side in Side]

    def add(self, condition_index: int, pair: Pair, points: Sequence[States]) -> None:
        """Gives a pair's `points`, on the host, to its cloud."""
        if points:
            self.open[condition_index, self.group_of[pair.sample]].add(pair, points)

    def pop_finished(self) -> list[tuple[int, RowBlock]]:
        """Returns the condition's index and the rows of each cloud that has become whole since the last call."""
        finished = [(index, cloud.result) for (index, _), cloud in self.open.items() if cloud.result]
        self.open = {key: cloud for key, cloud in self.open.items() if not cloud.result}
        self.measured.clear()  # the open clouds keep their own
        return finished

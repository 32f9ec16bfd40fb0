"""The record that describes a metric, and what its functions are given."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.base import Engine
from perturbprop.engine.readout import Prediction
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.maths.ranges import ANY, Range

Scores = Float[Tensor, "*row"]
NOTHING_COMPARED = "no aligned position to compare"


@dataclass(frozen=True)
class Subject:
    """What is being scored: one side of a pair, 0 or 1, with the unpatched clean run's predictions to refer to."""

    pair: Pair
    side: int
    clean: Prediction

    @cached_property
    def reference(self) -> Prediction:
        """The clean predictions at the compared positions."""
        return self.clean.at(self.pair.compared[:, 0])


def compared(pair: Pair, side: int) -> Int[Tensor, " read"]:
    return pair.compared[:, side]


def last(count: int) -> Callable[[Pair, int], Int[Tensor, " read"]]:
    return lambda pair, side: torch.arange(len(pair.tokens[side]) - count, len(pair.tokens[side]))


class Term(NamedTuple):
    """One part of a metric that is a weighted sum: `metric`, on the pair with `appended` tokens on both sides."""

    weight: float
    metric: Metric
    appended: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric has one of `score`, `of_continuations` and `terms`."""

    name: str
    title: str  # for an axis, with its unit
    # The value of each of a batch of predictions, which are at the positions that `reads` gives for one side.
    score: Callable[[Prediction, Subject], Scores] | None = None
    reads: Callable[[Pair, int], Int[Tensor, " read"]] = compared
    # The value of a greedy continuation, given the pair, the clean continuation and the stop tokens.
    of_continuations: Callable[[Pair, list[int], list[int], Set[int]], float] | None = None
    terms: Callable[[Pair, Engine], Sequence[Term]] | None = None
    check: Callable[[Subject], None] | None = None  # refuses what only the clean run shows to be a mistake
    range: Range = ANY  # of its value on one run
    version: int = 1  # raise it when the numbers change meaning, and studies compute them again

    # Its columns in `compare`: the perturbed run's value, its change from the clean run's, or both and the change.
    behavior: Literal["value", "delta", "sides"] | None = None
    patchable: bool = True
    gradient: Literal["everywhere", "not at the clean run", "nowhere"] = "everywhere"
    argmax: bool = False  # it needs each position's likeliest token
    by_index: bool = False  # under a patch, it means something only for pairs that are aligned by index
    answers: bool = False  # it needs pairs that carry their answers
    averaged: bool = False  # a mean over positions of a smooth quantity, which bfloat16 differences can serve
    reads_end: bool = False  # it is read at each side's own last position, which must then be patchable
    relative: bool = False  # of unknown scale, so that rounding is judged against its own size

    @property
    def column(self) -> str:
        """The column of `compare` that grows with the disruption."""
        return self.name if self.behavior == "value" else f"{self.name}_delta"

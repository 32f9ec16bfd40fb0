"""The record that describes a metric.

A metric turns a run's predictions into one number for each pair. It is computed in one of three ways: from the
predictions at some positions (`score`), from a greedy continuation (`of_continuations`), or as a weighted sum of other
metrics (`terms`).

The imports are lazy and the types are aliases, so that a study's settings can be checked without loading PyTorch.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from perturbprop.maths.ranges import ANY, Range
lazy from perturbprop.engine.base import Engine
lazy from perturbprop.engine.readout import Prediction
lazy from perturbprop.inputs.pairs.pair import Pair, Side
lazy from perturbprop.metrics.scored_run import ScoredRun

type Scores = Float[Tensor, "*row"]
type Positions = Int[Tensor, " read"]
type ScoreFunction = Callable[[Prediction, ScoredRun], Scores]
type PositionsFunction = Callable[[Pair, Side], Positions]
type ContinuationFunction = Callable[[Pair, list[int], list[int], Set[int]], float]
type TermsFunction = Callable[[Pair, Engine], Sequence[Term]]
type CheckFunction = Callable[[ScoredRun], None]

NOTHING_COMPARED = "no aligned position to compare"


def compared_positions(pair: Pair, side: Side) -> Positions:
    """Returns one side's positions that are compared with the other side's."""
    return pair.compared[:, side]


def last_positions(count: int) -> PositionsFunction:
    """Returns a function that gives each side's own last `count` positions."""

    def positions(pair: Pair, side: Side) -> Positions:
        length = len(pair.tokens[side])
        return torch.arange(length - count, length)

    return positions


@dataclass(frozen=True, eq=False, kw_only=True)
class Metric:
    """A number that is read from a run. It has exactly one of `score`, `of_continuations` and `terms`.

    Attributes:
        name: What users and tables call it.
        title: Its name on an axis, with its unit in parentheses.
        words: Its name in a sentence, if that is not its title.
        meaning: One sentence for the report's glossary.
        version: Raise it when the numbers change meaning, so that studies compute them again.
        range: The values that it can take on one run.
        score: Gives its value for each of a batch of predictions, which are at the positions that `reads` gives.
        reads: Gives the positions of one side of a pair whose predictions `score` needs.
        of_continuations: Gives its value from the pair, the clean continuation, another one, and the stop tokens.
        terms: Gives the weighted metrics whose sum it is.
        check: Refuses a mistake that only the clean run reveals.
        behavior: The columns that it has in `compare`, if any. They are the perturbed run's `value`, its `delta` from
            the clean run's, or both `sides` and their delta.
        patchable: Whether `patch` offers it.
        has_gradient: Whether the methods that estimate from gradients can use it.
        is_flat_at_clean_run: Whether the clean run is its minimum, so that its gradient there is zero.
        needs_argmax: Whether it needs each position's likeliest token.
        needs_index_alignment: Whether, under a patch, it means something only for pairs that are aligned by index.
        needs_answers: Whether it needs pairs that carry their answers.
        is_smooth_mean: Whether it averages a smooth quantity over positions, so that bfloat16 differences can serve it.
        reads_last_position: Whether it is read at each side's own last position, which must then be patchable.
        has_unknown_scale: Whether its rounding error must be judged against its own size.
    """

    name: str
    title: str = ""
    words: str = ""
    meaning: str = ""
    version: int = 1
    range: Range = ANY

    score: ScoreFunction | None = None
    reads: PositionsFunction = compared_positions
    of_continuations: ContinuationFunction | None = None
    terms: TermsFunction | None = None
    check: CheckFunction | None = None

    behavior: Literal["value", "delta", "sides"] | None = None
    patchable: bool = True
    has_gradient: bool = True
    is_flat_at_clean_run: bool = False
    needs_argmax: bool = False
    needs_index_alignment: bool = False
    needs_answers: bool = False
    is_smooth_mean: bool = False
    reads_last_position: bool = False
    has_unknown_scale: bool = False

    @property
    def column(self) -> str:
        """The column of `compare` that grows with the disruption."""
        return self.name if self.is_distance else f"{self.name}_delta"

    @property
    def is_distance(self) -> bool:
        """Whether it measures from the clean run, so that it is 0 there and no run can score lower."""
        return self.behavior == "value"


class Term(NamedTuple):
    """One part of a metric that is a weighted sum: `metric`, on the pair with `appended` tokens on both sides."""

    weight: float
    metric: Metric
    appended: tuple[int, ...] = ()

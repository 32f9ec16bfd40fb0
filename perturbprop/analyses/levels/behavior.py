"""Measures what a perturbation does to the model's predictions."""

import math
from collections.abc import Sequence, Set

from perturbprop.analyses.row_blocks import RowBlock, broadcast
from perturbprop.engine.activations import Run
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.metrics.record import NOTHING_COMPARED, Metric, Scores
from perturbprop.metrics.scored_run import ScoredRun
from perturbprop.metrics.table import BEHAVIOR

type BehaviorScores = dict[tuple[str, Side], Scores]  # by a metric's name and a side


def behavior_scores(pair: Pair, runs: Sequence[Run]) -> BehaviorScores:
    """Returns the values of the metrics that read predictions, and that find any to read, from each side's run."""
    scores = {}
    for metric in BEHAVIOR:
        for side in [Side.PERTURBED] if metric.is_distance else Side:
            if metric.score and len(positions := metric.reads(pair, side)):
                scored = ScoredRun(pair, side, runs[Side.CLEAN].prediction)
                scores[metric.name, side] = metric.score(runs[side].prediction.at(positions), scored)
    return scores


def behavior_row(
    pair: Pair, scores: BehaviorScores, continuations: Sequence[list[int]], stop_tokens: Set[int]
) -> RowBlock:
    """Returns a pair's one row of behavior.

    Args:
        pair: The pair.
        scores: Its `behavior_scores`.
        continuations: The greedy continuation of each side, or nothing if none were generated.
        stop_tokens: The tokens that end a continuation.
    """

    def value(metric: Metric, side: Side) -> float:
        if metric.of_continuations and continuations:
            return metric.of_continuations(pair, continuations[Side.CLEAN], continuations[side], stop_tokens)
        return float(scores.get((metric.name, side), math.nan))

    columns = {}
    for metric in BEHAVIOR:
        clean = 0 if metric.is_distance else value(metric, Side.CLEAN)
        perturbed = value(metric, Side.PERTURBED)
        if metric.behavior == "sides":
            columns[f"{metric.name}_clean"] = clean
            columns[f"{metric.name}_perturbed"] = perturbed
        columns[metric.column] = float(perturbed - clean)

    reason = ""
    if not len(pair.compared):
        reason = NOTHING_COMPARED
    elif math.isnan(columns["untouched_nll_delta"]):
        reason = "no untouched token to score"
    return broadcast(
        sample=pair.sample,
        **columns,
        generated=min(map(len, continuations), default=0),
        compared=len(pair.compared),
        coverage=pair.coverage,
        achieved_rate=pair.achieved_rate,
        reason=reason,
    )

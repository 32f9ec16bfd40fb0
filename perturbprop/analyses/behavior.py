"""What a perturbation does to the model's predictions."""

import math
from collections.abc import Sequence, Set

from torch import Tensor

from perturbprop.analyses.rows import Columns, broadcast
from perturbprop.engine.activations import Run
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.metrics.record import NOTHING_COMPARED, Metric, Subject
from perturbprop.metrics.table import BEHAVIOR


def measure_behavior(pair: Pair, runs: Sequence[Run], continuations: Sequence[list[int]], stops: Set[int]) -> Columns:
    """One row. `runs` and `continuations` are by side, and the second may be empty."""

    def value(metric: Metric, side: int) -> Tensor | float:
        if metric.of_continuations and continuations:
            return metric.of_continuations(pair, continuations[0], continuations[side], stops)
        if metric.score and len(read := metric.reads(pair, side)):
            return metric.score(runs[side].prediction.at(read), Subject(pair, side, runs[0].prediction))
        return math.nan

    wanted = [(metric, side) for metric in BEHAVIOR for side in ((1,) if metric.behavior == "value" else (0, 1))]
    values = {(metric, side): float(value(metric, side)) for metric, side in wanted}
    columns: dict[str, float] = {}
    for metric in BEHAVIOR:
        if metric.behavior == "sides":
            columns |= {f"{metric.name}_clean": values[metric, 0], f"{metric.name}_perturbed": values[metric, 1]}
        columns[metric.column] = values[metric, 1] - values.get((metric, 0), 0)
    reason = "no untouched token to score" if math.isnan(columns["untouched_nll_delta"]) else ""
    return broadcast(
        sample=pair.sample,
        **columns,
        generated=min(map(len, continuations), default=0),
        compared=len(pair.compared),
        coverage=pair.coverage,
        achieved_rate=pair.achieved_rate,
        reason=reason if len(pair.compared) else NOTHING_COMPARED,
    )

"""`relate_heads`: correlates each head's scores with its response to a perturbation."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.analyses.head_relation.result import HeadRelation
from perturbprop.analyses.heads.result import SCORES, HeadScores
from perturbprop.analyses.levels.result import Attention
from perturbprop.analyses.patching.recovery import Recoveries
from perturbprop.analyses.patching.result import Patching
from perturbprop.errors import InputError
from perturbprop.maths import stats
from perturbprop.maths.correlation import FEWEST_FOR_CORRELATION, correlation_of_means
from perturbprop.results.base import Tables
from perturbprop.results.conditions import CONDITION
from perturbprop.results.frames import Labels, grouped, pivot_cells, stacked

_HEAD_KEYS = ["layer", "head"]


class _Response(NamedTuple):
    """One measure of every head under one condition."""

    labels: Labels
    heads: pd.DataFrame
    values: Float[np.ndarray, "sample head"]
    reason: str = ""  # why all values are missing, if they are


def relate_heads(scores: HeadScores, *responses: Tables | Attention | Patching) -> HeadRelation:
    """Correlates what each head does with how it responds to a perturbation.

    Args:
        scores: The result of `head_scores`.
        *responses: Results of `compare`, for the change in entropy, and of `patch` over heads, for the recovery.

    Returns:
        One row per head and response. Its `summary()` has Spearman's correlations, overall and within layers.

    Example:
        >>> pp.relate_heads(pp.head_scores(model, texts), pp.patch(model, pairs)).summary()
    """
    if not isinstance(scores, HeadScores) or not responses:
        raise InputError("Pass the result of head_scores, then results of compare or patch.")
    frames = []
    correlations = []
    for response in (response for result in responses for response in _responses_in(result)):
        model_scores = scores.frame[scores.frame["model"] == response.labels["model"]]
        if model_scores.empty:
            raise InputError(f"There are no head scores for {response.labels['model']}: compute both on one model.")
        heads = response.heads.astype(int).merge(model_scores[[*_HEAD_KEYS, *SCORES]], how="left")
        with stats.quiet():
            frames.append(heads.assign(**response.labels, value=np.nanmean(response.values, 0)))
        correlated = _correlate(heads, response.values).assign(**response.labels)
        correlations.append(correlated.assign(reason=response.reason) if response.reason else correlated)
    if not frames:
        raise InputError("These results have no per-head response: patch with component='head', not by position.")
    first = [*CONDITION, "seed", "response"]
    return HeadRelation(stacked(frames, first), scores.info, stacked(correlations, first))


def _responses_in(result: object) -> Iterator[_Response]:
    if isinstance(result, Tables):
        result = result.table(Attention, "attention")
    if isinstance(result, Attention):
        for labels, rows in grouped(result.frame, result.condition_keys):
            heads, values = pivot_cells(rows, _HEAD_KEYS, "entropy_delta")
            yield _Response(labels | {"response": "entropy_delta"}, heads, values)
    elif isinstance(result, Patching):
        whole_heads = result.frame[(result.frame["component"] == "head") & result.frame["position"].isna()]
        for labels, rows in grouped(whole_heads, [*result.condition_keys, "metric"]):
            recoveries = Recoveries(rows, _HEAD_KEYS)
            labels["response"] = f"{labels.pop('metric')}_recovery"
            yield _Response(labels, recoveries.cells, recoveries.by_sample, recoveries.whole_reason)
    else:
        raise InputError(f"Cannot relate heads to {type(result).__name__}: pass a result of compare or patch.")


def _correlate(heads: pd.DataFrame, values: Float[np.ndarray, "sample head"]) -> pd.DataFrame:
    """Correlates over the heads that have a response. A score that any of them lacks has no correlation."""
    is_present = ~np.isnan(values)
    n_passages = int(is_present.any(1).sum())
    has_response = is_present.any(0)
    if has_response.any():
        heads = heads[has_response]
        values = values[:, has_response]

    scores = heads[list(SCORES)].to_numpy(float).T
    layers = heads["layer"].to_numpy()
    parts = []
    for scope, strata in (("overall", np.zeros_like(layers)), ("within_layer", layers)):
        correlation = correlation_of_means(scores, values, strata)
        parts.append(pd.DataFrame({"score": SCORES, "scope": scope, **correlation._asdict()}))
    rows = pd.concat(parts, ignore_index=True)

    reason = np.full(len(rows), "", dtype=object)
    reason[rows["ci_low"].isna()] = f"an interval needs {FEWEST_FOR_CORRELATION} passages"
    reason[rows["spearman"].isna()] = "the score or the response is missing or constant"
    return rows.assign(n=n_passages, reason=reason.astype(str))

"""What each head does, and how that relates to its response to a perturbation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice
from perturbprop.maths import stats
from perturbprop.results.comparison import Attention, Comparison
from perturbprop.results.figures import curves, heatmaps
from perturbprop.results.patching import Patching, Ratios
from perturbprop.results.table import CONDITION, Table, split, spread, stacked

SCORES = ("previous_token", "duplicate", "induction", "copying")
_HEAD = ["layer", "head"]


class HeadScores(Table):
    """One row per head. Each score has its interval in `<score>_low` and `<score>_high`."""

    def summary(self) -> pd.DataFrame:
        """One row per head and score. Rank 1 is the model's highest."""
        frame = self.frame
        return stacked(
            [
                frame[["model", *_HEAD]].assign(
                    metric=score,
                    mean=frame[score],
                    ci_low=frame[f"{score}_low"],
                    ci_high=frame[f"{score}_high"],
                    rank=frame.groupby("model")[score].rank(method="min", ascending=False).astype(int),
                )
                for score in SCORES
            ]
        )

    def highlights(self) -> pd.DataFrame:
        return self.summary().sort_values(["metric", "rank"]).groupby(["model", "metric"]).head(5)

    def matrix(self, score: str) -> Float[np.ndarray, "layer head"]:
        check_choice("score", score, SCORES)
        if self.frame["model"].nunique() > 1:
            raise InputError("These scores are of several models: choose one with .select(model=...).")
        return self.frame.pivot(index="layer", columns="head", values=score).to_numpy()

    def plot(self, score: str | None = None) -> Figure:
        summary = self.summary()
        if score is not None:
            check_choice("score", score, SCORES)
            summary = summary[summary["metric"] == score]
        return heatmaps.of_summary(summary, "mean", "score", signed=False)


@dataclass(frozen=True, eq=False, repr=False)
class HeadRelation(Table):
    """One row per head and response, with the head's four scores beside its mean response."""

    correlations: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """Spearman correlations over heads, `overall` and `within_layer`, with intervals that resample passages.

        `p_value` permutes heads within their layers, and so belongs to the within-layer rows.
        """
        keys = self.frame[[*CONDITION, "response"]].drop_duplicates()
        return self.correlations.merge(keys)

    def plot(self) -> Figure:
        return curves.score_against_response(self.frame, self.summary(), SCORES)


def relate_heads(scores: HeadScores, *responses: Any) -> HeadRelation:
    """Correlate the four scores with entropy deltas (from `compare`) and with recovery (from `patch`)."""
    if not isinstance(scores, HeadScores) or not responses:
        raise InputError("Pass the result of head_scores, then results of compare or patch.")
    frames, correlations = [], []
    for labels, heads, values in (found for response in responses for found in _responses(response)):
        own = scores.frame[scores.frame["model"] == labels["model"]]
        if own.empty:
            raise InputError(f"There are no head scores for {labels['model']}: compute both on one model.")
        heads = heads.astype(int).merge(own[[*_HEAD, *SCORES]], how="left")
        with stats.quiet():
            frames.append(heads.assign(**labels, value=np.nanmean(values, 0)))
        correlations.append(_correlations(heads, values).assign(**labels))
    if not frames:
        raise InputError("These results have no per-head response: patch with component='head', not by position.")
    first = [*CONDITION, "response"]
    return HeadRelation(stacked(frames, first), scores.info, stacked(correlations, first))


def _responses(result: Any) -> Iterator[tuple[dict[str, Any], pd.DataFrame, Float[np.ndarray, "sample head"]]]:
    result = result.attention if isinstance(result, Comparison) else result
    if isinstance(result, Attention):
        for labels, rows in split(result.frame, CONDITION):
            yield {**labels, "response": "entropy_delta"}, *spread(rows, _HEAD, "entropy_delta")
    elif isinstance(result, Patching):
        whole_heads = result.frame[(result.frame["component"] == "head") & result.frame["position"].isna()]
        for labels, rows in split(whole_heads, [*CONDITION, "metric"]):
            ratios, metric = Ratios(rows, _HEAD), labels.pop("metric")
            yield {**labels, "response": f"{metric}_recovery"}, ratios.cells, ratios.effects / ratios.divisor
    else:
        raise InputError(f"Cannot relate heads to {type(result).__name__}: pass a result of compare or patch.")


def _correlations(heads: pd.DataFrame, values: Float[np.ndarray, "sample head"]) -> pd.DataFrame:
    layers, scores = heads["layer"].to_numpy(), heads[list(SCORES)].to_numpy().T
    scopes = {"overall": None, "within_layer": layers}
    ranks = [stats.centred_ranks(scores, strata) for strata in scopes.values()]

    def correlate(means: Float[np.ndarray, "*resample head"]) -> Float[np.ndarray, "*resample eight"]:
        both = zip(scopes.values(), ranks, strict=True)
        return np.concatenate([stats.centred_ranks(means, strata) @ known.T for strata, known in both], axis=-1)

    with stats.quiet():
        means = np.nanmean(values, 0)
    low, high = stats.bootstrap(values, correlate)
    return pd.DataFrame(
        {
            "score": SCORES * 2,
            "scope": np.repeat(list(scopes), len(SCORES)),
            "spearman": correlate(means),
            "ci_low": low,
            "ci_high": high,
            "p_value": [np.nan] * len(SCORES) + [stats.stratified_p_value(score, means, layers) for score in scores],
            "n": int((~np.isnan(values)).any(1).sum()),
        }
    )

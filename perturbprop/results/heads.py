"""What each head does, and how that relates to its response to a perturbation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice
from perturbprop.maths import stats
from perturbprop.results.comparison import Attention, Comparison
from perturbprop.results.figures import curves, heatmaps
from perturbprop.results.patching import Patching
from perturbprop.results.recovery import Ratios
from perturbprop.results.table import CONDITION, Table, split, spread, stacked

Score = Literal["previous_token", "duplicate", "induction", "copying"]
SCORES = get_args(Score)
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
                    rank=frame.groupby("model")[score].rank(method="min", ascending=False).astype("Int64"),
                )
                for score in SCORES
            ]
        )

    def highlights(self) -> pd.DataFrame:
        return self.summary().dropna(subset="rank").sort_values(["metric", "rank"]).groupby(["model", "metric"]).head(5)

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


def check_model(rows: pd.DataFrame, name: str, n_layers: int, n_heads: int, what: str) -> None:
    """Refuse per-head rows of another model. `gpt2` and `openai-community/gpt2` are taken for one."""
    found = {str(one).rsplit("/", 1)[-1].lower() for one in rows["model"].unique()}
    if found != {name.rsplit("/", 1)[-1].lower()} or rows["layer"].max() >= n_layers or rows["head"].max() >= n_heads:
        raise InputError(
            f"{what} came from {', '.join(rows['model'].unique())}, not from {name}: compute it on this model."
        )


@dataclass(frozen=True, eq=False, repr=False)
class HeadRelation(Table):
    """One row per head and response, with the head's four scores beside its mean response."""

    correlations: pd.DataFrame

    def select(self, **wanted: Any) -> Self:
        """Some conditions or responses. A correlation belongs to all of its heads, so those are chosen earlier."""
        if others := wanted.keys() & set(self.frame) - {*self.condition_keys, "response"}:
            raise InputError(
                f"The correlations were taken over all heads, so they cannot be narrowed by {min(others)}: "
                "select in the results that you give to relate_heads."
            )
        return super().select(**wanted)

    def summary(self) -> pd.DataFrame:
        """Spearman correlations over heads, `overall` and `within_layer`, with their intervals.

        `ci_low`, `ci_high` and `p_value` allow for chance among both heads and passages, and so say whether a score
        is related to the response. `passage_low` and `passage_high` say what other passages would give these heads.
        """
        keys = self.frame[[*self.condition_keys, "response"]].drop_duplicates()
        return self.correlations.merge(keys)

    def plot(self) -> Figure:
        return curves.score_against_response(self.frame, self.summary(), SCORES)


def relate_heads(scores: HeadScores, *responses: Any) -> HeadRelation:
    """Correlate what each head does with how it responds to a perturbation.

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
    frames, correlations = [], []
    for labels, heads, values, no_response in chain.from_iterable(map(_responses, responses)):
        own = scores.frame[scores.frame["model"] == labels["model"]]
        if own.empty:
            raise InputError(f"There are no head scores for {labels['model']}: compute both on one model.")
        heads = heads.astype(int).merge(own[[*_HEAD, *SCORES]], how="left")
        with stats.quiet():
            frames.append(heads.assign(**labels, value=np.nanmean(values, 0)))
        found = _correlations(heads, values).assign(**labels)
        correlations.append(found.assign(reason=no_response) if no_response else found)
    if not frames:
        raise InputError("These results have no per-head response: patch with component='head', not by position.")
    first = [*CONDITION, "seed", "response"]
    return HeadRelation(stacked(frames, first), scores.info, stacked(correlations, first))


class _Response(NamedTuple):
    labels: dict[str, Any]
    heads: pd.DataFrame
    values: Float[np.ndarray, "sample head"]
    reason: str = ""  # why all values are missing, if they are


def _responses(result: Any) -> Iterator[_Response]:
    result = result.attention if isinstance(result, Comparison) else result
    if isinstance(result, Attention):
        for labels, rows in split(result.frame, result.condition_keys):
            yield _Response({**labels, "response": "entropy_delta"}, *spread(rows, _HEAD, "entropy_delta"))
    elif isinstance(result, Patching):
        whole_heads = result.frame[(result.frame["component"] == "head") & result.frame["position"].isna()]
        for labels, rows in split(whole_heads, [*result.condition_keys, "metric"]):
            ratios, metric = Ratios(rows, _HEAD), labels.pop("metric")
            labels["response"] = f"{metric}_recovery"
            yield _Response(labels, ratios.cells, ratios.effects / ratios.divisor, ratios.whole_reason)
    else:
        raise InputError(f"Cannot relate heads to {type(result).__name__}: pass a result of compare or patch.")


def _correlations(heads: pd.DataFrame, values: Float[np.ndarray, "sample head"]) -> pd.DataFrame:
    """Over the heads that have a response. A score that any of them lacks has no correlation."""
    passages, measured = int((~np.isnan(values)).any(1).sum()), ~np.isnan(values).all(0)
    if measured.any():
        heads, values = heads[measured], values[:, measured]
    layers, scores = heads["layer"].to_numpy(), heads[list(SCORES)].to_numpy(float).T
    parts = [
        pd.DataFrame({"score": SCORES, "scope": scope, **stats.correlation_of_means(scores, values, strata)._asdict()})
        for scope, strata in (("overall", 0 * layers), ("within_layer", layers))
    ]
    found = pd.concat(parts, ignore_index=True)
    reason = np.select(
        [found["spearman"].isna(), found["ci_low"].isna()],
        [
            "the score or the response is missing or constant",
            f"an interval needs {stats.FEWEST_FOR_CORRELATION} passages",
        ],
        "",
    )
    return found.assign(n=passages, reason=reason)

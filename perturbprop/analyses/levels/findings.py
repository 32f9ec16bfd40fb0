"""The findings on behavior, geometry and attention, and on how they agree."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.analyses.levels.result import Comparison
from perturbprop.framework.claims import (
    WITHIN_MODEL,
    Claim,
    Finding,
    bonferroni,
    condition_name,
    largest_condition_claims,
    with_interval,
)
from perturbprop.results.conditions import AMOUNT, middle_rate, without_searches
from perturbprop.results.figures.labels import name_of, words_for
from perturbprop.results.frames import grouped, pivot_cells, rows_where
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import describe

_ROUNDING = 1e-5  # a mean change below this is the arithmetic's own


class _Ranking(NamedTuple):
    """One model's conditions under one metric."""

    model: str
    conditions: pd.DataFrame  # each with its mean, interval and p-value
    values: Float[np.ndarray, "observation condition"]

    @property
    def top_index(self) -> int:
        return int(self.conditions["mean"].abs().argmax())

    @property
    def top(self) -> pd.Series:
        """The condition whose mean is largest in size."""
        return self.conditions.iloc[self.top_index]

    def top_is_largest(self) -> list[Claim]:
        return largest_condition_claims(self.conditions, self.top_index, self.values)


def _rankings(levels: Comparison, metric: str) -> Iterator[_Ranking]:
    """A search's conditions have findings of their own, so they count here only where there are no others."""
    within = range_of(metric)
    for labels, rows in grouped(rows_where(levels.disruption.frame, {"metric": metric}), ["model"]):
        ordinary = without_searches(rows)
        conditions, values = pivot_cells(rows if ordinary.empty else ordinary, WITHIN_MODEL, "value", "observation")
        conditions = conditions.assign(**describe(values, within), p_value=within.p_values(values))
        yield _Ranking(labels["model"], conditions, values)


def _of_distance(levels: Comparison, metric: str, subject: str, measure: str, unit: str = "") -> Iterator[Finding]:
    """A distance from the clean run is never negative, so any that is above rounding is a fact, and needs no test.

    Args:
        levels: The measurements.
        metric: The distance.
        subject: What changes, as the subject of a sentence.
        measure: A clause about the distance, with `{}` for its value.
        unit: What follows the value.
    """
    for ranking in _rankings(levels, metric):
        if abs(ranking.top["mean"]) < _ROUNDING:
            yield Finding(ranking.model, [f"{subject} do not change."])
        else:
            measured = measure.format(with_interval(ranking.top, unit=unit))
            text = f"{subject} change under {condition_name(ranking.top)}: {measured}."
            yield Finding(ranking.model, [text, *ranking.top_is_largest()])


def of_behavior(levels: Comparison) -> Iterator[Finding]:
    yield from _of_distance(levels, "kl", "Predictions", "the KL from the clean run is {}", " nats")
    for ranking in _rankings(levels, "untouched_nll_delta"):
        top = ranking.top
        if abs(top["mean"]) < _ROUNDING:
            yield Finding(ranking.model, ["Untouched tokens are predicted just as well as before."])
            continue
        sign = np.sign(top["mean"])
        claim = Claim(
            bonferroni(top["p_value"], len(ranking.conditions)),
            f"Untouched tokens become {'harder' if sign > 0 else 'easier'} to predict under {condition_name(top)}: "
            f"their NLL {'rises' if sign > 0 else 'falls'} by {with_interval(top, unit=' nats', sign=sign)}.",
            f"There is no clear change on untouched tokens. The largest measured in their NLL is "
            f"{with_interval(top, number_format='+.3g', unit=' nats')}, under {condition_name(top)}.",
        )
        yield Finding(ranking.model, [claim, *ranking.top_is_largest()])


def of_geometry(levels: Comparison) -> Iterator[Finding]:
    return _of_distance(levels, "cka_drop", "Hidden states", "CKA falls by {}, averaged over layers")


def of_attention(levels: Comparison) -> Iterator[Finding]:
    return _of_distance(levels, "entropy_shift", "Attention patterns", "the average head's entropy moves by {}")


def across_levels(conclusions: Mapping[str, pd.DataFrame]) -> Iterator[Finding]:
    if "misleading" in conclusions:
        for labels, rows in grouped(conclusions["misleading"], ["model"]):
            n_compared = len(rows_where(conclusions["convergence"], labels))
            yield Finding(labels["model"], [_one_measure_misleads(rows, n_compared)])
    if "separability" in conclusions:
        for labels, rows in grouped(conclusions["separability"], ["model"]):
            yield Finding(labels["model"], _perturbations_are_told_apart(rows))
    if "consistency" in conclusions:
        yield from _orders_hold(conclusions["consistency"])


def _one_measure_misleads(cases: pd.DataFrame, n_compared: int) -> Claim:
    p_values = cases["p_value"].fillna(1).to_numpy()
    clearest = cases.iloc[p_values.argmin()]

    def name(which: str) -> str:
        return condition_name({"perturbation": clearest[which], **{key: clearest[f"{which}_{key}"] for key in AMOUNT}})

    more = name(clearest["verdict"])
    less = name("second" if clearest["verdict"] == "first" else "first")
    text = (
        f"One measure alone can mislead: the {words_for(clearest['metric'])} finds {more} more disruptive than {less}, "
        f"where {clearest['against']} of {clearest['of']} measures find the opposite."
    )
    return Claim(bonferroni(p_values.min(), n_compared), text)


def _perturbations_are_told_apart(rows: pd.DataFrame) -> list[Claim]:
    by_features = {row["features"]: row for _, row in rows_where(rows, {"rate": middle_rate(rows)}).iterrows()}
    together = by_features["all levels"]
    at_amount = f"At {name_of(dict(together[AMOUNT]))}"
    shares = f"{together['mean']:.0%} of held-out passages, where chance is {together['chance']:.0%}"
    claims = [
        Claim(
            together["p_value"] if together["mean"] > together["chance"] else 1,
            f"{at_amount}, the measures together name the perturbation of {shares}.",
            f"{at_amount}, the measures do not clearly tell the perturbations apart: they name that of {shares}.",
        )
    ]
    if "gain" in by_features:
        gain = by_features["gain"]
        alone = f"{by_features['behavior']['mean']:.0%}"
        if_clear = f"Behavior alone does {'worse' if gain['mean'] > 0 else 'better'}, with {alone}."
        otherwise = f"There is no clear difference from behavior alone, with {alone}."
        claims.append(Claim(gain["p_value"], if_clear, otherwise))
    return claims


def _orders_hold(consistency: pd.DataFrame) -> Iterator[Finding]:
    for column, across in (
        ("holds_across_scale", "sizes of one architecture"),
        ("holds_across_family", "architectures"),
    ):
        holds = consistency[column].dropna()
        if len(holds):
            text = (
                f"The perturbations' measured order is alike across {across} "
                f"for {holds.sum()} of {len(holds)} measures and rates."
            )
            yield Finding(None, [text])

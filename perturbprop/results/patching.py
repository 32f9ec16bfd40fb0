"""Recovery from patching sweeps, and the causal test."""

from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice
from perturbprop.maths import stats
from perturbprop.results.figures import curves, sweeps
from perturbprop.results.ranges import effect_range
from perturbprop.results.recovery import Ratios, effects
from perturbprop.results.table import Table, largest_first, significance, split, stacked

CELL = ["component", "layer", "head", "neuron", "position", "mark"]


class Patching(Table):
    """One row per sample, cell and metric. `exact` says whether `patched` was run or estimated."""

    @property
    def cell_keys(self) -> list[str]:
        return [name for name in CELL if name in self.frame]

    @property
    def direction(self) -> str:
        return self.frame["direction"].iloc[0]

    @property
    def usual_value(self) -> Literal["recovery", "change"]:
        """The column of the summary that figures show."""
        return "change" if self.info.get("ablation") else "recovery"

    def summary(self) -> pd.DataFrame:
        """Recovery, a ratio of means, per cell. Where the gap is no divisor it is missing, and `reason` says why.

        `effect` is its numerator: the change towards the other run's side of zero. So the two differ in sign where the
        perturbed run's value is the lower, as a logit difference's is. An ablation also has `change`, the ablated
        value less the unablated one in the metric's own units, with its interval. A sweep by position has the clean
        `token`, where all pairs have the same one.
        """
        parts, keys, ablation = [], self.cell_keys, self.info.get("ablation")
        for labels, rows in split(self.frame, [*self.condition_keys, "metric"]):
            ratios = Ratios(rows, keys)
            columns = ratios.columns() | {"exact": ratios.exact}
            if "token" in rows:
                tokens = rows.groupby(keys, dropna=False)["token"]
                columns["token"] = tokens.first().where(tokens.nunique() == 1).to_numpy()
            if ablation:
                sign = -1 if ratios.direction == "clean_to_perturbed" else 1
                low, high = np.sort([sign * columns["effect_low"], sign * columns["effect_high"]], axis=0)
                change = {"change": sign * ratios.effect, "change_low": low, "change_high": high}
                columns = {"ablation": ablation, **change, **columns}
            tests = significance(ratios.effects, effect_range(ratios.metric, ratios.direction))
            part = ratios.cells.assign(**labels, **columns, **tests)
            # Marks keep the order that they were given in, which is usually the text's.
            order = {mark: index for index, mark in enumerate(rows["mark"].unique())} if "mark" in keys else {}
            parts.append(part.sort_values(keys, key=lambda x, o=order: x.map(o) if x.name == "mark" else x))
        return stacked(parts, [*self.condition_keys, *keys, "metric"])

    def highlights(self) -> pd.DataFrame:
        rows = largest_first(self.summary(), "effect")
        if "ablation" in rows or rows["recovery"].notna().all():
            rows = rows.drop(columns=["effect_low", "effect_high"])
        if "ablation" in rows:
            rows = rows.drop(columns=["recovery", "ci_low", "ci_high", "effect", "reason"])
        else:
            rows = largest_first(rows, "recovery")
        return rows.drop(columns=["gap", "p_value", "significant"]).dropna(axis=1, how="all")

    def agreement(self) -> pd.DataFrame:
        """After screening: how the mean estimates compare with the exact effects, on the top and on random cells."""
        if "screened" not in self.frame:
            raise InputError("Only a screened sweep has both estimates and exact values: use method='screened'.")
        found = []
        for labels, rows in split(self.frame[self.frame["exact"]], [*self.condition_keys, "metric"]):
            both = rows.assign(true=effects(rows), guess=effects(rows, "estimate"))
            means = both.groupby(["screened", *self.cell_keys], dropna=False)[["true", "guess"]].mean().reset_index()
            for name, own in [("all", means), *means.groupby("screened")]:
                true, guess = own["true"].to_numpy(), own["guess"].to_numpy()
                measures = {
                    "count": len(own),
                    "spearman": float(stats.spearman(true, guess)),
                    "largest_error": np.abs(true - guess).max(),
                    "smallest_effect": np.abs(true).min(),
                    "largest_effect": np.abs(true).max(),
                }
                found.append({**labels, "cells": name, **measures})
        return pd.DataFrame(found)

    def plot(
        self, value: Literal["recovery", "effect", "change"] | None = None, against: Patching | None = None
    ) -> Figure:
        """Draw each cell.

        Args:
            value: By default `recovery`, or `change` for an ablation. A sweep that has no recovery shows its `effect`,
                and says why. That is recovery times the gap, so the two differ in sign where the perturbed run's value
                is the lower.
            against: A sweep of total effects, to draw these direct ones (`receivers="logits"`) against.
        """
        summary = self.summary()
        if against is not None:
            keys = [*self.condition_keys, *self.cell_keys, "metric"]
            if (
                not isinstance(against, Patching)
                or (both := summary.merge(against.summary(), on=keys, suffixes=("", "_total"))).empty
            ):
                raise InputError("against= must be a sweep of the same pairs, cells and metric, without receivers.")
            return sweeps.direct_against_total(both, self.direction)
        value = self.usual_value if value is None else value
        check_choice("value", value, [name for name in ("recovery", "effect", "change") if name in summary])
        return sweeps.of_sweep(summary, value, {**self.info, "direction": self.direction})


def _p_values(observed: Float[np.ndarray, " k"], null: Float[np.ndarray, "draw k"]) -> Float[np.ndarray, " k"]:
    """Twice the smaller tail, counting the observed value among the draws."""
    tails = np.minimum((null >= observed).sum(0), (null <= observed).sum(0))
    return np.where(np.isnan(observed), np.nan, np.minimum(1, 2 * (tails + 1) / (len(null) + 1)))


def _central(null: Float[np.ndarray, "draw k"]) -> stats.Interval:
    """The band outside which `_p_values` gives 0.05 or less. Under 39 draws there is none."""
    rank, ordered = (len(null) + 1) // 40, np.sort(null, axis=0)
    return (ordered[rank - 1], ordered[-rank]) if rank else (ordered[0] * np.nan, ordered[0] * np.nan)


class CausalTest(Table):
    """One row per sample, set and size. `draw` 0 is the top heads; later draws are the layer-matched sets."""

    def summary(self) -> pd.DataFrame:
        """The curve, the central 95% of the random sets, and two-sided p-values: at each k, and for the whole curve."""
        parts = []
        for labels, rows in split(self.frame, [*self.condition_keys, "metric"]):
            top = Ratios(rows[rows["draw"] == 0], ["k"])
            null = Ratios(rows[rows["draw"] > 0], ["draw", "k"]).effect.reshape(-1, len(top.cells))
            low, high = _central(null / top.divisor)
            effect_low, effect_high = _central(null)
            tests = {
                "null_mean": null.mean(0) / top.divisor,
                "null_low": low,
                "null_high": high,
                "null_effect": null.mean(0),
                "null_effect_low": effect_low,
                "null_effect_high": effect_high,
                "p_value": _p_values(top.effect, null),
                "curve_p_value": _p_values(top.effect.sum(keepdims=True), null.sum(1, keepdims=True))[0],
            }
            columns = top.columns()
            if np.isnan(low).all():
                columns["reason"] = np.where(top.reason == "", "a 95% band needs n_random of 39", top.reason)
            parts.append(top.cells.assign(**labels, **columns, **tests))
        return stacked(parts, [*self.condition_keys, "metric"])

    @property
    def p_value(self) -> float:
        """Of the whole curve, for the first metric."""
        return float(self.summary()["curve_p_value"].iloc[0])

    def plot(self) -> Figure:
        return curves.causal(self.summary(), self.info.get("score", "given"), self.frame["direction"].iloc[0])

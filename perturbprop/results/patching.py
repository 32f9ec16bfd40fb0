"""Recovery from patching sweeps, and the causal test."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError
from perturbprop.maths import stats
from perturbprop.results.figures import curves, heatmaps
from perturbprop.results.table import CONDITION, Table, largest_first, significance, split, spread, stacked

DIRECTIONS = ("clean_to_perturbed", "perturbed_to_clean")
CELL = ["component", "layer", "head", "position"]
_SWEEP = [*CONDITION, "metric"]


def effects(rows: pd.DataFrame, column: str = "patched") -> pd.Series:
    """How far each patch moved the metric from the run that it entered, towards the other run's side of zero."""
    into_perturbed = rows["direction"] == DIRECTIONS[0]
    return (rows["perturbed"] - rows[column]).where(into_perturbed, rows[column] - rows["clean"])


class Ratios:
    """One sweep's effects and clean-to-perturbed gaps by sample and cell, and the ratio of their means."""

    def __init__(self, rows: pd.DataFrame, cells: Sequence[str]) -> None:
        rows = rows.assign(effect=effects(rows), gap=rows["perturbed"] - rows["clean"])
        self.cells, self.effects = spread(rows, cells, "effect")
        self.gaps = np.where(np.isnan(self.effects), np.nan, spread(rows, cells, "gap")[1])
        self.n = (~np.isnan(self.effects)).sum(0)
        with stats.quiet():
            self.effect, gap = np.nanmean(self.effects, 0), np.nanmean(self.gaps, 0)
        low, high = stats.t_interval(self.gaps)
        self.reason = np.select(
            [self.n == 0, np.abs(gap) <= rows["noise"].mean(), (self.n >= 8) & (low <= 0) & (high >= 0)],
            [
                "no pair has a position to score",
                "the clean-to-perturbed gap is near the engine's error",
                "the clean-to-perturbed gap is not distinguishable from zero",
            ],
            "",
        )
        self.gap, self.divisor = gap, np.where(self.reason == "", gap, np.nan)
        self.recovery = self.effect / self.divisor

    def columns(self) -> dict[str, np.ndarray]:
        # To first order a ratio of means is the mean of these terms. Unlike a resampled ratio, they never
        # divide by a gap near zero.
        terms = self.recovery + (self.effects - self.recovery * self.gaps) / self.divisor
        low, high = stats.mean_interval(terms)
        named = {"recovery": self.recovery, "ci_low": low, "ci_high": high, "effect": self.effect, "gap": self.gap}
        return {**named, "n": self.n, "reason": self.reason}


class Patching(Table):
    """One row per sample, cell and metric. `exact` says whether `patched` was run or estimated."""

    def summary(self) -> pd.DataFrame:
        """Recovery, a ratio of means, per cell. Where the gap is too small it is missing, and `reason` says why."""
        parts = []
        for labels, rows in split(self.frame, _SWEEP):
            ratios = Ratios(rows, CELL)
            exact = rows.groupby(CELL, dropna=False)["exact"].all().to_numpy()
            parts.append(ratios.cells.assign(**labels, **ratios.columns(), exact=exact, **significance(ratios.effects)))
        return stacked(parts, [*CONDITION, *CELL, "metric"])

    def highlights(self) -> pd.DataFrame:
        rows = largest_first(largest_first(self.summary(), "effect"), "recovery")
        return rows.drop(columns=["gap", "p_value", "significant"]).dropna(axis=1, how="all")

    def agreement(self) -> pd.DataFrame:
        """After screening: how the mean estimates compare with the exact effects, on the top and on random cells."""
        if "screened" not in self.frame:
            raise InputError("Only a screened sweep has both estimates and exact values: use method='screened'.")
        found = []
        for labels, rows in split(self.frame[self.frame["exact"]], _SWEEP):
            both = rows.assign(true=effects(rows), guess=effects(rows, "estimate"))
            means = both.groupby(["screened", *CELL], dropna=False)[["true", "guess"]].mean().reset_index()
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

    def plot(self, value: str | None = None) -> Figure:
        """Heatmaps of `recovery`, or of `effect` if asked for or if no cell has a recovery."""
        summary = self.summary()
        value = value or ("recovery" if summary["recovery"].notna().any() else "effect")
        if value != "recovery":
            summary = summary.drop(columns=["ci_low", "ci_high"])
        return heatmaps.of_sweep(summary, value)


def _p_values(observed: Float[np.ndarray, " k"], null: Float[np.ndarray, "draw k"]) -> Float[np.ndarray, " k"]:
    """Twice the smaller tail, counting the observed value among the draws."""
    tails = np.minimum((null >= observed).sum(0), (null <= observed).sum(0))
    return np.where(np.isnan(observed), np.nan, np.minimum(1, 2 * (tails + 1) / (len(null) + 1)))


class CausalTest(Table):
    """One row per sample, set and size. `draw` 0 is the top heads; later draws are the layer-matched sets."""

    def summary(self) -> pd.DataFrame:
        """The curve, the central 95% of the random sets, and two-sided p-values: at each k, and for the whole curve."""
        parts = []
        for labels, rows in split(self.frame, _SWEEP):
            top = Ratios(rows[rows["draw"] == 0], ["k"])
            null = Ratios(rows[rows["draw"] > 0], ["draw", "k"]).effect.reshape(-1, len(top.cells))
            low, high = np.percentile(null / top.divisor, [2.5, 97.5], axis=0)
            tests = {
                "null_mean": null.mean(0) / top.divisor,
                "null_low": low,
                "null_high": high,
                "p_value": _p_values(top.effect, null),
                "curve_p_value": _p_values(top.effect.sum(keepdims=True), null.sum(1, keepdims=True))[0],
            }
            parts.append(top.cells.assign(**labels, **top.columns(), **tests))
        return stacked(parts, _SWEEP)

    @property
    def p_value(self) -> float:
        """Of the whole curve, for the first metric."""
        return float(self.summary()["curve_p_value"].iloc[0])

    def plot(self) -> Figure:
        return curves.causal(self.summary(), self.info.get("score", "given"))

"""`AttackComparison`: an attack against its control. `ShortlistAblation`: what more candidates buy."""

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.analyses.hotflip import figures
from perturbprop.analyses.levels.result import Comparison
from perturbprop.errors import InputError
from perturbprop.results.base import Table
from perturbprop.results.conditions import CONDITION
from perturbprop.results.frames import grouped, pivot_cells, rows_where, stacked
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import computed_once, describe

COMPARED_METRICS = ["nll_delta", "divergence", "cka_drop", "dimension_shift"]


class AttackComparison(Table):
    """One row per metric and passage (for dimension, per group). Larger values are more disruptive."""

    @classmethod
    def of(cls, levels: Comparison) -> AttackComparison:
        """Pairs each measurement of an attack with its control's."""

        def rows_of(arm: str) -> pd.DataFrame:
            rows = rows_where(levels.disruption.frame, {"arm": arm, "metric": COMPARED_METRICS})
            return rows.drop(columns=["perturbation", "arm", "level"]).rename(columns={"value": arm})

        frame = rows_of("attack").merge(rows_of("control"))
        if frame.empty:
            raise InputError("There is no HotFlip attack here: run the hotflip analysis.")
        return cls(frame.assign(difference=frame["attack"] - frame["control"]), levels.info)

    @computed_once
    def summary(self) -> pd.DataFrame:
        """Returns the paired differences, with each side's mean and median.

        `attack_wins` says that an interval lies above zero, and `all_agree` that all four metrics' do.
        """
        parts = []
        for labels, rows in grouped(self.frame, ["model", "rate", "metric"]):
            differences = rows[["difference"]].to_numpy()
            within = range_of(labels["metric"]).of_differences
            described = describe(differences, within)
            columns = {**labels, **described, "p_value": within.p_values(differences)}
            for statistic in ("mean", "median"):
                for arm in ("attack", "control"):
                    columns[f"{arm}_{statistic}"] = rows[arm].agg(statistic)
            parts.append(pd.DataFrame(columns).assign(attack_wins=described["ci_low"] > 0))
        summary = stacked(parts)
        wins = summary.groupby(["model", "rate"], dropna=False)["attack_wins"].transform("sum")
        return summary.assign(all_agree=wins == len(COMPARED_METRICS))

    def highlights(self) -> pd.DataFrame:
        return self.summary().drop(columns=["median", "attack_median", "control_median"])

    @property
    def all_agree(self) -> bool:
        """Whether the attack is clearly more disruptive than its control on all four metrics."""
        return bool(self.summary()["all_agree"].all())

    def plot(self) -> Figure:
        """Draws every passage's value under the attack and under the control."""
        return figures.attack_against_control(self.frame)


class ShortlistAblation(Table):
    """One row per passage and shortlist length. `evaluated` counts the token positions run for candidates."""

    def summary(self) -> pd.DataFrame:
        """Returns the attack's NLL, its cost per passage, and the paired gain per candidate since the length before."""
        parts = []
        for labels, rows in grouped(self.frame, CONDITION):
            lengths, nll = pivot_cells(rows, ["candidates"], "nll_perturbed")
            gain = describe(np.diff(nll, prepend=np.nan) / np.diff(lengths["candidates"], prepend=np.nan))
            summary = lengths.assign(
                **labels,
                **describe(nll, range_of("nll")),
                gain_per_candidate=gain["mean"],
                gain_low=gain["ci_low"],
                gain_high=gain["ci_high"],
            )
            means = rows.groupby("candidates")[["untouched_nll_delta", "evaluated", "seconds"]].mean()
            parts.append(summary.join(means, on="candidates"))
        return stacked(parts)

    def plot(self) -> Figure:
        """Draws the NLL, the gain and the time against the length of the shortlist."""
        return figures.shortlist(self.summary())

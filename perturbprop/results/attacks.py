"""An attack against its control, and the shortlist ablation."""

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.errors import InputError
from perturbprop.results.comparison import Comparison
from perturbprop.results.conclusions import ATTACK, CONTROL
from perturbprop.results.figures import curves
from perturbprop.results.ranges import range_of
from perturbprop.results.table import CONDITION, Table, describe, split, spread, stacked

METRICS = ["nll_delta", "divergence", "cka_drop", "dimension_shift"]


class AttackComparison(Table):
    """One row per metric and passage (for dimension, per group). Larger values are more disruptive."""

    @classmethod
    def of(cls, comparison: Comparison) -> AttackComparison:
        rows = comparison.disruption.frame
        attack, control = (
            rows[(rows["perturbation"] == name) & rows["metric"].isin(METRICS)]
            .drop(columns=["perturbation", "level"])
            .rename(columns={"value": column})
            for name, column in ((ATTACK, "attack"), (CONTROL, "control"))
        )
        frame = attack.merge(control)
        if frame.empty:
            raise InputError("There is no HotFlip attack here: run the hotflip analysis.")
        return cls(frame.assign(difference=frame["attack"] - frame["control"]), comparison.info)

    def summary(self) -> pd.DataFrame:
        """Paired differences, with each side's mean and median. `all_agree`: all four intervals lie above zero."""
        parts = []
        for labels, rows in split(self.frame, ["model", "rate", "metric"]):
            sides = {
                f"{side}_{how}": rows[side].agg(how) for how in ("mean", "median") for side in ("attack", "control")
            }
            differences, within = rows[["difference"]].to_numpy(), range_of(labels["metric"]).of_differences
            found = describe(differences, within) | {"p_value": within.p_values(differences)}
            parts.append(pd.DataFrame({**labels, **found, **sides, "attack_wins": found["ci_low"] > 0}))
        summary = stacked(parts)
        wins = summary.groupby(["model", "rate"], dropna=False)["attack_wins"].transform("sum")
        return summary.assign(all_agree=wins == len(METRICS))

    @property
    def all_agree(self) -> bool:
        return bool(self.summary()["all_agree"].all())

    def plot(self) -> Figure:
        return curves.attack_against_control(self.frame)


class ShortlistAblation(Table):
    """One row per passage and shortlist length. `evaluated` counts the token positions run for candidates."""

    def summary(self) -> pd.DataFrame:
        """The attack's NLL, its cost per passage, and the paired gain per candidate added since the size before."""
        parts = []
        for labels, rows in split(self.frame, CONDITION):
            cells, nll = spread(rows, ["candidates"], "nll_perturbed")
            gain = describe(np.diff(nll, prepend=np.nan) / np.diff(cells["candidates"], prepend=np.nan))
            gains = {"gain_per_candidate": gain["mean"], "gain_low": gain["ci_low"], "gain_high": gain["ci_high"]}
            others = rows.groupby("candidates")[["untouched_nll_delta", "evaluated", "seconds"]].mean()
            parts.append(
                cells.assign(**labels, **describe(nll, range_of("nll")), **gains).join(others, on="candidates")
            )
        return stacked(parts)

    def plot(self) -> Figure:
        return curves.shortlist(self.summary())

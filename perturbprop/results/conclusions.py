"""What the three levels say together: signatures, convergence, and what holds across models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice
from perturbprop.maths.stats import spearman
from perturbprop.metrics.table import BEHAVIOR
from perturbprop.results.amounts import AMOUNT, as_asked
from perturbprop.results.figures import curves, heatmaps
from perturbprop.results.ranges import range_of
from perturbprop.results.separability import separability
from perturbprop.results.table import (
    CONDITION,
    Table,
    condition_keys,
    describe,
    matching,
    middle_rate,
    split,
    spread,
    stacked,
)

ATTACK, CONTROL = "hotflip", "hotflip_control"
Level = Literal["behavior", "geometry", "attention"]
LEVELS = get_args(Level)
BEHAVIOR_METRICS = [metric.column for metric in BEHAVIOR]
# Each table that `disruption` reads: its level, the column that counts its observations, and the metrics made from it.
_TABLES = {
    "behavior": ("behavior", "sample", BEHAVIOR_METRICS),
    "geometry": ("geometry", "sample", ["cka_drop"]),
    "dimension": ("geometry", "group", ["dimension_shift"]),
    "attention": ("attention", "sample", ["entropy_shift"]),
}
UNPAIRED = "texts differ"  # a key of `info`: one sample number means different passages in different conditions


def check_paired(info: Mapping[str, Any], conclusion: str) -> None:
    if info.get(UNPAIRED):
        raise InputError(
            f"{conclusion} compares conditions passage by passage, and these were made from different texts: "
            "perturb the same texts in each, or read their means in .summary()."
        )


def disruption(frames: Mapping[str, pd.DataFrame], info: Mapping[str, Any]) -> pd.DataFrame:
    """Every metric as one number per passage, or per group, that grows with the disruption.

    `cka_drop` is 1 - CKA, and the two shifts are absolute deltas, each averaged over layers or heads.
    """
    parts, condition = [], CONDITION

    def add(level: str, metric: str, frame: pd.DataFrame, values: pd.Series, unit: str = "sample") -> None:
        nonlocal condition
        condition = condition_keys(frame, info)
        keys = [frame[name] for name in condition] + [frame[unit].rename("unit")]
        means = values.groupby(keys, dropna=False, sort=False).mean().dropna()
        parts.append(means.reset_index(name="value").assign(level=level, metric=metric))

    if (rows := frames.get("behavior")) is not None:
        for metric in filter(rows.__contains__, BEHAVIOR_METRICS):  # a stored study may be older than a metric
            add("behavior", metric, rows, rows[metric])
    if (rows := frames.get("geometry")) is not None:
        add("geometry", "cka_drop", rows, 1 - rows["cka"])
    if (rows := frames.get("dimension")) is not None:
        add("geometry", "dimension_shift", rows, rows["id_delta"].abs(), unit="group")
    if (rows := frames.get("attention")) is not None:
        add("attention", "entropy_shift", rows, rows["entropy_delta"].abs())
    columns = [*condition, "level", "metric", "unit", "value"]
    return stacked(parts)[columns] if parts else pd.DataFrame(columns=columns)


class Disruption(Table):
    """The rows of `disruption`. All are deltas from a model's own clean run, so models can be compared."""

    def summary(self) -> pd.DataFrame:
        parts = []
        for labels, rows in split(self.frame, ["model", "level", "metric"]):
            cells, values = spread(rows, self.condition_keys[1:], "value", "unit")
            parts.append(cells.assign(**labels, **describe(values, range_of(labels["metric"]))))
        return stacked(parts)

    def plot(self) -> Figure:
        return curves.dose_response(self.summary())


@dataclass(frozen=True, eq=False, repr=False)
class _WithLevels(Disruption):
    """A conclusion that also reads the levels' own tables, which a selection must narrow too."""

    frames: Mapping[str, pd.DataFrame]

    def select(self, **wanted: Any) -> Self:
        """The rows of some conditions, levels, metrics or passages (`unit`), and the conclusions from those alone."""
        if "value" in wanted:
            raise InputError("A conclusion from rows chosen by their value would mislead: filter .to_frame() instead.")
        selected, frames = super().select(**wanted), {}
        condition = _only(wanted, *CONDITION, "seed")
        for name, (level, unit, metrics) in _TABLES.items():
            chosen = matching(pd.DataFrame({"level": level, "metric": metrics}), _only(wanted, "level", "metric"))
            if name in self.frames and len(chosen):
                rows = matching(self.frames[name], condition | ({unit: wanted["unit"]} if "unit" in wanted else {}))
                frames[name] = rows.drop(columns=list(set(metrics) - set(chosen["metric"])), errors="ignore")
        return replace(selected, frames=frames)


def _only(wanted: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: wanted[key] for key in keys if key in wanted}


class Signatures(_WithLevels):
    """Each perturbation's profile over all metrics."""

    def summary(self) -> pd.DataFrame:
        """`relative` is the mean as a share of the largest among the perturbations at that rate or number of edits."""
        summary = super().summary()
        asked = as_asked(summary)
        largest = summary["mean"].abs().groupby([asked[key] for key in ("model", *AMOUNT, "metric")], dropna=False)
        return summary.assign(relative=summary["mean"] / largest.transform("max"))

    def plot(self) -> Figure:
        return heatmaps.signatures(self.summary())

    def separability(self) -> pd.DataFrame:
        """How often a passage's perturbation is recognised, when its group of 8 is held out.

        The features are the behavior metrics, then also CKA and the mean entropy delta of each layer. `gain` is the
        paired difference between the two. `p_value` tests a share against `chance`, and the gain against zero.
        Needs two perturbations at one rate or number of edits, and 16 passages.
        """
        check_paired(self.info, "Separability")
        ordinary = {
            name: rows[~rows["perturbation"].isin([ATTACK, CONTROL])]
            for name, rows in self.frames.items()
            if name in _TABLES and len(rows)
        }
        return separability(ordinary, BEHAVIOR_METRICS)


class Convergence(Disruption):
    """For any two conditions, which one each metric finds more disruptive."""

    def summary(self) -> pd.DataFrame:
        """Paired differences, first minus second. `verdict` is `first`, `second` or `unclear`."""
        parts = []
        for labels, rows in split(self.frame, ["model", "level", "metric"]):
            cells, values = spread(rows, self.condition_keys[1:], "value", "unit")
            if len(cells) < 2:
                continue
            first, second = np.array(list(combinations(range(len(cells)), 2))).T
            names = {
                which if column == "perturbation" else f"{which}_{column}": cells[column].to_numpy()[index]
                for which, index in (("first", first), ("second", second))
                for column in cells
            }
            differences, within = values[:, first] - values[:, second], range_of(labels["metric"]).of_differences
            found = describe(differences, within) | {"p_value": within.p_values(differences)}
            verdict = np.select([found["ci_low"] > 0, found["ci_high"] < 0], ["first", "second"], "unclear")
            parts.append(pd.DataFrame({"model": labels["model"], **names, **labels, **found, "verdict": verdict}))
        if not parts:
            raise InputError("Convergence compares conditions, and there is only one: add a perturbation or a rate.")
        return stacked(parts)

    def misleading(self) -> pd.DataFrame:
        """Cases where one metric alone would mislead: it is clear, and more than half of all say the opposite."""
        summary = self.summary()
        keys = [summary[name] for name in summary if name.startswith(("model", "first", "second"))]
        votes = {side: (summary["verdict"] == side).groupby(keys, dropna=False) for side in ("first", "second")}
        against = np.where(
            summary["verdict"] == "first", votes["second"].transform("sum"), votes["first"].transform("sum")
        )
        summary = summary.assign(against=against, of=votes["first"].transform("size"))
        return summary[(summary["verdict"] != "unclear") & (2 * summary["against"] > summary["of"])].reset_index(
            drop=True
        )

    def rank_agreement(self) -> pd.DataFrame:
        """Spearman correlation between each two metrics, over the conditions' means."""
        rows = []
        for labels, own in split(self.frame, ["model"]):
            means = (
                own.groupby(["metric", *self.condition_keys[1:]], dropna=False, sort=False)["value"]
                .mean()
                .unstack(0, sort=False)
            )
            table = means.corr("spearman").rename_axis(index="metric", columns="other")
            rows.append(table.stack().reset_index(name="spearman").assign(**labels, conditions=len(means)))
        return stacked(rows)

    def plot(self) -> Figure:
        return heatmaps.rank_agreement(self.rank_agreement())


@dataclass(frozen=True, eq=False, repr=False)
class AcrossModels(_WithLevels):
    """Deltas from each model's own baseline, side by side."""

    families: Mapping[str, str]

    def by_depth(self) -> pd.DataFrame:
        """CKA, the cosine and the dimension delta on relative depth, (layer + 1) / layers."""
        parts = []
        for name, metric, unit in (
            ("geometry", "cka", "sample"),
            ("geometry", "cosine", "sample"),
            ("dimension", "id_delta", "group"),
        ):
            if name not in self.frames or self.frames[name].empty:
                continue
            for condition, rows in split(self.frames[name], self.condition_keys):
                cells, values = spread(rows, ["layer"], metric, unit)
                depth = (cells["layer"] + 1) / len(cells)
                parts.append(
                    cells.assign(**condition, depth=depth, metric=metric, **describe(values, range_of(metric)))
                )
        return stacked(parts)

    def consistency(self) -> pd.DataFrame:
        """Whether each metric puts the perturbations in the same order in different models.

        `scale` is the lowest Spearman correlation between two models of one architecture, and `family` between
        two of different ones. An order holds at 0.8 or more.
        """
        rows = []
        ordinary = self.frame[~self.frame["perturbation"].isin([ATTACK, CONTROL])]
        for labels, own in split(as_asked(ordinary), [*AMOUNT, "metric"]):
            means = own.pivot_table("value", "perturbation", "model").dropna()
            if min(means.shape) < 2:
                continue
            found: dict[str, list[float]] = {"scale": [], "family": []}
            for a, b in combinations(means, 2):
                kind = "scale" if self.families.get(a, a) == self.families.get(b, b) else "family"
                found[kind].append(float(spearman(means[a].to_numpy(), means[b].to_numpy())))
            lowest = {kind: min(values, default=np.nan) for kind, values in found.items()}
            holds = {
                f"holds_across_{kind}": None if np.isnan(value) else value >= 0.8 for kind, value in lowest.items()
            }
            extremes = {"most": means.idxmax(), "least": means.idxmin()}
            rows.append(
                labels | lowest | holds | {f"{k}_disruptive": ", ".join(sorted(set(v))) for k, v in extremes.items()}
            )
        return pd.DataFrame(rows)

    def plot(self, metric: str | None = None, rate: float | None = None) -> Figure:
        """One panel per perturbation, with the models on relative depth.

        Args:
            metric: `cka`, `cosine` or `id_delta`. By default the first of these that the texts are long enough for.
            rate: By default the middle one.
        """
        rows = self.by_depth()
        if rows.empty or (rows := rows.dropna(subset="mean")).empty:
            return super().plot()
        metric = rows["metric"].iloc[0] if metric is None else metric
        check_choice("metric", metric, list(rows["metric"].unique()))
        rates = rows["rate"].dropna().unique().tolist()
        if rate is not None and rate not in rates:
            raise InputError(f"There is no rate {rate!r}: choose from {rates}.")
        return curves.by_depth(
            matching(rows, {"metric": metric, "rate": [middle_rate(rows) if rate is None else rate, np.nan]})
        )

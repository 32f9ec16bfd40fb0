"""The tables of the three levels, and `Comparison`, which holds them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice
from perturbprop.results.conclusions import (
    BEHAVIOR_METRICS,
    Convergence,
    Disruption,
    Signatures,
    check_paired,
    disruption,
)
from perturbprop.results.figures import curves, heatmaps, tokens
from perturbprop.results.ranges import range_of
from perturbprop.results.table import Measurements, Result, Table, describe, largest_first, spread

FARTHEST = tokens.FARTHEST


class Behavior(Measurements):
    headline = ("nll_clean", "nll_perturbed", *BEHAVIOR_METRICS)

    def plot(self) -> Figure:
        """Dose-response curves."""
        return curves.dose_response(self.summary([m for m in BEHAVIOR_METRICS if self._has(m)]))


class Geometry(Measurements):
    cells, headline = ("layer",), ("cka",)

    def plot(self, metric: str | None = None) -> Figure:
        """`cka` or `cosine` by layer, with its floor. The default is CKA, unless the texts are too short for it."""
        metric = ("cka" if self._has("cka") else "cosine") if metric is None else metric
        check_choice("metric", metric, ("cka", "cosine"))
        floor = f"{metric}_floor"
        return curves.by_layer(self.summary(metric), floor=self.summary(floor) if self._has(floor) else None)


class Dimension(Measurements):
    unit, cells, headline = "group", ("layer",), ("id_delta",)

    def plot(self, metric: str = "id_delta") -> Figure:
        check_choice("metric", metric, ("id_clean", "id_perturbed", "id_delta"))
        return curves.by_layer(self.summary(metric))


class Attention(Measurements):
    cells, headline, tested = ("layer", "head"), ("entropy_delta",), True

    def plot(self, metric: str = "entropy_delta") -> Figure:
        check_choice("metric", metric, ("entropy_clean", "entropy_perturbed", "entropy_delta"))
        return heatmaps.of_summary(self.summary(metric), "mean", metric, signed=metric == "entropy_delta")

    def highlights(self) -> pd.DataFrame:
        return largest_first(self.summary(), "mean")


class Propagation(Measurements):
    """1 - cosine, by layer and by distance in aligned tokens from the nearest earlier edit."""

    cells, headline = ("layer", "distance"), ("change",)

    def plot(self) -> Figure:
        floor = Propagation(self.frame.assign(distance=0), self.info)
        return tokens.by_distance(self.summary(), floor.summary("change_floor") if self._has("change_floor") else None)


class PropagationMap(Table):
    """One pair's cosine, and `change`, which is 1 - cosine, at every layer and aligned token."""

    def summary(self) -> pd.DataFrame:
        """The mean change by distance from the nearest earlier edit, with intervals over tokens."""
        rows = self.frame[self.frame["distance"] >= 0]
        rows = (self.frame if rows.empty else rows).assign(distance=lambda f: f["distance"].clip(upper=FARTHEST))
        cells, values = spread(rows, ["layer", "distance"], "change", unit="position")
        return cells.assign(**describe(values, range_of("change")))

    def plot(self) -> Figure:
        return tokens.propagation_map(self.frame, self.summary())


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The three levels. Its own rows, summary and figure show how disruptive each metric finds each condition."""

    frames: Mapping[str, pd.DataFrame]
    info: Mapping[str, Any]

    def has(self, name: str) -> bool:
        return name in self.frames and not self.frames[name].empty

    def _table[Kind: Table](self, kind: type[Kind], name: str) -> Kind:
        if not self.has(name):
            raise InputError(f"There is no {name} table here: run the analysis that makes it.")
        return kind(self.frames[name], self.info)

    @property
    def behavior(self) -> Behavior:
        return self._table(Behavior, "behavior")

    @property
    def geometry(self) -> Geometry:
        return self._table(Geometry, "geometry")

    @property
    def dimension(self) -> Dimension:
        return self._table(Dimension, "dimension")

    @property
    def attention(self) -> Attention:
        return self._table(Attention, "attention")

    @property
    def propagation(self) -> Propagation:
        return self._table(Propagation, "propagation")

    @cached_property
    def disruption(self) -> Disruption:
        return Disruption(
            disruption({name: self.frames[name] for name in self.frames if self.has(name)}, self.info), self.info
        )

    @property
    def signatures(self) -> Signatures:
        return Signatures(self.disruption.frame, self.info, self.frames)

    @property
    def convergence(self) -> Convergence:
        check_paired(self.info, "Convergence")
        return Convergence(self.disruption.frame, self.info)

    def to_frame(self) -> pd.DataFrame:
        return self.disruption.to_frame()

    def summary(self) -> pd.DataFrame:
        return self.disruption.summary()

    def plot(self) -> Figure:
        return self.disruption.plot()

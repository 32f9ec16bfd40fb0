"""The tables of the three levels, and `Comparison`, which holds them."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.analyses.levels import token_figures
from perturbprop.analyses.levels.convergence import Convergence
from perturbprop.analyses.levels.disruption import BEHAVIOR_METRICS, Disruption, check_paired, disruption_rows
from perturbprop.analyses.levels.signatures import Signatures
from perturbprop.errors import check_choice
from perturbprop.results.base import Measurements, Table, Tables
from perturbprop.results.figures import curves, heatmaps
from perturbprop.results.frames import largest_first, pivot_cells
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import describe


class Behavior(Measurements):
    """One row per pair, with the change in each metric of the predictions."""

    main_metrics = ("nll_clean", "nll_perturbed", *BEHAVIOR_METRICS)

    def plot(self) -> Figure:
        """Draws each metric against the rate or the edits."""
        return curves.dose_response(self.summary(list(filter(self.has_values, BEHAVIOR_METRICS))))


class Geometry(Measurements):
    """One row per pair and layer, with the CKA and the mean cosine between the two sides' residuals."""

    cell_keys = ("layer",)
    main_metrics = ("cka",)

    def plot(self, metric: str | None = None) -> Figure:
        """Draws a similarity by layer, with its floor.

        Args:
            metric: `cka` or `cosine`. The default is CKA, unless the texts are too short for it.
        """
        if metric is None:
            metric = "cka" if self.has_values("cka") else "cosine"
        check_choice("metric", metric, ("cka", "cosine"))
        floor = self.summary(f"{metric}_floor") if self.has_values(f"{metric}_floor") else None
        return curves.by_layer(self.summary(metric), floor)


class Dimension(Measurements):
    """One row per group of passages and layer, with each side's intrinsic dimension."""

    observation = "group"
    cell_keys = ("layer",)
    main_metrics = ("id_delta",)

    def plot(self, metric: str = "id_delta") -> Figure:
        """Draws the dimension by layer.

        Args:
            metric: `id_clean`, `id_perturbed` or `id_delta`.
        """
        check_choice("metric", metric, ("id_clean", "id_perturbed", "id_delta"))
        return curves.by_layer(self.summary(metric))


class Attention(Measurements):
    """One row per pair and head, with the normalized entropy of its attention on each side."""

    cell_keys = ("layer", "head")
    main_metrics = ("entropy_delta",)
    tests_deltas = True

    def plot(self, metric: str = "entropy_delta") -> Figure:
        """Draws a heatmap of the heads.

        Args:
            metric: `entropy_clean`, `entropy_perturbed` or `entropy_delta`.
        """
        check_choice("metric", metric, ("entropy_clean", "entropy_perturbed", "entropy_delta"))
        return heatmaps.head_grids(self.summary(metric), metric, signed=metric == "entropy_delta")

    def highlights(self) -> pd.DataFrame:
        return largest_first(self.summary(), "mean")


class Propagation(Measurements):
    """1 - cosine, by layer and by distance in aligned tokens from the nearest earlier edit."""

    cell_keys = ("layer", "distance")
    main_metrics = ("change",)

    def plot(self) -> Figure:
        """Draws a heatmap of layers by distances, beside the floor."""
        floor = None
        if self.has_values("change_floor"):
            over_all_distances = Propagation(self.frame.assign(distance=0), self.info)
            floor = over_all_distances.summary("change_floor")
        return token_figures.by_distance(self.summary(), floor)


class PropagationMap(Table):
    """One pair's cosine, and `change`, which is 1 - cosine, at every layer and aligned token."""

    def summary(self) -> pd.DataFrame:
        """Returns the mean change by distance from the nearest earlier edit, with intervals over tokens."""
        after_an_edit = self.frame[self.frame["distance"] >= 0]
        rows = self.frame if after_an_edit.empty else after_an_edit
        rows = rows.assign(distance=rows["distance"].clip(upper=token_figures.FARTHEST))
        cells, values = pivot_cells(rows, ["layer", "distance"], "change", observation="position")
        return cells.assign(**describe(values, range_of("change")))

    def plot(self) -> Figure:
        """Draws a heatmap of layers by tokens, beside the mean by distance."""
        return token_figures.propagation_map(self.frame, self.summary())


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tables):
    """The three levels. Its own rows, summary and figure show how disruptive each metric finds each condition."""

    @property
    def behavior(self) -> Behavior:
        return self.table(Behavior, "behavior")

    @property
    def geometry(self) -> Geometry:
        return self.table(Geometry, "geometry")

    @property
    def dimension(self) -> Dimension:
        return self.table(Dimension, "dimension")

    @property
    def attention(self) -> Attention:
        return self.table(Attention, "attention")

    @property
    def propagation(self) -> Propagation:
        return self.table(Propagation, "propagation")

    @cached_property
    def disruption(self) -> Disruption:
        return Disruption(disruption_rows(self), self.info)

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

    def highlights(self) -> pd.DataFrame:
        return self.disruption.highlights()

    def plot(self) -> Figure:
        return self.disruption.plot()

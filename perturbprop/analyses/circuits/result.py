"""`Circuit`: every edge's score. `Faithfulness`: what the best edges keep on their own."""

from typing import Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.analyses.circuits import curve_figure, graph_figure
from perturbprop.analyses.heads.result import HeadScores
from perturbprop.analyses.patching.recovery import Recoveries
from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.results.base import Table
from perturbprop.results.frames import grouped, largest_first, stacked
from perturbprop.results.summaries import computed_once

Rank = Literal["absolute", "signed"]
RANKS: tuple[Rank, ...] = get_args(Rank)


class Circuit(Table):
    """One row per edge, strongest first. Those that were also patched have `exact_recovery` and `exact_score`."""

    def summary(self) -> pd.DataFrame:
        """Returns the rows themselves, which are means over the pairs already."""
        return self.frame.copy(deep=False)

    def highlights(self) -> pd.DataFrame:
        if self.frame["recovery"].isna().all():
            measures = ["score", "exact_score", "reason"]
        else:
            measures = ["recovery", "ci_low", "ci_high", "exact_recovery", "score"]
        return self.frame.filter([*self.condition_keys, "metric", "sender", "receiver", *measures])

    def ranked(self, rank: Rank = "absolute") -> pd.DataFrame:
        """Returns the edges, best first.

        Args:
            rank: `absolute` goes by the size of the score, and `signed` from the most positive to the most negative.
        """
        check_choice("rank", rank, RANKS)
        if len(self.frame[[*self.condition_keys, "seed", "metric"]].drop_duplicates()) > 1:
            raise InputError("These are several circuits: choose one with .select(), by model, condition and seed.")
        if rank == "absolute":
            return largest_first(self.frame, "score")
        return self.frame.sort_values("score", ascending=False, kind="stable")

    def plot(self, edges: int = 40, scores: HeadScores | None = None) -> Figure:
        """Draws the strongest edges as a graph, from the input at the bottom to the logits at the top.

        Args:
            edges: How many to draw.
            scores: The result of `head_scores`, which hovering over a head then shows.
        """
        check_count("edges", edges)
        head_summary = None
        if scores is not None:
            model = self.frame["model"].iloc[0]
            if not isinstance(scores, HeadScores) or model not in set(scores.frame["model"]):
                raise InputError("scores must be the result of pp.head_scores for this circuit's model.")
            head_summary = scores.select(model=model).summary()
        return graph_figure.draw(self.ranked().head(edges), head_summary, self._has_grouped_queries())

    def _has_grouped_queries(self) -> bool:
        receivers = [str(name) for name in self.frame["receiver"].unique()]
        n_keys = len([name for name in receivers if name.endswith("<k>")])
        n_queries = len([name for name in receivers if name.endswith("<q>")])
        return n_keys < n_queries


class Faithfulness(Table):
    """One row per sample, ranking and size. `patched` is the metric with only that many edges left clean."""

    @computed_once
    def _curves(self) -> pd.DataFrame:
        """Returns one row for each ranking and size, the random one included."""
        parts = []
        for labels, rows in grouped(self.frame, [*self.condition_keys, "metric"]):
            # What the kept edges restore, from the perturbed run's value, is the recovery of a patch into that run.
            recoveries = Recoveries(rows.assign(direction="clean_to_perturbed"), ["rank", "size"])
            means = rows.groupby(["rank", "size"])[["edges", "patched"]].mean()
            curve = recoveries.cells.assign(
                **labels,
                edges=means["edges"].round().to_numpy(int),
                value=means["patched"].to_numpy(),
                **recoveries.columns(),
            )
            parts.append(curve.rename(columns={"recovery": "faithfulness"}))
        return stacked(parts, [*self.condition_keys, "metric", "rank"])

    def summary(self) -> pd.DataFrame:
        """Returns the curve. `edges` counts those left after pruning, and `random` is the faithfulness of as many."""
        curves = self._curves()
        keys = [*self.condition_keys, "metric", "size"]
        random = curves[curves["rank"] == "random"][[*keys, "faithfulness"]].rename(columns={"faithfulness": "random"})
        summary = curves[curves["rank"] == self.frame["rank"].iloc[0]].merge(random, on=keys)
        measures = ["edges", "value", "faithfulness", "ci_low", "ci_high", "random", "n", "reason"]
        return summary[[*self.condition_keys, "metric", "rank", "size", *measures]]

    def highlights(self) -> pd.DataFrame:
        summary = self.summary()
        return summary[[*summary.columns.drop(["edges", "value"]), "edges", "value"]]

    def _curve(self, rank: Rank) -> tuple[Float[np.ndarray, " size"], Float[np.ndarray, " size"]]:
        """Returns the faithfulness at each size, and each size as a share of all edges."""
        curves = self._curves()
        curve = curves[curves["rank"].isin([rank, "given"])]
        if curve["size"].nunique() < 2 or curve["size"].duplicated().any():
            raise InputError(f"This area needs one curve of several sizes under rank={rank!r}: leave sizes= out.")
        return curve["faithfulness"].to_numpy(), curve["size"].to_numpy() / self.frame["all_edges"].iloc[0]

    @property
    def cpr(self) -> float:
        """MIB's circuit performance ratio: the area under the signed ranking's curve, over the share of edges."""
        values, shares = self._curve("signed")
        return float(np.trapezoid(values, shares))

    @property
    def cmd(self) -> float:
        """MIB's circuit-model distance: the area between the absolute ranking's curve and 1."""
        values, shares = self._curve("absolute")
        return float(np.trapezoid(np.abs(1 - values), shares))

    def plot(self) -> Figure:
        """Draws each ranking's faithfulness against the number of edges kept."""
        return curve_figure.draw(self._curves())

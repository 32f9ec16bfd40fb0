"""Every edge's score, and the faithfulness of the best edges."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.maths import stats
from perturbprop.maths.ranges import ANY, Range
from perturbprop.results.figures import circuits
from perturbprop.results.heads import HeadScores
from perturbprop.results.recovery import UNBOUNDED, Ratios, undividable
from perturbprop.results.table import Table, split, stacked


def recoveries(
    moments: stats.Moments, gaps: Float[np.ndarray, " pair"], noise: float, within: Range = ANY
) -> pd.DataFrame:
    """The columns of a circuit. `score` is in the metric's units, and positive for what opens the gap."""
    reason = undividable(gaps[:, None], noise, np.abs(moments.top).max() / len(gaps))[0]
    p_values = moments.p_value()
    recovery = moments.top / (gaps.sum() or np.nan)
    low, high = within.clipped(moments.interval(), recovery)
    ratios = {"recovery": recovery, "ci_low": low, "ci_high": high}
    return pd.DataFrame(
        {name: np.nan if reason else values for name, values in ratios.items()}
        | {"score": moments.top / len(gaps) * (-1 if gaps.sum() < 0 else 1), "n": len(gaps), "p_value": p_values}
        | {"q_value": stats.false_discovery(p_values), "reason": reason or UNBOUNDED * bool(np.isnan(low).all())}
    )


class Circuit(Table):
    """One row per edge, strongest first. Those that were also patched have `exact_recovery` and `exact_score`."""

    def summary(self) -> pd.DataFrame:
        return self.frame.copy(deep=False)

    def highlights(self) -> pd.DataFrame:
        if self.frame["recovery"].isna().all():
            return self.frame.filter(["sender", "receiver", "score", "exact_score", "reason"])
        return self.frame[["sender", "receiver", "recovery", "ci_low", "ci_high", "exact_recovery", "score"]]

    def ranked(self, rank: str = "absolute") -> pd.DataFrame:
        """The edges by the size of their score, or with `signed` from the most positive to the most negative."""
        check_choice("rank", rank, ("absolute", "signed"))
        if len(self.frame[[*self.condition_keys, "seed", "metric"]].drop_duplicates()) > 1:
            raise InputError("These are several circuits: choose one with .select(), by model, condition and seed.")
        return self.frame.sort_values("score", key=abs if rank == "absolute" else None, ascending=False, kind="stable")

    def plot(self, edges: int = 40, scores: HeadScores | None = None) -> Figure:
        """The strongest edges as a graph, from the input at the bottom to the logits at the top.

        Args:
            edges: How many to draw.
            scores: The result of `head_scores`, which hovering over a head then shows.
        """
        check_count("edges", edges)
        if scores is not None and not (
            isinstance(scores, HeadScores) and self.frame["model"].iloc[0] in set(scores.frame["model"])
        ):
            raise InputError("scores must be the result of pp.head_scores for this circuit's model.")
        known = None if scores is None else scores.select(model=self.frame["model"].iloc[0]).summary()
        ports = pd.Series(self.frame["receiver"].unique().astype(str)).str[-3:].value_counts()
        return circuits.graph(self.ranked().head(edges), known, ports.get("<k>", 0) < ports.get("<q>", 0))


class Faithfulness(Table):
    """One row per sample, ranking and size. `patched` is the metric with only that many edges left clean."""

    def _curves(self) -> pd.DataFrame:
        parts = []
        for labels, rows in split(self.frame, [*self.condition_keys, "metric"]):
            # What the kept edges restore, from the perturbed run's value, is the recovery of a patch into that run.
            ratios = Ratios(rows.assign(direction="clean_to_perturbed"), ["rank", "size"])
            means = rows.groupby(["rank", "size"])[["edges", "patched"]].mean()
            columns: dict[str, Any] = {
                "edges": means["edges"].round().to_numpy(int),
                "value": means["patched"].to_numpy(),
            }
            part = ratios.cells.assign(**labels, **columns, **ratios.columns())
            parts.append(part.rename(columns={"recovery": "faithfulness"}))
        return stacked(parts, [*self.condition_keys, "metric", "rank"])

    def summary(self) -> pd.DataFrame:
        """`edges` counts those left after pruning, and `random` is the faithfulness of as many random edges."""
        curves, keys = self._curves(), [*self.condition_keys, "metric", "size"]
        random = curves.loc[curves["rank"] == "random", [*keys, "faithfulness"]].rename(
            columns={"faithfulness": "random"}
        )
        summary = curves[curves["rank"] == self.frame["rank"].iloc[0]].merge(random, on=keys)
        summary = summary.drop(columns=["effect", "effect_low", "effect_high", "gap"])
        return summary[[*summary.columns.drop(["n", "reason"]), "n", "reason"]]

    def _curve(self, rank: str) -> tuple[np.ndarray, np.ndarray]:
        curves = self._curves()
        own = curves[curves["rank"].isin([rank, "given"])]
        if own["size"].nunique() < 2 or own["size"].duplicated().any():
            raise InputError(f"This area needs one curve of several sizes under rank={rank!r}: leave sizes= out.")
        return own["faithfulness"].to_numpy(), own["size"].to_numpy() / self.frame["all_edges"].iloc[0]

    @property
    def cpr(self) -> float:
        """MIB's circuit performance ratio: the area under the signed ranking's curve, over the share of edges."""
        return float(np.trapezoid(*self._curve("signed")))

    @property
    def cmd(self) -> float:
        """MIB's circuit-model distance: the area between the absolute ranking's curve and 1."""
        values, shares = self._curve("absolute")
        return float(np.trapezoid(np.abs(1 - values), shares))

    def plot(self) -> Figure:
        return circuits.faithfulness(self._curves())

"""`HeadScores`: what each head does."""

from typing import Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice
from perturbprop.results.base import Table
from perturbprop.results.figures import heatmaps
from perturbprop.results.frames import stacked

Score = Literal["previous_token", "duplicate", "induction", "copying"]
SCORES: tuple[Score, ...] = get_args(Score)
_HEADS_DISPLAYED = 5  # for each score


class HeadScores(Table):
    """One row per head. Each score has its interval in `<score>_low` and `<score>_high`."""

    def summary(self) -> pd.DataFrame:
        """Returns one row for each head and score. Rank 1 is the model's highest."""
        frame = self.frame
        parts = [
            frame[["model", "layer", "head"]].assign(
                metric=score,
                mean=frame[score],
                ci_low=frame[f"{score}_low"],
                ci_high=frame[f"{score}_high"],
                rank=frame.groupby("model")[score].rank(method="min", ascending=False).astype("Int64"),
            )
            for score in SCORES
        ]
        return stacked(parts)

    def highlights(self) -> pd.DataFrame:
        ranked = self.summary().dropna(subset="rank").sort_values(["metric", "rank"])
        best = ranked.groupby(["model", "metric"]).head(_HEADS_DISPLAYED)
        return best[["model", "metric", "rank", "layer", "head", "mean", "ci_low", "ci_high"]]

    def matrix(self, score: str) -> Float[np.ndarray, "layer head"]:
        """Returns one score of one model as an array.

        Args:
            score: `previous_token`, `duplicate`, `induction` or `copying`.
        """
        check_choice("score", score, SCORES)
        if self.frame["model"].nunique() > 1:
            raise InputError("These scores are of several models: choose one with .select(model=...).")
        return self.frame.pivot(index="layer", columns="head", values=score).to_numpy()

    def plot(self, score: str | None = None) -> Figure:
        """Draws a heatmap of the heads.

        Args:
            score: One of the four scores. By default each has a panel.
        """
        summary = self.summary()
        if score is not None:
            check_choice("score", score, SCORES)
            summary = summary[summary["metric"] == score]
        return heatmaps.head_grids(summary, "score", signed=False)


def check_same_model(rows: pd.DataFrame, name: str, n_layers: int, n_heads: int, what: str) -> None:
    """Refuses per-head rows of another model. `gpt2` and `openai-community/gpt2` are taken for one."""

    def without_publisher(model: str) -> str:
        return model.rpartition("/")[-1].lower()

    models = rows["model"].unique()
    has_same_name = set(map(without_publisher, models)) == {without_publisher(name)}
    if not has_same_name or rows["layer"].max() >= n_layers or rows["head"].max() >= n_heads:
        raise InputError(f"{what} came from {', '.join(models)}, not from {name}: compute it on this model.")

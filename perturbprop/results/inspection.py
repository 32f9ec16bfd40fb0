"""One head on one pair."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
lazy from IPython.display import HTML, display

from perturbprop.inputs.display import as_html, html_table
from perturbprop.results.figures import patterns
from perturbprop.results.ranges import range_of
from perturbprop.results.table import Table, describe

_ENTROPIES = ["entropy_clean", "entropy_perturbed", "entropy_delta"]


@dataclass(frozen=True, eq=False, repr=False)
class HeadInspection(Table):
    """One row per aligned token. `patterns` is the attention between those tokens, clean and perturbed."""

    patterns: Float[np.ndarray, "side query key"]
    scores: pd.DataFrame
    promoted: pd.DataFrame

    def select(self, **wanted: Any) -> Self:
        """Some of the tokens, with the attention between them."""
        selected = super().select(**wanted)
        kept = self.frame["position"].isin(selected.frame["position"]).to_numpy()
        return replace(selected, patterns=self.patterns[:, kept][:, :, kept])

    def summary(self) -> pd.DataFrame:
        """The head's scores with their ranks, and its entropy over the compared tokens."""
        compared = self.frame[self.frame["compared"]]
        entropies = [
            pd.DataFrame({"metric": name, **describe(compared[[name]].to_numpy(), range_of(name))})
            for name in _ENTROPIES
        ]
        rows = pd.concat([self.scores, *entropies], ignore_index=True)
        return rows[["metric", "mean", "ci_low", "ci_high", "rank"]].astype({"rank": "Int64"})

    def plot(self) -> Figure:
        title = f"Head {self.info['layer']}.{self.info['head']} of {self.info['model']}"
        return patterns.of_head(title, self.frame, self.patterns)

    def facts_html(self) -> str:
        def token(text: str) -> str:
            return f'<code style="white-space:pre;background:#8882;padding:1px 2px"><bdi>{as_html(text)}</bdi></code>'

        def table(head: list[str], rows: list[list[str]]) -> str:
            cells = html_table(head, rows, "text-align:left;padding:1px 14px 1px 0")
            return f'<div style="line-height:1.6;margin:0 0 1em">{cells}</div>'

        scores = [
            [row.metric.replace("_", "-"), f"{row.mean:.3f}", f"{row.rank} of {self.info['heads']}"]
            for row in self.scores.dropna(subset="mean").itertuples()
        ]
        promoted = [
            [
                f"{token(row.token)} ({row.side} position {row.position})",
                " ".join(map(token, row.promotes)),
            ]
            for row in self.promoted.itertuples()
        ]
        return (
            '<div class="pp-facts tex2jax_ignore mathjax_ignore"><h3>Head '
            f"{self.info['layer']}.{self.info['head']}</h3>"
            f"{table(['Score', 'Value', 'Rank'], scores)}"
            f"{table(['Attends most to', 'Its OV circuit then promotes'], promoted)}</div>"
        )

    def _repr_html_(self) -> str:
        return self.facts_html()

    def _ipython_display_(self) -> None:
        display(HTML(self.facts_html()), self.plot())

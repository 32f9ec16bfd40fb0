"""`HeadInspection`: the result of inspecting one head on one pair."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
lazy from IPython.display import HTML, display

from perturbprop.inputs.display import as_html, html_table
from perturbprop.notebook.patterns import head_figure
from perturbprop.results.base import Table
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import describe

_ENTROPIES = ["entropy_clean", "entropy_perturbed", "entropy_delta"]


@dataclass(frozen=True, eq=False, repr=False)
class HeadInspection(Table):
    """One head on one pair, with one row for each aligned token.

    Attributes:
        patterns: The attention between those tokens, clean and perturbed.
        scores: The head's scores, with their ranks among all heads.
        promoted: The tokens that it attends to most, and what its OV circuit promotes for each.
    """

    patterns: Float[np.ndarray, "side query key"]
    scores: pd.DataFrame
    promoted: pd.DataFrame

    def select(self, **wanted: object) -> Self:
        """Returns some of the tokens, with the attention between them."""
        selected = super().select(**wanted)
        kept = self.frame["position"].isin(selected.frame["position"]).to_numpy()
        return replace(selected, patterns=self.patterns[:, kept][:, :, kept])

    def summary(self) -> pd.DataFrame:
        """Returns the head's scores with their ranks, and its entropy over the compared tokens."""
        compared = self.frame[self.frame["compared"]]
        entropies = [
            pd.DataFrame({"metric": name, **describe(compared[[name]].to_numpy(), range_of(name))})
            for name in _ENTROPIES
        ]
        rows = pd.concat([self.scores, *entropies], ignore_index=True)
        return rows[["metric", "mean", "ci_low", "ci_high", "rank"]].astype({"rank": "Int64"})

    def plot(self) -> Figure:
        return head_figure(f"{self._head_name} of {self.info['model']}", self.frame, self.patterns)

    def facts_html(self) -> str:
        """Returns the head's scores and promoted tokens as two small tables."""
        scores = [
            [row.metric.replace("_", "-"), f"{row.mean:.3f}", f"{row.rank} of {self.info['heads']}"]
            for row in self.scores.dropna(subset="mean").itertuples()
        ]
        promoted = []
        for row in self.promoted.itertuples():
            source = f"{_token_html(row.token)} ({row.side} position {row.position})"
            promoted.append([source, " ".join(map(_token_html, row.promotes))])
        return (
            f'<div class="pp-facts tex2jax_ignore mathjax_ignore"><h3>{self._head_name}</h3>'
            f"{_spaced_table(['Score', 'Value', 'Rank'], scores)}"
            f"{_spaced_table(['Attends most to', 'Its OV circuit then promotes'], promoted)}</div>"
        )

    @property
    def _head_name(self) -> str:
        return f"Head {self.info['layer']}.{self.info['head']}"

    def _repr_html_(self) -> str:
        return self.facts_html()

    def _ipython_display_(self) -> None:
        display(HTML(self.facts_html()), self.plot())


def _token_html(text: str) -> str:
    return f'<code style="white-space:pre;background:#8882;padding:1px 2px"><bdi>{as_html(text)}</bdi></code>'


def _spaced_table(headings: list[str], rows: list[list[str]]) -> str:
    table = html_table(headings, rows, "text-align:left;padding:1px 14px 1px 0")
    return f'<div style="line-height:1.6;margin:0 0 1em">{table}</div>'

"""`HeadRelation`: each head's scores beside its response, and their correlations."""

from dataclasses import dataclass
from typing import Self

import pandas as pd
from plotly.graph_objects import Figure

from perturbprop.analyses.head_relation import figures
from perturbprop.errors import InputError
from perturbprop.results.base import Table


@dataclass(frozen=True, eq=False, repr=False)
class HeadRelation(Table):
    """One row per head and response, with the head's four scores beside its mean response."""

    correlations: pd.DataFrame

    def select(self, **wanted: object) -> Self:
        """Returns some conditions or responses. A correlation belongs to all of its heads, so those cannot be chosen.

        Args:
            **wanted: For each column, a value or a list of values.
        """
        selectable = {*self.condition_keys, "response"}
        if others := (wanted.keys() & set(self.frame)) - selectable:
            raise InputError(
                f"The correlations were taken over all heads, so they cannot be narrowed by {min(others)}: "
                "select in the results that you give to relate_heads."
            )
        return super().select(**wanted)

    def summary(self) -> pd.DataFrame:
        """Returns Spearman's correlations over heads, `overall` and `within_layer`, with their intervals.

        `ci_low`, `ci_high` and `p_value` allow for chance among both heads and passages, and so say whether a score
        is related to the response. `passage_low` and `passage_high` say what other passages would give these heads.
        """
        selected = self.frame[[*self.condition_keys, "response"]].drop_duplicates()
        return self.correlations.merge(selected)

    def highlights(self) -> pd.DataFrame:
        return self.summary().drop(columns=["passage_low", "passage_high"])

    def plot(self) -> Figure:
        """Draws each score against each response, with a point for each head."""
        return figures.score_against_response(self.frame, self.summary())

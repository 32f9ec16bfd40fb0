"""`Evidence`: reads from a study the quantities that the paper's claims are about."""

import pandas as pd

from perturbprop.analyses.head_relation.analysis import HeadRelationAnalysis
from perturbprop.analyses.hotflip.options import ATTACK, CONTROL
from perturbprop.framework.study_tables import StudyTables
from perturbprop.paper.design import short_name
from perturbprop.paper.verdicts import Estimate
from perturbprop.results.frames import rows_where


class Evidence:
    """One model's values for each passage, or each group of passages. Whatever was not run is empty."""

    def __init__(self, study: StudyTables, model: str) -> None:
        self.study = study
        self.name = next((name for name in study.manifest["models"] if short_name(name) == short_name(model)), "")
        self.frames = {table: rows[rows["model"] == self.name] for table, rows in study.frames.items()}

    def values(self, table: str, column: str, early: bool = False, **wanted: object) -> pd.Series:
        """Returns each observation's mean over whatever is not narrowed down.

        Args:
            table: The study's table.
            column: The column to average.
            early: Whether to keep only the first quarter of the layers.
            **wanted: The values that other columns must have.
        """
        observation = "group" if table == "dimension" else "sample"
        rows = rows_where(self.frames[table], wanted) if table in self.frames else pd.DataFrame()
        if rows.empty:
            return pd.Series(dtype=float).rename_axis(observation)
        if early:
            rows = rows[rows["layer"] < (rows["layer"].max() + 1) / 4]
        return rows.groupby(observation)[column].mean()

    def correlation(self, score: str, response: str, perturbation: str) -> Estimate:
        """Returns the correlation over heads at a rate of 30%, with the entropy delta in the paper's sign.

        The paper's figure is about this model's own heads, so the interval holds them fixed and resamples passages.
        """
        if not HeadRelationAnalysis().is_in(self.study):
            return Estimate()
        wanted = {"model": self.name, "score": score, "response": response, "perturbation": perturbation}
        rows = rows_where(self.study.head_relation.correlations, {**wanted, "rate": 0.3, "scope": "overall"})
        if rows.empty:
            return Estimate()
        found = Estimate(*rows[["spearman", "passage_low", "passage_high", "n"]].iloc[0])
        return found.transformed(-1 if response == "entropy_delta" else 1)

    def attack_margin(self, metric: str, rate: float) -> Estimate:
        """Returns by how much HotFlip is more disruptive than its control."""
        rows = rows_where(self.study.disruption.frame, {"model": self.name, "metric": metric, "rate": rate})
        values = rows.set_index("observation")
        attack = values.loc[values["perturbation"] == ATTACK, "value"]
        control = values.loc[values["perturbation"] == CONTROL, "value"]
        return Estimate.of(attack - control)

"""`Answers`: a model's answers on both sides of each question, with their accuracies and the questions that broke."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.analyses.answers import figures
from perturbprop.analyses.answers.examples import Examples
from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.results.base import Table
from perturbprop.results.conditions import CONDITION, as_asked
from perturbprop.results.frames import grouped, stacked, varying
from perturbprop.results.ranges import range_of
from perturbprop.results.summaries import computed_once, describe

type Outcome = Literal["broken", "fixed"]

# Each metric of the summary averages this column, which has a `_clean` and a `_perturbed` form.
_COLUMN_OF_METRIC = frozendict(
    accuracy="correct", accuracy_normalized="correct_normalized", cut_off="cut_off", logprob="logprob"
)
_EXAMPLES_DISPLAYED = 5


class Answers(Table):
    """One row per question and condition, with `logprob_`, `answer_` and `correct_` for `clean` and `perturbed`."""

    @property
    def broken(self) -> list[int]:
        """The samples whose clean answer is correct and whose perturbed one is not, for `pairs.select`."""
        return self._samples("broken")

    @property
    def fixed(self) -> list[int]:
        """The samples whose clean answer is wrong and whose perturbed one is correct."""
        return self._samples("fixed")

    @property
    def _varying_keys(self) -> list[str]:
        return varying(as_asked(self.frame), [*CONDITION, "seed"])

    def _samples(self, outcome: Outcome) -> list[int]:
        if self._varying_keys:
            choice = ", ".join(f"{key}=..." for key in self._varying_keys)
            raise InputError(f"Each condition has its own {outcome} questions: choose one with .select({choice}).")
        return self._rows_with(outcome)["sample"].tolist()

    def _rows_with(self, outcome: Outcome) -> pd.DataFrame:
        clean = self.frame["correct_clean"].astype(bool)
        perturbed = self.frame["correct_perturbed"].astype(bool)
        return self.frame[clean & ~perturbed] if outcome == "broken" else self.frame[~clean & perturbed]

    def examples(self, n: int = 10, outcome: Outcome = "broken") -> Examples:
        """Returns the questions whose correct answer's log-probability moved most, for display.

        Args:
            n: The most questions to show.
            outcome: `broken` or `fixed`.
        """
        check_count("n", n)
        check_choice("outcome", outcome, ("broken", "fixed"))
        rows = self._rows_with(outcome)
        moved = (rows["logprob_perturbed"] - rows["logprob_clean"]).abs()
        return Examples(rows.loc[moved.nlargest(n).index], len(rows), outcome, self._varying_keys)

    @computed_once
    def summary(self) -> pd.DataFrame:
        """Returns, for each condition, each `metric`'s mean on both sides and its change, with 95% intervals.

        The metrics are `accuracy`, with choices `accuracy_normalized`, the correct answer's `logprob`, and for written
        answers the share that was `cut_off`. A change in accuracy has an exact p-value, and counts the `broken` and
        the `fixed` questions. Kinds count their rates in different units, so compare them by `added_tokens` too.
        """
        records = []
        for condition, rows in grouped(self.frame, self.condition_keys):
            added_tokens = rows["added_tokens"].mean()
            for metric in _COLUMN_OF_METRIC:
                records += [{**condition, **row, "added_tokens": added_tokens} for row in _summarize(rows, metric)]
        return stacked([pd.DataFrame(records)]).astype({"broken": "Int64", "fixed": "Int64"})

    def highlights(self) -> pd.DataFrame:
        summary = self.summary()
        labels = [key for key in (*self.condition_keys, "metric") if key in summary]
        return summary[[*labels, "mean", "ci_low", "ci_high", "broken", "fixed", "p_value", "n", "added_tokens"]]

    def plot(self, metric: str = "accuracy") -> Figure:
        """Draws a metric against the rate or the edits, from its clean value at 0.

        Args:
            metric: `accuracy`, `accuracy_normalized` or `logprob`.
        """
        summary = self.summary()
        present = [name.removesuffix("_delta") for name in summary["metric"].unique() if name.endswith("_delta")]
        check_choice("metric", metric, present)
        return figures.accuracy(summary, metric)

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.examples(_EXAMPLES_DISPLAYED)._repr_html_()


def _summarize(rows: pd.DataFrame, metric: str) -> Iterator[dict[str, object]]:
    """Yields one metric's rows of the summary, if these questions have it."""
    clean_column = f"{_COLUMN_OF_METRIC[metric]}_clean"
    perturbed_column = f"{_COLUMN_OF_METRIC[metric]}_perturbed"
    if clean_column not in rows or rows[clean_column].isna().all():
        return
    values = rows.set_index("sample")[[clean_column, perturbed_column]].astype(float).dropna()
    # Under several seeds a question is one observation: their mean.
    clean, perturbed = values.groupby("sample").mean().to_numpy().T
    yield _mean_row(f"{metric}_clean", clean)
    yield _mean_row(f"{metric}_perturbed", perturbed)
    if metric == "cut_off":
        return

    change = perturbed - clean
    row = _mean_row(f"{metric}_delta", change)
    row["p_value"] = range_of(f"{metric}_delta").p_values(change[:, None])[0]
    if metric.startswith("accuracy"):
        row["broken"] = int((values[perturbed_column] < values[clean_column]).sum())
        row["fixed"] = int((values[perturbed_column] > values[clean_column]).sum())
    yield row


def _mean_row(metric: str, values: Float[np.ndarray, " question"]) -> dict[str, object]:
    described = describe(values[:, None], range_of(metric))
    return {"metric": metric, **{name: column[0] for name, column in described.items() if name != "median"}}

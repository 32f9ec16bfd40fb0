"""A model's answers on both sides of each question: accuracies, and the questions that broke."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.alignment import diff
from perturbprop.inputs.display import SIDE_COLOURS, as_html, html_table, visible
from perturbprop.results.amounts import as_asked
from perturbprop.results.figures import tasks
from perturbprop.results.figures.style import name_of, varying
from perturbprop.results.ranges import range_of
from perturbprop.results.table import CONDITION, Table, describe, split, stacked

# Each metric of the summary, with the columns that it averages, less their `_clean` and `_perturbed`.
_SHARES = {"accuracy": "correct", "accuracy_normalized": "correct_normalized", "cut_off": "cut_off"}


class Examples:
    """Some questions with their edits and both answers: a table in a notebook, and lines of text elsewhere."""

    def __init__(self, rows: pd.DataFrame, total: int, outcome: str, keys: list[str]) -> None:
        self.rows = rows
        self.heading = f"{len(rows)} of {total} {outcome} questions" if total else f"No question is {outcome}"
        self.names = [name_of({key: row[key] for key in keys}) for row in rows.to_dict("records")]

    def __repr__(self) -> str:
        lines = [self.heading]
        for name, row in zip(self.names, self.rows.itertuples(), strict=True):
            lines += [
                "",
                f"Sample {row.sample} {name}".strip() + f": {row.edited_words} (expected: {row.expected})",
                f"  clean      {row.question_clean}  ⇒  {row.answer_clean}",
                f"  perturbed  {row.question_perturbed}  ⇒  {row.answer_perturbed}",
            ]
        return "\n".join(map(visible, lines))

    def _repr_html_(self) -> str:
        titles = ["Sample", "Question, clean and perturbed", "Edits, by token", "Expected", "Clean answer"]
        body = []
        for name, row in zip(self.names, self.rows.itertuples(), strict=True):
            sides = _marked_html(row.question_clean, row.question_perturbed)
            question = "".join(f'<div style="min-width:22em;margin:.2em 0">{side}</div>' for side in sides)
            rest = (row.edited_words, row.expected, row.answer_clean, row.answer_perturbed)
            body.append([as_html(f"{row.sample} {name}"), question, *map(as_html, rest)])
        style = "text-align:left;white-space:normal;overflow-wrap:break-word"
        table = html_table([*titles, "Perturbed answer"], body, style) if body else ""
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{self.heading}</p>{table}</div>'


def _marked_html(clean: str, perturbed: str) -> list[str]:
    """Two texts, safe in a page, each with the characters that differ from the other marked."""
    spans, sides = diff(clean, perturbed), []
    for text, own, colour in zip((clean, perturbed), (spans[:, :2], spans[:, 2:]), SIDE_COLOURS.values(), strict=True):
        pieces = [as_html(text[start:end]) for start, end in pairwise([0, *own.ravel().tolist(), len(text)])]
        pieces[1::2] = [f'<span style="background:{colour};text-decoration:underline">{x}</span>' for x in pieces[1::2]]
        sides.append("".join(pieces))
    return sides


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

    def _samples(self, outcome: str) -> list[int]:
        if keys := varying(as_asked(self.frame), [*CONDITION, "seed"]):
            choice = ", ".join(f"{key}=..." for key in keys)
            raise InputError(f"Each condition has its own {outcome} questions: choose one with .select({choice}).")
        return _having(self.frame, outcome)["sample"].tolist()

    def examples(self, n: int = 10, outcome: str = "broken") -> Examples:
        """The `broken` or `fixed` questions whose correct answer's log-probability moved most, for display."""
        check_count("n", n)
        check_choice("outcome", outcome, ("broken", "fixed"))
        rows = _having(self.frame, outcome)
        moved = (rows["logprob_perturbed"] - rows["logprob_clean"]).abs()
        keys = varying(as_asked(self.frame), [*CONDITION, "seed"])
        return Examples(rows.loc[moved.nlargest(n).index], len(rows), outcome, keys)

    def summary(self) -> pd.DataFrame:
        """For each condition, each `metric`'s mean on both sides and its change, with 95% intervals.

        The metrics are `accuracy`, with choices `accuracy_normalized`, the correct answer's `logprob`, and for written
        answers the share that was `cut_off`. A change in accuracy has an exact p-value, and counts the `broken` and
        the `fixed` questions. Kinds count their rates in different units, so compare them by `added_tokens` too.
        """
        found = [
            {**condition, **row, "added_tokens": rows["added_tokens"].mean()}
            for condition, rows in split(self.frame, self.condition_keys)
            for metric, column in {**_SHARES, "logprob": "logprob"}.items()
            for row in _summarized(rows, metric, column)
        ]
        counts = dict.fromkeys(["broken", "fixed"], "Int64")
        return stacked([pd.DataFrame(found)]).astype(counts)

    def plot(self, metric: str = "accuracy") -> Figure:
        """`accuracy`, `accuracy_normalized` or `logprob` against the rate or the edits, from the clean value at 0."""
        summary = self.summary()
        present = [name.removesuffix("_delta") for name in summary["metric"].unique() if name.endswith("_delta")]
        check_choice("metric", metric, present)
        return tasks.accuracy(summary, metric)

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.examples(5)._repr_html_()


def _having(frame: pd.DataFrame, outcome: str) -> pd.DataFrame:
    clean, perturbed = frame["correct_clean"].astype(bool), frame["correct_perturbed"].astype(bool)
    return frame[clean & ~perturbed if outcome == "broken" else ~clean & perturbed]


def _summarized(rows: pd.DataFrame, metric: str, column: str) -> Iterator[dict[str, Any]]:
    """One metric's rows of the summary, if these questions have it."""
    columns = [f"{column}_clean", f"{column}_perturbed"]
    if columns[0] not in rows or rows[columns[0]].isna().all():
        return
    values = rows.set_index("sample")[columns].astype(float).dropna()
    # Under several seeds a question is one observation: their mean.
    clean, perturbed = values.groupby("sample").mean().to_numpy().T
    yield _described(f"{metric}_clean", clean)
    yield _described(f"{metric}_perturbed", perturbed)
    if metric == "cut_off":
        return
    row = _described(f"{metric}_delta", perturbed - clean)
    row["p_value"] = range_of(row["metric"]).p_values((perturbed - clean)[:, None])[0]
    if metric in _SHARES:
        changes = values[columns[1]] - values[columns[0]]
        row |= {"broken": int((changes < 0).sum()), "fixed": int((changes > 0).sum())}
    yield row


def _described(metric: str, values: Float[np.ndarray, " question"]) -> dict[str, Any]:
    found = describe(values[:, None], range_of(metric))
    return {"metric": metric} | {name: column[0] for name, column in found.items() if name != "median"}

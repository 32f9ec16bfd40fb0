"""The findings on a task's answers, and their section of the report."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from markupsafe import Markup

from perturbprop.analyses.answers.result import Answers
from perturbprop.framework.claims import (
    WITHIN_MODEL,
    Claim,
    Finding,
    bonferroni,
    condition_name,
    largest_condition_claims,
    with_interval,
)
from perturbprop.framework.report_items import Item, each_model, figure_item, table_item
from perturbprop.maths.ranges import SHARE
from perturbprop.results.conditions import CONDITION
from perturbprop.results.frames import grouped, largest_first, pivot_cells, rows_where

# Beyond this share of replies cut off and wrong, accuracy may say more about the token limit than about the model.
_MOST_CUT_OFF = 0.1
_BROKEN_SHOWN = 8


def findings(answers: Answers) -> Iterator[Finding]:
    """Yields each model's largest change in accuracy, and a caution if many of its replies were cut off."""
    for labels, summary in grouped(answers.summary(), ["model"]):
        replies = rows_where(answers.frame, labels)
        yield Finding(labels["model"], _largest_change(summary, replies))
        if "cut_off_clean" in replies:
            unfinished = (replies["cut_off_clean"].eq(1) & ~replies["correct_clean"]).mean()
            if unfinished > _MOST_CUT_OFF:
                caution = (
                    f"{unfinished:.0%} of the clean replies were cut off before they gave a correct answer: "
                    "to tell slow from wrong, raise generate, or ask for brief answers."
                )
                yield Finding(labels["model"], [caution])


def _largest_change(summary: pd.DataFrame, replies: pd.DataFrame) -> list[str | Claim]:
    changes = summary[summary["metric"] == "accuracy_delta"]
    top = largest_first(changes, "mean").iloc[0]
    condition = dict(top[WITHIN_MODEL])
    means = rows_where(summary, condition).set_index("metric")["mean"]
    over_seeds = " over all seeds" if replies["seed"].nunique() > 1 else ""
    counts = (
        f"Accuracy is {means['accuracy_clean']:.1%} on {top['n']} clean questions, and "
        f"{means['accuracy_perturbed']:.1%} under {condition_name(top)}, with {top['broken']} answers broken and "
        f"{top['fixed']} fixed{over_seeds}."
    )

    points = top[["mean", "ci_low", "ci_high"]].astype(float) * 100
    sign = np.sign(top["mean"])
    change = Claim(
        bonferroni(top["p_value"], len(changes)),
        f"It {'rises' if sign > 0 else 'falls'} by {with_interval(points, 'mean', '.1f', ' points', sign)}.",
        f"The change, {with_interval(points, 'mean', '+.1f', ' points')}, is no clear difference, "
        "given how many comparisons this report makes.",
    )

    moved = replies["correct_perturbed"].astype(float) - replies["correct_clean"].astype(float)
    conditions, values = pivot_cells(replies.assign(moved=moved), WITHIN_MODEL, "moved")
    conditions["mean"] = 100 * np.nanmean(values, 0)
    top_index = rows_where(conditions, condition).index[0]
    # All conditions share the clean answers, so two changes differ as two perturbed answers do.
    return [counts, change, *largest_condition_claims(conditions, top_index, values, "+.1f", SHARE.of_differences)]


def accuracy_figure(answers: Answers) -> Item:
    return figure_item("The share of questions answered correctly.", answers.plot())


def section(answers: Answers) -> Iterator[Item]:
    """Yields the accuracies as a figure and as a table, and each model's most badly broken questions."""
    yield accuracy_figure(answers)
    yield table_item(
        "Accuracy on both sides. One rate is not one amount of damage, so compare the added tokens too. "
        "The p-values are not corrected for the number of conditions.",
        _accuracy_table(answers.summary()),
    )
    for part in each_model(answers):
        caption = f"The broken questions whose answer's log-probability fell most, in {part.frame['model'].iloc[0]}."
        yield Item(caption, caption, table=Markup(part.examples(_BROKEN_SHOWN)._repr_html_()))


def _accuracy_table(summary: pd.DataFrame) -> pd.DataFrame:
    """Returns one row for each condition, with its clean and perturbed accuracy and their difference."""

    def rows_of(metric: str, heading: str) -> pd.DataFrame:
        return summary[summary["metric"] == metric].drop(columns="metric").rename(columns={"mean": heading})

    clean = rows_of("accuracy_clean", "clean")[[*CONDITION, "clean"]]
    perturbed = rows_of("accuracy_perturbed", "perturbed")[[*CONDITION, "perturbed"]]
    return clean.merge(perturbed).merge(rows_of("accuracy_delta", "change"))

"""What the report says and shows of a task's answers, and of word recovery."""

from collections.abc import Iterator

import pandas as pd

from perturbprop.report.wording import condition_name, with_interval
from perturbprop.results.study import StudyTables
from perturbprop.results.table import CONDITION, matching, split

# Beyond this share of replies cut off and wrong, accuracy may say more about the token limit than about the model.
_MOST_CUT_OFF = 0.1


def answer_findings(study: StudyTables) -> Iterator[tuple[str, str]]:
    for labels, rows in split(study.conclusions["accuracy"], ["model"]) if study.has("answers") else ():
        changes = rows[rows["metric"] == "accuracy_delta"]
        worst = changes.loc[changes["mean"].idxmin()]
        own = matching(rows, {key: worst[key] for key in CONDITION}).set_index("metric")["mean"]
        points = worst[["mean", "ci_low", "ci_high"]].astype(float) * 100
        where = f"Accuracy is {own['accuracy_clean']:.1%} on {worst['n']} clean questions, and"
        lowest = (
            f", the largest loss among {len(changes)} conditions" if len(changes) > 1 and points["mean"] < 0 else ""
        )
        seeds = " over all seeds" if study.frames["answers"]["seed"].nunique() > 1 else ""
        text = (
            f"{where} {own['accuracy_perturbed']:.1%} under {condition_name(worst)}{lowest}. The change in points is "
            f"{with_interval(points, style='+.1f')}, with {worst['broken']} answers broken and "
            f"{worst['fixed']} fixed{seeds}."
        )
        yield labels["model"], text + ("" if worst["p_value"] < 0.05 else " That is within chance.")
        replies = matching(study.frames["answers"], labels)
        if "cut_off_clean" in replies:
            unfinished = (replies["cut_off_clean"].eq(1) & ~replies["correct_clean"]).mean()
            if unfinished > _MOST_CUT_OFF:
                text = f"{unfinished:.0%} of the clean replies were cut off before they gave a correct answer"
                yield labels["model"], f"{text}: to tell slow from wrong, raise generate, or ask for brief answers."


def recovery_findings(study: StudyTables) -> Iterator[tuple[str, str]]:
    if not study.has("word_recovery"):
        return
    for labels, rows in split(study.conclusions["recovery_by_layer"].dropna(subset="recovery"), ["model"]):
        # One layer serves all conditions, so that they are compared like with like.
        layer = rows.groupby("layer")["recovery"].mean().idxmax()
        at = rows[rows["layer"] == layer].sort_values("recovery")
        most, least = at.iloc[-1], at.iloc[0]
        text = f"Word recovery peaks after layer {layer}, at {with_interval(most, 'recovery', '.2f')} under "
        against = f", against {least['recovery']:.2f} under {condition_name(least)}" if len(at) > 1 else ""
        yield labels["model"], f"{text}{condition_name(most)}{against}; 1 is the clean word, and 0 another word."


def accuracy_table(summary: pd.DataFrame) -> pd.DataFrame:
    """One row for each condition: both accuracies, and the change with its test."""
    sides = [
        summary.loc[summary["metric"] == f"accuracy_{side}", [*CONDITION, "mean"]].rename(columns={"mean": side})
        for side in ("clean", "perturbed")
    ]
    change = summary[summary["metric"] == "accuracy_delta"].drop(columns="metric").rename(columns={"mean": "change"})
    return sides[0].merge(sides[1]).merge(change)

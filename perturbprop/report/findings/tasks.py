"""Findings on a task's answers, and on word recovery."""

from collections.abc import Iterator

import numpy as np

from perturbprop.maths import stats
from perturbprop.maths.ranges import SHARE
from perturbprop.report.findings.claims import KIND, Claim, Finding, condition_name, searched, with_interval
from perturbprop.report.findings.levels import winner
from perturbprop.results.study import StudyTables
from perturbprop.results.table import largest_first, matching, split, spread

# Beyond this share of replies cut off and wrong, accuracy may say more about the token limit than about the model.
_MOST_CUT_OFF = 0.1


def answers(study: StudyTables) -> Iterator[Finding]:
    for labels, rows in split(study.conclusions["accuracy"], ["model"]) if study.has("answers") else ():
        replies, changes = matching(study.frames["answers"], labels), rows[rows["metric"] == "accuracy_delta"]
        top = largest_first(changes, "mean").iloc[0]
        own = matching(rows, dict(top[KIND])).set_index("metric")["mean"]
        seeds = " over all seeds" if replies["seed"].nunique() > 1 else ""
        counts = (
            f"Accuracy is {own['accuracy_clean']:.1%} on {top['n']} clean questions, and "
            f"{own['accuracy_perturbed']:.1%} under {condition_name(top)}, with {top['broken']} answers broken and "
            f"{top['fixed']} fixed{seeds}."
        )
        points, sign = top[["mean", "ci_low", "ci_high"]].astype(float) * 100, np.sign(top["mean"])
        change = Claim(
            searched(top["p_value"], len(changes)),
            f"It {'rises' if sign > 0 else 'falls'} by {with_interval(points, 'mean', '.1f', ' points', sign)}.",
            f"The change, {with_interval(points, 'mean', '+.1f', ' points')}, is no clear difference, "
            "given how many comparisons this report makes.",
        )
        moved = replies["correct_perturbed"].astype(float) - replies["correct_clean"].astype(float)
        cells, values = spread(replies.assign(moved=moved), KIND, "moved")
        cells["mean"] = 100 * np.nanmean(values, 0)
        # All conditions share the clean answers, so two changes differ as two perturbed answers do.
        leads = winner(cells, matching(cells, dict(top[KIND])).index[0], values, "+.1f", SHARE.of_differences)
        yield Finding("Answers", labels["model"], [counts, change, *leads])
        if "cut_off_clean" in replies:
            unfinished = (replies["cut_off_clean"].eq(1) & ~replies["correct_clean"]).mean()
            if unfinished > _MOST_CUT_OFF:
                text = f"{unfinished:.0%} of the clean replies were cut off before they gave a correct answer"
                advice = "to tell slow from wrong, raise generate, or ask for brief answers"
                yield Finding("Answers", labels["model"], [f"{text}: {advice}."])


def word_recovery(study: StudyTables) -> Iterator[Finding]:
    if not study.has("word_recovery"):
        return
    for labels, rows in split(study.conclusions["recovery_by_layer"].dropna(subset="recovery"), ["model"]):
        # One layer serves all conditions, so that they are compared like with like.
        layer = rows.groupby("layer")["recovery"].mean().idxmax()
        at = rows[rows["layer"] == layer].sort_values("recovery")
        top, words = at.iloc[-1], matching(study.frames["word_recovery"], labels | {"layer": layer})
        words = matching(words, dict(top[KIND]))
        nearer = (words["control_distance"] - words["distance"]).groupby(words["sample"]).sum().to_numpy()
        measured = f"{with_interval(top, 'recovery', '.2f')} after layer {layer}, under {condition_name(top)}"
        claim = Claim(
            searched(stats.t_test(nearer[:, None])[0], len(rows)) if top["recovery"] > 0 else 1,
            f"The model partly rebuilds edited words: word recovery reaches {measured}.",
            f"There is no clear sign that edited words are rebuilt. The highest measured word recovery is {measured}.",
        )
        others = f"The other conditions measure down to {at['recovery'].iloc[0]:.2f} there." * (len(at) > 1)
        yield Finding("Word recovery", labels["model"], [claim, others])

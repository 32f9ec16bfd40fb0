"""Decides which differences a report may claim, and writes its numbers.

A finding picks the largest of many measurements, which favours chance. So each claim's p-value is first multiplied by
the number of measurements searched (Bonferroni), and Holm's procedure is then run over all of a report's findings.
Within a finding, a claim is tested only once those before it hold, which costs nothing further. The chance that a
report makes any false claim is then at most 5%, as far as the tests hold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.framework.design import OWN_PAIRS
from perturbprop.maths import stats
from perturbprop.maths.ranges import ANY, Range
from perturbprop.results.conditions import AMOUNT
from perturbprop.results.figures.labels import name_of

SIGNIFICANCE_LEVEL = 0.05
WITHIN_MODEL = ["perturbation", *AMOUNT]  # the columns that tell one model's conditions apart

# One row of a summary, as a Series or a dict.
type SummaryRow = pd.Series | dict[str, Any]


class Claim(NamedTuple):
    """A sentence that needs evidence, and what is said in its place without that evidence."""

    p_value: float
    if_clear: str
    otherwise: str = ""


class Finding(NamedTuple):
    """What one model's data say: plain sentences, which only describe the sample, and claims."""

    model: str | None
    parts: Sequence[str | Claim]


class Wording(NamedTuple):
    """A finding in the words that its evidence allows. `claims` counts the differences that it asserts."""

    text: str
    claims: int


def word_findings(findings: Sequence[Finding]) -> list[Wording]:
    """Tests all the claims together, and returns each finding's wording, which is empty if it has nothing to say."""
    claims = [[part for part in finding.parts if isinstance(part, Claim)] for finding in findings]
    return list(map(_word, findings, _count_clear_claims(claims), strict=True))


def _count_clear_claims(claims: Sequence[Sequence[Claim]]) -> list[int]:
    """Runs Holm's procedure over each finding's next untested claim. Returns how many of each finding's hold."""
    clear = [0] * len(claims)
    while True:
        waiting = [index for index, own in enumerate(claims) if clear[index] < len(own)]
        passing = [
            index for index in waiting if claims[index][clear[index]].p_value * len(waiting) <= SIGNIFICANCE_LEVEL
        ]
        if not passing:
            return clear
        for index in passing:
            clear[index] += 1


def _word(finding: Finding, clear_claims: int) -> Wording:
    """The first claim that fails says so, and the claims that rest on it are dropped."""
    sentences = []
    claims_seen = 0
    for part in finding.parts:
        if isinstance(part, str):
            sentences.append(part)
            continue
        if claims_seen < clear_claims:
            sentences.append(part.if_clear)
        elif claims_seen == clear_claims:
            sentences.append(part.otherwise)
        claims_seen += 1
    return Wording(" ".join(sentence for sentence in sentences if sentence), clear_claims)


def bonferroni(p_value: float, among: int) -> float:
    """Corrects the p-value of the best among so many measurements. A missing one counts as no evidence."""
    return float(np.minimum(1, np.nan_to_num(p_value * among, nan=1)))


def closest_rival(values: Float[np.ndarray, "observation option"], top: int, lead: Range = ANY) -> tuple[int, float]:
    """Finds the option that the largest in size is hardest to tell from, observation by observation.

    Beating the closest rival in a two-sided test needs no correction for the number of options.

    Args:
        values: Each option's value in each observation.
        top: The index of the option whose mean is largest in size.
        lead: The range of an observation's value under one option, less its value under another.

    Returns:
        The rival's index, and the p-value of the top option's lead over it.
    """
    with stats.quiet():
        means = np.nanmean(values, 0)
        has_other_sign = means * means[top] < 0
        sizes = values * np.sign(means[top]) * np.where(has_other_sign, -1, 1)
        leads = sizes[:, [top]] - sizes
        # Against an option of the other sign, a lead is a sum of two values, and so can be twice as large.
        p_values = np.where(has_other_sign, lead.of_differences.p_values(leads), lead.p_values(leads))
        is_ahead = np.nanmean(leads, 0) > 0
    p_values = np.where(is_ahead, np.nan_to_num(p_values, nan=1), 1.0)
    # Neither the top option nor one without any value can be the rival.
    p_values[top] = -1
    p_values[np.isnan(values).all(0)] = -1
    return int(p_values.argmax()), float(p_values.max())


def largest_condition_claims(
    conditions: pd.DataFrame,
    top: int,
    values: Float[np.ndarray, "observation condition"],
    number_format: str = ".3g",
    lead: Range = ANY,
) -> list[Claim]:
    """Returns the claim that one condition's change is larger than every other's, or nothing if it is the only one.

    Args:
        conditions: One row for each condition, with its `mean`.
        top: The index of the condition whose mean is largest in size.
        values: Each condition's change in each observation.
        number_format: How the rival's mean is written.
        lead: As for `closest_rival`.
    """
    if len(conditions) < 2:
        return []
    index, p_value = closest_rival(values, top, lead)
    row = conditions.iloc[index]
    rival = f"{condition_name(row)} ({row['mean']:{number_format}})"
    if_clear = f"That is clearly more than under any other condition; the closest is {rival}."
    return [Claim(p_value, if_clear, f"There is no clear difference from {rival}.")]


def with_interval(
    row: SummaryRow, value: str = "mean", number_format: str = ".3g", unit: str = "", sign: float = 1
) -> str:
    """Writes a number as in `0.21 nats (95% interval 0.1 to 0.32)`. A `sign` of -1 suits a verb such as "falls"."""
    text = f"{sign * row[value]:{number_format}}{unit}"
    low, high = sorted([sign * row["ci_low"], sign * row["ci_high"]])
    if pd.isna(low):
        return text
    return f"{text} (95% interval {low:{number_format}} to {high:{number_format}})"


def condition_name(row: SummaryRow) -> str:
    """Returns a row's condition as the words that follow "under" in a sentence."""
    if row["perturbation"] == OWN_PAIRS:
        return "your own edits"
    return name_of({key: row[key] for key in WITHIN_MODEL})

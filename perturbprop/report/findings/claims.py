"""Which differences a report may claim, and how it writes a number.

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

from perturbprop.maths import stats
from perturbprop.maths.ranges import ANY, Range
from perturbprop.results.amounts import AMOUNT
from perturbprop.results.figures.style import name_of

LEVEL = 0.05
KIND = ["perturbation", *AMOUNT]  # the columns that tell one model's conditions apart


class Claim(NamedTuple):
    """A sentence that needs evidence, and what is said without it."""

    p_value: float
    holds: str
    otherwise: str = ""


class Finding(NamedTuple):
    """Plain sentences, which only describe the sample, and claims, for one section of the report."""

    section: str
    model: str | None
    parts: Sequence[str | Claim]


class Statement(NamedTuple):
    """A finding in the words that its evidence allows. `claims` counts the differences that it asserts."""

    section: str
    model: str | None
    text: str
    claims: int


def stated(findings: Sequence[Finding]) -> list[Statement]:
    """Word the findings, leaving out any that has nothing to say."""
    untested = [[part for part in finding.parts if isinstance(part, Claim)] for finding in findings]
    while True:
        waiting = [claims for claims in untested if claims]
        passing = [claims for claims in waiting if claims[0].p_value * len(waiting) <= LEVEL]
        if not passing:
            break
        for claims in passing:
            claims.pop(0)
    statements = []
    for (section, model, parts), left in zip(findings, untested, strict=True):
        # The first claim that fails says so, and those that rest on it are dropped.
        unproved = {id(claim): "" if index else claim.otherwise for index, claim in enumerate(left)}
        words = [part if isinstance(part, str) else unproved.get(id(part), part.holds) for part in parts]
        if text := " ".join(filter(None, words)):
            statements.append(Statement(section, model, text, sum(isinstance(p, Claim) for p in parts) - len(left)))
    return statements


def searched(p_value: float, among: int) -> float:
    return float(np.minimum(1, np.nan_to_num(p_value * among, nan=1)))


def closest_rival(values: Float[np.ndarray, "unit option"], top: int, lead: Range = ANY) -> tuple[int, float]:
    """The option that the largest in size is hardest to tell from, unit by unit, and the p-value for that.

    Beating the closest rival in a two-sided test needs no correction for the number of options. `lead` is the range of
    one unit's value under one option less its value under another.
    """
    with stats.quiet():
        means = np.nanmean(values, 0)
        opposed = means * means[top] < 0
        sizes = values * np.sign(means[top]) * np.where(opposed, -1, 1)
        leads = sizes[:, [top]] - sizes
        # Against an option of the other sign, a lead is a sum of two values, and so can be twice as large.
        p_values = np.where(opposed, lead.of_differences.p_values(leads), lead.p_values(leads))
        p_values = np.where(np.nanmean(leads, 0) > 0, np.nan_to_num(p_values, nan=1), 1.0)
    p_values[np.isnan(values).all(0) | (np.arange(values.shape[1]) == top)] = -1
    return int(p_values.argmax()), float(p_values.max())


def with_interval(row: Any, value: str = "mean", style: str = ".3g", unit: str = "", sign: float = 1) -> str:
    """Such as `0.21 nats (95% interval 0.1 to 0.32)`. A `sign` of -1 suits a verb that already says "falls"."""
    low, high = sorted([sign * row["ci_low"], sign * row["ci_high"]])
    around = "" if pd.isna(low) else f" (95% interval {low:{style}} to {high:{style}})"
    return f"{sign * row[value]:{style}}{unit}{around}"


def condition_name(row: Any) -> str:
    if row["perturbation"] == "custom":
        return "your own edits"
    return name_of({key: row[key] for key in KIND})

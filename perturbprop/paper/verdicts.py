"""Judges one published figure, or one claim about an order, against our estimates.

A figure agrees within 5% for a mean or 0.1 for a correlation, and differs if our whole interval lies outside
that band. A claim about order agrees if every paired interval behind it is above zero, and differs if one is below.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import pandas as pd

from perturbprop.results.summaries import describe

type Verdict = Literal["agrees", "differs", "inconclusive", "not run"]


class Estimate(NamedTuple):
    """Our value of a quantity, with its 95% interval. The defaults stand for one that was not run."""

    ours: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    n: int = 0

    @classmethod
    def of(cls, values: pd.Series) -> Estimate:
        """Returns the mean of independent values."""
        values = values.dropna()
        if values.empty:
            return cls()
        described = describe(values.to_numpy(float)[:, None])
        return cls(*(described[name][0] for name in ("mean", "ci_low", "ci_high", "n")))

    def transformed(self, scale: float, shift: float = 0) -> Estimate:
        """Returns the estimate of `scale * quantity + shift`."""
        low, high = sorted([self.ci_low * scale + shift, self.ci_high * scale + shift])
        return Estimate(self.ours * scale + shift, low, high, self.n)


class Judgement(NamedTuple):
    """One row of the table of verdicts. For a claim about order, `weakest` names the margin that is shown."""

    claim: str
    paper: float
    ours: float
    ci_low: float
    ci_high: float
    n: int
    test: str
    verdict: Verdict
    weakest: str = ""


def judge_figure(claim: str, paper: float, found: Estimate, is_correlation: bool = False) -> Judgement:
    """Judges a published number."""
    band = 0.1 if is_correlation else 0.05 * abs(paper)
    verdict: Verdict = "inconclusive"
    if math.isnan(found.ours):
        verdict = "not run"
    elif abs(found.ours - paper) <= band:
        verdict = "agrees"
    elif found.ci_low > paper + band or found.ci_high < paper - band:
        verdict = "differs"
    return Judgement(claim, paper, *found, "within 0.1" if is_correlation else "within 5%", verdict)


def judge_order(claim: str, margins: Mapping[str, Estimate]) -> Judgement:
    """Judges a claim that every margin is positive. The row shows the margin that speaks least for it."""
    if not margins or any(math.isnan(margin.ours) for margin in margins.values()):
        return Judgement(claim, math.nan, *Estimate(), "above 0", "not run")

    def support(name: str) -> tuple[int, float]:
        return ("differs", "inconclusive", "agrees").index(_sign_verdict(margins[name])), margins[name].ours

    weakest = min(margins, key=support)
    return Judgement(claim, math.nan, *margins[weakest], "above 0", _sign_verdict(margins[weakest]), weakest)


def _sign_verdict(margin: Estimate) -> Verdict:
    if margin.ci_low > 0:
        return "agrees"
    if margin.ci_high < 0:
        return "differs"
    return "inconclusive"

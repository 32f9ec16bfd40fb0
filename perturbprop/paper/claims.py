"""The published figures and claims of Chan, Liu, Allu and Hoang (arXiv:2609.03322), judged against a study."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np
import pandas as pd

from perturbprop.framework.study_tables import StudyTables
from perturbprop.inputs.perturbations.kinds import PAPER_PERTURBATIONS
from perturbprop.paper.design import ATTACK_RATES, MODELS, RATES, SHORTLISTS, short_name
from perturbprop.paper.evidence import Evidence
from perturbprop.paper.verdicts import Estimate, Judgement, judge_figure, judge_order
from perturbprop.results.frames import rows_where

WEAK = 0.3  # the paper gives no bound between a weak and a strong correlation; this is the usual one
_CHARACTER_KINDS = ("char", "typo")


def judge(study: StudyTables) -> pd.DataFrame:
    """Returns a row for each figure or claim: the paper's value, ours with its interval and sample size, a verdict."""
    models = {model: Evidence(study, model) for model in MODELS}
    gpt2 = models["gpt2"]
    judgements = [
        *_behavior(gpt2),
        *_geometry(gpt2),
        *_heads(gpt2),
        *_shortlists(gpt2),
        *_attacks(models),
        *_across_models(study, models),
    ]
    return pd.DataFrame(judgements).astype({"n": int})


def _kinds_other_than(*kinds: str) -> list[str]:
    return [kind for kind in PAPER_PERTURBATIONS if kind not in kinds]


def _behavior(gpt2: Evidence) -> Iterator[Judgement]:
    published = {
        ("Divergence", "divergence"): {"char": 0.932, "typo": 0.852, "token": 0.669, "word": 0.661},
        ("NLL", "nll_perturbed"): {"token": 10.24, "word": 8.56},
    }
    for (name, column), by_kind in published.items():
        for kind, paper in by_kind.items():
            ours = Estimate.of(gpt2.values("behavior", column, perturbation=kind, rate=0.5))
            yield judge_figure(f"{name} at 50%, {kind}", paper, ours)


def _geometry(gpt2: Evidence) -> Iterator[Judgement]:
    def cka(kinds: str | Sequence[str], rates: float | Sequence[float] = RATES) -> pd.Series:
        return gpt2.values("geometry", "cka", perturbation=kinds, rate=rates)

    def dimension_change(kind: str, early: bool = False) -> pd.Series:
        return gpt2.values("dimension", "id_delta", early, perturbation=kind, rate=0.5)

    margins = {
        f"{kind} {lower:.0%} over {higher:.0%}": Estimate.of(cka(kind, lower) - cka(kind, higher))
        for kind in PAPER_PERTURBATIONS
        for lower, higher in pairwise(RATES)
    }
    yield judge_order("CKA falls as the rate rises", margins)

    margins = {
        f"{other} over {kind}": Estimate.of(cka(other) - cka(kind))
        for kind in _CHARACTER_KINDS
        for other in _kinds_other_than(*_CHARACTER_KINDS)
    }
    yield judge_order("CKA is lowest for char and typo", margins)

    margins = {"over the others' mean": Estimate.of(cka("shuffle") - cka(_kinds_other_than("shuffle")))}
    yield judge_order("CKA stays high for shuffle", margins)

    margins = {kind: Estimate.of(-dimension_change(kind, early=True)) for kind in _CHARACTER_KINDS}
    yield judge_order("char and typo lower early dimension at 50%", margins)

    margins = {
        f"over {other}": Estimate.of(dimension_change("token") - dimension_change(other))
        for other in _kinds_other_than("token")
    }
    yield judge_order("token raises dimension most at 50%", margins)


def _heads(gpt2: Evidence) -> Iterator[Judgement]:
    def against_entropy(score: str, kind: str) -> Estimate:
        return gpt2.correlation(score, "entropy_delta", kind)

    induction = sorted(against_entropy("induction", kind) for kind in PAPER_PERTURBATIONS)
    yield judge_figure("Induction against entropy delta, weakest", -0.27, induction[-1], is_correlation=True)
    yield judge_figure("Induction against entropy delta, strongest", -0.609, induction[0], is_correlation=True)
    ours = against_entropy("previous_token", "shuffle")
    yield judge_figure("Previous-token against entropy delta, shuffle", 0.67, ours, is_correlation=True)

    published = {"nll": {"token": 0.726, "shuffle": 0.622}, "divergence": {"token": 0.652, "shuffle": 0.348}}
    for metric, by_kind in published.items():
        for kind, paper in by_kind.items():
            ours = gpt2.correlation("copying", f"{metric}_recovery", kind)
            yield judge_figure(f"Copying against {metric} recovery, {kind}", paper, ours, is_correlation=True)

    copying = {kind: against_entropy("copying", kind) for kind in PAPER_PERTURBATIONS}
    margins = {kind: found.transformed(-np.sign(found.ours), WEAK) for kind, found in copying.items()}
    yield judge_order(f"Copying is weakly related to entropy delta ({WEAK} - |rho|)", margins)

    margins = {score: against_entropy(score, "shuffle").transformed(-1, -WEAK) for score in ("duplicate", "induction")}
    yield judge_order(f"Duplicate and induction are strongly negative, shuffle (-{WEAK} - rho)", margins)


def _shortlists(gpt2: Evidence) -> Iterator[Judgement]:
    def nll(size: int) -> pd.Series:
        return gpt2.values("shortlist", "nll_perturbed", rate=0.3, candidates=size)

    gain = {(short, long): (nll(long) - nll(short)) / (long - short) for short, long in pairwise(SHORTLISTS)}
    for size, paper in {1: 8.91, 100: 11.65}.items():
        yield judge_figure(f"HotFlip NLL at 30%, shortlist {size}", paper, Estimate.of(nll(size)))
    for (short, long), paper in {(1, 5): 0.22, (50, 100): 0.01}.items():
        yield judge_figure(f"Gain per candidate, shortlist {short} to {long}", paper, Estimate.of(gain[short, long]))
    margins = {"first step over last": Estimate.of(gain[1, 5] - gain[50, 100])}
    yield judge_order("The gain per candidate falls", margins)


def _attacks(models: Mapping[str, Evidence]) -> Iterator[Judgement]:
    for name, model in models.items():
        margins = {
            f"{metric} at {rate:.0%}": model.attack_margin(metric, rate)
            for metric in ("nll_delta", "divergence")
            for rate in ATTACK_RATES
        }
        yield judge_order(f"HotFlip beats its control on NLL and divergence, {short_name(name)}", margins)
    for name, metric in {"CKA": "cka_drop", "dimension": "dimension_shift"}.items():
        margins = {metric: models["gpt2"].attack_margin(metric, 0.3)}
        yield judge_order(f"HotFlip beats its control on {name} at 30%, gpt2", margins)


def _across_models(study: StudyTables, models: Mapping[str, Evidence]) -> Iterator[Judgement]:
    def family_mean(family: str, table: str, column: str, early: bool, **wanted: object) -> pd.Series:
        """Returns each observation's mean over those models of a family that were run."""
        members = [model for name, model in models.items() if name.startswith(family)]
        by_model = [model.values(table, column, early, **wanted) for model in members]
        by_model = [values for values in by_model if len(values)]
        if not by_model:
            return pd.Series(dtype=float)
        return pd.concat(by_model, axis=1).mean(axis=1, skipna=False)

    def qwen_minus_gpt2(table: str, column: str, early: bool = False, **wanted: object) -> Estimate:
        qwen = family_mean("Qwen", table, column, early, **wanted)
        gpt2 = family_mean("gpt2", table, column, early, **wanted)
        return Estimate.of(qwen - gpt2)

    ours = qwen_minus_gpt2("behavior", "nll_clean").transformed(-1)
    yield judge_figure("Clean NLL, GPT-2 family minus Qwen family", 0.592, ours)
    for family, kinds, sign in (("Qwen's", _CHARACTER_KINDS, 1), ("GPT-2's", _kinds_other_than(*_CHARACTER_KINDS), -1)):
        margins = {
            kind: qwen_minus_gpt2("dimension", "id_delta", early=True, perturbation=kind).transformed(sign)
            for kind in kinds
        }
        yield judge_order(f"{family} early dimension rises more under {', '.join(kinds)}", margins)
    yield judge_order("Signatures are only partly kept across models", _kept_and_reversed(study))


def _kept_and_reversed(study: StudyTables) -> dict[str, Estimate]:
    """Returns two orders of two perturbations at 30%: the best kept in all models, and the most clearly reversed.

    Both are chosen from many, so their intervals flatter them.
    """
    rows = rows_where(study.disruption.frame, {"rate": 0.3, "perturbation": PAPER_PERTURBATIONS})
    rows = rows[rows["metric"] != "dimension_shift"]
    if rows["model"].nunique() < 2:
        return {}
    kept = {}
    flipped = {}
    for metric, metric_rows in rows.groupby("metric"):
        by_kind = metric_rows.pivot_table("value", ["model", "observation"], "perturbation")
        for first, second in combinations(by_kind, 2):
            differences = by_kind[first] - by_kind[second]
            first_leads = [Estimate.of(values) for _, values in differences.groupby("model")]
            second_leads = [estimate.transformed(-1) for estimate in first_leads]
            name = f"{metric}, {first} and {second}"
            # An order is kept as clearly as its least clear model has it. To be reversed, each way needs one model.
            least_clear = [min(leads, key=_clarity) for leads in (first_leads, second_leads)]
            clearest = [max(leads, key=_clarity) for leads in (first_leads, second_leads)]
            kept[f"kept: {name}"] = max(least_clear, key=_clarity)
            flipped[f"reversed: {name}"] = min(clearest, key=_clarity)
    return dict(max(orders.items(), key=lambda item: _clarity(item[1])) for orders in (kept, flipped))


def _clarity(estimate: Estimate) -> float:
    """Returns how far above zero an estimate is, in widths of its interval."""
    width = estimate.ci_high - estimate.ci_low
    return estimate.ours / width if width > 0 else 0

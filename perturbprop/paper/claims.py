"""The published figures and claims of Chan, Liu, Allu and Hoang (arXiv:2609.03322), judged against a study.

A figure agrees within 5% for a mean or 0.1 for a correlation, and differs if our whole interval lies outside
that band. A claim about order agrees if every paired interval behind it is above zero, and differs if one is below.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from perturbprop.inputs.perturbations.kinds import PAPER_PERTURBATIONS
from perturbprop.results.conclusions import ATTACK, CONTROL
from perturbprop.results.study import StudyTables
from perturbprop.results.table import describe, matching

MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-1.5B")
RATES, ATTACK_RATES, SHORTLISTS = (0.05, 0.3, 0.5), (0.05, 0.3), (1, 5, 10, 20, 50, 100)
WEAK = 0.3  # the paper gives no bound between a weak and a strong correlation; this is the usual one


def short_name(model: str) -> str:
    return model.rstrip("/").rsplit("/", 1)[-1].lower()


class Estimate(NamedTuple):
    ours: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    n: int = 0

    @classmethod
    def of(cls, values: pd.Series) -> Estimate:
        if values.dropna().empty:
            return cls()
        found = describe(values.dropna().to_numpy(float)[:, None])
        return cls(*(found[name][0] for name in ("mean", "ci_low", "ci_high", "n")))

    def moved(self, scale: float, shift: float = 0) -> Estimate:
        low, high = sorted([self.ci_low * scale + shift, self.ci_high * scale + shift])
        return Estimate(self.ours * scale + shift, low, high, self.n)


def figure(claim: str, paper: float, found: Estimate, correlation: bool = False) -> dict[str, Any]:
    band = 0.1 if correlation else 0.05 * abs(paper)
    if math.isnan(found.ours):
        verdict = "not run"
    elif abs(found.ours - paper) <= band:
        verdict = "agrees"
    else:
        verdict = "differs" if found.ci_low > paper + band or found.ci_high < paper - band else "inconclusive"
    test = "within 0.1" if correlation else "within 5%"
    return {"claim": claim, "paper": paper, **found._asdict(), "test": test, "verdict": verdict, "weakest": ""}


def order(claim: str, margins: Mapping[str, Estimate]) -> dict[str, Any]:
    """A claim that every margin is positive. The row shows the one that speaks least for it."""
    found, name, verdict = Estimate(), "", "not run"
    if margins and not any(math.isnan(margin.ours) for margin in margins.values()):
        name, found = min(margins.items(), key=lambda item: (not item[1].ci_high < 0, item[1].ci_low > 0, item[1].ours))
        verdict = "agrees" if found.ci_low > 0 else "differs" if found.ci_high < 0 else "inconclusive"
    return {
        "claim": claim,
        "paper": math.nan,
        **found._asdict(),
        "test": "above 0",
        "verdict": verdict,
        "weakest": name,
    }


class Evidence:
    """One model's values per passage or group. Whatever was not run is empty."""

    def __init__(self, study: StudyTables, model: str) -> None:
        self.study = study
        self.name = next((name for name in study.manifest["models"] if short_name(name) == short_name(model)), "")
        self.frames = {table: rows[rows["model"] == self.name] for table, rows in study.frames.items()}

    def values(self, table: str, column: str, early: bool = False, **wanted: Any) -> pd.Series:
        """Means over whatever is not narrowed down. `early` is the first quarter of the layers."""
        unit = "group" if table == "dimension" else "sample"
        if table not in self.frames or (rows := matching(self.frames[table], wanted)).empty:
            return pd.Series(dtype=float).rename_axis(unit)
        if early:
            rows = rows[rows["layer"] < (rows["layer"].max() + 1) / 4]
        return rows.groupby(unit)[column].mean()

    def correlation(self, score: str, response: str, perturbation: str) -> Estimate:
        """At 30%, and for the entropy delta in the paper's sign.

        The paper's figure is about this model's own heads, so the interval holds them fixed and resamples passages.
        """
        if not self.study.relates_heads:
            return Estimate()
        wanted = {"model": self.name, "score": score, "response": response, "perturbation": perturbation}
        rows = matching(self.study.head_relation.correlations, {**wanted, "rate": 0.3, "scope": "overall"})
        found = Estimate(*rows[["spearman", "passage_low", "passage_high", "n"]].iloc[0]) if len(rows) else Estimate()
        return found.moved(-1 if response == "entropy_delta" else 1)

    def attack_margin(self, metric: str, rate: float) -> Estimate:
        rows = matching(self.study.disruption.frame, {"model": self.name, "metric": metric, "rate": rate})
        attack, control = (rows[rows["perturbation"] == kind].set_index("unit")["value"] for kind in (ATTACK, CONTROL))
        return Estimate.of(attack - control)


def judge(study: StudyTables) -> pd.DataFrame:
    """One row per figure or claim: the paper's value, ours with its interval and sample size, and a verdict."""
    models = {model: Evidence(study, model) for model in MODELS}
    small = models["gpt2"]
    rows = [*_behavior(small), *_geometry(small), *_heads(small), *_attacks(models), *_across_models(study, models)]
    return pd.DataFrame(rows).astype({"n": int})


def _behavior(gpt2: Evidence) -> Iterator[dict[str, Any]]:
    published = {
        ("Divergence", "divergence"): {"char": 0.932, "typo": 0.852, "token": 0.669, "word": 0.661},
        ("NLL", "nll_perturbed"): {"token": 10.24, "word": 8.56},
    }
    for (name, column), values in published.items():
        for kind, paper in values.items():
            yield figure(
                f"{name} at 50%, {kind}",
                paper,
                Estimate.of(gpt2.values("behavior", column, perturbation=kind, rate=0.5)),
            )


def _geometry(gpt2: Evidence) -> Iterator[dict[str, Any]]:
    def cka(kinds: Any, rates: Any = RATES) -> pd.Series:
        return gpt2.values("geometry", "cka", perturbation=kinds, rate=rates)

    def dimension(kind: str, early: bool = False) -> pd.Series:
        return gpt2.values("dimension", "id_delta", early, perturbation=kind, rate=0.5)

    def others(*kinds: str) -> list[str]:
        return [kind for kind in PAPER_PERTURBATIONS if kind not in kinds]

    falls = {
        f"{k} {a:.0%} over {b:.0%}": Estimate.of(cka(k, a) - cka(k, b))
        for k in PAPER_PERTURBATIONS
        for a, b in pairwise(RATES)
    }
    yield order("CKA falls as the rate rises", falls)
    noisy = ("char", "typo")
    yield order(
        "CKA is lowest for char and typo",
        {f"{b} over {a}": Estimate.of(cka(b) - cka(a)) for a in noisy for b in others(*noisy)},
    )
    yield order(
        "CKA stays high for shuffle", {"over the others' mean": Estimate.of(cka("shuffle") - cka(others("shuffle")))}
    )
    yield order(
        "char and typo lower early dimension at 50%", {kind: Estimate.of(-dimension(kind, True)) for kind in noisy}
    )
    yield order(
        "token raises dimension most at 50%",
        {f"over {k}": Estimate.of(dimension("token") - dimension(k)) for k in others("token")},
    )


def _heads(gpt2: Evidence) -> Iterator[dict[str, Any]]:
    induction = sorted(gpt2.correlation("induction", "entropy_delta", kind) for kind in PAPER_PERTURBATIONS)
    yield figure("Induction against entropy delta, weakest", -0.27, induction[-1], True)
    yield figure("Induction against entropy delta, strongest", -0.609, induction[0], True)
    yield figure(
        "Previous-token against entropy delta, shuffle",
        0.67,
        gpt2.correlation("previous_token", "entropy_delta", "shuffle"),
        True,
    )
    for metric, values in {
        "nll": {"token": 0.726, "shuffle": 0.622},
        "divergence": {"token": 0.652, "shuffle": 0.348},
    }.items():
        for kind, paper in values.items():
            yield figure(
                f"Copying against {metric} recovery, {kind}",
                paper,
                gpt2.correlation("copying", f"{metric}_recovery", kind),
                True,
            )
    copying = {kind: gpt2.correlation("copying", "entropy_delta", kind) for kind in PAPER_PERTURBATIONS}
    weak = {kind: found.moved(-np.sign(found.ours), WEAK) for kind, found in copying.items()}
    yield order(f"Copying is weakly related to entropy delta ({WEAK} - |rho|)", weak)
    strong = {
        score: gpt2.correlation(score, "entropy_delta", "shuffle").moved(-1, -WEAK)
        for score in ("duplicate", "induction")
    }
    yield order(f"Duplicate and induction are strongly negative, shuffle (-{WEAK} - rho)", strong)


def _attacks(models: Mapping[str, Evidence]) -> Iterator[dict[str, Any]]:
    gpt2 = models["gpt2"]
    nll = {size: gpt2.values("shortlist", "nll_perturbed", rate=0.3, candidates=size) for size in SHORTLISTS}
    gain = {(a, b): (nll[b] - nll[a]) / (b - a) for a, b in pairwise(SHORTLISTS)}
    for size, paper in ((1, 8.91), (100, 11.65)):
        yield figure(f"HotFlip NLL at 30%, shortlist {size}", paper, Estimate.of(nll[size]))
    for (a, b), paper in (((1, 5), 0.22), ((50, 100), 0.01)):
        yield figure(f"Gain per candidate, shortlist {a} to {b}", paper, Estimate.of(gain[a, b]))
    yield order("The gain per candidate falls", {"first step over last": Estimate.of(gain[1, 5] - gain[50, 100])})
    for name, model in models.items():
        margins = {
            f"{m} at {rate:.0%}": model.attack_margin(m, rate)
            for m in ("nll_delta", "divergence")
            for rate in ATTACK_RATES
        }
        yield order(f"HotFlip beats its control on NLL and divergence, {short_name(name)}", margins)
    for name, metric in (("CKA", "cka_drop"), ("dimension", "dimension_shift")):
        yield order(f"HotFlip beats its control on {name} at 30%, gpt2", {metric: gpt2.attack_margin(metric, 0.3)})


def _across_models(study: StudyTables, models: Mapping[str, Evidence]) -> Iterator[dict[str, Any]]:
    def difference(table: str, column: str, early: bool = False, **wanted: Any) -> Estimate:
        """Qwen's mean over its models that were run, minus GPT-2's."""
        gpt2, qwen = (
            _mean(
                model.values(table, column, early, **wanted)
                for name, model in models.items()
                if name.startswith(family)
            )
            for family in ("gpt2", "Qwen")
        )
        return Estimate.of(qwen - gpt2)

    yield figure("Clean NLL, GPT-2 family minus Qwen family", 0.592, difference("behavior", "nll_clean").moved(-1))
    for claim, kinds, sign in (("Qwen's", PAPER_PERTURBATIONS[:2], 1), ("GPT-2's", PAPER_PERTURBATIONS[2:], -1)):
        margins = {kind: difference("dimension", "id_delta", True, perturbation=kind).moved(sign) for kind in kinds}
        yield order(f"{claim} early dimension rises more under {', '.join(kinds)}", margins)
    yield order("Signatures are only partly kept across models", _kept_and_reversed(study))


def _mean(series: Iterable[pd.Series]) -> pd.Series:
    present = [one for one in series if len(one)]
    return pd.concat(present, axis=1).mean(axis=1, skipna=False) if present else pd.Series(dtype=float)


def _kept_and_reversed(study: StudyTables) -> dict[str, Estimate]:
    """Among orders of two perturbations at 30%, the one best kept in all models and the one most clearly reversed.

    Both are chosen from many, so their intervals flatter them.
    """
    rows = matching(study.disruption.frame, {"rate": 0.3, "perturbation": PAPER_PERTURBATIONS})
    rows = rows[rows["metric"] != "dimension_shift"]
    if rows["model"].nunique() < 2:
        return {}
    kept, reversed_ = {}, {}
    for metric, own in rows.groupby("metric"):
        wide = own.pivot_table("value", ["model", "unit"], "perturbation")
        for a, b in combinations(wide, 2):
            found: Sequence[Estimate] = [Estimate.of(values) for _, values in (wide[a] - wide[b]).groupby("model")]
            up, down = ([one.moved(sign) for one in found] for sign in (1, -1))
            kept[f"kept: {metric}, {a} and {b}"] = max(min(up, key=_clarity), min(down, key=_clarity), key=_clarity)
            reversed_[f"reversed: {metric}, {a} and {b}"] = min(
                max(up, key=_clarity), max(down, key=_clarity), key=_clarity
            )
    return dict(max(group.items(), key=lambda item: _clarity(item[1])) for group in (kept, reversed_))


def _clarity(found: Estimate) -> float:
    width = found.ci_high - found.ci_low
    return found.ours / width if width > 0 else 0

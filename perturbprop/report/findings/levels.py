"""Findings on behavior, geometry and attention, and on how they agree."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from perturbprop.maths.ranges import ANY, Range
from perturbprop.report.findings.claims import (
    KIND,
    Claim,
    Finding,
    closest_rival,
    condition_name,
    searched,
    with_interval,
)
from perturbprop.results.amounts import AMOUNT
from perturbprop.results.conclusions import ATTACK, CONTROL
from perturbprop.results.figures.style import name_of, words_for
from perturbprop.results.ranges import range_of
from perturbprop.results.study import StudyTables
from perturbprop.results.table import describe, largest_first, matching, middle_rate, split, spread

ROUNDING = 1e-5  # a mean change below this is the arithmetic's own
# Distances from the clean run. They are never negative, so any that is above rounding is a fact, and needs no test.
_DISTANCES = {
    "kl": ("Behavior", "Predictions", "the KL from the clean run is {}", " nats"),
    "cka_drop": ("Geometry", "Hidden states", "CKA falls by {}, averaged over layers", ""),
    "entropy_shift": ("Attention", "Attention patterns", "the average head's entropy moves by {}", ""),
}


def _contests(study: StudyTables, metric: str) -> Iterator[tuple[str, pd.DataFrame, int, np.ndarray]]:
    """For each model: its conditions' means, which is largest in size, and the values by passage and condition."""
    for labels, rows in split(matching(study.disruption.frame, {"metric": metric}), ["model"]):
        ordinary = rows[~rows["perturbation"].isin([ATTACK, CONTROL])]
        cells, values = spread(rows if ordinary.empty else ordinary, KIND, "value", "unit")
        cells = cells.assign(**describe(values, range_of(metric)), p_value=range_of(metric).p_values(values))
        yield labels["model"], cells, int(cells["mean"].abs().argmax()), values


def winner(cells: pd.DataFrame, top: int, values: np.ndarray, style: str = ".3g", lead: Range = ANY) -> list[Claim]:
    """That one condition's change is larger than every other's."""
    if len(cells) < 2:
        return []
    index, p_value = closest_rival(values, top, lead)
    rival = f"{condition_name(cells.iloc[index])} ({cells['mean'].iloc[index]:{style}})"
    holds = f"That is clearly more than under any other condition; the closest is {rival}."
    return [Claim(p_value, holds, f"There is no clear difference from {rival}.")]


def _distance(study: StudyTables, metric: str) -> Iterator[Finding]:
    section, subject, measure, unit = _DISTANCES[metric]
    for model, cells, top, values in _contests(study, metric):
        row = cells.iloc[top]
        if abs(row["mean"]) < ROUNDING:
            yield Finding(section, model, [f"{subject} do not change."])
        else:
            text = f"{subject} change under {condition_name(row)}: {measure.format(with_interval(row, unit=unit))}."
            yield Finding(section, model, [text, *winner(cells, top, values)])


def behavior(study: StudyTables) -> Iterator[Finding]:
    yield from _distance(study, "kl")
    for model, cells, top, values in _contests(study, "untouched_nll_delta"):
        row = cells.iloc[top]
        if abs(row["mean"]) < ROUNDING:
            yield Finding("Behavior", model, ["Untouched tokens are predicted just as well as before."])
            continue
        p_value, sign = searched(row["p_value"], len(cells)), np.sign(row["mean"])
        how, verb = ("harder", "rises") if sign > 0 else ("easier", "falls")
        claim = Claim(
            p_value,
            f"Untouched tokens become {how} to predict under {condition_name(row)}: "
            f"their NLL {verb} by {with_interval(row, unit=' nats', sign=sign)}.",
            f"There is no clear change on untouched tokens. The largest measured in their NLL is "
            f"{with_interval(row, style='+.3g', unit=' nats')}, under {condition_name(row)}.",
        )
        yield Finding("Behavior", model, [claim, *winner(cells, top, values)])


def inside(study: StudyTables) -> Iterator[Finding]:
    yield from _distance(study, "cka_drop")
    yield from _distance(study, "entropy_shift")


def heads(study: StudyTables) -> Iterator[Finding]:
    table = study.conclusions.get("head_correlations")
    for labels, rows in split(table.dropna(subset="spearman"), ["model", "response"]) if table is not None else ():
        if (overall := rows[rows["scope"] == "overall"]).empty:
            continue
        top, response = largest_first(overall, "spearman").iloc[0], words_for(labels["response"])
        same = matching(rows, {**top[[*KIND, "score"]], "scope": "within_layer"})
        within = "".join(f", and {rho:.2f} within layers" for rho in same["spearman"])
        score, way = words_for(top["score"]), "higher" if top["spearman"] > 0 else "lower"
        if labels["response"] != "entropy_delta" and study.manifest["settings"]["patching"].get("broken"):
            response += " on the broken questions"
        claim = Claim(
            searched(top["p_value"], len(overall)),
            f"Heads with a higher {score} score have a {way} {response} under {condition_name(top)}: "
            f"Spearman's correlation is {with_interval(top, 'spearman', '.2f')}{within}.",
            f"No head score clearly tracks the {response}. The strongest of {len(overall)} correlations is "
            f"{top['spearman']:.2f}, for the {score} score under {condition_name(top)}.",
        )
        yield Finding("Attention", labels["model"], [claim])


def attack(study: StudyTables) -> Iterator[Finding]:
    table = study.conclusions.get("attack_against_control")
    for labels, rows in split(table, ["model", "rate"]) if table is not None else ():
        nll, at = (
            rows[rows["metric"] == "nll_delta"].iloc[0],
            f"At {name_of({'rate': labels['rate']}) or 'these edits'}",
        )
        sign = np.sign(nll["mean"])
        parts = [
            Claim(
                nll["p_value"],
                f"{at}, HotFlip leaves a {'higher' if sign > 0 else 'lower'} NLL than random edits in the same places, "
                f"by {with_interval(nll, unit=' nats', sign=sign)}.",
                f"{at}, there is no clear difference in NLL between HotFlip and random edits in the same places: "
                f"{with_interval(nll, style='+.3g', unit=' nats')}.",
            ),
            Claim(
                rows["p_value"].fillna(1).max() if (rows["mean"] > 0).all() else 1,
                f"It is clearly worse on all {len(rows)} measures compared.",
            ),
        ]
        yield Finding("HotFlip", labels["model"], parts)


def agreement(study: StudyTables) -> Iterator[Finding]:
    tables = study.conclusions
    for labels, rows in split(tables["misleading"], ["model"]) if "misleading" in tables else ():
        p_values = rows["p_value"].fillna(1).to_numpy()
        row = rows.iloc[p_values.argmin()]
        sides = [
            condition_name({"perturbation": row[side], **{key: row[f"{side}_{key}"] for key in AMOUNT}})
            for side in ("first", "second")
        ]
        more, less = sides if row["verdict"] == "first" else sides[::-1]
        text = (
            f"One measure alone can mislead: the {words_for(row['metric'])} finds {more} more disruptive than {less}, "
            f"where {row['against']} of {row['of']} measures find the opposite."
        )
        among = len(matching(tables["convergence"], labels))
        yield Finding("Across the levels", labels["model"], [Claim(searched(p_values.min(), among), text)])
    for labels, rows in split(tables["separability"], ["model"]) if "separability" in tables else ():
        found = {row["features"]: row for _, row in matching(rows, {"rate": middle_rate(rows)}).iterrows()}
        together, chance = found["all levels"], found["all levels"]["chance"]
        at = f"At {name_of(dict(together[AMOUNT]))}"
        shares = f"{together['mean']:.0%} of held-out passages, where chance is {chance:.0%}"
        told = Claim(
            together["p_value"] if together["mean"] > chance else 1,
            f"{at}, the measures together name the perturbation of {shares}.",
            f"{at}, the measures do not clearly tell the perturbations apart: they name that of {shares}.",
        )
        parts = [told]
        if "gain" in found:
            alone, gain = found["behavior"], found["gain"]
            holds = f"Behavior alone does {'worse' if gain['mean'] > 0 else 'better'}, with {alone['mean']:.0%}."
            otherwise = f"There is no clear difference from behavior alone, with {alone['mean']:.0%}."
            parts.append(Claim(gain["p_value"], holds, otherwise))
        yield Finding("Across the levels", labels["model"], parts)


def across_models(study: StudyTables) -> Iterator[Finding]:
    if (table := study.conclusions.get("consistency")) is not None:
        for kind, across in (("scale", "sizes of one architecture"), ("family", "architectures")):
            if len(holds := table[f"holds_across_{kind}"].dropna()):
                text = f"The perturbations' measured order is alike across {across} for {holds.sum()} of {len(holds)}"
                yield Finding("Across the levels", None, [f"{text} measures and rates."])

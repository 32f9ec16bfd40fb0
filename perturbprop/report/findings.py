"""A study's findings, as plain sentences computed from its tables."""

from collections.abc import Iterator

import pandas as pd

from perturbprop.report.tasks import answer_findings, recovery_findings
from perturbprop.report.wording import condition_name, with_interval
from perturbprop.results.conclusions import ATTACK, CONTROL
from perturbprop.results.figures.sweeps import cell_name
from perturbprop.results.study import StudyTables
from perturbprop.results.table import largest_first, matching, split

_MEASURES = {
    "kl": "Predictions move most under {}: the KL from the clean run, in nats, is {}",
    "untouched_nll_delta": "Untouched tokens suffer most under {}: their change in NLL, in nats, is {}",
    "cka_drop": "Hidden states change most under {}: averaged over layers, CKA falls by {}",
    "entropy_shift": "Attention changes most under {}: the average head's normalized entropy moves by {}",
}


def findings(study: StudyTables) -> list[str]:
    several = len(study.manifest["models"]) > 1
    sources = (answer_findings, recovery_findings, _levels, _agreement, _heads, _patching, _attack)
    found = [finding for source in sources for finding in source(study)]
    found.sort(key=lambda item: list(study.manifest["models"]).index(item[0]))
    return [*(f"{model}: {text}" if several else text for model, text in found), *_across_models(study)]


def _levels(study: StudyTables) -> Iterator[tuple[str, str]]:
    if "signatures" not in study.conclusions:
        return
    summary = study.conclusions["signatures"]
    for labels, rows in split(summary[summary["metric"].isin(_MEASURES)], ["model", "metric"]):
        ordinary = rows[~rows["perturbation"].isin([ATTACK, CONTROL])]
        rows = (rows if ordinary.empty else ordinary).sort_values("mean")
        top = rows.iloc[-1]
        text = _MEASURES[labels["metric"]].format(condition_name(top), with_interval(top))
        rivals = matching(rows, {"rate": top["rate"]})
        if len(rivals) > 1:
            text += (
                f", against {rivals.iloc[0]['mean']:.3g} under {condition_name(rivals.iloc[0])}, the least at that rate"
            )
        yield labels["model"], (text if len(rows) > 1 else text.replace(" most under", " under")) + "."


def _agreement(study: StudyTables) -> Iterator[tuple[str, str]]:
    tables, keys = study.conclusions, ["first", "first_rate", "second", "second_rate"]
    for labels, rows in split(tables["misleading"], ["model"]) if "misleading" in tables else ():
        compared = tables["convergence"][tables["convergence"]["model"] == labels["model"]].drop_duplicates(keys)
        text = (
            f"In {len(rows.drop_duplicates(keys))} of {len(compared)} comparisons between two conditions, one metric "
            f"alone would mislead, as it clearly contradicts most others. Most often it is {rows['metric'].mode()[0]}."
        )
        yield labels["model"], text
    for labels, rows in split(tables["separability"], ["model"]) if "separability" in tables else ():
        at = rows[rows["rate"] == middle_rate(rows)]
        (behavior, together, _), first = at["mean"], at.iloc[0]
        text = (
            f"At {first['rate']:.0%}, behavior alone names the perturbation of {behavior:.0%} of held-out passages, "
            f"and all levels together {together:.0%}; chance is {first['chance']:.0%}."
        )
        yield labels["model"], text


def middle_rate(rows: pd.DataFrame) -> float:
    rates = sorted(rows["rate"].dropna().unique())
    return rates[len(rates) // 2] if rates else float("nan")


def _heads(study: StudyTables) -> Iterator[tuple[str, str]]:
    if "head_correlations" not in study.conclusions:
        return
    table = study.conclusions["head_correlations"].dropna(subset="spearman")
    for labels, rows in split(table, ["model", "response"]):
        if (overall := rows[rows["scope"] == "overall"]).empty:
            continue
        top = largest_first(overall, "spearman").iloc[0]
        same = rows[(rows["score"] == top["score"]) & (rows.apply(condition_name, axis=1) == condition_name(top))].iloc[
            -1
        ]
        within = f", and {same['spearman']:.2f} within layers" if same["scope"] == "within_layer" else ""
        response, score = labels["response"].replace("_", " "), top["score"].replace("_", "-")
        text = f"The score that best tracks a head's {response} is {score}, under {condition_name(top)}"
        yield labels["model"], f"{text}: Spearman {with_interval(top, 'spearman', '.2f')}{within}."


def _patching(study: StudyTables) -> Iterator[tuple[str, str]]:
    for labels, rows in split(study.patching.summary(), ["model", "metric"]) if study.has("patching") else ():
        counted = "passages" if study.patching.frame["seed"].nunique() > 1 else "pairs"
        counted = "broken questions" if study.manifest["settings"]["patching"].get("broken") else counted
        if "change" in rows and rows["change"].notna().any():
            top = largest_first(rows, "change").iloc[0]
            change = {"mean": top["change"], "ci_low": top["change_low"], "ci_high": top["change_high"]}
            text = f"Ablating {cell_name(top)} changes {labels['metric']} by {with_interval(change)}"
            text += f", under {condition_name(top)}"
            yield labels["model"], f"{text}, from {top['n']} {counted}. No other cell's mean change is larger."
            continue
        if rows["recovery"].isna().all():
            # A cell with no pairs, such as a head of a layer without attention, has a reason that is only its own.
            reason = rows.loc[rows["n"].idxmax(), "reason"]
            yield labels["model"], f"No {labels['metric']} recovery can be given: {reason}."
            continue
        # A condition that broke only a question or two has no interval, and its recoveries are mostly noise.
        rows = rows.dropna(subset="ci_low") if rows["ci_low"].notna().any() else rows
        top = rows.loc[rows["recovery"].idxmax()]
        options = study.manifest["settings"]["patching"]
        paths = f"'s paths into {', '.join(options['receivers'])}" if options.get("receivers") else ""
        verb = "closes" if options["direction"] == "clean_to_perturbed" else "opens"
        text = (
            f"Patching {cell_name(top)}{paths} {verb} the largest share of the {labels['metric']} gap, "
            f"under {condition_name(top)}: {with_interval(top, 'recovery', '.1%')}, "
            f"{'exact' if top['exact'] else 'estimated'}, from {top['n']} {counted}."
        )
        yield labels["model"], text


def _attack(study: StudyTables) -> Iterator[tuple[str, str]]:
    table = study.conclusions.get("attack_against_control")
    for labels, rows in split(table, ["model", "rate"]) if table is not None else ():
        nll = rows[rows["metric"] == "nll_delta"].iloc[0]
        text = (
            f"At {labels['rate']:.0%}, HotFlip's NLL minus its control's, in nats, is {with_interval(nll)}, "
            f"with a median of {nll['median']:.3g}. "
            f"The attack is clearly worse on {rows['attack_wins'].sum()} of the four metrics."
        )
        yield labels["model"], text


def _across_models(study: StudyTables) -> Iterator[str]:
    if (table := study.conclusions.get("consistency")) is not None:
        for kind, across in (("scale", "sizes of one architecture"), ("family", "architectures")):
            if len(holds := table[f"holds_across_{kind}"].dropna()):
                yield (
                    f"The order of the perturbations holds across {across} for "
                    f"{holds.sum()} of {len(holds)} metrics and rates."
                )

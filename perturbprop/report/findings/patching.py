"""Findings on where a perturbation acts: the cells of a sweep, and the edges of a circuit."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from perturbprop.report.findings.claims import Claim, Finding, closest_rival, condition_name, searched, with_interval
from perturbprop.results.figures.effects import reason_of
from perturbprop.results.figures.style import words_for
from perturbprop.results.figures.sweeps import cell_name
from perturbprop.results.recovery import Ratios
from perturbprop.results.study import StudyTables
from perturbprop.results.table import CONDITION, largest_first, matching, split

_MOST_OF = 0.8  # the faithfulness at which a circuit's size is quoted
CHOSEN_BY_OUTCOME = (
    "These questions were chosen because their answers changed, and that choice alone makes a gap. So this shows "
    "where their two runs differ, and not that the perturbation does harm in general, or acts there on other questions."
)


def sweeps(study: StudyTables) -> Iterator[Finding]:
    if not study.has("patching"):
        return
    value, options = study.patching.usual_value, study.manifest["settings"]["patching"]
    for labels, rows in split(study.patching.summary(), ["model", "metric"]):
        if rows[value].isna().all():
            text = f"No recovery of the {words_for(labels['metric'])} can be given: {reason_of(rows)}."
            yield Finding("Patching", labels["model"], [text])
            continue
        if value == "change":
            rows = rows.assign(ci_low=rows["change_low"], ci_high=rows["change_high"])
        among = int(rows[value].notna().sum())
        # A condition with only a pair or two has no interval, and its values are mostly noise.
        rows = rows.dropna(subset="ci_low" if rows["ci_low"].notna().any() else value)
        if options.get("broken"):
            top = largest_first(rows, value).iloc[0]
            yield Finding("Patching", labels["model"], [_on_broken(top, value, among, options), CHOSEN_BY_OUTCOME])
        else:
            for parts in _claims(study, rows, value, among):
                yield Finding("Patching", labels["model"], parts)


def _on_broken(top: pd.Series, value: str, among: int, options: Mapping[str, Any]) -> str:
    """A description, and no claim: a test would take the gap that the choice of questions made for an effect."""
    measured = with_interval(top, value, "+.3g" if value == "change" else ".1%")
    caution = f" The largest of {among:,} cells tends to be overstated." if among > 1 else ""
    return (
        f"On {top['n']} broken questions under {condition_name(top)}, the largest measured {value} of the "
        f"{words_for(top['metric'])} is {measured}, {'exact' if top['exact'] else 'estimated'}, "
        f"for {_cell(top, options)}.{caution}"
    )


def _evidence(row: pd.Series, among: int) -> float:
    """The p-value of the best of so many cells. A share of the gap also needs a clear gap, and so an interval."""
    return searched(row["p_value"], among) if pd.notna(row["ci_low"]) else 1


def _claims(study: StudyTables, rows: pd.DataFrame, value: str, among: int) -> Iterator[list[Claim]]:
    options = study.manifest["settings"]["patching"]
    counted = "passages" if study.patching.frame["seed"].nunique() > 1 else "pairs"
    top, clearest = largest_first(rows, value).iloc[0], rows.sort_values("p_value", kind="stable").iloc[0]
    style = "+.3g" if value == "change" else ".1%"

    def basis(row: pd.Series) -> str:
        return f"under {condition_name(row)}, {'exact' if row['exact'] else 'estimated'}, from {row['n']} {counted}"

    largest = Claim(
        _evidence(top, among),
        f"{_effect(top, value, options)}, {basis(top)}.",
        f"The largest measured {value} of the {words_for(top['metric'])} is "
        f"{top[value]:{style}}, for {cell_name(top)}, {basis(top)}. That is no clear effect"
        + (f": chance cannot be ruled out for the largest of {among:,} cells." if among > 1 else "."),
    )
    parts = [largest]
    table = study.patching.select(**top[[*CONDITION, "metric"]])
    ratios = Ratios(table.frame, table.cell_keys)
    if (ratios.n > 0).sum() > 1:
        scale = 1 if value == "change" else ratios.divisor
        index, p_value = closest_rival(ratios.effects / scale, int(np.nanargmax(np.abs(ratios.effect / scale))))
        rival = cell_name(ratios.cells.iloc[index])
        holds = f"No other cell of that sweep does as much; the closest is {rival}."
        parts.append(Claim(p_value, holds, f"There is no clear difference from {rival}."))
    yield parts
    if clearest.name != top.name and largest.p_value > 0.001:
        text = f"{_effect(clearest, value, options)}, {basis(clearest)}. That is smaller, but the clearest."
        yield [Claim(_evidence(clearest, among), text)]


def _cell(row: pd.Series, options: Mapping[str, Any]) -> str:
    return cell_name(row) + (f"'s paths into {', '.join(options['receivers'])}" if options.get("receivers") else "")


def _effect(row: pd.Series, value: str, options: Mapping[str, Any]) -> str:
    """What one cell's patch does, with a verb that follows its sign."""
    sign, metric = np.sign(row[value]), words_for(row["metric"])
    cell = _cell(row, options)
    if value == "change":
        verb = "raises" if sign > 0 else "lowers"
        return f"Ablating {cell} {verb} the {metric} by {with_interval(row, value, sign=sign)}"
    share = with_interval(row, value, ".1%", sign=sign)
    if options["direction"] == "clean_to_perturbed":
        return f"Patching {cell} {'closes' if sign > 0 else 'widens'} the gap in {metric} by {share}"
    way = "towards" if sign > 0 else "away from"
    return f"Patching {cell} moves the clean run {way} the perturbed one by {share} of the gap in {metric}"


def circuits(study: StudyTables) -> Iterator[Finding]:
    for labels, rows in split(study.frames["circuit"], [*CONDITION, "metric"]) if study.has("circuit") else ():
        top, metric = largest_first(rows, "score").iloc[0], words_for(labels["metric"])
        under, edge = f"Under {condition_name(top)}", f"{top['sender']} → {top['receiver']}"
        if top["reason"] and pd.isna(top["recovery"]):
            yield Finding("Circuits", labels["model"], [f"{under}, no edge has a recovery: {top['reason']}."])
            continue
        exact = top["exact_recovery"]
        checked = "" if pd.isna(exact) or exact == top["recovery"] else f"Patched exactly, its recovery is {exact:.1%}."
        if study.manifest["settings"]["circuit"].get("broken"):
            text = (
                f"On {top['n']} broken questions under {condition_name(top)}, the edge with the largest measured "
                f"recovery of the {metric} is {edge}, with {with_interval(top, 'recovery', '.1%')}."
            )
            yield Finding("Circuits", labels["model"], [text, checked, _faithful(study, labels), CHOSEN_BY_OUTCOME])
            continue
        sign = np.sign(top["recovery"])
        claim = Claim(
            _evidence(top, len(rows)),
            f"{under}, the edge {edge} {'carries' if sign > 0 else 'works against'} "
            f"{with_interval(top, 'recovery', '.1%', sign=sign)} of the gap in {metric}.",
            f"{under}, the edge with the largest measured recovery of the {metric} is {edge}, with "
            f"{top['recovery']:.1%} from {top['n']} pairs. That is no clear effect: chance cannot be ruled out "
            f"for the largest of {len(rows):,} edges.",
        )
        yield Finding("Circuits", labels["model"], [claim, checked, _faithful(study, labels)])


def _faithful(study: StudyTables, labels: Mapping[str, Any]) -> str:
    curve = matching(study.conclusions["faithfulness_by_size"], labels)
    if curve["faithfulness"].isna().all():
        return f"No faithfulness can be given: on the pairs that test it, {reason_of(curve)}."
    enough = curve[curve["faithfulness"] >= _MOST_OF]
    row, tested = curve.iloc[-1] if enough.empty else enough.iloc[0], matching(study.frames["faithfulness"], labels)
    pairs = f"{row['n']} other pairs" if tested["held_out"].all() else "the same pairs"
    return (
        f"On {pairs}, the best {row['size']:,} of {tested['all_edges'].iloc[0]:,} edges have a faithfulness of "
        f"{with_interval(row, 'faithfulness', '.2f')}, and as many random edges {row['random']:.2f}."
    )

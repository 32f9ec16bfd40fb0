"""Findings on where a perturbation acts: the cells of a sweep, and the edges of a circuit."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from perturbprop.report.findings.claims import Claim, Finding, closest_rival, condition_name, searched, with_interval
from perturbprop.results.figures.style import with_interval as interval_of
from perturbprop.results.figures.style import words_for
from perturbprop.results.figures.sweeps import cell_name
from perturbprop.results.patching import Ratios
from perturbprop.results.study import StudyTables
from perturbprop.results.table import CONDITION, largest_first, matching, split

_MOST_OF = 0.8  # the faithfulness at which a circuit's size is quoted


def sweeps(study: StudyTables) -> Iterator[Finding]:
    for labels, rows in split(study.patching.summary(), ["model", "metric"]) if study.has("patching") else ():
        value = "change" if "change" in rows else "recovery"
        if rows[value].isna().all():
            # A cell with no pairs, such as a head of a layer without attention, has a reason that is only its own.
            reason = rows.loc[rows["n"].idxmax(), "reason"]
            text = f"No recovery of the {words_for(labels['metric'])} can be given: {reason}."
            yield Finding("Patching", labels["model"], [text])
        else:
            for parts in _sweep(study, interval_of(rows, value), value):
                yield Finding("Patching", labels["model"], parts)


def _sweep(study: StudyTables, rows: pd.DataFrame, value: str) -> Iterator[list[Claim]]:
    options, among = study.manifest["settings"]["patching"], int(rows[value].notna().sum())
    counted = "passages" if study.patching.frame["seed"].nunique() > 1 else "pairs"
    counted = "broken questions" if options.get("broken") else counted
    # A condition that broke only a question or two has no interval, and its recoveries are mostly noise.
    rows = rows.dropna(subset="ci_low" if rows["ci_low"].notna().any() else value)
    top, clearest = largest_first(rows, value).iloc[0], rows.sort_values("p_value", kind="stable").iloc[0]
    style = "+.3g" if value == "change" else ".1%"

    def basis(row: pd.Series) -> str:
        return f"under {condition_name(row)}, {'exact' if row['exact'] else 'estimated'}, from {row['n']} {counted}"

    largest = Claim(
        searched(top["p_value"], among),
        f"{_effect(top, value, options)}, {basis(top)}.",
        f"The largest measured {'change' if value == 'change' else 'recovery'} of the {words_for(top['metric'])} is "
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
        yield [Claim(searched(clearest["p_value"], among), text)]


def _effect(row: pd.Series, value: str, options: Mapping[str, Any]) -> str:
    """What one cell's patch does, with a verb that follows its sign."""
    sign, metric = np.sign(row[value]), words_for(row["metric"])
    cell = cell_name(row) + (f"'s paths into {', '.join(options['receivers'])}" if options.get("receivers") else "")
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
        sign = np.sign(top["recovery"])
        claim = Claim(
            searched(top["p_value"], len(rows)),
            f"{under}, the edge {edge} {'carries' if sign > 0 else 'works against'} "
            f"{with_interval(top, 'recovery', '.1%', sign=sign)} of the gap in {metric}.",
            f"{under}, the edge with the largest measured recovery of the {metric} is {edge}, with "
            f"{top['recovery']:.1%} from {top['n']} pairs. That is no clear effect: chance cannot be ruled out "
            f"for the largest of {len(rows):,} edges.",
        )
        yield Finding("Circuits", labels["model"], [claim, checked, _faithful(study, labels)])


def _faithful(study: StudyTables, labels: Mapping[str, Any]) -> str:
    curve = matching(study.conclusions["faithfulness_by_size"], labels).dropna(subset="faithfulness")
    if curve.empty:
        return ""
    enough = curve[curve["faithfulness"] >= _MOST_OF]
    row, tested = curve.iloc[-1] if enough.empty else enough.iloc[0], matching(study.frames["faithfulness"], labels)
    pairs = f"{row['n']} other pairs" if tested["held_out"].all() else "the same pairs"
    return (
        f"On {pairs}, the best {row['size']:,} of {tested['all_edges'].iloc[0]:,} edges have a faithfulness of "
        f"{with_interval(row, 'faithfulness', '.2f')}, and as many random edges {row['random']:.2f}."
    )

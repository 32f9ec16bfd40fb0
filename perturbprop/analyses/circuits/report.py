"""The findings on circuits, their section of the report, and what the command `circuit` prints."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from perturbprop.analyses.circuits.result import Circuit, Faithfulness
from perturbprop.analyses.patching.effect_figures import reason_of
from perturbprop.analyses.patching.findings import CHOSEN_BY_OUTCOME, evidence
from perturbprop.analyses.patching.report import noting_broken
from perturbprop.framework.claims import Claim, Finding, condition_name, with_interval
from perturbprop.framework.report_items import Item, figure_item, table_item
from perturbprop.framework.study_tables import StudyTables
from perturbprop.results.conditions import CONDITION
from perturbprop.results.figures.labels import words_for
from perturbprop.results.frames import Labels, grouped, largest_first, rows_where

MOST_GRAPHS = 6  # each takes a screen
_EDGES_IN_REPORT = 40
_EDGES_IN_TERMINAL = 10
_QUOTED_FAITHFULNESS = 0.8  # a circuit's size is quoted where it first keeps this much


def findings(circuits: Circuit, faithfulness: Faithfulness, only_broken: bool) -> Iterator[Finding]:
    """Yields the strongest edge of each condition and metric, and how faithful the best edges are."""
    for labels, rows in grouped(circuits.frame, [*CONDITION, "metric"]):
        top = largest_first(rows, "score").iloc[0]
        if top["reason"] and pd.isna(top["recovery"]):
            yield Finding(labels["model"], [f"Under {condition_name(top)}, no edge has a recovery: {top['reason']}."])
            continue
        parts = [_on_broken_questions(top) if only_broken else _edge_has_an_effect(top, n_edges=len(rows))]
        if pd.notna(top["exact_recovery"]) and top["exact_recovery"] != top["recovery"]:
            parts.append(f"Patched exactly, its recovery is {top['exact_recovery']:.1%}.")
        parts.append(_how_faithful(faithfulness, labels))
        if only_broken:
            parts.append(CHOSEN_BY_OUTCOME)
        yield Finding(labels["model"], parts)


def _edge_name(row: pd.Series) -> str:
    return f"{row['sender']} → {row['receiver']}"


def _on_broken_questions(top: pd.Series) -> str | Claim:
    return (
        f"On {top['n']} broken questions under {condition_name(top)}, the edge with the largest measured recovery of "
        f"the {words_for(top['metric'])} is {_edge_name(top)}, with {with_interval(top, 'recovery', '.1%')}."
    )


def _edge_has_an_effect(top: pd.Series, n_edges: int) -> Claim:
    sign = np.sign(top["recovery"])
    metric = words_for(top["metric"])
    return Claim(
        evidence(top, n_edges),
        f"Under {condition_name(top)}, the edge {_edge_name(top)} {'carries' if sign > 0 else 'works against'} "
        f"{with_interval(top, 'recovery', '.1%', sign=sign)} of the gap in {metric}.",
        f"Under {condition_name(top)}, the edge with the largest measured recovery of the {metric} is "
        f"{_edge_name(top)}, with {top['recovery']:.1%} from {top['n']} pairs. That is no clear effect: chance cannot "
        f"be ruled out for the largest of {n_edges:,} edges.",
    )


def _how_faithful(faithfulness: Faithfulness, labels: Labels) -> str:
    curve = rows_where(faithfulness.summary(), labels)
    if curve["faithfulness"].isna().all():
        return f"No faithfulness can be given: on the pairs that test it, {reason_of(curve)}."
    enough = curve[curve["faithfulness"] >= _QUOTED_FAITHFULNESS]
    row = curve.iloc[-1] if enough.empty else enough.iloc[0]
    tested = rows_where(faithfulness.frame, labels)
    pairs = f"{row['n']} other pairs" if tested["held_out"].all() else "the same pairs"
    return (
        f"On {pairs}, the best {row['size']:,} of {tested['all_edges'].iloc[0]:,} edges have a faithfulness of "
        f"{with_interval(row, 'faithfulness', '.2f')}, and as many random edges {row['random']:.2f}."
    )


def _each_circuit(circuits: Circuit) -> list[Labels]:
    return [labels for labels, _ in grouped(circuits.frame, [*CONDITION, "seed", "metric"])]


def section(study: StudyTables, only_broken: bool) -> Iterator[Item]:
    all_labels = _each_circuit(study.circuit)
    scored_models = set(study.frames["head_scores"]["model"]) if study.has("head_scores") else set()
    for number, labels in enumerate(all_labels[:MOST_GRAPHS], start=1):
        circuit = study.circuit.select(**labels)
        caption = "The strongest edges, from the input at the bottom to the logits at the top."
        if len(all_labels) > 1:
            caption += f" Circuit {number} of {len(all_labels)}."
        figure = circuit.plot(_EDGES_IN_REPORT, study.head_scores if labels["model"] in scored_models else None)
        yield figure_item(noting_broken(caption, only_broken), figure)
        edges = circuit.highlights().head(_EDGES_IN_REPORT).drop(columns=list(labels), errors="ignore")
        yield table_item("The same edges.", edges.drop(columns="score") if "recovery" in edges else edges, most_rows=5)
    yield figure_item("What the best edges keep on their own, beside random edges.", study.faithfulness.plot())


def for_terminal(study: StudyTables, only_broken: bool) -> Iterator[str | pd.DataFrame]:
    if not study.has("circuit"):
        yield "No question was broken, so there is nothing to trace." if only_broken else "No results."
        return
    for labels in _each_circuit(study.circuit):
        yield study.circuit.select(**labels).highlights().head(_EDGES_IN_TERMINAL)
        yield ""
    yield study.faithfulness.highlights()
    if only_broken:
        yield CHOSEN_BY_OUTCOME

"""What the report's words mean. Each part of the page defines the terms that it uses.

The terms of an analysis, a metric or a perturbation are in its own record. Those here belong to none.
"""

import re
from collections.abc import Iterable, Sequence

from perturbprop.framework.analysis import Analysis, GlossaryEntry
from perturbprop.framework.design import OWN_PAIRS
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.metrics.table import METRICS
from perturbprop.results.figures.labels import words_for

_GENERAL = (
    GlossaryEntry(
        "Rate",
        r"(?i)\brates?\b|[a-z] \d+%(?! interval)",
        "The share of letters, words or tokens edited, as in typo 30%.",
    ),
    GlossaryEntry("Condition", "condition", "One perturbation at one rate, or with one number of edits in each text."),
    GlossaryEntry("Pair", r"\bpairs?\b", "A clean text and its perturbed form."),
    GlossaryEntry(
        "95% interval",
        "interval",
        "The values that the sample leaves plausible, for each number taken on its own.",
    ),
    GlossaryEntry(
        "Clear",
        r"\bclear(ly|est)?\b",
        "Beyond chance even though it was picked as the largest of many, and is one of many findings.",
    ),
    GlossaryEntry(
        "Significant",
        "(?i)significant",
        "Beyond chance, allowing 5% of false discoveries among a figure's cells.",
    ),
    GlossaryEntry("Head 0.1", r"(?i)\bheads?\b", "Attention head 1 of layer 0. Both count from 0."),
    GlossaryEntry(
        "Spearman's correlation",
        "Spearman",
        "How alike two orders are, from −1 for opposite to 1 for the same.",
    ),
)


def definitions(text: str, perturbations: Iterable[str], analyses: Sequence[Analysis]) -> dict[str, str]:
    """Returns the terms that a text uses, with their meanings.

    Args:
        text: All the words of one part of the page.
        perturbations: The names of the study's perturbations.
        analyses: The analyses whose terms may occur.
    """
    entries = [*_perturbation_entries(perturbations, analyses), *_GENERAL, *_metric_entries()]
    for analysis in analyses:
        entries += analysis.glossary
    return {entry.term: entry.meaning for entry in entries if re.search(entry.pattern, text)}


def _perturbation_entries(names: Iterable[str], analyses: Sequence[Analysis]) -> list[GlossaryEntry]:
    descriptions = {name: kind.description for name, kind in PERTURBATIONS.items()}
    descriptions[OWN_PAIRS] = "The edits in your own pairs."
    for analysis in analyses:
        descriptions |= analysis.own_conditions
    return [
        GlossaryEntry(name, rf"(?<![\w-]){re.escape(name)}\b", descriptions.get(name, "Your own function."))
        for name in names
    ]


def _metric_entries() -> list[GlossaryEntry]:
    entries = []
    for metric in METRICS.values():
        if metric.meaning:
            words = words_for(metric.name)
            entries.append(GlossaryEntry(words[0].upper() + words[1:], rf"(?i)\b{re.escape(words)}\b", metric.meaning))
    return entries

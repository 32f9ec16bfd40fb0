"""The pairs that a unit measures, and the rows that record them."""

from dataclasses import replace

import pandas as pd

from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.perturb import OwnFunction, make_pairs
from perturbprop.inputs.perturbations.windows import windows
from perturbprop.results.table import matching
from perturbprop.study.columns import marked, only_of, texts_of
from perturbprop.study.settings import StudySettings
from perturbprop.study.units import Columns, Condition, Tables, Task, Unit


def pairs_of(model: Model, study: StudySettings, task: Task, unit: Unit) -> Pairs:
    """A unit's pairs. Costly ones, such as attacks, were stored by the units that it reads. Others are made afresh."""
    if unit.series.reads is None:
        return make(model, study, unit.series.condition, task.columns, unit.start)
    labels = unit.series.condition.labels
    rows = matching(task.stored["pairs"], labels) if "pairs" in task.stored else pd.DataFrame()
    absent = set(range(unit.start, unit.stop)) - set(rows.get("sample", ()))
    return Pairs.from_frame(model, rows, study.protocol, **labels, excluded=dict.fromkeys(absent, "no stored pair"))


def make(model: Model, study: StudySettings, condition: Condition, columns: Columns, first_sample: int) -> Pairs:
    """The pairs of a condition. Without a perturbation, both sides are the clean text."""

    def once(perturbation: str | OwnFunction) -> Pairs:
        builder = PairBuilder(model, study.protocol)
        if "perturbed" in columns:
            builder.add_own(list(columns["clean"]), list(columns["perturbed"]), study.max_tokens, first_sample)
            return Pairs.collected(builder, "custom")
        only = only_of(columns) if condition.perturbation else None
        spans = windows(builder, texts_of(columns), study.max_tokens, first_sample, only)
        if condition.perturbation and condition.rate is None:
            # The mean rate that the edits come to differs from unit to unit, so it cannot label the condition.
            counted = make_pairs(builder, spans, perturbation, None, condition.seed or 0, edits=study.edits)
            return replace(counted, rate=float("nan"))
        return make_pairs(builder, spans, perturbation, condition.rate or 0, condition.seed or 0)

    function = study.functions.get(f"perturbation {condition.perturbation}")
    pairs = once(function or condition.perturbation or "token")
    # Each analysis makes the pairs again, so a function with randomness of its own would give each other pairs.
    if function and [pair.perturbed_text for pair in once(function)] != [pair.perturbed_text for pair in pairs]:
        raise InputError(
            f"The perturbation {condition.perturbation} gave two results for one text and seed: draw all of its "
            "randomness from its rng argument, or make the pairs first and pass them as pairs."
        )
    return marked(pairs, columns, first_sample)


def answered(pairs: Pairs, columns: Columns) -> Pairs:
    """Your own pairs with the answers in their file. A task's pairs have theirs already."""
    return pairs.with_answers(columns.get("correct"), columns.get("incorrect"))


def labelled(frame: pd.DataFrame, model: Model, pairs: Pairs) -> pd.DataFrame:
    """The rows, after columns that name their model and condition."""
    labels = pd.DataFrame({"model": model.name, **pairs.condition}, index=frame.index)
    return labels.join(frame.drop(columns=labels.columns, errors="ignore"))


def pair_tables(model: Model, *conditions: Pairs) -> Tables:
    def excluded(pairs: Pairs) -> pd.DataFrame:
        return pd.DataFrame(pairs.excluded.items(), columns=["sample", "reason"])

    return {
        name: pd.concat([labelled(rows(pairs), model, pairs) for pairs in conditions], ignore_index=True)
        for name, rows in (("pairs", Pairs.to_frame), ("excluded", excluded))
    }

"""What a study ran on: its pairs, the passages that it left out, and the values that it lacks."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup

from perturbprop.inputs.display import diff_html
from perturbprop.report.items import Item, table_item
from perturbprop.results.figures.style import name_of, varying, words_for
from perturbprop.results.study import StudyTables
from perturbprop.results.table import CONDITION, split

# Pairs to page through, in all and for one condition. A pair of 128 tokens takes about 20 KB.
MOST_PAIRS, MOST_OF_ONE = 200, 25
_PAIR = [*CONDITION, "seed", "sample"]
# The first of these that a study has orders its pairs: the table, the column, and the sign of the worse values.
_DAMAGE = (("answers", "answer_logprob_delta", -1), ("behavior", "kl", 1), ("pairs", "achieved_rate", 1))


class Examples(NamedTuple):
    """One condition's worst pairs, each with a line about it."""

    name: str
    pairs: list[tuple[str, Markup]]


def examples(study: StudyTables) -> list[Examples]:
    if not study.has("pairs"):
        return []
    table, column, sign = next(one for one in _DAMAGE if study.has(one[0]))
    rows = study.frames[table]
    damage = rows["logprob_perturbed"] - rows["logprob_clean"] if table == "answers" else rows[column]
    pairs = study.frames["pairs"][_PAIR].reset_index().merge(rows[_PAIR].assign(damage=damage), how="left")
    keys = [*varying(pairs, ["model"]), "perturbation", "rate", "edits"]
    conditions, found = list(split(pairs, keys)), []
    most = max(1, min(MOST_OF_ONE, MOST_PAIRS // len(conditions)))
    for labels, own in conditions:
        worst, shown = own.sort_values("damage", ascending=sign < 0, kind="stable").head(most), []
        records = study.frames["pairs"].loc[worst["index"]].to_dict("records")
        for rank, (record, value) in enumerate(zip(records, worst["damage"], strict=True), start=1):
            measured = "" if pd.isna(value) else f", {words_for(column)} {value:.3g}"
            line = f"{rank} of the worst {len(worst)} of {len(own)} pairs: passage {record['sample']}{measured}"
            shown.append((line, Markup(diff_html(record))))
        found.append(Examples(name_of(labels), shown))
    return found


def tables(study: StudyTables) -> Iterator[Item]:
    names = {name: name for name in ("answers", "word_recovery", "behavior", "geometry", "attention", "patching")}
    names |= {"faithfulness": "faithfulness", "hotflip": "hotflip_steps"}
    counts = {name: study.frames[t].groupby("model")["sample"].nunique() for name, t in names.items() if study.has(t)}
    sizes = pd.DataFrame(counts).astype("Int64").rename_axis("model").reset_index()
    yield table_item("Passages used by each analysis.", sizes)
    if study.has("pairs"):
        conditions = study.frames["pairs"].groupby(CONDITION, dropna=False, sort=False)
        means = conditions[["achieved_rate", "coverage", "compared"]].mean().reset_index()
        yield table_item("Means over each condition's pairs.", means)
    if study.has("excluded"):
        yield table_item("The excluded passages, counted from 0.", study.frames["excluded"])


def warnings(study: StudyTables) -> Iterator[str]:
    """What a reader must know before trusting the findings."""
    if not study.complete:
        yield f"This study is partial: {study.describe_missing()}."
    yield from (f"{model} failed: {why}" for model, why in study.failures.items())
    if study.has("excluded"):
        yield f"{study.describe_exclusions()}. They are listed under Data."


def notes(study: StudyTables) -> Iterator[str]:
    if study.has("pairs") and (seeds := study.frames["pairs"]["seed"].nunique()) > 1:
        yield f"There are {seeds} seeds. Each passage's seeds are averaged first, so intervals are over passages."
    for name in filter(study.has, ("behavior", "geometry", "dimension", "attention", "patching")):
        rows, (unit, plural) = study.frames[name], ("group", "groups") if name == "dimension" else ("sample", "pairs")
        lacking = rows.loc[rows["reason"] != "", [*CONDITION, "seed", unit, "reason"]].drop_duplicates()
        for reason, count in lacking["reason"].value_counts().items():
            yield f"Some {name} values are missing for {count} {plural}: {reason}."

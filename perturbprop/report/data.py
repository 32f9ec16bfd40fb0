"""What a study ran on: its worst pairs, the passages that it left out, and the values that it lacks."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup

from perturbprop.framework.analysis import PAIR_TABLES
from perturbprop.framework.claims import WITHIN_MODEL
from perturbprop.framework.report_items import Damage, Item, table_item
from perturbprop.framework.study_tables import StudyTables
from perturbprop.inputs.display import diff_html
from perturbprop.results.conditions import CONDITION
from perturbprop.results.figures.labels import name_of
from perturbprop.results.frames import grouped, varying

# The page holds this many pairs in all, and of one condition. A pair of 128 tokens takes about 20 KB.
MOST_PAIRS = 200
MOST_PAIRS_OF_A_CONDITION = 25
_PAIR_KEYS = [*CONDITION, "seed", "sample"]


class ShownPair(NamedTuple):
    """A line about one pair, and its two sides as HTML."""

    line: str
    diff: Markup


class WorstPairs(NamedTuple):
    """One condition's name, and its worst pairs."""

    name: str
    pairs: list[ShownPair]


def worst_pairs(study: StudyTables) -> list[WorstPairs]:
    """Returns each condition's worst pairs, by the first measure of damage that an analysis offers."""
    if not study.has("pairs"):
        return []
    damage = next(offer for analysis in study.present if (offer := analysis.damage(study)) is not None)
    # The column `index` keeps each pair's place in the table of pairs.
    pairs = study.frames["pairs"][_PAIR_KEYS].reset_index().merge(damage.rows[[*_PAIR_KEYS, "damage"]], how="left")
    conditions = list(grouped(pairs, [*varying(pairs, ["model"]), *WITHIN_MODEL]))
    most = max(1, min(MOST_PAIRS_OF_A_CONDITION, MOST_PAIRS // len(conditions)))
    return [WorstPairs(name_of(labels), _shown_pairs(study, rows, damage, most)) for labels, rows in conditions]


def _shown_pairs(study: StudyTables, rows: pd.DataFrame, damage: Damage, most: int) -> list[ShownPair]:
    worst = rows.sort_values("damage", ascending=damage.lower_is_worse, kind="stable").head(most)
    records = study.frames["pairs"].loc[worst["index"]].to_dict("records")
    shown = []
    for rank, (record, value) in enumerate(zip(records, worst["damage"], strict=True), start=1):
        line = f"{rank} of the worst {len(worst)} of {len(rows)} pairs: passage {record['sample']}"
        if pd.notna(value):
            line += f", {damage.words} {value:.3g}"
        shown.append(ShownPair(line, Markup(diff_html(record))))
    return shown


def tables(study: StudyTables) -> Iterator[Item]:
    """Yields the tables of the section Data."""
    yield table_item("Passages used by each analysis.", _passage_counts(study))
    if study.has("pairs"):
        conditions = study.frames["pairs"].groupby(CONDITION, dropna=False, sort=False)
        means = conditions[["achieved_rate", "coverage", "compared"]].mean().reset_index()
        yield table_item("Means over each condition's pairs.", means)
    if study.has("excluded"):
        yield table_item("The excluded passages, counted from 0.", study.frames["excluded"].drop(columns="arm"))


def _passage_counts(study: StudyTables) -> pd.DataFrame:
    """Counts each model's passages in the first table of each analysis that has a row for every passage."""
    counts: dict[str, pd.Series] = {}
    for analysis in study.present:
        for table in analysis.tables:
            if table not in PAIR_TABLES and study.has(table) and "sample" in study.frames[table]:
                counts.setdefault(analysis.chosen_by[0], study.frames[table].groupby("model")["sample"].nunique())
    return pd.DataFrame(counts).astype("Int64").rename_axis("model").reset_index()


def warnings(study: StudyTables) -> Iterator[str]:
    """Yields what a reader must know before trusting the findings."""
    if not study.complete:
        yield f"This study is partial: {study.describe_missing()}."
    for model, cause in study.failures.items():
        yield f"{model} failed: {cause}"
    if study.has("excluded"):
        yield f"{study.describe_exclusions()}. They are listed under Data."


def notes(study: StudyTables) -> Iterator[str]:
    """Yields how seeds were treated, and why any values are missing."""
    if study.has("pairs") and (seeds := study.frames["pairs"]["seed"].nunique()) > 1:
        yield f"There are {seeds} seeds. Each passage's seeds are averaged first, so intervals are over passages."
    for table, rows in study.frames.items():
        observation, plural = ("group", "groups") if "group" in rows else ("sample", "pairs")
        if table in PAIR_TABLES or not {"reason", observation} <= set(rows):
            continue
        lacking = rows.loc[rows["reason"] != "", [*CONDITION, "seed", observation, "reason"]].drop_duplicates()
        for reason, count in lacking["reason"].value_counts().items():
            yield f"Some {table} values are missing for {count} {plural}: {reason}."

"""Assembling the report: findings, the three levels, examples and settings, in one offline file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from perturbprop.inputs.display import diff_html, visible
from perturbprop.report.findings import findings, middle_rate
from perturbprop.report.tasks import accuracy_table
from perturbprop.results.figures.style import name_of
from perturbprop.results.files import replacing
from perturbprop.results.study import StudyTables
from perturbprop.results.table import CONDITION, matching, split, table_html


class Item(NamedTuple):
    """A figure as JSON that is safe inside a script element, or a table as HTML, with its caption."""

    caption: str
    figure: Markup | None = None
    table: Markup | None = None


def _figure(caption: str, figure: Figure) -> Item:
    return Item(caption, figure=Markup(figure.to_json().replace("<", "\\u003c")))


def _table(caption: str, frame: pd.DataFrame, most: int = 24) -> Item:
    empty = [name for name in frame if (frame[name].isna() | (frame[name] == "")).all()]
    return Item(caption, table=Markup(table_html(frame.drop(columns=empty), most)))


def _each_model(table: Any) -> Iterator[Any]:
    return (table.select(model=model) for model in table.frame["model"].unique())


def _at_middle_rate(table: Any) -> Any:
    """A study of many rates would fill pages with these figures."""
    return table.select(rate=middle_rate(table.frame))


def _answers(study: StudyTables) -> Iterator[Item]:
    if study.has("answers"):
        yield _figure(
            "The share of questions answered correctly, with 95% intervals. A rate counts letters, words or tokens, "
            "depending on the kind, so one rate is not one amount of damage: see the added tokens below.",
            study.answers.plot(),
        )
        yield _table(
            "Accuracy on both sides. A question is broken if only its clean answer is correct, and fixed if only its "
            "perturbed one is. The p-values are not corrected for the number of conditions.",
            accuracy_table(study.conclusions["accuracy"]),
            200,
        )
        for table in _each_model(study.answers):
            caption = (
                f"The broken questions whose correct answer lost most log-probability, in {table.frame['model'][0]}."
            )
            yield Item(visible(caption), table=Markup(table.examples(8)._repr_html_()))


def _word_recovery(study: StudyTables) -> Iterator[Item]:
    if study.has("word_recovery"):
        yield _figure(
            "How near an edited word's state is to the clean word's after each layer, against another word there.",
            study.word_recovery.plot(),
        )


def _behavior(study: StudyTables) -> Iterator[Item]:
    if study.has("behavior"):
        for table in _each_model(study.behavior):
            yield _figure(
                "Change from the clean run, with 95% intervals over passages. Per-token NLL cannot be compared between "
                "tokenizations; bits per byte and the untouched tokens can.",
                table.plot(),
            )


def _geometry(study: StudyTables) -> Iterator[Item]:
    if study.has("geometry"):
        yield _figure(
            "Similarity of the clean and perturbed residual stream after each layer. Dotted lines give the floor: an "
            "unrelated text in place of the perturbed one. Texts too short for CKA show the cosine per token.",
            study.geometry.plot(),
        )
    if study.has("dimension") and study.frames["dimension"]["id_delta"].notna().any():
        yield _figure(
            "Intrinsic dimension, perturbed minus clean, with 95% intervals over groups of 8 passages.",
            study.dimension.plot(),
        )
    if study.has("propagation"):
        for table in _each_model(study.propagation):
            yield _figure(
                "How far an edit reaches: the mean change of a token's state, by its distance from the last edit.",
                _at_middle_rate(table).plot(),
            )
    if study.has("propagation_map"):
        # The mildest typo or other condition, where single edits can be told apart.
        conditions = [labels for labels, _ in split(study.frames["propagation_map"], [*CONDITION, "seed"])]
        chosen = min(
            conditions, key=lambda labels: (labels["rate"] == 0, labels["perturbation"] != "typo", labels["rate"])
        )
        yield _figure("The same for one pair, token by token.", study.propagation_map.select(**chosen).plot())


def _attention(study: StudyTables) -> Iterator[Item]:
    if study.has("head_scores"):
        for table in _each_model(study.head_scores):
            yield _figure("What each head does on clean input.", table.plot())
    if study.has("attention"):
        for table in _each_model(study.attention):
            yield _figure(
                "Attention entropy, perturbed minus clean: red heads spread their attention, and blue heads narrow it.",
                table.plot(),
            )
    if study.relates_heads:
        for table in _each_model(study.head_relation):
            yield _figure(
                "Each head's scores against its response. ρ is Spearman's correlation over heads; depth confounds "
                "both, so it is also given within layers.",
                _at_middle_rate(table).plot(),
            )


def _patching(study: StudyTables) -> Iterator[Item]:
    if not study.has("patching"):
        return
    for table in _each_model(study.patching):
        passages, shown = (
            table.frame["sample"].nunique(),
            "The share of the clean-to-perturbed gap that one patch accounts for",
        )
        if table.info.get("ablation"):
            shown = "How far one ablation moves the metric, in the metric's own units"
        yield _figure(
            f"{shown}, over {passages} passages. Grey cells have no value.",
            table.plot(),
        )
    yield _table("The largest effects.", study.patching.highlights().head(10))
    if "screened" in study.frames["patching"]:
        yield _table("How the screening estimates compare with exact patching.", study.patching.agreement())


def _attack(study: StudyTables) -> Iterator[Item]:
    if (summary := study.conclusions.get("attack_against_control")) is not None:
        yield _figure(
            "Each point is a passage, or for dimension a group. Boxes show medians; dashed lines show means.",
            study.attack.plot(),
        )
        yield _table("Paired differences, attack minus control.", summary)
    if study.has("shortlist") and study.frames["shortlist"]["candidates"].nunique() > 1:
        sizes = study.frames["shortlist"].groupby("rate")["candidates"].nunique()
        yield _figure(
            "What a longer shortlist buys, and costs.", study.shortlist.select(rate=list(sizes.index[sizes > 1])).plot()
        )


def _conclusions(study: StudyTables) -> Iterator[Item]:
    tables = study.conclusions
    if "convergence" in tables:
        yield _figure(
            "Signatures: each metric's mean, as a share of its largest among the perturbations.",
            study.signatures.plot(),
        )
        if tables["rank_agreement"]["conditions"].max() > 2:
            yield _figure("Whether two metrics put the conditions in the same order.", study.convergence.plot())
    captions = {
        "separability": "The share of held-out passages whose perturbation is recognised.",
        "misleading": "Where one metric alone would mislead: it clearly says the opposite of most others.",
        "consistency": "The lowest rank correlation between two models' orders of the perturbations.",
    }
    if "by_depth" in tables:
        yield _figure("The models side by side, on relative depth.", study.across_models.plot())
    yield from (_table(caption, tables[name], 12) for name, caption in captions.items() if name in tables)


def _examples(study: StudyTables) -> Iterator[tuple[str, Markup]]:
    if not study.has("pairs"):
        return
    pairs = study.frames["pairs"]
    for labels, rows in split(matching(pairs, {"model": pairs["model"].iloc[0]}), ["perturbation", "rate"]):
        for record in rows.head(3 if labels["perturbation"] == "custom" else 1).to_dict("records"):
            yield f"{name_of(labels)}, sample {record['sample']}", Markup(diff_html(record))


def _sizes(study: StudyTables) -> pd.DataFrame:
    tables = {
        "answers": "answers",
        "word recovery": "word_recovery",
        "behavior": "behavior",
        "geometry": "geometry",
        "attention": "attention",
        "patching": "patching",
        "hotflip": "hotflip_steps",
    }
    counts = {
        name: study.frames[table].groupby("model")["sample"].nunique()
        for name, table in tables.items()
        if study.has(table)
    }
    return pd.DataFrame(counts).astype("Int64").rename_axis("model").reset_index()


def _notices(study: StudyTables) -> Iterator[str]:
    if not study.complete:
        yield f"This study is partial: {study.describe_missing()}."
    yield from (f"{model} failed: {why}" for model, why in study.failures.items())
    if (edits := study.manifest["settings"].get("edits")) is not None:
        yield f"Conditions without a rate make exactly {edits} edit(s) in each text."
    if study.has("excluded"):
        yield f"{study.describe_exclusions()}."
    if study.has("pairs") and (seeds := study.frames["pairs"]["seed"].nunique()) > 1:
        yield f"There are {seeds} seeds. Each passage's seeds are averaged first, so intervals are over passages."
    for name in ("behavior", "geometry", "dimension", "attention", "patching"):
        if study.has(name):
            rows, unit = study.frames[name], "group" if name == "dimension" else "sample"
            lacking = rows.loc[rows["reason"] != "", [*CONDITION, "seed", unit, "reason"]].drop_duplicates()
            for reason, count in lacking["reason"].value_counts().items():
                yield (
                    f"Some {name} values are missing for {count} "
                    f"{'groups' if name == 'dimension' else 'pairs'}: {reason}."
                )


def _achieved(study: StudyTables) -> Iterator[Item]:
    if study.has("pairs"):
        means = (
            study.frames["pairs"]
            .groupby(CONDITION, dropna=False, sort=False)[["achieved_rate", "coverage", "compared"]]
            .mean()
        )
        yield _table(
            "Per condition: the rate achieved, the share of clean tokens aligned, and the positions compared.",
            means.reset_index(),
            200,
        )


def write_report(study: StudyTables, path: Path) -> None:
    sections = {
        "Answers": _answers,
        "Word recovery": _word_recovery,
        "Behavior": _behavior,
        "Geometry": _geometry,
        "Attention": _attention,
        "Patching": _patching,
        "HotFlip": _attack,
        "Across the levels": _conclusions,
    }
    shown = {key: study.manifest[key] for key in ("requests", "settings", "models", "versions")}
    environment = Environment(loader=PackageLoader("perturbprop.report", "."), autoescape=True)
    environment.filters["visible"] = visible
    page = environment.get_template("page.html").render(
        models=list(study.manifest["models"]),
        protocol=study.manifest["settings"]["protocol"],
        findings=findings(study),
        notices=list(_notices(study)),
        sizes=_table("Passages used by each analysis.", _sizes(study)),
        sections={title: items for title, make in sections.items() if (items := list(make(study)))},
        examples=list(_examples(study)),
        achieved=list(_achieved(study)),
        settings=json.dumps(shown, indent=2, ensure_ascii=False),
        plotly=Markup(get_plotlyjs()),
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8")

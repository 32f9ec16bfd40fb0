"""The report's sections. A caption says only what its figure draws."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from markupsafe import Markup
from plotly.graph_objects import Figure

from perturbprop.report.items import Item, figure_item, on_one_scale, table_item
from perturbprop.results.study import StudyTables
from perturbprop.results.table import CONDITION, matching, middle_rate, split

MOST_CIRCUITS = 6  # graphs drawn; each takes a screen


def _each_model(table: Any) -> list[Any]:
    return [table.select(model=model) for model in table.frame["model"].unique()]


def _per_model(caption: str, table: Any, at_middle_rate: bool = False) -> Iterator[Item]:
    """One figure for each model. A study of many rates would fill pages with some, which then show the middle one."""
    tables = [one.select(rate=middle_rate(one.frame)) if at_middle_rate else one for one in _each_model(table)]
    for figure in on_one_scale([one.plot() for one in tables]):
        yield figure_item(caption + _intervals(figure), figure)


def _intervals(figure: Figure) -> str:
    lines = [trace for trace in figure.data if trace.type == "scatter"]
    bands = any(trace.fill and len(trace.x) for trace in lines)
    bars = any(trace.error_y.array is not None and pd.notna(trace.error_y.array).any() for trace in lines)
    drawn = " and ".join(["bands"] * bands + ["bars"] * bars)
    return f" {drawn.capitalize()} are 95% intervals." if drawn else ""


def _answers(study: StudyTables) -> Iterator[Item]:
    if not study.has("answers"):
        return
    figure, summary = study.answers.plot(), study.conclusions["accuracy"]
    yield figure_item(f"The share of questions answered correctly.{_intervals(figure)}", figure)
    sides = [
        summary.loc[summary["metric"] == f"accuracy_{side}", [*CONDITION, "mean"]].rename(columns={"mean": side})
        for side in ("clean", "perturbed")
    ]
    change = summary[summary["metric"] == "accuracy_delta"].drop(columns="metric").rename(columns={"mean": "change"})
    yield table_item(
        "Accuracy on both sides. One rate is not one amount of damage, so compare the added tokens too. "
        "The p-values are not corrected for the number of conditions.",
        sides[0].merge(sides[1]).merge(change),
    )
    for table in _each_model(study.answers):
        caption = f"The broken questions whose correct answer lost most log-probability, in {table.frame['model'][0]}."
        yield Item(caption, caption, table=Markup(table.examples(8)._repr_html_()))


def _word_recovery(study: StudyTables) -> Iterator[Item]:
    if study.has("word_recovery"):
        figure = study.word_recovery.plot()
        yield figure_item(f"Word recovery after each layer.{_intervals(figure)}", figure)


def _behavior(study: StudyTables) -> Iterator[Item]:
    if study.has("behavior"):
        yield from _per_model(
            "Change from the clean run. NLL per token cannot be compared between tokenizations; code length can.",
            study.behavior,
        )


def _geometry(study: StudyTables) -> Iterator[Item]:
    if study.has("geometry"):
        figure, caption = study.geometry.plot(), "How alike the clean and perturbed hidden states are after each layer."
        caption += " The texts are too short for CKA." * bool(study.frames["geometry"]["cka"].isna().all())
        caption += " Dotted lines are the floor." * any(str(trace.name).startswith("floor") for trace in figure.data)
        yield figure_item(caption + _intervals(figure), figure)
    if study.has("dimension") and (study.frames["dimension"]["id_delta"].abs() > 1e-3).any():
        figure = study.dimension.plot()
        yield figure_item(f"Dimension, perturbed minus clean, over groups of 8 passages.{_intervals(figure)}", figure)
    if study.has("propagation"):
        caption = "How far an edit reaches: the mean change of a token's state, by its distance from the last edit."
        yield from _per_model(caption, study.propagation, at_middle_rate=True)
    if study.has("propagation_map"):
        # The mildest typo or other condition, where single edits can be told apart.
        conditions = [labels for labels, _ in split(study.frames["propagation_map"], [*CONDITION, "seed"])]
        chosen = min(
            conditions, key=lambda labels: (labels["rate"] == 0, labels["perturbation"] != "typo", labels["rate"])
        )
        yield figure_item("The same for one pair, token by token.", study.propagation_map.select(**chosen).plot())


def _attention(study: StudyTables) -> Iterator[Item]:
    if study.has("attention"):
        caption = "Entropy, perturbed minus clean: red heads spread their attention, and blue heads narrow it."
        yield from _per_model(caption, study.attention)
    if study.has("head_scores"):
        yield from _per_model("What each head does on clean input.", study.head_scores)
    if study.relates_heads:
        caption = (
            "Each head's scores against its response. ρ is Spearman's correlation over heads. Depth affects both, "
            "so it is also given within layers."
        )
        yield from _per_model(caption, study.head_relation, at_middle_rate=True)


def _if_broken(study: StudyTables, analysis: str) -> str:
    return " Only broken questions count." if study.manifest["settings"][analysis].get("broken") else ""


def _patching(study: StudyTables) -> Iterator[Item]:
    if not study.has("patching"):
        return
    caption = "The share of the gap between the clean and the perturbed run that one patch accounts for."
    if study.patching.info.get("ablation"):
        caption = "How far one ablation moves the metric, in the metric's own units."
    elif study.patching.summary()["recovery"].isna().all():
        caption = "Each patch's effect. The gap between the clean and the perturbed run cannot be divided by."
    yield from _per_model(caption + _if_broken(study, "patching"), study.patching)
    yield table_item("The 100 largest effects, or all if there are fewer.", study.patching.highlights().head(100), 10)
    if "screened" in study.frames["patching"]:
        yield table_item("How the screening estimates compare with exact patching.", study.patching.agreement())


def _circuits(study: StudyTables) -> Iterator[Item]:
    if not study.has("circuit"):
        return
    found = [labels for labels, _ in split(study.frames["circuit"], [*CONDITION, "seed", "metric"])]
    scored = set(study.frames["head_scores"]["model"]) if study.has("head_scores") else ()
    for number, labels in enumerate(found[:MOST_CIRCUITS], start=1):
        circuit, which = study.circuit.select(**labels), f" Circuit {number} of {len(found)}." * (len(found) > 1)
        figure = circuit.plot(scores=study.head_scores if labels["model"] in scored else None)
        caption = f"The strongest edges, from the input at the bottom to the logits at the top.{which}"
        yield figure_item(caption + _if_broken(study, "circuit"), figure)
        edges = circuit.highlights().head(40)
        yield table_item("The same edges.", edges.drop(columns="score") if "recovery" in edges else edges, 5)
    figure = study.faithfulness.plot()
    yield figure_item(f"What the best edges keep on their own, beside random edges.{_intervals(figure)}", figure)


def _attack(study: StudyTables) -> Iterator[Item]:
    if (summary := study.conclusions.get("attack_against_control")) is not None:
        yield figure_item(
            "Each point is a passage, or for dimension a group. Boxes show medians; dashed lines show means.",
            study.attack.plot(),
        )
        yield table_item(
            "Paired differences, attack minus control.", summary.drop(columns=["attack_wins", "all_agree"])
        )
    if study.has("shortlist") and study.frames["shortlist"]["candidates"].nunique() > 1:
        sizes = study.frames["shortlist"].groupby("rate")["candidates"].nunique()
        figure = study.shortlist.select(rate=list(sizes.index[sizes > 1])).plot()
        yield figure_item(f"What a longer shortlist of candidate tokens buys, and costs.{_intervals(figure)}", figure)


def _conclusions(study: StudyTables) -> Iterator[Item]:
    tables = study.conclusions
    if "convergence" in tables:
        caption = "Signatures: each measure's mean, as a share of its largest among the perturbations."
        yield figure_item(caption, study.signatures.plot())
        if tables["rank_agreement"]["conditions"].max() > 2:
            yield figure_item("Whether two measures put the conditions in the same order.", study.convergence.plot())
    if "by_depth" in tables and matching(tables["by_depth"], {"metric": ["cka", "cosine"]})["mean"].notna().any():
        figure = study.across_models.plot()
        yield figure_item(f"The models side by side, on relative depth.{_intervals(figure)}", figure)
    captions = {
        "separability": "The share of held-out passages whose perturbation is recognised from its measures.",
        "misleading": "Where one measure says the opposite of most others. No correction is made for the search.",
        "consistency": "The lowest Spearman's correlation between two models' orders of the perturbations.",
    }
    yield from (table_item(caption, tables[name]) for name, caption in captions.items() if name in tables)


SECTIONS: dict[str, Callable[[StudyTables], Iterator[Item]]] = {
    "Answers": _answers,
    "Behavior": _behavior,
    "Patching": _patching,
    "Circuits": _circuits,
    "Word recovery": _word_recovery,
    "Geometry": _geometry,
    "Attention": _attention,
    "HotFlip": _attack,
    "Across the levels": _conclusions,
}

"""Assembling the report: a first screen that answers the question, and sections that open on demand."""

import json
from pathlib import Path

from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from perturbprop.inputs.display import visible
from perturbprop.report import data
from perturbprop.report.findings import statements
from perturbprop.report.glossary import definitions
from perturbprop.report.items import Item, figure_item
from perturbprop.report.sections import SECTIONS
from perturbprop.results.figures import curves
from perturbprop.results.figures.style import CONFIG
from perturbprop.results.files import replacing
from perturbprop.results.study import StudyTables

FIRST_FINDINGS = 4


def _overview(study: StudyTables, sections: dict[str, list[Item]]) -> Item | None:
    """One measure of each level; or for a task, or a study without the levels, the first figure."""
    summary = study.conclusions.get("signatures")
    if summary is None or study.has("answers"):
        return next((item for items in sections.values() for item in items if item.figure), None)
    shown = summary[summary["metric"].isin(["kl", "cka_drop", "entropy_shift"])]
    return None if shown.empty else figure_item("How much each level changes.", curves.dose_response(shown))


def write_report(study: StudyTables, path: Path) -> None:
    found = statements(study)
    sections = {title: items for title, make in SECTIONS.items() if (items := list(make(study)))}
    perturbations = study.frames["pairs"]["perturbation"].unique() if study.has("pairs") else ()

    def part(findings: list[str], items: list[Item]) -> dict[str, object]:
        words = " ".join([*findings, *(item.words for item in items)])
        return {"findings": findings, "shown": items, "terms": definitions(words, perturbations)}

    overview = _overview(study, sections)
    settings = {key: study.manifest[key] for key in ("requests", "settings", "models", "versions")}
    environment = Environment(loader=PackageLoader("perturbprop.report", "."), autoescape=True)
    environment.filters["visible"] = visible
    page = environment.get_template("page.html").render(
        models=list(study.manifest["models"]),
        protocol=study.manifest["settings"]["protocol"],
        warnings=list(data.warnings(study)),
        first=part([one.text for one in found[:FIRST_FINDINGS]], [overview] if overview else []),
        sections={
            title: part([one.text for one in found if one.section == title], items) for title, items in sections.items()
        },
        examples=data.examples(study),
        data=part(list(data.notes(study)), list(data.tables(study))),
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
        config=CONFIG,
        plotly=Markup(get_plotlyjs()),
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8")

"""Assembles the report: a first screen that answers the question, and sections that open on demand."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from perturbprop.framework.report_items import Item
from perturbprop.framework.study_tables import StudyTables
from perturbprop.inputs.display import visible
from perturbprop.report import data
from perturbprop.report.findings import statements
from perturbprop.report.glossary import definitions
from perturbprop.results.figures.style import PLOTLY_CONFIG
from perturbprop.results.files import atomic_write

FIRST_FINDINGS = 4  # how many the first screen shows


class _Part(NamedTuple):
    """The first screen or a section: its sentences, its figures and tables, and the terms that these use."""

    findings: list[str]
    shown: list[Item]
    terms: dict[str, str]


def write_report(study: StudyTables, path: Path) -> None:
    """Writes a study's report as one HTML file that needs no network."""
    stated = statements(study)
    items_by_section = _items_by_section(study)
    sections = {}
    for title, items in items_by_section.items():
        findings = [statement.text for statement in stated if statement.section == title]
        sections[title] = _part(study, findings, items)
    first_findings = [statement.text for statement in stated[:FIRST_FINDINGS]]
    provenance = {key: study.manifest[key] for key in ("requests", "settings", "models", "versions")}

    environment = Environment(loader=PackageLoader("perturbprop.report", "."), autoescape=True)
    environment.filters["visible"] = visible
    page = environment.get_template("page.html").render(
        models=list(study.manifest["models"]),
        protocol=study.manifest["settings"]["protocol"],
        warnings=list(data.warnings(study)),
        first=_part(study, first_findings, _overview(study, items_by_section)),
        sections=sections,
        examples=data.worst_pairs(study),
        data=_part(study, data.notes(study), data.tables(study)),
        settings=json.dumps(provenance, indent=2, ensure_ascii=False),
        config=PLOTLY_CONFIG,
        plotly=Markup(get_plotlyjs()),
    )
    with atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _items_by_section(study: StudyTables) -> dict[str, list[Item]]:
    sections = defaultdict(list)
    for analysis in study.present:
        for item in analysis.report(study):
            sections[analysis.section].append(item)
    return sections


def _overview(study: StudyTables, sections: Mapping[str, list[Item]]) -> list[Item]:
    """Returns the first screen's figure: one that an analysis offers for it, or else the report's first."""
    for analysis in study.present:
        if (item := analysis.overview(study)) is not None:
            return [item]
    figures = [item for items in sections.values() for item in items if item.figure]
    return figures[:1]


def _part(study: StudyTables, findings: Iterable[str], items: Iterable[Item]) -> _Part:
    findings = list(findings)
    items = list(items)
    words = " ".join([*findings, *(item.words for item in items)])
    perturbations = study.frames["pairs"]["perturbation"].unique() if study.has("pairs") else ()
    return _Part(findings, items, definitions(words, perturbations, study.analyses))

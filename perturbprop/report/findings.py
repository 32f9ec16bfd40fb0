"""Collects a study's findings from its analyses, and words them as far as the evidence allows."""

from typing import NamedTuple

from perturbprop.framework.claims import word_findings
from perturbprop.framework.study_tables import StudyTables


class Statement(NamedTuple):
    """A finding as the report prints it. `claims` counts the differences that it asserts."""

    section: str
    text: str
    claims: int


def statements(study: StudyTables) -> list[Statement]:
    """Returns the findings that have anything to say. Where there are several models, each starts with its own."""
    sections = []
    findings = []
    for analysis in study.present:
        for finding in analysis.findings(study):
            sections.append(analysis.section)
            findings.append(finding)

    has_several_models = len(study.manifest["models"]) > 1
    stated = []
    for section, finding, wording in zip(sections, findings, word_findings(findings), strict=True):
        if wording.text:
            prefix = f"{finding.model}: " if has_several_models and finding.model else ""
            stated.append(Statement(section, prefix + wording.text, wording.claims))
    return stated

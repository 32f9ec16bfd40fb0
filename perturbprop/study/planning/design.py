"""Joins a study's keys with the built-in analyses and the user's own."""

from collections.abc import Iterable, Mapping
from typing import Any

from perturbprop.analyses.own.declaration import OwnAnalysis
from perturbprop.analyses.registry import ANALYSES
from perturbprop.errors import InputError
from perturbprop.framework.analysis import Analysis
from perturbprop.framework.choices import check_choices, with_named_functions
from perturbprop.framework.design import StudyDesign
lazy from perturbprop.framework.study_tables import StudyTables

DEFAULTS = StudyDesign.from_keys({}, ANALYSES)

# An opened study has these attributes, besides those of `StudyTables`.
_FOLDER_ATTRIBUTES = ("store", "read", "folder", "findings", "asked_by", "export_csv", "write_report")


def design_study(given: Mapping[str, Any]) -> StudyDesign:
    """Returns the design that a study's keys describe, once they are checked."""
    keys = dict(given)
    if "seed" in keys:
        if "seeds" in keys:
            raise InputError("The study has both seed and seeds: list them all under seeds.")
        keys["seeds"] = keys.pop("seed")
    return StudyDesign.from_keys(keys, with_own_analyses(with_named_functions(keys.get("analyses", ()))))


def with_own_analyses(choices: Iterable[object]) -> dict[str, Analysis]:
    """Returns the built-in analyses by name, followed by one for each function among the choices."""
    functions = [choice for choice in choices if callable(choice)]
    if functions:
        check_choices("analysis or result", functions, (), _taken_names())
    own = map(OwnAnalysis.of, functions)
    return {**ANALYSES, **{analysis.name: analysis for analysis in own}}


def _taken_names() -> set[str]:
    """A user's analysis names a table, a file and an attribute of the results, none of which may exist already."""
    names = {*dir(StudyTables), *StudyTables.__dataclass_fields__, *_FOLDER_ATTRIBUTES}
    for analysis in ANALYSES.values():
        names |= {analysis.name, *analysis.chosen_by, *analysis.tables, *analysis.results}
    return names

"""A study's findings, as plain sentences computed from its tables. They say only what the data support."""

from perturbprop.report.findings import levels, patching, tasks
from perturbprop.report.findings.claims import Statement, stated
from perturbprop.results.study import StudyTables

# In the order of what a reader asks first: what broke, then where, then how the measures relate.
_SOURCES = (
    tasks.answers,
    levels.behavior,
    patching.sweeps,
    patching.circuits,
    tasks.word_recovery,
    levels.attack,
    levels.inside,
    levels.heads,
    levels.agreement,
    levels.across_models,
)


def statements(study: StudyTables) -> list[Statement]:
    """Where there are several models, each sentence starts with its own."""
    found = stated([finding for source in _SOURCES for finding in source(study)])
    several = len(study.manifest["models"]) > 1
    return [one._replace(text=f"{one.model}: {one.text}") if several and one.model else one for one in found]

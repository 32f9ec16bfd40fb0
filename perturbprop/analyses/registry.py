"""Finds the built-in analyses: whatever each folder of this package lists as `ANALYSES` in its `analysis.py`."""

from importlib import import_module
from pathlib import Path

from perturbprop.framework.analysis import Analysis


def _discover() -> list[Analysis]:
    analyses = []
    for declaration in sorted(Path(__file__).parent.glob("*/analysis.py")):
        analyses += import_module(f"{__package__}.{declaration.parent.name}.analysis").ANALYSES
    return sorted(analyses, key=lambda analysis: analysis.order)


# They are in the order of the report.
ANALYSES = frozendict({analysis.name: analysis for analysis in _discover()})

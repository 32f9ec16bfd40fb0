"""A sweep's section of the report, and what the command `patch` prints."""

from collections.abc import Iterator

import pandas as pd

from perturbprop.analyses.patching.findings import CHOSEN_BY_OUTCOME
from perturbprop.analyses.patching.result import Patching
from perturbprop.framework.report_items import Item, figures_by_model, table_item
from perturbprop.framework.study_tables import StudyTables

_CELLS_IN_REPORT = 100
_CELLS_IN_TERMINAL = 15


def noting_broken(caption: str, only_broken: bool) -> str:
    return f"{caption} Only broken questions count." if only_broken else caption


def section(patching: Patching, only_broken: bool) -> Iterator[Item]:
    if patching.info.get("ablation"):
        caption = "How far one ablation moves the metric, in the metric's own units."
    elif patching.summary()["recovery"].isna().all():
        caption = "Each patch's effect. The gap between the clean and the perturbed run cannot be divided by."
    else:
        caption = "The share of the gap between the clean and the perturbed run that one patch accounts for."
    yield from figures_by_model(noting_broken(caption, only_broken), patching)
    largest = patching.highlights().head(_CELLS_IN_REPORT)
    yield table_item(f"The {_CELLS_IN_REPORT} largest effects, or all if there are fewer.", largest, most_rows=10)
    if "screened" in patching.frame:
        yield table_item("How the screening estimates compare with exact patching.", patching.agreement())


def for_terminal(study: StudyTables, only_broken: bool) -> Iterator[str | pd.DataFrame]:
    if only_broken and not study.has("patching"):
        yield "No question was broken, so there is nothing to patch."
        return
    yield study.patching.highlights().head(_CELLS_IN_TERMINAL)
    if "screened" in study.patching.frame:
        yield ""
        yield study.patching.agreement()
    if only_broken:
        yield CHOSEN_BY_OUTCOME

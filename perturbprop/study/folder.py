"""Reading a study folder, whole or partial, without a model."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from perturbprop.errors import InputError
from perturbprop.inputs.pairs import Pairs
from perturbprop.report.findings import findings
from perturbprop.report.page import write_report
from perturbprop.results.files import save_table
from perturbprop.results.study import StudyTables
from perturbprop.results.table import matching
from perturbprop.study.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class StudyResults(StudyTables):
    """A study folder's tables. `frames` holds them all by name."""

    folder: Path

    @classmethod
    def read(cls, store: Store) -> "StudyResults":
        frames, missing = store.collect()
        columns = ["model", "kind", "perturbation", "rate", "variant", "start", "stop"]
        lacking = pd.DataFrame([unit.record() for unit in missing], columns=columns).rename(
            columns={"kind": "analysis"}
        )
        settings = store.manifest["settings"]
        info = {"folder": str(store.folder), "protocol": settings["protocol"], "missing units": len(missing)}
        return cls(frames, info, store.manifest, lacking, store.folder)

    def pairs(self, model: Any, perturbation: str, rate: float | None = None) -> Pairs:
        """A condition's stored pairs, for a loaded model with the name that it has in the study."""
        from perturbprop.engine.model import as_model

        labels = {"perturbation": perturbation, "rate": float("nan") if rate is None else rate}
        wanted = {"model": as_model(model).name, **labels}
        rows, excluded = (
            matching(self.frames[name], wanted) if self.has(name) else pd.DataFrame() for name in ("pairs", "excluded")
        )
        if rows.empty:
            raise InputError(f"The study has no pairs for {wanted}: see .frames['pairs'] for what it has.")
        reasons = dict(zip(excluded.get("sample", ()), excluded.get("reason", ()), strict=True))
        return Pairs.from_frame(model, rows, self.manifest["settings"]["protocol"], **labels, excluded=reasons)

    def export_csv(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write every table, and the conclusions, as CSV: by default into the study's `csv` folder."""
        target = self.folder / "csv" if folder is None else Path(folder)
        for name, frame in {**self.frames, **self.conclusions}.items():
            save_table(frame, target / f"{name}.csv")
        return target

    @property
    def findings(self) -> list[str]:
        """The sentences that open the report."""
        return findings(self)

    def write_report(self) -> Path:
        write_report(self, self.folder / "report.html")
        return self.folder / "report.html"


def load_study(folder: str | os.PathLike[str]) -> StudyResults:
    """Open a study. A partial one opens too, with a warning; its `.missing` lists what it lacks."""
    results = StudyResults.read(Store(Path(folder)))
    if not results.complete:
        warnings.warn(f"This study is partial: {results.describe_missing()}. Run it again to finish it.", stacklevel=2)
    return results

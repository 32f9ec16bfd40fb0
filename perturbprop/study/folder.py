"""Reading a study folder, whole or partial, without a model."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.report.findings import statements
from perturbprop.report.page import write_report
from perturbprop.results.study import StudyTables
from perturbprop.results.table import matching
from perturbprop.study.plan import Plan
from perturbprop.study.storage.manifest import Manifest
from perturbprop.study.storage.outputs import export
from perturbprop.study.storage.store import MANIFEST, Store
from perturbprop.study.units import Condition


@dataclass(frozen=True, eq=False, repr=False)
class StudyResults(StudyTables):
    """A study folder's tables. `frames` holds them all by name."""

    store: Store

    @classmethod
    def read(cls, store: Store) -> StudyResults:
        frames, missing = store.collect()
        lacking = pd.DataFrame(
            [(u.series.model, u.series.kind, *u.series.condition, u.series.variant, u.start, u.stop) for u in missing],
            columns=["model", "analysis", *Condition._fields, "variant", "start", "stop"],
        )
        info = {
            "folder": str(store.folder),
            "protocol": store.manifest.settings.get("protocol"),
            "missing units": len(missing),
            "pooled seeds": True,
        }
        return cls(frames, info, store.manifest.model_dump(exclude={"series"}), lacking, store)

    @property
    def folder(self) -> Path:
        return self.store.folder

    def asked_by(self, plan: Plan) -> StudyResults:
        """Only the rows that one plan asked for, without other runs' rows or those of a model that failed."""
        names = plan.sources.keys() - self.failures.keys()
        sizes = {series.role: units[-1].stop for series, units in plan.units.items() if series.model in names}
        if all(u.stop <= sizes.get(series.role, 0) for series, units in self.store.units.items() for u in units):
            return self
        frames, _ = self.store.collect(sizes)
        models = {name: model for name, model in self.manifest["models"].items() if name in names}
        return replace(self, frames=frames, manifest=self.manifest | {"models": models})

    def pairs(self, model: ModelLike, perturbation: str, rate: float | None = None, seed: int | None = None) -> Pairs:
        """A condition's stored pairs.

        Args:
            model: A loaded model with the name that it has in the study. For one of several revisions, NAME will
                do for NAME@REVISION wherever their pairs are the same.
            perturbation: Its name, or `custom` for your own pairs.
            rate: Its rate. Your own pairs have none, and nor has a study of exact `edits`.
            seed: Needed if the study has the condition under several seeds.
        """
        name, labels = as_model(model).name, Condition(perturbation, rate, seed).labels
        names = (
            [name]
            if name in self.manifest["models"]
            else [m for m in self.manifest["models"] if m.startswith(f"{name}@")]
        )
        wanted = {"model": names, **{key: value for key, value in labels.items() if key != "seed" or seed is not None}}
        rows, excluded = (
            matching(self.frames[table], wanted) if self.has(table) else pd.DataFrame()
            for table in ("pairs", "excluded")
        )
        if rows.empty:
            raise InputError(
                f"The study has no pairs for {wanted | {'model': name}}: see .frames['pairs'] for what it has."
            )
        if len(seeds := rows["seed"].unique().tolist()) > 1:
            raise InputError(f"The study has these pairs under the seeds {seeds}: choose one with seed=.")
        distinct = rows.drop_duplicates(["sample", "perturbed_text"])
        if distinct["sample"].duplicated().any():
            raise InputError(f"These pairs differ between revisions: pass pp.Model(model.bridge, {names[0]!r}), say.")
        reasons = dict(zip(excluded.get("sample", ()), excluded.get("reason", ()), strict=True))
        labels |= {"seed": seeds[0], "edits": rows["edits"].iloc[0]}
        return Pairs.from_frame(model, distinct, self.manifest["settings"]["protocol"], **labels, excluded=reasons)

    def export_csv(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write every table, and the conclusions, as CSV. Only files that an earlier export wrote are replaced.

        Args:
            folder: By default the study's own `csv` folder, which then keeps no table of an earlier export.
        """
        target = self._beside_manifest("csv") if folder is None else Path(folder)
        tables = {f"{name}.csv": frame for name, frame in {**self.frames, **self.conclusions}.items()}
        export(target, tables, exclusive=folder is None)
        return target

    @property
    def findings(self) -> list[str]:
        """The report's findings, the most important first."""
        return [statement.text for statement in statements(self)]

    def write_report(self) -> Path:
        """Write `report.html` in the study's folder, and return its path."""
        write_report(self, path := self._beside_manifest("report", ".html"))
        return path

    def _beside_manifest(self, stem: str, suffix: str = "") -> Path:
        """The earlier results in `manifest.1.json` go to `report.1.html`, and leave the current report alone."""
        return self.folder / f"{stem}{Path(self.store.path.stem).suffix}{suffix}"


def load_study(folder: str | os.PathLike[str]) -> StudyResults:
    """Open a study. A partial one opens too, with a warning; its `.missing` lists what it lacks.

    Args:
        folder: The study's folder, or one of its earlier manifests, such as `manifest.1.json`.

    Returns:
        The same as `Study.run`. No model is loaded.

    Example:
        >>> pp.load_study("outputs/first").geometry.plot()
    """
    path = Path(folder) if Path(folder).is_file() else Path(folder, MANIFEST)
    if not path.exists():
        raise InputError(f"{folder} has no {MANIFEST}: give the folder that a study was run into.")
    results = StudyResults.read(Store(path, Manifest.read(path)))
    if not results.complete:
        warnings.warn(f"This study is partial: {results.describe_missing()}. Run it again to finish it.", stacklevel=2)
    return results

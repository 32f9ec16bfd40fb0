"""Opens a study's folder, whole or partial, without a model."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from perturbprop.analyses.own.declaration import OwnAnalysis
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError
from perturbprop.framework.analysis import Analysis
from perturbprop.framework.choices import with_named_functions
from perturbprop.framework.shards import Condition, Shard
from perturbprop.framework.study_tables import StudyTables
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.report.findings import statements
from perturbprop.report.page import write_report
from perturbprop.results.conditions import POOLED
from perturbprop.results.frames import rows_where
from perturbprop.study.planning.design import with_own_analyses
from perturbprop.study.planning.plan import Plan
from perturbprop.study.storage.exports import export
from perturbprop.study.storage.manifest import Manifest
from perturbprop.study.storage.store import MANIFEST, Store


@dataclass(frozen=True, eq=False, repr=False)
class StudyResults(StudyTables):
    """A study folder's tables. `frames` holds them all by name, and each analysis's result is an attribute."""

    store: Store

    @classmethod
    def read(cls, store: Store, analyses: Iterable[Analysis]) -> StudyResults:
        """Reads all that counts in a folder. A user's analysis that is not among `analyses` gets the default look."""
        known = {analysis.name: analysis for analysis in analyses}
        for series in store.shards:
            if series.analysis not in known:
                known[series.analysis] = OwnAnalysis(series.analysis)
        frames, missing = store.collect()
        info = {
            "folder": str(store.folder),
            "protocol": store.manifest.settings.get("protocol"),
            "missing shards": len(missing),
            POOLED: True,
        }
        manifest = store.manifest.model_dump(exclude={"series"})
        in_report_order = sorted(known.values(), key=lambda analysis: analysis.order)
        return cls(frames, info, manifest, _missing_table(missing), in_report_order, store)

    @property
    def folder(self) -> Path:
        return self.store.folder

    @property
    def findings(self) -> list[str]:
        """The report's findings, the most important first."""
        return [statement.text for statement in statements(self)]

    def asked_by(self, plan: Plan) -> StudyResults:
        """Returns only the rows that one plan asked for, without other runs' rows or those of a model that failed."""
        names = plan.sources.keys() - self.failures.keys()
        sizes = {series.slot: shards[-1].stop for series, shards in plan.shards.items() if series.model in names}
        stored = [shard for shards in self.store.shards.values() for shard in shards]
        if all(shard.stop <= sizes.get(shard.series.slot, 0) for shard in stored):
            return self
        frames, _ = self.store.collect(sizes)
        models = {name: model for name, model in self.manifest["models"].items() if name in names}
        return replace(self, frames=frames, manifest={**self.manifest, "models": models})

    def pairs(self, model: ModelLike, perturbation: str, rate: float | None = None, seed: int | None = None) -> Pairs:
        """Returns a condition's stored pairs.

        Args:
            model: A loaded model with the name that it has in the study. For one of several revisions, NAME will
                do for NAME@REVISION wherever their pairs are the same.
            perturbation: Its name, or `custom` for your own pairs.
            rate: Its rate. Your own pairs have none, and nor has a study of exact `edits`.
            seed: Needed if the study has the condition under several seeds.
        """
        name = as_model(model).name
        names = self._names_of(name)
        labels = Condition(perturbation, rate, seed).labels
        if seed is None:
            del labels["seed"]
        rows = self._rows_of("pairs", {"model": names, **labels})
        if rows.empty:
            wanted = {"model": name, **labels}
            raise InputError(f"The study has no pairs for {wanted}: see .frames['pairs'] for what it has.")
        if len(seeds := rows["seed"].unique().tolist()) > 1:
            raise InputError(f"The study has these pairs under the seeds {seeds}: choose one with seed=.")
        distinct = rows.drop_duplicates(["sample", "perturbed_text"])
        if distinct["sample"].duplicated().any():
            raise InputError(f"These pairs differ between revisions: pass pp.Model(model.bridge, {names[0]!r}), say.")

        excluded = self._rows_of("excluded", {"model": names, **labels})
        reasons = dict(zip(excluded.get("sample", ()), excluded.get("reason", ()), strict=True))
        labels |= {"seed": seeds[0], "edits": rows["edits"].iloc[0], "arm": rows["arm"].iloc[0]}
        return Pairs.from_frame(model, distinct, self.manifest["settings"]["protocol"], **labels, excluded=reasons)

    def _names_of(self, name: str) -> list[str]:
        """Returns the model's name if the study has it, and otherwise the names of its revisions."""
        if name in self.manifest["models"]:
            return [name]
        return [other for other in self.manifest["models"] if other.startswith(f"{name}@")]

    def _rows_of(self, table: str, wanted: dict[str, Any]) -> pd.DataFrame:
        return rows_where(self.frames[table], wanted) if self.has(table) else pd.DataFrame()

    def export_csv(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Writes every table, and the conclusions, as CSV. Only files that an earlier export wrote are replaced.

        Args:
            folder: By default the study's own `csv` folder, which then keeps no table of an earlier export.
        """
        target = self._beside_manifest("csv") if folder is None else Path(folder)
        tables = {f"{name}.csv": frame for name, frame in {**self.conclusions, **self.frames}.items()}
        export(target, tables, exclusive=folder is None)
        return target

    def write_report(self) -> Path:
        """Writes `report.html` in the study's folder, and returns its path."""
        path = self._beside_manifest("report", ".html")
        write_report(self, path)
        return path

    def _beside_manifest(self, stem: str, suffix: str = "") -> Path:
        """The earlier results in `manifest.1.json` go to `report.1.html`, and leave the current report alone."""
        number = Path(self.store.path.stem).suffix
        return self.folder / f"{stem}{number}{suffix}"


def _missing_table(shards: Sequence[Shard]) -> pd.DataFrame:
    rows = [(*shard.series.labels, shard.start, shard.stop) for shard in shards]
    frame = pd.DataFrame(rows, columns=["analysis", "model", *Condition._fields, "variant", "start", "stop"])
    return frame[["model", *frame.columns.drop("model")]]


def load_study(
    folder: str | os.PathLike[str], *, analyses: Callable[..., Any] | Sequence[Callable[..., Any]] = ()
) -> StudyResults:
    """Opens a study. A partial one opens too, with a warning, and its `.missing` lists what it lacks.

    Args:
        folder: The study's folder, or one of its earlier manifests, such as `manifest.1.json`.
        analyses: Your own analyses, for their titles, figures and findings. Their rows open without them.

    Returns:
        The same as `Study.run`. No model is loaded.

    Example:
        >>> pp.load_study("outputs/first").geometry.plot()
    """
    path = Path(folder) if Path(folder).is_file() else Path(folder, MANIFEST)
    if not path.exists():
        raise InputError(f"{folder} has no {MANIFEST}: give the folder that a study was run into.")
    known = with_own_analyses(with_named_functions(analyses))
    results = StudyResults.read(Store(path, Manifest.read(path)), known.values())
    if not results.complete:
        warnings.warn(f"This study is partial: {results.describe_missing()}. Run it again to finish it.", stacklevel=2)
    return results

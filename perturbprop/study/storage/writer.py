"""Changing a study's folder: taking on new plans and models, and refusing those that its results do not fit."""

import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from perturbprop.errors import InputError
from perturbprop.results.files import replacing
from perturbprop.study.identity import differences
from perturbprop.study.kinds import KINDS
from perturbprop.study.plan import DEFAULTS, Plan
from perturbprop.study.storage.manifest import Manifest, SeriesRecord
from perturbprop.study.storage.outputs import check_not_an_input
from perturbprop.study.storage.store import MANIFEST, Store
from perturbprop.study.units import Series, Unit

REPORT = "report.html"
_LIBRARIES = ("perturbprop", "transformer-lens", "transformers", "tokenizers", "torch", "numpy", "scipy", "pandas")
_ELSEWHERE = "another folder (--out on the command line)"


class Conflict(InputError):
    """The folder holds results of other settings, or of another model under the same name."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other writers out. The lock ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing to {folder}: wait for it, or choose {_ELSEWHERE}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose {_ELSEWHERE}.") from error
    with lock:
        yield


class Writer(Store):
    """A folder with new plans added to it in memory. Nothing on disk changes until `save` is called."""

    def __init__(self, folder: Path, plans: Sequence[Plan]) -> None:
        path = folder / MANIFEST
        super().__init__(path, Manifest.read(path) if path.exists() else Manifest.empty())
        self.saved = False
        self._check_outputs(plans)
        keys = self.files.keys()
        stored = [series for series, units in self.units.items() if any(unit.key in keys for unit in units)]
        counted = list(filter(self.is_current, stored))
        self._forget_fruitless(set(stored), plans)
        self._earlier = dict(self.units)
        self._take_settings(stored, plans)
        for plan in plans:
            self._take_units(plan)
        basis = self.manifest.basis
        self._changed = {name for series in counted for name, old in series.basis if basis[name] != old}

    @property
    def outputs(self) -> list[Path]:
        """The files that are built from the units when a run ends."""
        tables = dict.fromkeys(table for series in self.units for table in series.tables)
        return [self.folder / REPORT, *(self.folder / f"{table}.parquet" for table in tables)]

    def _check_outputs(self, plans: Sequence[Plan]) -> None:
        """A run replaces its outputs, so none of them may be its input, or a file that no earlier run wrote."""
        planned = {self.folder / f"{t}.parquet" for plan in plans for series in plan.units for t in series.tables}
        check_not_an_input([*planned, *self.outputs, self.path], [path for plan in plans for path in plan.inputs])
        if self.path.exists():
            foreign, cause = planned - set(self.outputs), "that the study did not write"
        else:
            foreign = planned | {self.folder / "units", self.folder / REPORT}
            cause = f"but no {MANIFEST}, so it is not a study"
        for path in sorted(foreign):
            if path.exists():
                raise InputError(f"{self.folder} has {path.name} {cause}: move that away, or choose {_ELSEWHERE}.")

    def _forget_fruitless(self, stored: set[Series], plans: Sequence[Plan]) -> None:
        """Drop what earlier runs planned in vain, so that a rerun with a corrected name or option is not refused."""
        manifest, asked = self.manifest, {name for plan in plans for name in plan.sources}
        fruitful = {series.model for series in stored}
        retried = {name for name in manifest.failures if name in asked or name not in fruitful}
        self.units = {
            series: units
            for series, units in self.units.items()
            if series in stored or (stored and series.model not in retried)
        }
        manifest.failures = {name: why for name, why in manifest.failures.items() if name not in retried}
        manifest.models = {name: model for name, model in manifest.models.items() if name in fruitful}
        if not stored:
            manifest.settings, manifest.basis, manifest.requests = {}, {}, []

    def _take_settings(self, stored: Sequence[Series], plans: Sequence[Plan]) -> None:
        """A setting is fixed once a stored unit rests on it. One that the folder lacks was at its default."""
        settings = self.manifest.settings
        fixed = {key for series in stored for key in series.settings}
        fixed |= {key for series in stored if series.kind in KINDS for key in KINDS[series.kind].settings}
        for plan in plans:
            there = {key: settings.get(key, DEFAULTS.value_of(key)) for key in plan.settings}
            differing = {key for key, value in plan.settings.items() if value != there[key]}
            if changes := [
                c for key in sorted(differing & fixed) for c in _changes(key, there[key], plan.settings[key])
            ]:
                raise Conflict(
                    f"{self.folder} holds a study with other settings ({'; '.join(changes)}): "
                    f"use those, or {_ELSEWHERE}."
                )
            self.units = {series: units for series, units in self.units.items() if not series.settings & differing}
            settings |= plan.settings
            fixed |= plan.settings.keys()

    def _take_units(self, plan: Plan) -> None:
        manifest = self.manifest
        for series, units in plan.units.items():
            manifest.basis.update(series.basis)
            ranges = {(unit.start, unit.stop): unit for unit in [*self.units.get(series, ()), *units]}
            self.units[series] = list(ranges.values())
        libraries = {name: version(name) for name in _LIBRARIES}
        manifest.requests += [plan.request] * (plan.request not in manifest.requests)
        manifest.versions += [libraries] * (libraries not in manifest.versions)

    def admit(self, name: str, identity: Mapping[str, Any]) -> None:
        """Record which model a name stands for, and refuse any other."""
        known = self.manifest.models.get(name)
        if known and (found := next(differences(known, identity), None)):
            raise Conflict(
                f"{name} is not the model of its results in {self.folder}, as it has {found}: "
                f"use that one, or {_ELSEWHERE}."
            )
        record = dict(identity if known is None or "format" in known else known)
        record["ran"] = list(dict.fromkeys([*record["ran"], *identity["ran"]]))
        record |= {key: identity[key] for key in ("revision", "commit") if identity["commit"]}
        self.manifest.models[name] = record
        if record != known or not self.saved:
            self.save()

    def fail(self, name: str, error: Exception) -> None:
        """Note why a model stopped. One that was refused takes its new units with it, as they are not missing."""
        if isinstance(error, Conflict):
            kept = {
                series: self._earlier.get(series) if series.model == name else u for series, u in self.units.items()
            }
            self.units = {series: units for series, units in kept.items() if units}
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        self.manifest.failures[name] = " ".join(cause.split())

    def discard_readers(self, pending: Sequence[Unit]) -> None:
        """A unit that is computed again may come out otherwise, as on another device, so what read it must go too."""
        by_series = defaultdict(list)
        for unit in pending:
            by_series[unit.series].append(unit)
        for reader, units in self.units.items():
            if reader.reads and self.is_current(reader):
                remade = [unit for series, own in by_series.items() if series.is_read_by(reader) for unit in own]
                for unit in units:
                    if any(map(unit.overlaps, remade)):
                        self.files.remove(unit)

    def save(self) -> None:
        """Write the manifest. The first call also clears away what would be stale if the run were killed."""
        if not self.saved:
            if self._changed:
                self._keep_earlier_manifest()
            scratch = [
                path for output in (*self.outputs, self.path) for path in self.folder.glob(f".{output.name}.*.tmp")
            ]
            for path in (*self.outputs, *scratch, *self.folder.glob("units/*/.*.tmp")):
                path.unlink(missing_ok=True)
        records = [SeriesRecord.of(series, units) for series, units in self.units.items()]
        self.manifest.model_copy(update={"series": records}).write(self.path)
        self.saved = True

    def _keep_earlier_manifest(self) -> None:
        """Outdated units stay on disk, and open through a copy of the manifest that they counted under."""
        copy = next(path for n in count(1) if not (path := self.path.with_suffix(f".{n}.json")).exists())
        with replacing(copy) as scratch:
            shutil.copyfile(self.path, scratch)
        changed = ", ".join(sorted(name for name in self._changed if not name.startswith("setting ")) or self._changed)
        warnings.warn(
            f"Definitions have changed since {self.folder} was last run ({changed}), so what rests on them is computed "
            f"again. load_study({str(copy)!r}) opens the earlier results.",
            stacklevel=2,
        )


def _changes(key: str, there: Any, here: Any) -> Iterator[str]:
    if isinstance(there, dict) and isinstance(here, dict):
        for option in sorted({*there, *here}):
            yield from _changes(f"{key}.{option}", there.get(option), here.get(option))
    elif there != here:
        yield (
            "the texts differ, or their prompts, marks or only"
            if key == "texts"
            else f"{key} is {there!r} there and {here!r} here"
        )

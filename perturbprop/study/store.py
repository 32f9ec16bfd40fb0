"""A study folder: the manifest, and one Parquet file per unit and table. docs/study-format.md describes it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from perturbprop.errors import InputError
from perturbprop.results.files import replacing
from perturbprop.study.plan import KINDS, Plan, Unit

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_LIBRARIES = ("perturbprop", "transformer-lens", "transformers", "tokenizers", "torch", "numpy", "scipy", "pandas")


class Conflict(InputError):
    """The folder holds results of other settings or weights."""


class Store:
    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder = folder
        if (folder / MANIFEST).exists():
            self.manifest = self._read_manifest()
        elif create:
            outputs = [
                "units",
                "report.html",
                *(f"{table}.parquet" for _, tables in KINDS.values() for table in tables),
            ]
            if found := [name for name in outputs if (folder / name).exists()]:
                raise InputError(
                    f"{folder} has {found[0]} but no {MANIFEST}, so it is not a study: choose another folder."
                )
            empty: dict[str, Any] = {
                "settings": {},
                "requests": [],
                "models": {},
                "failures": {},
                "versions": [],
                "units": [],
            }
            self.manifest = {"format_version": FORMAT_VERSION, **empty}
        else:
            raise InputError(f"{folder} has no {MANIFEST}: give the folder that a study was run into.")
        self.units = [Unit(**record) for record in self.manifest.pop("units")]

    def _read_manifest(self) -> dict[str, Any]:
        path = self.folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            found = manifest["format_version"]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is damaged, or not a study's manifest: restore it, or choose another folder."
            ) from None
        if found != FORMAT_VERSION:
            raise InputError(
                f"{self.folder} has format {found}, and this release reads {FORMAT_VERSION}: upgrade perturbprop."
            )
        return manifest

    @classmethod
    @contextmanager
    def writing(cls, folder: Path) -> Iterator["Store"]:
        """The store, for this process alone. The lock ends with the process, however that ends."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another process is writing to {folder}: wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
        with lock:
            store = cls(folder, create=True)
            for scratch in folder.glob("units/*/.*.tmp"):
                scratch.unlink()
            yield store

    def save_manifest(self) -> None:
        with replacing(self.folder / MANIFEST) as scratch:
            scratch.write_text(json.dumps({**self.manifest, "units": [unit.record() for unit in self.units]}, indent=1))

    def adopt(self, plans: Sequence[Plan]) -> None:
        """Add the plans' units, unless their settings conflict with results that are here. Writes nothing."""
        manifest, asked = self.manifest, {name for plan in plans for name in plan.models}
        self._forget_fruitless({name for plan in plans for name in plan.settings}, asked)
        for plan in plans:
            if changes := list(_differences(manifest["settings"], plan.settings)):
                raise Conflict(
                    f"{self.folder} holds a study with other settings "
                    f"({'; '.join(changes)}): use those, or another folder."
                )
            manifest["settings"] |= plan.settings
            self.units = list(dict.fromkeys([*self.units, *plan.units]))
            for entry, record in (
                ("requests", plan.request()),
                ("versions", {name: version(name) for name in _LIBRARIES}),
            ):
                manifest[entry] += [record] * (record not in manifest[entry])

    def _forget_fruitless(self, settings: set[str], models: set[str]) -> None:
        """What gave no result binds nobody: a first attempt may have had a wrong setting or model name."""
        manifest = self.manifest
        stored = [unit for unit in self.units if self._path(unit, unit.tables[0]).exists()]
        if not stored:
            manifest.update(settings={}, requests=[], models={})
            self.units = []
        for analysis in settings & {"patching", "hotflip"} - {unit.analysis for unit in stored}:
            manifest["settings"].pop(analysis, None)
            self.units = [unit for unit in self.units if unit.analysis != analysis]
        never_loaded = manifest["failures"].keys() - manifest["models"].keys()
        self.units = [unit for unit in self.units if unit.model not in never_loaded]
        manifest["failures"] = {
            name: why for name, why in manifest["failures"].items() if name not in never_loaded | models
        }

    def admit(self, name: str, identity: Mapping[str, Any]) -> None:
        """Record which weights a name stands for, and refuse any others."""
        known = self.manifest["models"].get(name, {**identity, "ran": []})
        if known["weights"] != identity["weights"]:
            raise Conflict(
                f"{name} has other weights than those of its results in {self.folder} ({identity['weights']}, not "
                f"{known['weights']}): use the earlier revision, or another folder."
            )
        if new := [way for way in identity["ran"] if way not in known["ran"]]:
            self.manifest["models"][name] = {**known, "ran": known["ran"] + new}
            self.save_manifest()

    def _path(self, unit: Unit, table: str) -> Path:
        return self.folder / "units" / table / f"{unit.key}.parquet"

    def write(self, unit: Unit, tables: Mapping[str, pd.DataFrame]) -> None:
        for name in unit.tables:
            rows = tables.get(name)
            table = pa.table({}) if rows is None or rows.empty else pa.Table.from_pandas(rows, preserve_index=False)
            with replacing(self._path(unit, name)) as scratch:
                pq.write_table(table, scratch, write_page_checksum=True)

    def read(self, unit: Unit) -> dict[str, pa.Table] | None:
        """The unit's tables, or None if any is absent or damaged."""
        try:
            files = {
                name: pq.ParquetFile(self._path(unit, name), page_checksum_verification=True) for name in unit.tables
            }
            return {name: file.read(use_threads=False) for name, file in files.items()}
        except (OSError, pa.ArrowException):
            return None

    def pending(self, units: Iterable[Unit]) -> list[Unit]:
        """Those of the units for which nothing as good is stored."""
        slots = self._slots()
        return [
            unit
            for unit in units
            if not any(_rank(other) >= _rank(unit) and self.read(other) is not None for other in slots[unit.slot])
        ]

    def _slots(self) -> dict[Any, list[Unit]]:
        slots = defaultdict(list)
        for unit in self.units:
            slots[unit.slot].append(unit)
        return {slot: sorted(units, key=_rank, reverse=True) for slot, units in slots.items()}

    def collect(self, units: Iterable[Unit] | None = None) -> tuple[dict[str, pd.DataFrame], list[Unit]]:
        """The tables from the best whole unit of each slot, and the planned units that are missing."""
        slots, missing = self._slots(), []
        parts: dict[str, list[tuple[Any, pa.Table]]] = defaultdict(list)
        order: dict[Any, int] = {}
        for slot in slots if units is None else dict.fromkeys(unit.slot for unit in units):
            for unit in slots[slot]:
                if (tables := self.read(unit)) is not None:
                    place = (order.setdefault((unit.model, unit.perturbation, unit.rate), len(order)), unit.start)
                    for name, table in tables.items():
                        parts[name] += [(place, table)] * bool(table.num_rows)
                    break
                missing += [unit] * (unit is slots[slot][0])
        frames = {
            name: pa.concat_tables(
                [table for _, table in sorted(found, key=lambda part: part[0])], promote_options="permissive"
            ).to_pandas()
            for name, found in parts.items()
            if found
        }
        return frames, missing


def _rank(unit: Unit) -> tuple[int, int]:
    return unit.version, unit.stop


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name in sorted(old.keys() & new.keys()):
        if isinstance(old[name], dict):
            yield from _differences(old[name], new[name], f"{name}.")
        elif old[name] != new[name]:
            yield (
                "the texts differ"
                if name == "texts"
                else f"{prefix}{name} is {old[name]!r} there and {new[name]!r} here"
            )

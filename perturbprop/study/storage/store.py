"""Reading a study's folder: which units it lists, which of them count, and their rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from perturbprop.study.plan import DEFAULTS
from perturbprop.study.settings import StudySettings
from perturbprop.study.storage.integrity import contradictions
from perturbprop.study.storage.manifest import Manifest, damaged
from perturbprop.study.storage.migrations import format_2
from perturbprop.study.storage.unit_files import UnitFiles, joined
from perturbprop.study.units import Series, Tables, Unit

MANIFEST = "manifest.json"


class Store:
    """A folder's manifest, with its units by series.

    A series is current while all of its basis is the folder's. Only current series are read, so a table never mixes
    two versions of a kind or of a user's function. The others count as missing until a run asks for them again.
    """

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.folder, self.manifest = path, path.parent, manifest
        self.files = UnitFiles(self.folder / "units")
        self.units = dict(record.unpacked() for record in manifest.series)
        manifest.series = []
        for key, value in manifest.settings.items():
            if key in StudySettings.model_fields and isinstance(defaults := DEFAULTS.value_of(key), dict):
                # An option that is newer than the folder was at its default when the units were computed.
                manifest.settings[key] = defaults | (value if isinstance(value, dict) else {})
        for cause in contradictions(manifest, self.units):
            raise damaged(path, cause)

    def is_current(self, series: Series) -> bool:
        return all(self.manifest.basis.get(name) == version for name, version in series.basis)

    def pending(self, planned: Iterable[Unit]) -> list[Unit]:
        """The units that still have to be computed. A stored unit with more samples serves for a smaller one."""
        stored = self._by_start()
        return [
            unit
            for unit in planned
            if not any(o.stop >= unit.stop and self.files.is_whole(o) for o in stored[unit.series, unit.start])
        ]

    def _by_start(self) -> Mapping[tuple[Series, int], list[Unit]]:
        found = defaultdict(list)
        for series, units in self.units.items():
            for unit in units:
                found[series, unit.start].append(unit)
        return found

    def _read(self, unit: Unit) -> dict[str, pa.Table] | None:
        """The unit's tables in today's format, or None if any is absent or damaged."""
        if (tables := self.files.read(unit)) is None:
            return None
        edits = self.manifest.settings["edits"] if "edits" in unit.series.settings else None
        return {name: format_2.upgrade_table(name, table, edits) for name, table in tables.items()}

    def rows_read_by(self, readers: Iterable[Unit]) -> Tables:
        """The stored rows that these units are computed from."""
        wanted = {
            unit: None
            for reader in readers
            for series, units in self.units.items()
            if series.is_read_by(reader.series) and self.is_current(series)
            for unit in units
            if unit.overlaps(reader)
        }
        found = list(map(self._read, wanted))
        if None in found:
            raise OSError("A stored unit was damaged during the run: run the study again.")
        return joined(filter(None, found))

    def collect(self, sizes: Mapping[Any, int] | None = None) -> tuple[Tables, list[Unit]]:
        """The whole tables, and the listed units that are absent, damaged or outdated.

        Args:
            sizes: Read only the series of these roles, and of each only so many samples.
        """
        missing = []

        def counting() -> Iterator[dict[str, pa.Table]]:
            for slot in self._slots():
                largest = slot[0]
                size = largest.stop if sizes is None else sizes.get(largest.series.role, 0)
                if size <= largest.start:
                    continue
                covered = 0
                for unit in slot:
                    if self.is_current(unit.series) and (tables := self._read(unit)) is not None:
                        covered = unit.stop
                        yield tables if covered <= size else {name: _before(t, size) for name, t in tables.items()}
                        break
                if covered < largest.stop:
                    missing.append(largest)

        return joined(counting()), missing

    def _slots(self) -> list[list[Unit]]:
        """Units of one role and start, of which one counts: the largest first, and the slots in the order of rows."""
        slots: dict[Any, list[Unit]] = defaultdict(list)
        rank: dict[Any, int] = {}
        for series, units in self.units.items():
            rank.setdefault((series.model, series.condition), len(rank))
            role = series.role
            for unit in units:
                slots[role, unit.start].append(unit)
        ordered = sorted(slots.values(), key=lambda s: (rank[s[0].series.model, s[0].series.condition], s[0].start))
        return [sorted(slot, key=lambda unit: unit.stop)[::-1] for slot in ordered]


def _before(table: pa.Table, size: int) -> pa.Table:
    return table.filter(pc.field("sample") < size) if "sample" in table.column_names else table

"""One Parquet file for each unit and table, under a checksum of all its bytes.

Parquet's own checksums cover the pages and leave out the footer, where the columns' names and types are.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from perturbprop.results.files import replacing
from perturbprop.study.storage.migrations import format_1
from perturbprop.study.units import Tables, Unit

_MARK, _BLANK = b"sha256:", b"0" * 64
_JOIN_EVERY = 64  # small tables take many times the memory of their rows, so they are joined as they are read


class UnitFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, unit: Unit, table: str) -> Path:
        return self.folder / table / f"{unit.key}.parquet"

    def keys(self) -> set[str]:
        """The keys of the units that have any file."""
        tables = self.folder.iterdir() if self.folder.is_dir() else ()
        return {name.removesuffix(".parquet") for table in tables if table.is_dir() for name in os.listdir(table)}

    def write(self, unit: Unit, tables: Tables) -> None:
        for name in unit.series.tables:
            rows = tables.get(name)
            table = pa.table({}) if rows is None or rows.empty else pa.Table.from_pandas(rows, preserve_index=False)
            sink = pa.BufferOutputStream()
            with pq.ParquetWriter(sink, table.schema) as writer:
                writer.write_table(table)
                writer.add_key_value_metadata({"perturbprop.checksum": _MARK + _BLANK})
            with replacing(self._path(unit, name)) as scratch:
                scratch.write_bytes(_sealed(sink.getvalue().to_pybytes(), f"{name}/{unit.key}"))

    def remove(self, unit: Unit) -> None:
        for name in unit.series.tables:
            self._path(unit, name).unlink(missing_ok=True)

    def _contents(self, unit: Unit) -> dict[str, bytes] | None:
        try:
            contents = {name: self._path(unit, name).read_bytes() for name in unit.series.tables}
        except OSError:
            return None
        intact = (data == _sealed(data, f"{name}/{unit.key}") for name, data in contents.items())
        return contents if not unit.series.sealed or all(intact) else None

    def is_whole(self, unit: Unit) -> bool:
        return self._contents(unit) is not None

    def read(self, unit: Unit) -> dict[str, pa.Table] | None:
        """The unit's tables, or None if any is absent or damaged."""
        if (contents := self._contents(unit)) is None:
            return None
        if not unit.series.sealed:
            return format_1.read_tables(contents, unit.series)
        return {name: pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False) for name, data in contents.items()}


def _sealed(data: bytes, place: str) -> bytes:
    """The file with its checksum filled in. That covers the file's place too, so a misnamed copy is not whole."""
    start = data.rfind(_MARK) + len(_MARK)
    before, after = data[:start], data[start + len(_BLANK) :]
    return before + hashlib.sha256(place.encode() + before + _BLANK + after).hexdigest().encode() + after


def joined(units: Iterable[dict[str, pa.Table]]) -> dict[str, pd.DataFrame]:
    """The units' rows, in their order, as one frame for each table that has any."""
    blocks, recent = defaultdict[str, list[pa.Table]](list), defaultdict[str, list[pa.Table]](list)
    for tables in units:
        for name, table in tables.items():
            if table.num_rows:
                recent[name].append(table)
                if len(recent[name]) == _JOIN_EVERY:
                    blocks[name].append(_concatenated(recent[name]).combine_chunks())
                    recent[name] = []
    frames = {}
    for name, last in recent.items():
        frames[name] = _concatenated([*blocks.pop(name, ()), *last]).to_pandas(use_threads=False)
        pa.default_memory_pool().release_unused()
    return frames


def _concatenated(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")

"""Keeps one Parquet file for each shard and table, under a checksum of all its bytes.

Parquet's own checksums cover the pages and leave out the footer, where the columns' names and types are.
"""

import hashlib
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from perturbprop.framework.shards import Frames, Shard
from perturbprop.results.files import atomic_write

SHARDS_FOLDER = "units"
# The checksum stands in the footer, after this prefix. It is taken while its own digits are still zeros.
_CHECKSUM_PREFIX = b"sha256:"
_BLANK_CHECKSUM = b"0" * 64


class ShardFiles:
    """The files of the shards in a study's folder."""

    def __init__(self, study_folder: Path) -> None:
        self.folder = study_folder / SHARDS_FOLDER

    def _path(self, shard: Shard, table: str) -> Path:
        return self.folder / table / f"{shard.key}.parquet"

    def keys(self) -> set[str]:
        """Returns the keys of the shards that have any file."""
        keys: set[str] = set()
        for table_folder in self.folder.glob("*/"):
            keys.update(name.removesuffix(".parquet") for name in os.listdir(table_folder))
        return keys

    def write(self, shard: Shard, tables: Frames) -> None:
        """Writes a file for each of the shard's tables, even one without rows."""
        for table in shard.series.tables:
            content = _with_checksum(_as_parquet(tables.get(table)), shard, table)
            with atomic_write(self._path(shard, table)) as temporary:
                temporary.write_bytes(content)

    def remove(self, shard: Shard) -> None:
        for table in shard.series.tables:
            self._path(shard, table).unlink(missing_ok=True)

    def read(self, shard: Shard) -> dict[str, bytes] | None:
        """Returns the content of each of the shard's files, or None if any is absent or fails its checksum."""
        try:
            contents = {table: self._path(shard, table).read_bytes() for table in shard.series.tables}
        except OSError:
            return None
        if shard.series.sealed:
            for table, content in contents.items():
                if content != _with_checksum(content, shard, table):
                    return None
        return contents

    def is_whole(self, shard: Shard) -> bool:
        return self.read(shard) is not None


def _as_parquet(rows: pd.DataFrame | None) -> bytes:
    """Returns a Parquet file with a blank checksum."""
    table = pa.table({}) if rows is None or rows.empty else pa.Table.from_pandas(rows, preserve_index=False)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"perturbprop.checksum": _CHECKSUM_PREFIX + _BLANK_CHECKSUM})
    return sink.getvalue().to_pybytes()


def _with_checksum(content: bytes, shard: Shard, table: str) -> bytes:
    """Returns the file with its checksum filled in. That covers the file's name too, so a misnamed copy fails it."""
    start = content.rfind(_CHECKSUM_PREFIX) + len(_CHECKSUM_PREFIX)
    before = content[:start]
    after = content[start + len(_BLANK_CHECKSUM) :]
    checksum = hashlib.sha256(f"{table}/{shard.key}".encode() + before + _BLANK_CHECKSUM + after)
    return before + checksum.hexdigest().encode() + after

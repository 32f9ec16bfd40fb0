"""Brings a folder of an earlier format into today's shape as it is read. Nothing outside this package knows of those.

Each module upgrades one format to the next. A run into an old folder keeps the shards that still count, so one folder
can hold shards of several formats, and each step goes by what it finds.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from perturbprop.framework.shards import Series
from perturbprop.study.storage.migrations import format_1, format_2


def upgrade_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Returns a manifest's JSON in today's shape. A key that it lacks raises `KeyError`."""
    return format_1.upgrade_manifest(content)


def checkable(basis: Mapping[str, str | int]) -> dict[str, str | int]:
    """Returns the part of a basis whose digests and keys today's code can work out again."""
    return {name: version for name, version in basis.items() if version != format_1.VERSION}


def read_tables(
    contents: Mapping[str, bytes], series: Series, settings: Mapping[str, Any]
) -> dict[str, pa.Table] | None:
    """Returns a shard's files as tables in today's shape, or None if they are damaged.

    Args:
        contents: The bytes of each table's file.
        series: The series that the shard belongs to.
        settings: The folder's settings.
    """
    tables: dict[str, pa.Table] | None
    if series.sealed:
        tables = {
            name: pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False) for name, data in contents.items()
        }
    else:
        tables = format_1.read_tables(contents, series)
    if tables is None:
        return None
    return {name: format_2.upgrade_table(name, table, series, settings) for name, table in tables.items()}

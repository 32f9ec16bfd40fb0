"""Upgrades format 2. Its manifest has today's shape, but its rows lack two columns, and two names have changed."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from perturbprop.framework.shards import Series

_ARMS = frozendict(hotflip="attack", hotflip_control="control")


def upgrade_table(name: str, table: pa.Table, series: Series, settings: Mapping[str, Any]) -> pa.Table:
    """Returns one table of a shard in format 3. One that has `arm` is in that format already."""
    if "rate" not in table.column_names or "arm" in table.column_names:
        return table
    if name == "answers" and "edited_words" not in table.column_names:
        table = table.rename_columns({"edits": "edited_words"}).replace_schema_metadata()
    if name == "patching" and "mark" in table.column_names and not _has_own_marks(table):
        table = _with_renamed_role(table)
    if "edits" not in table.column_names:
        edits = settings["edits"] if "edits" in series.settings else float("nan")
        table = _inserted_after("rate", "edits", pa.repeat(edits, table.num_rows), table)
    arms = [_ARMS.get(perturbation, "") for perturbation in table["perturbation"].to_pylist()]
    return _inserted_after("seed", "arm", pa.array(arms, pa.large_string()), table)


def _inserted_after(neighbour: str, name: str, column: pa.Array, table: pa.Table) -> pa.Table:
    return table.add_column(table.column_names.index(neighbour) + 1, name, column)


def _has_own_marks(table: pa.Table) -> bool:
    return not set(table["mark"].unique().to_pylist()) <= {"edited", "next", "later", "last"}


def _with_renamed_role(table: pa.Table) -> pa.Table:
    """The role `edited` is now called `edited_word`."""
    marks = pc.replace_substring(table["mark"], "edited", "edited_word")
    return table.set_column(table.column_names.index("mark"), "mark", marks)

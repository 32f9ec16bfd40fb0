"""Opening a folder of format 2. Its manifest has today's shape, and its rows lack the condition's `edits`.

A run into such a folder keeps the units that still count, so each table is known by its own columns.
"""

import pyarrow as pa


def upgrade_table(name: str, table: pa.Table, edits: int | None) -> pa.Table:
    """One unit's table in format 3. `edits` is the exact number that its condition asked for, if any."""
    if "rate" not in table.column_names:
        return table
    if name == "answers" and "edited_words" not in table.column_names:
        table = table.rename_columns({"edits": "edited_words"}).replace_schema_metadata()
    if "edits" in table.column_names:
        return table
    column = pa.repeat(float("nan") if edits is None else edits, table.num_rows)
    return table.add_column(table.column_names.index("rate") + 1, "edits", column)

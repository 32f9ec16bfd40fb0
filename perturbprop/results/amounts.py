"""How much a condition edits: a rate, or an exact number of edits."""

import pandas as pd

AMOUNT = ["rate", "edits"]


def as_asked(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with only the amount that was asked for, by which different kinds can be grouped.

    Under `edits=`, the `rate` column holds the rate that the edits came to, which is another for each kind.
    """
    if "edits" not in rows:
        return rows.assign(edits=float("nan"))
    return rows.assign(rate=rows["rate"].where(rows["edits"].isna()))


def dose(rows: pd.DataFrame) -> tuple[pd.Series, str] | None:
    """Each row's place on an axis of amounts, and the axis's title. None unless all rows share one unit."""
    rows = as_asked(rows)
    if rows["edits"].notna().all():
        return rows["edits"], "Edits (count)"
    if rows["rate"].notna().all():
        return rows["rate"] * 100, "Rate (%)"
    return None

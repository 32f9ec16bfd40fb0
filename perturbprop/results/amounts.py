"""How much a condition edits: a rate, or an exact number of edits."""

from typing import NamedTuple

import pandas as pd

AMOUNT = ["rate", "edits"]


def as_asked(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with only the amount that was asked for, by which different kinds can be grouped.

    Under `edits=`, the `rate` column holds the rate that the edits came to, which is another for each kind.
    """
    if "edits" not in rows:
        return rows.assign(edits=float("nan"))
    return rows.assign(rate=rows["rate"].where(rows["edits"].isna()))


class Dose(NamedTuple):
    """An axis of amounts: each row's place on it, its title, and its ticks, unless those are left to Plotly."""

    places: pd.Series
    title: str
    ticks: list[float] | None = None


def dose(rows: pd.DataFrame) -> Dose | None:
    """None unless all rows have a rate, or all a number of edits."""
    rows = as_asked(rows)
    if rows["edits"].notna().all():
        return Dose(rows["edits"], "Edits (count)", sorted({0, *rows["edits"]}))
    if rows["rate"].notna().all():
        return Dose(rows["rate"] * 100, "Rate (%)")
    return None

"""The columns that name a row's condition: which model read the texts, and how much of what was done to them."""

from collections.abc import Mapping
from typing import NamedTuple

lazy import pandas as pd

# A condition is asked for by a rate, or by an exact number of edits.
AMOUNT = ["rate", "edits"]
CONDITION = ["model", "perturbation", *AMOUNT]

# This many consecutive passages are pooled to estimate a dimension, held out together, and stored together.
GROUP_SIZE = 8

# This key of a result's `info` says that its seeds are repeats of one condition, as they are in a study.
POOLED = "pooled seeds"


def condition_keys(frame: pd.DataFrame, info: Mapping[str, object]) -> list[str]:
    """Returns the columns that tell conditions apart. Unless seeds are pooled, each is a condition of its own."""
    keys = CONDITION if info.get(POOLED) else [*CONDITION, "seed"]
    return [key for key in keys if key in frame]


def without_searches(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of ordinary perturbations, without those of a search's attack and control."""
    return rows[rows["arm"] == ""]


def as_asked(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows with only the amount that was asked for, by which different kinds can be grouped.

    Under `edits=`, the `rate` column holds the rate that the edits came to, which is another for each kind.
    """
    if "edits" not in rows:
        return rows.assign(edits=float("nan"))
    return rows.assign(rate=rows["rate"].where(rows["edits"].isna()))


def middle_rate(rows: pd.DataFrame) -> float:
    """Returns the median of the distinct rates, or NaN if no condition was asked for by its rate."""
    rates = sorted(as_asked(rows)["rate"].dropna().unique())
    if not rates:
        return float("nan")
    return rates[len(rates) // 2]


type _Places = pd.Series  # an alias is evaluated late, so that this module loads without pandas


class DoseAxis(NamedTuple):
    """An axis of amounts: each row's place on it, its title, and its ticks, unless those are left to Plotly."""

    places: _Places
    title: str
    ticks: list[float] | None = None


def dose_axis(rows: pd.DataFrame) -> DoseAxis | None:
    """Returns the axis of these rows' amounts, or None unless all have a rate or all have a number of edits."""
    rows = as_asked(rows)
    if rows["edits"].notna().all():
        return DoseAxis(rows["edits"], "Edits (count)", sorted({0, *rows["edits"]}))
    if rows["rate"].notna().all():
        return DoseAxis(rows["rate"] * 100, "Rate (%)")
    return None

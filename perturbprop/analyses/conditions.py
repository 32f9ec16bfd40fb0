"""Checks the conditions that an analysis is given, and labels its rows with them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pairs import Pairs


def checked_conditions(model: Model, pairs: Pairs | Sequence[Pairs]) -> list[Pairs]:
    """Returns one condition or several as a list, once the model can read them and no two have the same labels."""
    conditions: list[Any] = list(pairs) if isinstance(pairs, list | tuple) and pairs else [pairs]
    for condition in conditions:
        model.check(condition)
    # The labels are compared as text, since a missing rate is NaN, which equals nothing.
    if len({repr(condition.condition) for condition in conditions}) < len(conditions):
        raise InputError("Two conditions have the same perturbation, rate or edits, and seed: give each its own name=.")
    return conditions


def count_excluded(conditions: Sequence[Pairs]) -> int:
    """Returns how many samples have no pair, summed over the conditions."""
    return sum(len(condition.excluded) for condition in conditions)


def in_order_of(pairs: Pairs, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows in the pairs' own order, so that a mask made from a column fits `pairs.select`."""
    places = {pair.sample: place for place, pair in enumerate(pairs)}
    if "sample" not in rows or list(places) == sorted(places):
        return rows
    return rows.sort_values("sample", key=lambda samples: samples.map(places), kind="stable")

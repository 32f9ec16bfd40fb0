"""One `Pairs`, or a list of them, as conditions that a result can tell apart."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pairs import Pairs


def checked_conditions(model: Model, pairs: Pairs | Sequence[Pairs]) -> list[Pairs]:
    """The conditions, once the model is known to read them and no two have the same labels."""
    conditions: list[Any] = list(pairs) if isinstance(pairs, list | tuple) and pairs else [pairs]
    for condition in conditions:
        model.check(condition)
    if len({repr(condition.condition) for condition in conditions}) < len(conditions):
        raise InputError("Two conditions have the same perturbation, rate or edits, and seed: give each its own name=.")
    return conditions


def in_order_of(pairs: Pairs, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows in the pairs' own order, so that a mask made from a column fits `pairs.select`."""
    places = {pair.sample: place for place, pair in enumerate(pairs)}
    if "sample" not in rows or list(places) == sorted(places):
        return rows
    return rows.sort_values("sample", key=lambda samples: samples.map(places), kind="stable")

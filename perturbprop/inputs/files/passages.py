"""Checks that the values which the user gave as texts are text that a tokenizer can read."""

import os
from collections.abc import Iterable
from numbers import Real

from perturbprop.errors import InputError
from perturbprop.inputs.files.limits import MAX_PASSAGE_CHARACTERS
from perturbprop.inputs.files.objects import table_from_object

# The texts of an argument: one string, or an iterable, a Series or a table of them.
type Texts = str | Iterable[object]


def as_passages(texts: Texts) -> list[str]:
    """Returns texts that are in memory as a checked list. A string is one passage."""
    if isinstance(texts, os.PathLike):
        raise InputError(f"texts is the path {str(texts)!r}: read it with load_texts first.")
    return column_as_passages(table_from_object(texts, "texts").text_column(), "texts")


def column_as_passages(cells: Iterable[object], origin: str) -> list[str]:
    """Returns a column's cells as checked passages. `origin` is what an error calls the column."""
    return [as_passage(cell, index, origin) for index, cell in enumerate(cells)]


def as_passage(value: object, index: int, origin: str) -> str:
    """Returns one value as a checked passage. A missing value becomes "", so that the others keep their indices."""
    if not isinstance(value, str):
        if is_missing(value):
            return ""
        shown = " ".join(repr(value)[:80].split())
        raise InputError(
            f"{origin}: passage {index} is not text but {shown}: store it as text, or choose another column."
        )
    if len(value) > MAX_PASSAGE_CHARACTERS:
        raise InputError(
            f"{origin}: passage {index} has {len(value):,} characters, over the limit of "
            f"{MAX_PASSAGE_CHARACTERS:,}: split it into shorter passages."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{origin}: passage {index} has the lone surrogate {value[error.start]!a} at character "
            f"{error.start}: remove it, or decode the text again with the right encoding."
        ) from None
    return str(value)


def is_missing(value: object) -> bool:
    """Returns whether a value is None, NaN, or one of pandas' missing values."""
    # pandas' missing values are known by name, so that checking a list does not import pandas.
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    # NaN is the one number that differs from itself. `math.isnan` would overflow on a huge integer.
    return isinstance(value, Real) and value != value

"""Defines the error that bad input raises, and the checks of arguments that several layers share."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, TypeGuard

LONGEST_MESSAGE = 800  # characters


class InputError(ValueError):
    """An error that the user can put right. Its message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        # A message may quote a value of any size. Its start names the cause and its end the remedy, so the middle goes.
        if len(message) > LONGEST_MESSAGE:
            kept = LONGEST_MESSAGE // 2 - 2
            message = f"{message[:kept]} … {message[-kept:]}"
        super().__init__(message)


def to_builtin(value: object) -> object:
    """Returns an array, tensor or Series as a list, a NumPy scalar as a number, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(given: object) -> list[Any]:
    """Returns the items of a list, tuple, range, array or tensor, or a list that holds the one value given."""
    given = to_builtin(given)
    if isinstance(given, Collection) and not isinstance(given, str | Mapping):
        return list(given)
    return [given]


def is_whole_number(value: object) -> TypeGuard[int]:
    """Returns whether a value is an integer of Python's or NumPy's. True and False do not count as integers."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuses a value that is not among `choices`, and suggests the nearest that is."""
    if isinstance(value, str) and value in choices:
        return
    nearest = get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.{hint}")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuses anything but a whole number of at least `least`."""
    if not is_whole_number(value) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_index(name: str, value: object, size: int) -> None:
    """Refuses a layer, head or neuron that the model does not have. `size` is how many it has."""
    if not is_whole_number(value) or not 0 <= value < size:
        raise InputError(f"The model has no {name} {value!r}: use a {name} from 0 to {size - 1}.")


def check_rate(rate: object) -> None:
    """Refuses a rate outside [0, 1]. For one that looks like a percentage, the message gives the fraction."""
    if isinstance(rate, bool) or not isinstance(rate, Real):
        raise InputError(f"rate must be a number from 0 to 1, not {rate!r}.")
    value = float(rate)
    if not 0 <= value <= 1:
        hint = f": for {value:g}%, use {value / 100:g}" if 1 < value <= 100 else ""
        raise InputError(f"rate must be a fraction from 0 to 1, not {value:g}{hint}.")

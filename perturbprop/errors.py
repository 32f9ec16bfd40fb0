"""The error that bad input raises, and the checks that several layers share."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

LONGEST_MESSAGE = 800  # characters


class InputError(ValueError):
    """Something that the user can put right. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        # A message may quote a value of any size. Its start names the cause and its end the remedy, so the middle goes.
        if len(message) > LONGEST_MESSAGE:
            kept = LONGEST_MESSAGE // 2 - 2
            message = f"{message[:kept]} … {message[-kept:]}"
        super().__init__(message)


def as_list(given: Any) -> list[Any]:
    """One value, or any list, tuple, range, array or tensor of them."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if isinstance(given, Collection) and not isinstance(given, str | Mapping) else [given]


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value outside `choices`, suggesting the nearest."""
    if isinstance(value, str) and value in choices:
        return
    near = get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise InputError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.{hint}")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_index(name: str, value: object, size: int) -> None:
    """Refuse a layer or head that the model does not have."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < size:
        raise InputError(f"The model has no {name} {value!r}: use a {name} from 0 to {size - 1}.")


def check_rate(rate: object) -> None:
    """Refuse a rate outside [0, 1], recognising a percentage."""
    if isinstance(rate, bool) or not isinstance(rate, Real):
        raise InputError(f"rate must be a number from 0 to 1, not {rate!r}.")
    value = float(rate)
    if not 0 <= value <= 1:
        hint = f": for {value:g}%, use {value / 100:g}" if 1 < value <= 100 else ""
        raise InputError(f"rate must be a fraction from 0 to 1, not {value:g}{hint}.")

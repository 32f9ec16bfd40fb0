"""Lists of perturbations, metrics or analyses, in which a built-in's name may stand beside a user's function."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from perturbprop.errors import InputError, as_list, check_choice

type Choice = str | Callable[..., Any]


def choice_name(choice: Choice) -> str:
    """Returns what the tables call a choice: a built-in's name, or the name of the user's function."""
    return choice if isinstance(choice, str) else choice.__name__


def with_named_functions(given: object) -> list[object]:
    """Returns the choices as a list in which every function has a `__name__`: its own, or its key in a dict."""
    choices: list[object] = []
    for entry in as_list(given):
        if callable(entry):
            choices.append(_named(entry, _own_name(entry)))
        elif isinstance(entry, Mapping) and all(map(callable, entry.values())):
            choices.extend(_named(function, str(name)) for name, function in entry.items())
        else:
            choices.append(entry)  # a built-in's name, or a mistake that `check_choices` reports
    return choices


def _own_name(function: Callable[..., Any]) -> str:
    if hasattr(function, "__name__"):
        return function.__name__
    wrapped = getattr(function, "func", function)  # a `partial` has the name of what it wraps
    return getattr(wrapped, "__name__", type(function).__name__)


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Returns the function under this name, without changing the user's own object."""
    name = name.strip("<>")  # as in <lambda>
    if getattr(function, "__name__", None) == name:
        return function
    renamed = partial(function)
    renamed.__name__ = name  # type: ignore[attr-defined]
    return renamed


Choices = Annotated[list[Any], BeforeValidator(with_named_functions), Field(min_length=1)]


def check_choices(what: str, choices: Collection[Choice], built_in: Collection[str], taken: Iterable[str] = ()) -> None:
    """Refuses an unknown name, and a function whose name also stands for something else.

    Args:
        what: The noun for one choice, such as `metric`.
        choices: Names and functions. A name may also be that of one of the functions.
        built_in: The names that can be chosen.
        taken: Further names that a function must not have.
    """
    unavailable = {*built_in, *taken}
    functions: dict[str, Choice] = {}
    for function in filter(callable, choices):
        name = choice_name(function)
        if name in unavailable or functions.setdefault(name, function) is not function:
            raise InputError(f"The name {name!r} is taken by another {what}: rename it, as in {{'mine': function}}.")
    for choice in choices:
        if not callable(choice):
            check_choice(what, choice, [*built_in, *functions])

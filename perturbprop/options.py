"""`Options`: the base of every set of options.

An option is declared once, as a field of an `Options` class: its type and validators check it, its default applies
everywhere, and the docstring under it is its help. Python calls, study files and flags all read that declaration.
Nothing heavy is imported here, so that a mistake is reported at once.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from perturbprop.errors import InputError, as_list, check_choice


def _without_repeats[Value](values: list[Value]) -> list[Value]:
    if not values:
        raise ValueError("give at least one value")
    return list(dict.fromkeys(values))


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a whole number")
    return value


# These annotations make a list for which a single value may stand, as in `Annotated[list[int], *ONE_OR_MORE]`.
ONE_OR_MORE = (BeforeValidator(as_list), AfterValidator(_without_repeats))
PositiveInt = Annotated[int, Field(ge=1), BeforeValidator(_not_a_truth_value)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_not_a_truth_value)]


@dataclass(frozen=True)
class Flag:
    """How the command line spells an option, as an annotation of its field. A field may have several.

    A field without one gets `--its-name`.

    Args:
        name: The flag, followed by any synonyms, with spaces between them.
        metavar: What the help calls the flag's value.
        hint: A sentence of help that only the command line needs.
        help: Takes the place of the option's own help.
        choices: Returns the names that the help lists, where the field's type does not have them.
        parse: Turns the flag's text into the option's value. For a repeatable flag, it is applied to each text.
        sets: Makes the flag a switch, which sets the option to this value.
        repeatable: Whether the flag may be given several times. By default it may if the option takes a list.
        in_run: Offers an analysis's option in `perturbprop run` too. Where several analyses of that run have the
            flag, it applies to `every` one of them, or to the `first`.
    """

    name: str = ""
    metavar: str = ""
    hint: str = ""
    help: str = ""
    choices: Callable[[], list[str]] | None = None
    parse: Callable[[str], object] | None = None
    sets: bool | str | None = None
    repeatable: bool | None = None
    in_run: Literal["every", "first"] | None = None


NO_FLAG = sentinel("NO_FLAG")  # an annotation that keeps an option off the command line


class Options(BaseModel):
    """A set of options, which refuses unknown keys and reports a mistake in one line."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    # In a study, the options stand in a table of this name, such as `[patching]`. With None they stand at the top
    # level, where several analyses can share them.
    table: ClassVar[str | None] = None

    def __init__(self, **given: Any) -> None:
        for key in given:
            check_choice(f"{self.table or 'study'} key", key, type(self).model_fields)
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise as_input_error(error) from None

    @classmethod
    def from_call(cls, arguments: Mapping[str, object]) -> Self:
        """Returns the options among a public call's `locals()`. An argument that is None counts as not given."""
        return cls(**{name: arguments[name] for name in cls.model_fields if arguments.get(name) is not None})

    def given(self, among: type[Options]) -> dict[str, Any]:
        """Returns the options that the user gave and that `among` has, as arguments for its public call."""
        return {name: getattr(self, name) for name in among.model_fields if name in self.model_fields_set}


def as_input_error(error: ValidationError, name: str = "") -> InputError:
    """Returns pydantic's first complaint as one line. `name` is the option's, if the error does not hold it."""
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    name = name or str(first["loc"][0])
    return InputError(f"{name} cannot be {first['input']!r}: {_remedy(first)}")


def _remedy(complaint: ErrorDetails) -> str:
    remedy = complaint["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1) + "."
    if complaint["type"] == "literal_error":
        choices = re.findall(r"'(.*?)'", complaint["ctx"]["expected"])
        for nearest in get_close_matches(str(complaint["input"]), choices, n=1):
            return f"{remedy} Did you mean {nearest!r}?"
    return remedy


def help_of(options: type[Options], name: str) -> str:
    """Returns an option's help as one line."""
    return " ".join((options.model_fields[name].description or "").split())


def takes[Call: Callable[..., Any]](*tables: type[Options]) -> Callable[[Call], Call]:
    """Returns a decorator that adds these options' help to the `Args:` in a public call's docstring.

    The call still lists each option in its signature, so that editors complete it. A test holds the two together.
    """

    def document(call: Call) -> Call:
        call.options = tables  # type: ignore[attr-defined]
        if call.__doc__ is None:  # as under `python -OO`
            return call
        parameters = inspect.signature(call).parameters
        entries = []
        for table in tables:
            for name, field in table.model_fields.items():
                entry = f"{name}: {help_of(table, name)}"
                if field.default and parameters[name].default is None:  # the signature does not show this default
                    entry += f" Default: {field.default!r}."
                entries.append(textwrap.fill(entry, 116, initial_indent=" " * 4, subsequent_indent=" " * 8))
        opening, _, rest = call.__doc__.partition("Args:\n")
        own_entries, _, closing = rest.rstrip().partition("\n\n")
        call.__doc__ = "\n".join([f"{opening}Args:", own_entries, *entries, "", closing])
        return call

    return document


class GenerationOptions(Options):
    """The option of every analysis that has the model write."""

    generate: NonNegativeInt = 32
    """The most tokens that the model writes, as a greedy continuation or an answer. With 0 it writes none, so what
    needs written text is left out, or refused where it was asked for by name."""

"""Builds flags from the fields of `Options` classes, so that an option's name, type, help and default stand once.

A flag that is not given is None, which leaves the choice to the study file or to the option's own default.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from perturbprop.options import NO_FLAG, Flag, Options, help_of

_METAVARS = frozendict({int: "N", float: "NUMBER", str: "NAME"})


@dataclass(frozen=True)
class OptionFlag:
    """One flag of one option.

    Attributes:
        options: The class that declares the option.
        key: The option's name.
        flag: How the declaration spells the flag.
    """

    options: type[Options]
    key: str
    flag: Flag

    @property
    def _field(self) -> FieldInfo:
        return self.options.model_fields[self.key]

    @property
    def spellings(self) -> list[str]:
        return self.flag.name.split() or [f"--{self.key.replace('_', '-')}"]

    @property
    def parameter_name(self) -> str:
        """The name under which a command receives the flag's value."""
        return self.spellings[0].removeprefix("--").replace("-", "_")

    @cached_property
    def _types(self) -> list[Any]:
        """The types that the option's value may have, such as `list[int]` and `None`."""
        return list(_alternatives(self._field.annotation))

    @property
    def _is_switch(self) -> bool:
        return self.flag.sets is not None or self._types == [bool]

    @property
    def _is_table(self) -> bool:
        return all(get_origin(kind) is dict for kind in self._types)

    @property
    def _is_repeatable(self) -> bool:
        if self.flag.repeatable is not None:
            return self.flag.repeatable
        return self._is_table or any(get_origin(kind) is list for kind in self._types)

    @cached_property
    def _item_types(self) -> list[Any]:
        """The types that one value of the flag may have."""
        item_types: list[Any] = []
        for kind in self._types:
            item_types += _alternatives(get_args(kind)[0]) if get_origin(kind) is list else [kind]
        return item_types

    @property
    def _value_type(self) -> type:
        is_number = self.flag.parse is None and self._item_types in ([int], [float])
        return self._item_types[0] if is_number else str

    @property
    def _help(self) -> str:
        if self.flag.help:
            return self.flag.help
        text = help_of(self.options, self.key)
        sentences = [text.replace("`", ""), self.flag.hint]
        if self._is_switch:
            return " ".join(sentences).strip()
        choices = [value for kind in self._item_types if get_origin(kind) is Literal for value in get_args(kind)]
        if self.flag.choices:
            choices = self.flag.choices()
        if any(f"`{choice}`" not in text for choice in choices):
            sentences.append(f"One of: {', '.join(choices)}.")
        if self._is_repeatable:
            sentences.append("Repeatable.")
        if default := self._field.default:
            sentences.append(f"Default: {', '.join(map(str, default)) if isinstance(default, list) else default}.")
        return " ".join(sentence for sentence in sentences if sentence)

    def parameter(self) -> inspect.Parameter:
        """Returns the parameter from which Typer makes the flag."""
        spellings = self.spellings
        metavar = None
        value_type: Any = bool
        if not self._is_switch:
            metavar = self.flag.metavar or _METAVARS[self._value_type]
            value_type = list[self._value_type] if self._is_repeatable else self._value_type  # type: ignore[name-defined]
        elif self._field.default is True:
            spellings = [f"{spellings[0]}/--no-{spellings[0].removeprefix('--')}"]
        option = typer.Option(*spellings, help=self._help, metavar=metavar, show_default=False)
        annotation = Annotated[value_type | None, option]
        return inspect.Parameter(
            self.parameter_name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def option_value(self, given: Any) -> object:
        """Returns the option's value for what was typed."""
        if self.flag.sets is not None:
            return self.flag.sets
        parse = self.flag.parse or (lambda text: text)
        if not self._is_repeatable:
            return parse(given)
        values: list[Any] = list(map(parse, given))
        return dict(values) if self._is_table else values


def _alternatives(annotation: Any) -> Iterator[Any]:
    """Yields the members of a union, without their annotations and without `None`."""
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) is Union:
        for member in get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not type(None):
        yield annotation


def flags_of(options: type[Options], keys: Collection[str] | None = None) -> list[OptionFlag]:
    """Returns the flags of a class's options, or of those with these keys."""
    flags = []
    for key, field in options.model_fields.items():
        if (keys is None or key in keys) and NO_FLAG not in field.metadata:
            declared = [note for note in field.metadata if isinstance(note, Flag)]
            flags += [OptionFlag(options, key, flag) for flag in declared or [Flag()]]
    return flags


def with_flags[Command: Callable[..., Any]](flags: Iterable[OptionFlag]) -> Callable[[Command], Command]:
    """Returns a decorator that lists these flags before a command's own. The command gets them as `**typed`."""
    # Flags of several options may be spelt alike. They are then one flag, with the first one's help.
    parameters: dict[str, inspect.Parameter] = {}
    for flag in flags:
        parameters.setdefault(flag.parameter_name, flag.parameter())

    def add_flags(command: Command) -> Command:
        own = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature([*parameters.values(), *own])  # type: ignore[attr-defined]
        return command

    return add_flags


def keys_from(flags: Sequence[OptionFlag], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the study keys that the typed flags stand for. An option with a table goes into that table."""
    keys: dict[str, Any] = {}
    for flag in flags:
        given = typed[flag.parameter_name]
        if given is not None:
            table = keys.setdefault(flag.options.table, {}) if flag.options.table else keys
            table[flag.key] = flag.option_value(given)
    return keys

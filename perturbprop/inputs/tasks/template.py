"""`Template`: the text around each question, with fields in braces."""

from collections.abc import Mapping
from string import Formatter
from typing import NamedTuple

from perturbprop.errors import InputError
from perturbprop.inputs.files.passages import as_passages
from perturbprop.inputs.files.tables import quoted_list


class _Part(NamedTuple):
    """A stretch of fixed text, and the name of the field that follows it, if any does."""

    text: str
    field: str | None


class Template:
    """A user's template, checked to have `{question}` once, and no field that is more than a name."""

    def __init__(self, template: object) -> None:
        if not isinstance(template, str):
            raise InputError(f"template must be a text with {{question}} in it, not {type(template).__name__}.")
        try:
            parsed = list(Formatter().parse(as_passages(template)[0]))
        except ValueError as error:
            raise InputError(
                f"Cannot read the template ({error}): write a brace that is text twice, as {{{{."
            ) from None
        for _, name, format_spec, conversion in parsed:
            if format_spec or conversion or name == "":
                raise InputError(
                    f"The template's field {quoted_list([name])} is more or less than a column's name: "
                    "write a brace that is text twice, as {{."
                )
        names = [name for _, name, _, _ in parsed]
        if (count := names.count("question")) != 1:
            raise InputError(f"The template has {{question}} {count} times: put it in once, where the question goes.")

        parts = [_Part(text, name) for text, name, _, _ in parsed]
        after_question = names.index("question") + 1
        self._before = parts[:after_question]
        self._after = parts[after_question:]
        self.fields = [name for name in dict.fromkeys(names) if name is not None and name != "question"]

    def around_question(self, values: Mapping[str, str]) -> tuple[str, str]:
        """Returns the text before the question and the text after it, given a value for each of `fields`."""

        def filled(parts: list[_Part]) -> str:
            return "".join(part.text + values.get(part.field or "", "") for part in parts)

        return filled(self._before), filled(self._after)

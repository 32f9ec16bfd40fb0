"""The base of every table of settings. Nothing heavy is imported, so that a mistake is reported at once."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from perturbprop.errors import InputError, as_list, check_choice


def distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise InputError("A list of settings is empty: give at least one value.")
    return list(dict.fromkeys(values))


SEVERAL = BeforeValidator(as_list), AfterValidator(distinct)  # a list, for which a single value may stand
Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]


class Settings(BaseModel):
    """Settings that refuse unknown keys, and report a mistake in one line."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    def __init__(self, **settings: Any) -> None:
        for key in settings:
            check_choice(f"{type(self).__name__.removesuffix('Settings').lower()} key", key, type(self).model_fields)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
                raise cause from None
            key = ".".join(
                part for part in first["loc"] if isinstance(part, str) and part.islower() and "[" not in part
            )
            raise InputError(f"The setting {key} cannot be {first['input']!r}. {first['msg']}.") from None

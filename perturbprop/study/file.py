"""Reading a study file. It holds names and numbers only, and can never make code run."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perturbprop.errors import InputError, as_list
lazy from perturbprop.inputs.files.text_formats import read_text


def read_study_file(file: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The file's settings, with paths taken from its folder, and then the overrides."""
    try:
        settings = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from None
    if not settings:
        raise InputError(f'{file} has no settings: start with a line such as models = ["gpt2"].')
    if settings.get("trust_remote_code") and "trust_remote_code" not in overrides:
        raise InputError(
            f"{file} sets trust_remote_code, but a study file cannot run code: read the model's code, then pass "
            "--trust-remote-code, or trust_remote_code=True to from_toml."
        )

    for key in settings.keys() & {"texts", "pairs", "task"}:
        if settings[key] not in ("sample", "wikitext2"):
            settings[key] = _located(settings[key], file.parent)
    if "models" in settings:
        settings["models"] = [_located(model, file.parent) for model in as_list(settings["models"])]
    if overrides.keys() & {"seed", "seeds"}:
        settings = {key: value for key, value in settings.items() if key not in ("seed", "seeds")}
    for one, other in (("edits", "rates"), ("only", "only_pattern")):  # each of these takes the other's place
        if overrides.keys() & {one, other}:
            settings = {key: value for key, value in settings.items() if key not in (one, other)}
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(settings.get(key), dict)
        settings[key] = settings[key] | value if both_tables else value
    return settings


def _located(value: Any, folder: Path) -> Any:
    if not isinstance(value, str) or not value:
        return value
    if (folder / value).exists():
        return str(folder / value)
    # `Path` would drop the dot of a missing `./pythia-70m`, and leave the name of a model on the Hub.
    return os.path.join(folder, value) if value.startswith(".") else value

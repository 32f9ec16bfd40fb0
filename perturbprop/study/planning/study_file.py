"""Reads a study file. It holds names and numbers only, and can never make code run."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perturbprop.errors import InputError, as_list
lazy from perturbprop.inputs.files.text_formats import read_text

_BUILT_IN_SOURCES = ("sample", "wikitext2")
# The two keys of each pair are alternatives, so an override of either replaces both.
_ALTERNATIVES = (("seed", "seeds"), ("edits", "rates"), ("only", "only_pattern"))


def read_study_file(file: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the file's settings, with its paths taken from its own folder, and with the overrides applied."""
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

    for key in ("texts", "pairs", "task"):
        if key in settings and settings[key] not in _BUILT_IN_SOURCES:
            settings[key] = _relative_to(file.parent, settings[key])
    if "models" in settings:
        settings["models"] = [_relative_to(file.parent, model) for model in as_list(settings["models"])]
    return _overridden(settings, overrides)


def _relative_to(folder: Path, value: object) -> object:
    """Returns a path as seen from the folder. Anything else, such as a model's name on the Hub, stays as it is."""
    if not isinstance(value, str) or not value:
        return value
    if (folder / value).exists():
        return str(folder / value)
    # `Path` would drop the dot of a missing `./pythia-70m`, and leave the name of a model on the Hub.
    return os.path.join(folder, value) if value.startswith(".") else value


def _overridden(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for alternatives in _ALTERNATIVES:
        if overrides.keys() & alternatives:
            settings = {key: value for key, value in settings.items() if key not in alternatives}
    for key, value in overrides.items():
        are_both_tables = isinstance(value, dict) and isinstance(settings.get(key), dict)
        settings[key] = settings[key] | value if are_both_tables else value
    return settings

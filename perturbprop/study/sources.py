"""Where each of a study's models comes from, and the name that its rows carry."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

lazy from huggingface_hub import hf_hub_download
lazy from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

from perturbprop.engine.loading import load_model, read_config
from perturbprop.engine.model import Model, as_model
from perturbprop.errors import InputError
from perturbprop.study.settings import StudySettings


@dataclass(frozen=True)
class Source:
    """How to get a model: a Hub name, a folder or the user's own object, with the arguments of `load_model`."""

    name: str
    model: Any
    options: Mapping[str, Any]
    folder: str | None = None  # the absolute path of a local model, since a worker may run in another directory

    @property
    def is_loaded(self) -> bool:
        return not isinstance(self.model, str)

    def load(self) -> Model:
        return replace(load_model(self._location(), **self.options), name=self.name)

    def _location(self) -> Any:
        if self.folder is None:
            return self.model
        # A machine without a shared disk may have its copy under the same relative path.
        for path in (self.folder, self.model):
            if os.path.isdir(path):
                return os.path.abspath(path)
        raise InputError(f"There is no folder {self.folder}: check the path, and that every worker has a copy.")

    def shape(self) -> tuple[int, int] | None:
        """The numbers of layers and heads, where they can be had without loading any weights."""
        if self.is_loaded:
            return as_model(self.model).n_layers, as_model(self.model).n_heads
        if self.folder is not None and not os.path.isdir(self.folder):
            return None  # only the workers have it
        config = read_config(self._location(), self.options["revision"], self.options["trust_remote_code"])[1]
        if config is None:
            return None
        return config.get_text_config().num_hidden_layers, config.get_text_config().num_attention_heads

    def commit(self) -> str | None:
        """The commit that a Hub name and revision stand for now, or without a network in the cache."""
        if self.is_loaded or self.folder is not None:
            return None
        repository = resolve_model_alias(self.model) or self.model
        try:
            # The cache keeps a file under snapshots/COMMIT/.
            return Path(hf_hub_download(repository, "config.json", revision=self.options["revision"])).parent.name
        except Exception:  # The Hub's client and its HTTP library share no base class. Loading will say what is wrong.
            return None


def sources(study: StudySettings) -> dict[str, Source]:
    """The study's models by name. Each revision in a list is a model of its own, named NAME@REVISION."""
    found = [source for model in study.models for source in _sources(study, model)]
    if len({source.name for source in found}) < len(found):
        raise InputError("Two of the models have one name, which their rows would share: run them as two studies.")
    return {source.name: source for source in found}


def _sources(study: StudySettings, given: Any) -> Iterator[Source]:
    running = {"engine", "precision", "memory_gb"}
    if not isinstance(given, str | os.PathLike):
        model = as_model(given)
        if isinstance(study.revisions, list):
            raise InputError(f"{model.name} is already loaded, so it has no other revisions: give its Hub name.")
        if "dtype" in study.model_fields_set and study.dtype != (own := dtype_of(model)):
            raise InputError(f"{model.name} is loaded in {own}, and is used as it is: drop dtype={study.dtype!r}.")
        options = {key: getattr(study if key in study.model_fields_set else model, key) for key in running}
        yield Source(model.name, model, options)
        return
    name = os.fspath(given)
    local = isinstance(given, os.PathLike) or os.path.isdir(name) or os.path.isabs(name) or name.startswith(".")
    options = study.model_dump(include=running | {"device", "dtype", "trust_remote_code"})
    asked = study.revisions.get(name) if isinstance(study.revisions, dict) else study.revisions
    if local and asked:
        raise InputError(f"{name} is a folder, which has no revisions: list each checkpoint's folder under models.")
    revisions = {f"{name}@{one}": one for one in asked} if isinstance(asked, list) else {name: asked}
    for label, revision in revisions.items():
        yield Source(label, name, options | {"revision": revision}, os.path.abspath(name) if local else None)


def dtype_of(model: Model) -> str:
    return str(model.bridge.embed.original_component.weight.dtype).removeprefix("torch.")

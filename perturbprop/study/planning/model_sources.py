"""Says where each of a study's models comes from, and which name its rows carry."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

lazy from huggingface_hub import hf_hub_download
lazy from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

from perturbprop.engine.loading import load_model, read_config
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError
from perturbprop.framework.analysis import ModelShape
from perturbprop.framework.settings import StudySettings

# These settings say how a model is run, and so apply to a loaded one too. The others say how it is loaded.
_RUNNING = ("engine", "precision", "memory_gb")
_LOADING = ("device", "dtype", "trust_remote_code")


@dataclass(frozen=True)
class ModelSource:
    """How to get one model of a study.

    Attributes:
        name: What its rows call it.
        model: A Hub name, a folder as the user wrote it, or the user's loaded model.
        options: The arguments of `load_model`.
        folder: The absolute path of a local model, since a worker may run in another directory.
    """

    name: str
    model: str | Model
    options: Mapping[str, Any]
    folder: str | None = None

    @property
    def is_loaded(self) -> bool:
        return not isinstance(self.model, str)

    @property
    def loaded_as(self) -> str:
        """The settings that, together with a checkpoint, decide which function the model computes."""
        return f"dtype {self.options.get('dtype', 'as given')}, precision {self.options['precision']}"

    def load(self) -> Model:
        source = self._location(self.model) if isinstance(self.model, str) else self.model
        return replace(load_model(source, **self.options), name=self.name)

    def _location(self, given: str) -> str:
        if self.folder is None:
            return given
        # A machine without a shared disk may have its copy under the same relative path.
        for path in (self.folder, given):
            if os.path.isdir(path):
                return os.path.abspath(path)
        raise InputError(f"There is no folder {self.folder}: check the path, and that every worker has a copy.")

    def shape(self) -> ModelShape | None:
        """Returns the numbers of layers and heads, where they can be had without loading any weights."""
        if not isinstance(self.model, str):
            return ModelShape(self.model.n_layers, self.model.n_heads)
        if self.folder is not None and not os.path.isdir(self.folder):
            return None  # only the workers have it
        _, config = read_config(self._location(self.model), self.options["revision"], self.options["trust_remote_code"])
        if config is None:
            return None
        text_config = config.get_text_config()
        return ModelShape(text_config.num_hidden_layers, text_config.num_attention_heads)

    def commit(self) -> str | None:
        """Returns the commit that a Hub name and revision stand for now, or without a network, in the cache."""
        if not isinstance(self.model, str) or self.folder is not None:
            return None
        repository = resolve_model_alias(self.model) or self.model
        try:
            config_path = hf_hub_download(repository, "config.json", revision=self.options["revision"])
        except Exception:  # The Hub's client and its HTTP library share no base class. Loading will say what is wrong.
            return None
        return Path(config_path).parent.name  # the cache keeps a file under snapshots/COMMIT/


def model_sources(settings: StudySettings) -> dict[str, ModelSource]:
    """Returns a study's models by name. Each revision in a list is a model of its own, named NAME@REVISION."""
    sources: list[ModelSource] = []
    for given in settings.models:
        if isinstance(given, str | os.PathLike):
            sources += _sources_to_load(settings, given)
        else:
            sources.append(_loaded_source(settings, given))
    by_name = {source.name: source for source in sources}
    if len(by_name) < len(sources):
        raise InputError("Two of the models have one name, which their rows would share: run them as two studies.")
    return by_name


def _loaded_source(settings: StudySettings, given: ModelLike) -> ModelSource:
    model = as_model(given)
    if isinstance(settings.revisions, list):
        raise InputError(f"{model.name} is already loaded, so it has no other revisions: give its Hub name.")
    if settings.dtype not in ("auto", model.dtype):
        raise InputError(
            f"{model.name} is loaded in {model.dtype}, and is used as it is: drop dtype={settings.dtype!r}."
        )
    # The model keeps its own way of running, except where the study sets another.
    options = {key: getattr(settings if key in settings.model_fields_set else model, key) for key in _RUNNING}
    return ModelSource(model.name, model, options)


def _sources_to_load(settings: StudySettings, given: str | os.PathLike[str]) -> Iterator[ModelSource]:
    name = os.fspath(given)
    is_local = isinstance(given, os.PathLike) or os.path.isdir(name) or os.path.isabs(name) or name.startswith(".")
    asked = settings.revisions.get(name) if isinstance(settings.revisions, dict) else settings.revisions
    if is_local and asked:
        raise InputError(f"{name} is a folder, which has no revisions: list each checkpoint's folder under models.")
    revisions = {f"{name}@{revision}": revision for revision in asked} if isinstance(asked, list) else {name: asked}
    options = settings.model_dump(include={*_RUNNING, *_LOADING})
    folder = os.path.abspath(name) if is_local else None
    for label, revision in revisions.items():
        yield ModelSource(label, name, options | {"revision": revision}, folder)

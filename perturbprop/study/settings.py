"""`Study`: what to run, checked before any model is loaded."""

import os
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from perturbprop.analyses.patching.methods import check_method
from perturbprop.errors import InputError, check_choice, check_rate

if TYPE_CHECKING:
    import pandas as pd

    from perturbprop.study.folder import StudyResults

DEFAULT_PATCHED_PASSAGES = 8


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise InputError("A list of the study's settings is empty: give at least one value.")
    return list(dict.fromkeys(values))


def _rate(value: Any) -> Any:
    check_rate(value)
    return value


_SEVERAL = BeforeValidator(_as_list), AfterValidator(_distinct)
Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Rates = Annotated[list[Annotated[float, BeforeValidator(_rate)]], *_SEVERAL]
Kind = Literal["char", "typo", "token", "shuffle", "word", "synonym"]
Analysis = Literal["behavior", "geometry", "attention", "heads", "patching", "hotflip"]
MetricName = Literal["kl", "nll", "clean_nll", "divergence", "generation_divergence", "logit_diff"]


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
            key = ".".join(part for part in first["loc"] if isinstance(part, str))
            raise InputError(f"The setting {key} cannot be {first['input']!r}. {first['msg']}.") from None


class PatchingSettings(Settings):
    """Which conditions are patched, on how many passages, and the arguments of `patch`."""

    passages: Count | None = None
    perturbations: Annotated[list[Kind], *_SEVERAL] | None = None
    rates: Rates | None = None
    metrics: Annotated[list[MetricName], *_SEVERAL] = ["kl"]
    component: Annotated[list[Literal["head", "attention", "mlp", "residual"]], *_SEVERAL] = ["head"]
    method: Literal["exact", "attribution", "screened"] = "exact"
    layers: Annotated[list[Index], *_SEVERAL] | None = None
    heads: Annotated[list[Index | tuple[Index, Index]], *_SEVERAL] | None = None
    positions: Literal["all", "edited", "untouched"] | Annotated[list[int], *_SEVERAL] = "all"
    by_position: bool = False
    direction: Literal["clean_to_perturbed", "perturbed_to_clean"] = "clean_to_perturbed"
    ablation: Literal["zero", "mean"] | None = None
    top: Count = 20

    @model_validator(mode="after")
    def _estimates_have_gradients(self) -> Self:
        check_method(self.method, self.metrics, self.direction)
        return self


class HotflipSettings(Settings):
    """Which rates are attacked, on how many passages, and the arguments of `hotflip`."""

    passages: Count | None = None
    rates: Rates | None = None
    candidates: Count = 50
    search: Literal["exact", "fast"] = "exact"
    objective: Literal["nll", "untouched"] = "nll"
    shortlists: list[Count] = []  # further lengths of shortlist, for the ablation


class Study(Settings):
    """Models x perturbations x rates x analyses, over one set of texts. docs/studies.md lists the settings."""

    models: Annotated[list[Any], *_SEVERAL] = ["gpt2"]
    texts: Any = Field("sample", repr=False)
    pairs: Any = Field(None, repr=False)
    n: Count | None = None
    column: str | None = None
    passages: Count | None = None
    perturbations: Annotated[list[Kind], *_SEVERAL] = ["char", "typo", "token", "shuffle", "word", "synonym"]
    rates: Rates = [0.3]
    analyses: Annotated[list[Analysis], *_SEVERAL] | None = None
    protocol: Literal["aligned", "paper"] = "aligned"
    seed: Index = 0
    max_tokens: Count | None = None
    generate: Index = 32
    drop_dimensions: Index = 5
    patching: PatchingSettings = PatchingSettings()
    hotflip: HotflipSettings = HotflipSettings()
    revisions: dict[str, str] = {}
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    engine: Literal["auto", "hooks", "fused"] = "auto"
    device: str | None = None
    batch_size: Count | None = None
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    trust_remote_code: bool = False

    if TYPE_CHECKING:  # a single value may stand for a list, and a dict for a table of settings

        def __init__(self, **settings: Any) -> None: ...

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        given = self.model_fields_set
        if self.pairs is not None and (unused := given & {"texts", "n", "column", "perturbations", "rates"}):
            raise InputError(
                f"Your own pairs are not read from texts or perturbed again: drop the setting {min(unused)}."
            )
        if self.pairs is not None and "hotflip" in self.chosen:
            raise InputError("HotFlip makes its own pairs: give it texts, not pairs.")
        for analysis in ("patching", "hotflip"):
            if analysis in given and analysis not in self.chosen:
                raise InputError(f"There are {analysis} settings, but no such analysis: add {analysis!r} to analyses.")
        for name in self.revisions:
            check_choice("model in revisions", name, [model for model in self.models if isinstance(model, str)])
        return self

    @property
    def chosen(self) -> list[str]:
        """The analyses to run."""
        return list(self.analyses or ["behavior", "geometry", "attention", "patching"])

    @property
    def patched_passages(self) -> int | None:
        """A sweep costs thirty times the other analyses, so unless it is asked for by name it gets a few passages."""
        return self.patching.passages or (None if self.analyses else DEFAULT_PATCHED_PASSAGES)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str], **overrides: Any) -> "Study":
        """Read a study file. Paths in it are relative to the file."""
        from perturbprop.inputs.files import read_text

        file = Path(path)
        try:
            settings = tomllib.loads(read_text(file))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{file} is not valid TOML: {error}.") from None
        if not settings:
            raise InputError(f'{file} has no settings: start with a line such as models = ["gpt2"].')

        def located(value: Any) -> Any:
            return (
                str(file.parent / value)
                if isinstance(value, str) and value and (file.parent / value).exists()
                else value
            )

        for key in settings.keys() & {"texts", "pairs"}:
            settings[key] = settings[key] if settings[key] in ("sample", "wikitext2") else located(settings[key])
        if "models" in settings:
            settings["models"] = [located(model) for model in _as_list(settings["models"])]
        for key, value in overrides.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        return cls(**settings)

    def run(
        self, out: str | os.PathLike[str], *, workers: int | None = None, client: Any = None, progress: bool = True
    ) -> "StudyResults":
        """Compute what the folder `out` still lacks, then write its tables and report.

        `workers` starts a local Dask cluster. `client` is a Dask `Client`, or a scheduler's address.
        """
        from perturbprop.study.runner import run_studies

        return run_studies([self], Path(out), workers, client, progress)

    def dry_run(self, out: str | os.PathLike[str] | None = None) -> "pd.DataFrame":
        """The plan, less what `out` already holds, with seconds measured on a small part of it. Writes nothing."""
        from perturbprop.study.estimate import estimate

        return estimate(self, None if out is None else Path(out))

"""`manifest.json`: its keys, and reading and writing it. docs/study-format.md describes it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from perturbprop.errors import InputError
from perturbprop.results.files import replacing
from perturbprop.study.storage.migrations import format_1
from perturbprop.study.units import Condition, Series, Unit

FORMAT_VERSION = 3
FileName = Annotated[str, Field(pattern=r"^\w+$")]  # becomes part of a path, which must stay inside the folder


class SeriesRecord(BaseModel):
    kind: str
    model: str
    perturbation: str | None
    rate: float | None
    seed: int | None
    variant: str | int | None
    basis: dict[str, str | int]
    tables: Annotated[list[FileName], Field(min_length=1)]
    reads: str | None
    sealed: bool
    units: Annotated[list[tuple[int, int, FileName]], Field(min_length=1)]

    @classmethod
    def of(cls, series: Series, units: list[Unit]) -> SeriesRecord:
        fields = {**vars(series), **series.condition._asdict(), "basis": dict(series.basis)}
        return cls(**fields, units=[unit[1:] for unit in units])

    def unpacked(self) -> tuple[Series, list[Unit]]:
        condition, basis = Condition(self.perturbation, self.rate, self.seed), tuple(sorted(self.basis.items()))
        series = Series(
            self.kind, self.model, condition, self.variant, basis, tuple(self.tables), self.reads, self.sealed
        )
        return series, [Unit(series, *unit) for unit in self.units]


class _AnyModel(BaseModel):
    """The keys of a model's record in every format."""

    weights: Annotated[str, Field(min_length=1)]
    architecture: str
    ran: list[str]


class _Format1Model(_AnyModel):
    format: Literal[1]


class _Probe(BaseModel):
    values: list[float]
    rounding: float


class _Model(_AnyModel):
    revision: str | None
    commit: str | None
    dtype: str
    config: dict[str, Any]
    tokenizer: str
    vocabulary: str
    stop_tokens: list[int]
    hooks: str | None
    compatibility_mode: bool
    probe: _Probe | None


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int
    settings: dict[str, Any]
    basis: dict[str, str | int]
    requests: list[dict[str, Any]]
    models: dict[str, dict[str, Any]]
    failures: dict[str, str]
    versions: list[dict[str, str]]
    series: list[SeriesRecord]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for model in self.models.values():
            (_Format1Model if "format" in model else _Model).model_validate(model)
        for record in self.series:
            for name in record.basis:
                if name not in self.basis or (name.startswith("setting ") and name.split()[1] not in self.settings):
                    raise KeyError(name.split()[-1])
        return self

    @classmethod
    def empty(cls) -> Manifest:
        return cls(
            format_version=FORMAT_VERSION,
            settings={},
            basis={},
            requests=[],
            models={},
            failures={},
            versions=[],
            series=[],
        )

    @classmethod
    def read(cls, path: Path) -> Manifest:
        try:
            content = json.loads(path.read_bytes())
            if (found := content["format_version"]) <= FORMAT_VERSION:
                return cls.model_validate(format_1.upgrade_manifest(content) if found == 1 else content)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except KeyError as error:
            cause = f"it lacks the key {error}"
        except (OSError, ValueError, TypeError, AttributeError) as error:
            cause = str(error)
        else:
            raise InputError(
                f"{path} has format {found}, and this release reads {FORMAT_VERSION}: upgrade perturbprop."
            )
        raise damaged(path, cause)

    def write(self, path: Path) -> None:
        """Each series takes one line, which keeps the file readable and small with a hundred thousand units."""
        head = json.dumps(self.model_dump(exclude={"series"}) | {"format_version": FORMAT_VERSION}, indent=1)
        lines = ",\n".join(f"  {json.dumps(record.model_dump())}" for record in self.series)
        with replacing(path) as scratch:
            scratch.write_text(f'{head[:-2]},\n "series": [\n{lines}\n ]\n}}\n')


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged, or not a study's manifest ({cause}): restore it, or choose another folder.")

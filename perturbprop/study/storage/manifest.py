"""Reads and writes `manifest.json`, and says which keys it has."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from perturbprop.errors import InputError
from perturbprop.framework.shards import Condition, Series, Shard
from perturbprop.results.files import atomic_write
from perturbprop.study.storage import migrations

FORMAT_VERSION = 3
FileName = Annotated[str, Field(pattern=r"^\w+$")]  # it becomes part of a path, which must stay inside the folder


class SeriesRecord(BaseModel):
    """A series as the manifest has it. Each of its `units` is a shard's start, stop and key."""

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
    def of(cls, series: Series, shards: list[Shard]) -> SeriesRecord:
        return cls(
            kind=series.analysis,
            model=series.model,
            **series.condition._asdict(),
            variant=series.variant,
            basis=dict(series.basis),
            tables=list(series.tables),
            reads=series.reads,
            sealed=series.sealed,
            units=[(shard.start, shard.stop, shard.key) for shard in shards],
        )

    def unpacked(self) -> tuple[Series, list[Shard]]:
        series = Series(
            analysis=self.kind,
            model=self.model,
            condition=Condition(self.perturbation, self.rate, self.seed),
            variant=self.variant,
            basis=tuple(sorted(self.basis.items())),
            tables=tuple(self.tables),
            reads=self.reads,
            sealed=self.sealed,
        )
        return series, [Shard(series, start, stop, key) for start, stop, key in self.units]


class _ProbeRecord(BaseModel):
    values: list[float]
    rounding: float


class _ModelRecord(BaseModel):
    """The keys of a model's record. One that an earlier release wrote lists those that it lacks under `unrecorded`."""

    weights: Annotated[str, Field(min_length=1)]
    architecture: str
    ran: list[str]
    revision: str | None
    commit: str | None
    dtype: str
    config: dict[str, Any]
    tokenizer: str
    vocabulary: str
    stop_tokens: list[int]
    hooks: str | None
    compatibility_mode: bool
    probe: _ProbeRecord | None

    @classmethod
    def check(cls, record: dict[str, Any]) -> None:
        for key, field in cls.model_fields.items():
            if key not in record.get("unrecorded", ()):
                TypeAdapter(field.rebuild_annotation()).validate_python(record[key])


class Manifest(BaseModel):
    """A study folder's table of contents."""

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
    def _check_is_whole(self) -> Self:
        for model in self.models.values():
            _ModelRecord.check(model)
        for record in self.series:
            for name in record.basis:
                role, _, key = name.rpartition(" ")
                if name not in self.basis or (role == "setting" and key not in self.settings):
                    raise KeyError(key)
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
        """Reads a manifest of this or any earlier format."""
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            if version <= FORMAT_VERSION:
                return cls.model_validate(migrations.upgrade_manifest(content))
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except KeyError as error:
            raise damaged(path, f"it lacks the key {error}") from None
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise damaged(path, str(error)) from None
        raise InputError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}: upgrade perturbprop.")

    def write(self, path: Path) -> None:
        """Writes each series on one line, which keeps the file readable and small with a hundred thousand shards."""
        other_keys = self.model_dump(exclude={"series"}) | {"format_version": FORMAT_VERSION}
        opening = json.dumps(other_keys, indent=1).removesuffix("\n}")
        lines = ",\n".join(f"  {json.dumps(record.model_dump())}" for record in self.series)
        with atomic_write(path) as temporary:
            temporary.write_text(f'{opening},\n "series": [\n{lines}\n ]\n}}\n')


def damaged(path: Path, cause: str) -> InputError:
    """Returns the error for a manifest that cannot be trusted."""
    return InputError(f"{path} is damaged, or not a study's manifest ({cause}): restore it, or choose another folder.")

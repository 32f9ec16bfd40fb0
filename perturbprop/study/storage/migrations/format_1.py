"""Upgrades format 1, whose manifest lists each shard alone, whose rows have no seed, and whose files are not sealed."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from perturbprop.framework.shards import Series
from perturbprop.study.provenance.digests import digest

# No later release has this version of anything, so the first run into such a folder outdates all of its shards.
VERSION = "format 1"

_LABELS = ("kind", "model", "perturbation", "rate", "variant")
_SETTINGS_BY_KIND = frozendict(behavior=["generate"], geometry=["drop_dimensions"], patching=["patching", "precision"])
# Of a model, format 1 recorded only the weights. That is enough, since a run reuses none of its shards.
_UNRECORDED = (
    "revision",
    "commit",
    "config",
    "tokenizer",
    "vocabulary",
    "stop_tokens",
    "hooks",
    "compatibility_mode",
    "probe",
)
# These columns were added in format 2, and get these values.
_LATER_COLUMNS: Mapping[str, Mapping[str, object]] = frozendict(
    geometry={"cosine_floor": float("nan")},
    propagation={"change_floor": float("nan")},
    propagation_map={"cosine_floor": float("nan")},
    attention={"reason": ""},
    head_scores={"reason": ""},
)


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest in the shape that it has had since format 2."""
    if manifest["format_version"] == 1:
        manifest = _with_series(manifest)
    # A release of format 2 that ran into such a folder left the other models' records as they were, marked `format`.
    with_series = {record["model"] for record in manifest["series"]}
    models = {}
    for name, model in manifest["models"].items():
        if "format" not in model:
            models[name] = model
        elif name in with_series:
            models[name] = _upgrade_model(model)
    return manifest | {"models": models}


def _with_series(old: Mapping[str, Any]) -> dict[str, Any]:
    """Groups the shards into series, and gives each shard the key that its files are named by."""
    settings = dict(old["settings"])
    seed = settings.pop("seed")
    dtype = settings.pop("dtype")
    series: dict[tuple[object, ...], dict[str, Any]] = {}
    for unit in old["units"]:
        labels = tuple(unit[label] for label in _LABELS)
        record = series.setdefault(labels, _series_record(unit, seed))
        key = digest([*labels, unit["start"], unit["stop"], unit["version"], unit["settings"]])
        record["units"].append([unit["start"], unit["stop"], key])
    return {
        "format_version": 1,
        "settings": settings,
        "basis": {name: VERSION for record in series.values() for name in record["basis"]},
        "requests": old["requests"],
        "models": {name: {**model, "dtype": dtype, "format": 1} for name, model in old["models"].items()},
        "failures": old["failures"],
        "versions": old["versions"],
        "series": list(series.values()),
    }


def _series_record(unit: Mapping[str, Any], seed: int) -> dict[str, Any]:
    kind = unit["kind"]
    is_attacked = unit["perturbation"] in ("hotflip", "hotflip_control")
    settings = ["texts", "protocol", "max_tokens", *_SETTINGS_BY_KIND.get(kind, ())]
    if is_attacked:
        settings += ["hotflip", "precision"]
    return {
        **{label: unit[label] for label in _LABELS},
        "seed": None if unit["perturbation"] == "custom" else seed,
        "basis": dict.fromkeys(["kind pairs", f"kind {kind}", *(f"setting {key}" for key in settings)], VERSION),
        "tables": unit["tables"],
        "reads": "attack" if is_attacked and kind not in ("attack", "shortlist") else None,
        "sealed": False,
        "units": [],
    }


def _upgrade_model(old: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in old.items() if key not in (*_UNRECORDED, "format")}
    weights, _, _ = old["weights"].partition(" ")  # the digest may be followed by remarks
    return kept | {"weights": weights, "unrecorded": list(_UNRECORDED)}


def read_tables(contents: Mapping[str, bytes], series: Series) -> dict[str, pa.Table] | None:
    """Returns a shard's tables with the columns of format 2, or None if it is damaged."""
    try:
        return {name: _with_later_columns(_read_checked(data), name, series) for name, data in contents.items()}
    except Exception:  # a damaged footer makes pyarrow and pandas raise errors of any type
        return None


def _read_checked(data: bytes) -> pa.Table:
    """These files have no checksum of their footer, but it states the columns and the count of rows twice."""
    file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    table = file.read(use_threads=False)
    described = (table.schema.pandas_metadata or {"columns": []})["columns"]
    names_agree = all([column[key] for column in described] == table.column_names for key in ("name", "field_name"))
    if not names_agree or table.num_rows != file.metadata.num_rows:
        raise ValueError("the footer contradicts itself")
    table.validate(full=True)
    table.schema.empty_table().to_pandas()  # raises if the pandas types in the footer are damaged
    return table


def _with_later_columns(table: pa.Table, name: str, series: Series) -> pa.Table:
    if not table.num_rows:
        return table
    place = table.column_names.index("rate") + 1 if "rate" in table.column_names else table.num_columns
    table = table.add_column(place, "seed", pa.repeat(series.condition.labels["seed"], table.num_rows))
    for column, value in _LATER_COLUMNS.get(name, {}).items():
        table = table.append_column(column, pa.repeat(value, table.num_rows))
    return table

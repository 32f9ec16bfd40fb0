"""Opening a folder of format 1: its manifest and rows are brought into today's shape as they are read."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from perturbprop.study.fingerprint import digest
from perturbprop.study.units import Series

# No later release has this version of anything, so the first run into such a folder outdates all of its units.
VERSION = "format 1"
_SETTINGS = {"behavior": ["generate"], "geometry": ["drop_dimensions"], "patching": ["patching", "precision"]}
_LATER_COLUMNS: dict[str, dict[str, Any]] = {
    "geometry": {"cosine_floor": float("nan")},
    "propagation": {"change_floor": float("nan")},
    "propagation_map": {"cosine_floor": float("nan")},
    "attention": {"reason": ""},
    "head_scores": {"reason": ""},
}


def upgrade_manifest(old: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest in the shape that it has had since format 2. A key that it lacks raises `KeyError`."""
    settings = dict(old["settings"])
    seed, dtype = settings.pop("seed"), settings.pop("dtype")
    series: dict[Any, dict[str, Any]] = {}
    for unit in old["units"]:
        kind, perturbation, version = unit["kind"], unit["perturbation"], unit["version"]
        names = {name: unit[name] for name in ("kind", "model", "perturbation", "rate", "variant")}
        attacked = perturbation in ("hotflip", "hotflip_control")
        keys = ["texts", "protocol", "max_tokens", *_SETTINGS.get(kind, ()), *["hotflip", "precision"] * attacked]
        record = series.setdefault(
            tuple(names.values()),
            {
                **names,
                "seed": None if perturbation == "custom" else seed,
                "basis": dict.fromkeys(["kind pairs", f"kind {kind}", *(f"setting {key}" for key in keys)], VERSION),
                "tables": unit["tables"],
                "reads": "attack" if attacked and kind not in ("attack", "shortlist") else None,
                "sealed": False,
                "units": [],
            },
        )
        key = digest([*names.values(), unit["start"], unit["stop"], version, unit["settings"]])
        record["units"].append([unit["start"], unit["stop"], key])
    return {
        **{key: old[key] for key in ("requests", "failures", "versions")},
        "format_version": 1,
        "settings": settings,
        "basis": {name: VERSION for record in series.values() for name in record["basis"]},
        "models": {name: {**model, "dtype": dtype, "format": 1} for name, model in old["models"].items()},
        "series": list(series.values()),
    }


def read_tables(contents: Mapping[str, bytes], series: Series) -> dict[str, pa.Table] | None:
    """A unit's tables with the columns that were added since, or None if it is damaged."""
    try:
        return {name: _with_later_columns(_checked(data), name, series) for name, data in contents.items()}
    except Exception:  # a damaged footer makes pyarrow and pandas raise errors of any type
        return None


def _checked(data: bytes) -> pa.Table:
    """These files have no checksum of their footer, but it says the columns and the count of rows twice."""
    file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    table = file.read(use_threads=False)
    described = (table.schema.pandas_metadata or {"columns": []})["columns"]
    names = [column[key] for key in ("name", "field_name") for column in described]
    if names != table.column_names * 2 or table.num_rows != file.metadata.num_rows:
        raise ValueError("the footer contradicts itself")
    table.validate(full=True)
    table.schema.empty_table().to_pandas()
    return table


def _with_later_columns(table: pa.Table, name: str, series: Series) -> pa.Table:
    if not table.num_rows:
        return table
    place = table.column_names.index("rate") + 1 if "rate" in table.column_names else table.num_columns
    table = table.add_column(place, "seed", pa.repeat(series.condition.labels["seed"], table.num_rows))
    for column, value in _LATER_COLUMNS.get(name, {}).items():
        table = table.append_column(column, pa.repeat(value, table.num_rows))
    return table

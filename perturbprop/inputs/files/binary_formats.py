"""Parquet files and xlsx workbooks as tables. Both are compressed, so their unpacked size is limited too."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from warnings import warn

lazy import pyarrow.parquet as pq
lazy from openpyxl import load_workbook
lazy from openpyxl.utils.escape import unescape

from perturbprop.errors import InputError
from perturbprop.inputs.files.limits import MAX_CELLS, MAX_ROWS, MAX_UNPACKED_BYTES, check_size
from perturbprop.inputs.files.tables import Table, could_be_data, find_header, from_grid, is_blank, listing, names_any


@dataclass(frozen=True, repr=False)
class _NotText:
    """A cell whose text the workbook does not hold. It is refused only if its column is read."""

    description: str

    def __repr__(self) -> str:
        return self.description


def read_parquet(data: bytes, origin: str) -> Table:
    with _parsing(origin, "Parquet"):
        file = pq.ParquetFile(io.BytesIO(data))
        groups = [file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)]
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    check_size(origin, file.metadata.num_rows, MAX_ROWS, "rows")
    check_size(origin, sum(groups), MAX_UNPACKED_BYTES, "unpacked bytes")
    # Those sizes count a repeated value once. No value outgrows its row group, which bounds a batch.
    batch_size = min(4096, MAX_UNPACKED_BYTES // max([1, *groups]))

    def values(index: int) -> list[Any]:
        batches, size = [], 0
        with _parsing(origin, "Parquet"):
            for batch in file.iter_batches(batch_size, columns=[names[index]]):
                column = batch.column(0)
                batches.append(column.dictionary_decode() if hasattr(column, "dictionary") else column)
                size += batches[-1].nbytes
                check_size(origin, size, MAX_UNPACKED_BYTES, "unpacked bytes")
            return [value for batch in batches for value in batch.to_pylist()]

    return Table(origin, names, len(names), values)


def read_xlsx(data: bytes, wanted: Sequence[str], origin: str) -> Table:
    """The one sheet that has a fitting header."""
    with _parsing(origin, "xlsx"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        check_size(origin, unpacked, MAX_UNPACKED_BYTES, "unpacked bytes")
        sheets = {title: rows for title, rows in _sheets(data, origin) if rows}
    headers = {title: rows[find_header(rows, wanted)] for title, rows in sheets.items()}
    fitting = [title for title, header in headers.items() if names_any(header, wanted)]
    fitting = fitting or [title for title, header in headers.items() if not could_be_data(header, wanted)]
    if len(fitting) > 1:
        raise InputError(f"{origin} has texts in the sheets {listing(fitting)}: save one as a file of its own.")
    title = next(iter(fitting or sheets), "")
    table = from_grid(sheets.get(title, []), wanted, origin)
    if others := [other for other in sheets if other != title]:
        warn(f"{origin}: read the sheet {title!r}, and skipped {listing(others)}.", stacklevel=2)
    return table


def _sheets(data: bytes, origin: str) -> Iterator[tuple[str, list[list[Any]]]]:
    """Each sheet's rows that are not blank. openpyxl gives formulas or their results, so both are opened."""
    cells = 0
    with (
        closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as results,
        closing(load_workbook(io.BytesIO(data), read_only=True)) as formulas,
    ):
        for shown, typed in zip(results.worksheets, formulas.worksheets, strict=True):
            # Some programs record a wrong extent, which would cut the sheet short.
            shown.reset_dimensions()
            typed.reset_dimensions()
            rows = []
            for shown_row, typed_row in zip(shown.rows, typed.rows, strict=True):
                cells += len(shown_row) or 1
                check_size(origin, cells, MAX_CELLS, "cells")
                row = list(map(_cell, shown_row, typed_row, strict=False))
                if not all(map(is_blank, row)):
                    rows.append(row)
            yield shown.title, rows


def _cell(shown: Any, typed: Any) -> Any:
    value = shown.value
    if value is None:
        unsaved = typed.data_type == "f" and shown.data_type != "str"
        return _NotText(f"a formula without a saved result in {typed.coordinate}") if unsaved else None
    if shown.data_type == "e":
        return _NotText(f"the error {value} in {shown.coordinate}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    # Only a plain whole number is sure to read as it was typed.
    return str(value) if type(value) is int and shown.number_format in ("General", "@") else value


@contextmanager
def _parsing(origin: str, kind: str) -> Iterator[None]:
    """A damaged file raises errors of many types from deep inside its library."""
    try:
        yield
    except InputError, ImportError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{origin} is damaged or is not {kind}: save it again in that format.") from error

"""Reads Parquet files and xlsx workbooks as tables. Both are compressed, so their unpacked size is limited too."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

lazy import pyarrow.parquet as pq
lazy from openpyxl import load_workbook
lazy from openpyxl.cell.read_only import ReadOnlyCell
lazy from openpyxl.utils.escape import unescape

from perturbprop.errors import InputError
from perturbprop.inputs.files.headers import could_be_data, find_header, has_known_name, table_under_header
from perturbprop.inputs.files.limits import MAX_CELLS, MAX_ROWS, MAX_UNPACKED_BYTES, check_size
from perturbprop.inputs.files.tables import SourceRow, SourceTable, is_blank, quoted_list

_MAX_BATCH_ROWS = 4096

# These are openpyxl's codes for a cell's `data_type`.
_FORMULA = "f"
_ERROR = "e"
_TEXT_FROM_FORMULA = "str"
# These number formats show a whole number as its plain digits. "@" is the format Text.
_PLAIN_FORMATS = ("General", "@")


@dataclass(frozen=True, repr=False)
class _UnreadableCell:
    """A cell whose text the workbook does not hold. It is refused only if its column is read."""

    description: str

    def __repr__(self) -> str:
        return self.description


def read_parquet(data: bytes, origin: str) -> SourceTable:
    """Reads a Parquet file, without the columns in which pandas stores an unnamed index."""
    with _refusing_damage(origin, "Parquet"):
        file = pq.ParquetFile(io.BytesIO(data))
        row_group_bytes = [file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)]
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    check_size(origin, file.metadata.num_rows, MAX_ROWS, "rows")
    check_size(origin, sum(row_group_bytes), MAX_UNPACKED_BYTES, "unpacked bytes")

    # Those sizes count a repeated value once, so a column is measured again as it is unpacked, batch by batch.
    # No value is larger than its row group, which bounds the size of a batch.
    largest_value_bytes = max([1, *row_group_bytes])
    batch_rows = min(_MAX_BATCH_ROWS, MAX_UNPACKED_BYTES // largest_value_bytes)

    def column_at(index: int) -> list[object]:
        arrays = []
        unpacked_bytes = 0
        with _refusing_damage(origin, "Parquet"):
            for batch in file.iter_batches(batch_rows, columns=[names[index]]):
                array = batch.column(0)
                if hasattr(array, "dictionary"):
                    array = array.dictionary_decode()
                unpacked_bytes += array.nbytes
                check_size(origin, unpacked_bytes, MAX_UNPACKED_BYTES, "unpacked bytes")
                arrays.append(array)
            return [value for array in arrays for value in array.to_pylist()]

    return SourceTable(origin, names, len(names), column_at)


def read_xlsx(data: bytes, wanted: Sequence[str], origin: str) -> SourceTable:
    """Reads the one sheet of a workbook whose header fits the `wanted` column names."""
    with _refusing_damage(origin, "xlsx"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked_bytes = sum(member.file_size for member in archive.infolist())
        check_size(origin, unpacked_bytes, MAX_UNPACKED_BYTES, "unpacked bytes")
        sheets = {title: rows for title, rows in _read_sheets(data, origin) if rows}
    if not sheets:
        return table_under_header([], wanted, origin)

    title = _choose_sheet(sheets, wanted, origin)
    table = table_under_header(sheets[title], wanted, origin)
    skipped = [other for other in sheets if other != title]
    if skipped:
        warnings.warn(f"{origin}: read the sheet {title!r}, and skipped {quoted_list(skipped)}.", stacklevel=2)
    return table


def _choose_sheet(sheets: Mapping[str, Sequence[SourceRow]], wanted: Sequence[str], origin: str) -> str:
    """Returns the title of the sheet whose header has a known name, or else that has a header, or else the first."""
    headers = {title: rows[find_header(rows, wanted)] for title, rows in sheets.items()}
    fitting = [title for title, header in headers.items() if has_known_name(header, wanted)]
    if not fitting:
        fitting = [title for title, header in headers.items() if not could_be_data(header, wanted)]
    if len(fitting) > 1:
        raise InputError(f"{origin} has texts in the sheets {quoted_list(fitting)}: save one as a file of its own.")
    return fitting[0] if fitting else next(iter(sheets))


def _read_sheets(data: bytes, origin: str) -> Iterator[tuple[str, list[SourceRow]]]:
    """Yields each sheet's title, and its rows that are not blank.

    openpyxl gives either formulas or their saved results, so the workbook is opened once for each.
    """
    cells_read = 0
    with (
        closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as results,
        closing(load_workbook(io.BytesIO(data), read_only=True)) as formulas,
    ):
        for shown_sheet, typed_sheet in zip(results.worksheets, formulas.worksheets, strict=True):
            # Some programs record a wrong extent, which would cut the sheet short.
            shown_sheet.reset_dimensions()
            typed_sheet.reset_dimensions()
            rows: list[SourceRow] = []
            for shown_row, typed_row in zip(shown_sheet.rows, typed_sheet.rows, strict=True):
                # An empty row counts as one cell, so that the limit also bounds the number of rows.
                cells_read += max(1, len(shown_row))
                check_size(origin, cells_read, MAX_CELLS, "cells")
                row = list(map(_cell_value, shown_row, typed_row, strict=False))
                if not all(map(is_blank, row)):
                    rows.append(row)
            yield shown_sheet.title, rows


def _cell_value(shown: ReadOnlyCell, typed: ReadOnlyCell) -> object:
    """Returns a cell's value, from the cell as the spreadsheet shows it and as the user typed it."""
    value = shown.value
    if value is None:
        if typed.data_type == _FORMULA and shown.data_type != _TEXT_FROM_FORMULA:
            return _UnreadableCell(f"a formula without a saved result in {typed.coordinate}")
        return None
    if shown.data_type == _ERROR:
        return _UnreadableCell(f"the error {value} in {shown.coordinate}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    # Only a plain whole number is sure to read as it was typed.
    if type(value) is int and shown.number_format in _PLAIN_FORMATS:
        return str(value)
    return value


@contextmanager
def _refusing_damage(origin: str, format_name: str) -> Iterator[None]:
    """Turns the errors of many types that a damaged file raises, deep inside its library, into one `InputError`."""
    try:
        yield
    except InputError, ImportError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{origin} is damaged or is not {format_name}: save it again in that format.") from error

"""Makes a table of a Python object: a DataFrame, a Hugging Face Dataset, a mapping of columns, or an iterable.

DataFrames and Datasets are known by their attributes, so that reading a list imports neither library.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any

from perturbprop.errors import InputError
from perturbprop.inputs.files.limits import MAX_ROWS, check_size
from perturbprop.inputs.files.tables import SourceTable, normalize_name, quoted_list

type Record = Mapping[Hashable, object]


def table_from_object(source: Any, origin: str) -> SourceTable:
    """Makes a table of a DataFrame, a Dataset, a mapping of columns, or an iterable of strings, dicts or rows."""
    is_data_frame = hasattr(source, "iloc") and source.ndim == 2
    if is_data_frame:
        names = [str(name) for name in source.columns]
        return SourceTable(origin, names, len(names), lambda index: source.iloc[:, index].tolist())

    if isinstance(source, Mapping):
        return _from_columns(source, origin)

    is_dataset = hasattr(source, "column_names") and hasattr(source, "num_rows")
    if is_dataset:
        check_size(origin, source.num_rows, MAX_ROWS, "rows")
        names = source.column_names
        return SourceTable(origin, names, len(names), lambda index: _items(source[names[index]][:], origin))

    items = _items(source, origin)
    if items and isinstance(items[0], Mapping):
        return _from_records(items, origin)
    if items and isinstance(items[0], list | tuple):
        return _from_rows(items, origin)
    return SourceTable(origin, names=None, width=1, column_at=lambda _: items)


def _items(source: object, origin: str) -> list[Any]:
    """Returns the items of an iterable that has an order. A string is one item."""
    if isinstance(source, str):
        return [source]
    # A set's order changes from run to run, and passages are known by their index.
    if isinstance(source, bytes | bytearray | Set | Mapping) or not isinstance(source, Iterable):
        raise InputError(f"Cannot read {origin} from a {type(source).__name__} value: give a list of strings.")
    iterable = source.tolist() if hasattr(source, "tolist") else source
    items = list(islice(iterable, MAX_ROWS + 1))
    check_size(origin, len(items), MAX_ROWS, "rows")
    return items


def _from_columns(source: Mapping[Hashable, object], origin: str) -> SourceTable:
    columns = list(source.values())
    is_dataset_dict = any(hasattr(column, "column_names") for column in columns)
    if is_dataset_dict:
        raise InputError(f"{origin} has the splits {quoted_list(source)}: pass one of them.")
    names = [str(name) for name in source]
    return SourceTable(origin, names, len(names), lambda index: _items(columns[index], origin))


def _from_rows(rows: Sequence[Sequence[object]], origin: str) -> SourceTable:
    width = len(rows[0])
    for index, row in enumerate(rows):
        if not isinstance(row, list | tuple) or len(row) != width:
            raise InputError(f"Item {index} of {origin} is unlike item 0: give each {width} values.")
    return SourceTable.from_rows(origin, None, rows, width)


def _from_records(records: Sequence[Record], origin: str) -> SourceTable:
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"Item {index} of {origin} is unlike item 0: give every item named fields.")
    keys_by_column = _keys_by_column(records)

    def column_at(index: int) -> list[object]:
        return [_field(record, keys_by_column[index]) for record in records]

    names = [str(keys[0]) for keys in keys_by_column]
    return SourceTable(origin, names, len(names), column_at)


def _keys_by_column(records: Sequence[Record]) -> list[list[Hashable]]:
    """Groups the records' keys into columns.

    "Text" in one record and "text" in the next are one column, unless some record has both.
    """
    all_keys = dict.fromkeys(key for record in records for key in record)
    spellings_by_name: dict[str, list[Hashable]] = {}
    for key in all_keys:
        spellings_by_name.setdefault(normalize_name(key), []).append(key)

    columns: list[list[Hashable]] = []
    for spellings in spellings_by_name.values():
        occur_together = len(spellings) > 1 and any(len(record.keys() & spellings) > 1 for record in records)
        if occur_together:
            columns.extend([key] for key in spellings)
        else:
            columns.append(spellings)
    return columns


def _field(record: Record, keys: Sequence[Hashable]) -> object:
    """Returns a record's value under the first of the keys that it has, or None."""
    for key in keys:
        if key in record:
            return record[key]
    return None

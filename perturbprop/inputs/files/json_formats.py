"""Reads JSON and JSON Lines text as a table, in the layouts that data sets and pandas write.

`wanted` has the names of the columns that the caller is going to read, which help to tell the layouts apart.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from perturbprop.errors import InputError
from perturbprop.inputs.files.headers import has_known_name
from perturbprop.inputs.files.limits import MAX_ROWS, check_size
from perturbprop.inputs.files.objects import table_from_object
from perturbprop.inputs.files.tables import SourceTable, quoted_list

# Prose that opens with a bracket matches none of these.
_JSON_START = re.compile(
    r"""\s*(
          \{\s*"                            # an object
        | \[\s*[{[]\s*"                     # a list of objects or of lists
        | \[\s*"[^\n]*"\s*(,\s*"|\]\s*$)    # a list of strings
    )""",
    re.VERBOSE,
)
_VALUE_START = re.compile(r"[^ \t\r\n]")


def starts_like_json(text: str) -> bool:
    """Returns whether a text whose file name gives no format should be read as JSON."""
    return _JSON_START.match(text) is not None


def read_json(text: str, wanted: Sequence[str], origin: str) -> SourceTable:
    """Reads one JSON value as the whole table, or several values as one row each."""
    values = _parse(text, origin)
    match values:
        case [list(items)]:
            return table_from_object(items, origin)
        case [dict(fields)]:
            return _from_json_object(fields, wanted, origin)
    return table_from_object(values, origin)


def read_json_lines(text: str, wanted: Sequence[str], origin: str) -> SourceTable:
    """Reads each JSON value as one row. A file that holds only one list is taken for the list of rows."""
    values = _parse(text, origin)
    match values:
        case [list(items)]:
            # Where several columns are wanted, as for pairs, a list of strings is a single row.
            is_one_row = len(wanted) > 1 and all(isinstance(item, str) for item in items)
            if not is_one_row:
                return table_from_object(items, origin)
    return table_from_object(values, origin)


def _parse(text: str, origin: str) -> list[object]:
    """Returns the JSON values that follow each other in a text. An object that repeats a key is refused."""

    def without_repeats(fields: list[tuple[str, object]]) -> dict[str, object]:
        record = dict(fields)
        if len(record) < len(fields):
            raise InputError(f"{origin} repeats a key among {quoted_list(record)}: keep one of each in an object.")
        return record

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    values = []
    position = 0
    try:
        while next_value := _VALUE_START.search(text, position):
            value, position = decoder.raw_decode(text, next_value.start())
            values.append(value)
            check_size(origin, len(values), MAX_ROWS, "rows")
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({error}): correct it, or export it again.") from None
    return values


def _from_json_object(fields: dict[str, Any], wanted: Sequence[str], origin: str) -> SourceTable:
    """Makes a table of a file's one object, which may be a record, a set of columns, or a wrapper around records."""
    # One record: {"text": "a", "id": 1}
    text_keys = [key for key, value in fields.items() if isinstance(value, str)]
    if has_known_name(text_keys, wanted):
        return table_from_object([fields], origin)

    if fields and all(isinstance(value, dict) for value in fields.values()):
        return _from_nested_objects(fields, origin)

    # Records under one key: {"version": 1, "data": [{"text": "a"}, {"text": "b"}]}
    lists = {key: value for key, value in fields.items() if isinstance(value, list)}
    keys_of_rows = [key for key, items in lists.items() if _holds_rows(items)]
    other_keys = [key for key in lists if key not in keys_of_rows]
    if len(keys_of_rows) == 1 and not has_known_name(other_keys, wanted):
        return table_from_object(lists[keys_of_rows[0]], origin)

    # Columns as lists: {"text": ["a", "b"], "id": [1, 2]}
    if lists:
        return table_from_object(lists, origin)
    return table_from_object([fields], origin)


def _from_nested_objects(fields: dict[str, dict[str, object]], origin: str) -> SourceTable:
    # Columns by index, as pandas writes them: {"text": {"0": "a", "1": "b"}}
    inner_keys = dict.fromkeys(key for inner in fields.values() for key in inner)
    if all(key.isdigit() for key in inner_keys):

        def record_at(index: str) -> dict[str, object]:
            return {name: column.get(index) for name, column in fields.items()}

        return table_from_object(map(record_at, inner_keys), origin)

    # Records by name: {"first": {"text": "a"}, "second": {"text": "b"}}
    return table_from_object(list(fields.values()), origin)


def _holds_rows(items: list[object]) -> bool:
    return any(isinstance(item, dict | list) for item in items)

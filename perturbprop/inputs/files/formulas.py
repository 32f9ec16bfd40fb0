"""Escapes CSV cells that a spreadsheet would run as formulas, and undoes that when an export is read back."""

import re

# A text that already has apostrophes before such a start gets one more, so that removing one is always right.
_FORMULA_START = re.compile(r"'*(?:\s*[-=+@]|[\t\r])")
# An exported table of pairs is known by these columns. No other file's apostrophes are touched.
_EXPORTED_COLUMNS = frozenset({"clean_text", "perturbed_text", "aligned_clean"})


def escape_formula(text: str) -> str:
    """Returns the text with a leading apostrophe, if a spreadsheet would otherwise take it for a formula."""
    return f"'{text}" if _FORMULA_START.match(text) else text


def unescape_formula(cell: str) -> str:
    """Returns a cell of an exported table without the apostrophe that the export put before it."""
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell


def is_exported_pairs(text: str) -> bool:
    """Returns whether a file is a table of pairs that perturbprop wrote, whose cells hold a model's exact input."""
    first_line, _, _ = text[:2000].partition("\n")
    return _EXPORTED_COLUMNS.issubset(re.split("[,;\r\n]", first_line))

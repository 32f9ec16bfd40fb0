"""The apostrophe that keeps a spreadsheet from running a CSV cell, and its removal when an export is read back."""

import re

# Apostrophes that a text already has before such a start get one more, so that removing one is always right.
_RUNNABLE = re.compile(r"'*(?:\s*[-=+@]|[\t\r])")
# The columns by which an exported table of pairs is known. No other file's apostrophes are touched.
EXPORTED_PAIRS = ("clean_text", "perturbed_text", "aligned_clean")


def guarded(text: str) -> str:
    return f"'{text}" if _RUNNABLE.match(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _RUNNABLE.match(cell) else cell

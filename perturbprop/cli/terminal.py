"""Prints. Every line goes through `say`, so that users' text cannot act on the terminal."""

import sys

lazy import pandas as pd

lazy from perturbprop.inputs.display import visible
lazy from perturbprop.results.display import CompactTable, aligned_lines, text_columns


def say(line: str = "", error: bool = False) -> None:
    """Prints one line, with control characters spelt out, and with escapes for what the terminal cannot encode."""
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(visible(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show_summary(frame: pd.DataFrame) -> None:
    """Prints a result's rows within the width of a terminal."""
    for line in CompactTable(frame, most_rows=len(frame)).lines():
        say(line)


def show_whole_table(frame: pd.DataFrame) -> None:
    """Prints every column that has any value, however wide."""
    for line in aligned_lines(text_columns(frame)):
        say(line)

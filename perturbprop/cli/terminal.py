"""Printing. Every line goes through `say`, so that users' text cannot act on the terminal."""

import sys

lazy import pandas as pd

from perturbprop.inputs.display import visible


def say(line: str = "", error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(visible(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show_table(frame: pd.DataFrame) -> None:
    """Text to the left and numbers to the right, with missing values and empty columns left out."""
    columns = []
    for name, values in frame.items():
        cells = ["" if pd.isna(v) else f"{v:.4g}" if isinstance(v, float) else visible(str(v)) for v in values]
        width = max(map(len, [str(name), *cells]))
        pad = str.rjust if pd.api.types.is_numeric_dtype(values) else str.ljust
        columns += [[pad(cell, width) for cell in (str(name), *cells)]] * any(cells)
    for row in zip(*columns, strict=True):
        say("  ".join(row).rstrip())

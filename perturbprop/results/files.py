"""Writing files whole or not at all, and tables that spreadsheets read as text."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import kaleido

from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.files.formulas import guarded
from perturbprop.results.figures.style import CONFIG

TABLE_FORMATS = (".csv", ".parquet", ".jsonl")


class WriteError(InputError):
    """A file could not be written, as when the disk is full."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` once it is written and on disk."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(
            f"Cannot write {path}: {error.strerror or error}. What was written "
            "before is intact; fix that and run again."
        ) from error


def check_table_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in TABLE_FORMATS:
        raise InputError(f"Cannot tell the format of {str(path)!r}: end its name with {', '.join(TABLE_FORMATS)}.")
    return Path(path)


def save_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write CSV, Parquet or JSON Lines. In CSV, text that a spreadsheet would run gets a leading apostrophe."""
    target = check_table_path(path)
    with replacing(target) as scratch:
        if target.suffix.lower() == ".parquet":
            frame.to_parquet(scratch, index=False)
        elif target.suffix.lower() == ".jsonl":
            frame.to_json(scratch, orient="records", lines=True, force_ascii=False, double_precision=15)
        else:
            cells = {name: frame[name].map(_inert) for name in frame.select_dtypes(exclude=["number", "bool"])}
            # The byte order mark makes Excel read UTF-8; with CRLF rows, a lone CR in a cell gets quoted.
            frame.assign(**cells).to_csv(scratch, index=False, encoding="utf-8-sig", lineterminator="\r\n")


def _inert(cell: object) -> object:
    if isinstance(cell, np.ndarray | list):
        return json.dumps(cell.tolist() if isinstance(cell, np.ndarray) else cell, ensure_ascii=False)
    return guarded(cell) if isinstance(cell, str) else cell


def save_figure(figure: Any, path: str | os.PathLike[str], width: int | None = None) -> None:
    """Write a figure to a file.

    Args:
        figure: The result of any `plot()`.
        path: Ends in .html, which works offline; or in .png, .svg or .pdf, which need the `export` extra and Chromium.
        width: Of an image, in pixels.

    Example:
        >>> pp.save_figure(pp.propagation(model, pairs[0]).plot(), "propagation.html")
    """
    target = Path(path)
    kind = target.suffix.lower().lstrip(".")
    check_choice("figure format", kind, ("html", "png", "svg", "pdf"))
    if kind != "html" and find_spec("kaleido") is None:
        raise InputError("Exporting images needs the export extra: run pip install '.[export]' in the checkout.")
    with replacing(target) as scratch:
        if kind == "html":
            figure.write_html(scratch, config=CONFIG)
        else:
            size = {"width": width or figure.layout.width or 1100, "height": figure.layout.height or 500}
            options = {"format": kind, "scale": 2 if kind == "png" else 1, **size}
            # Without MathJax, which Kaleido would fetch from the network.
            scratch.write_bytes(kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False}))

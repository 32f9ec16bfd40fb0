"""Writes tables and figures. A file is written whole or not at all, and a spreadsheet reads its text as text."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure
lazy import kaleido

from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.files.formulas import escape_formula
from perturbprop.results.figures.style import PLOTLY_CONFIG

TABLE_FORMATS = (".csv", ".parquet", ".jsonl")
_FIGURE_FORMATS = ("html", "png", "svg", "pdf")
# An image has this size in pixels, unless its figure sets one.
_IMAGE_WIDTH = 1100
_IMAGE_HEIGHT = 500


class WriteError(InputError):
    """A file could not be written, as when the disk is full."""


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` once it is complete and on disk."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(
            f"Cannot write {path}: {error.strerror or error}. What was written "
            "before is intact; fix that and run again."
        ) from error


def check_table_path(path: str | os.PathLike[str]) -> Path:
    """Returns the path, once its suffix is known to name a format for tables."""
    if Path(path).suffix.lower() not in TABLE_FORMATS:
        raise InputError(f"Cannot tell the format of {str(path)!r}: end its name with {', '.join(TABLE_FORMATS)}.")
    return Path(path)


def save_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Writes CSV, Parquet or JSON Lines. In CSV, text that a spreadsheet would run gets a leading apostrophe."""
    target = check_table_path(path)
    with atomic_write(target) as temporary:
        match target.suffix.lower():
            case ".parquet":
                frame.to_parquet(temporary, index=False)
            case ".jsonl":
                frame.to_json(temporary, orient="records", lines=True, force_ascii=False, double_precision=15)
            case _:
                _write_csv(frame, temporary)


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    text_columns = {name: frame[name].map(_csv_cell) for name in frame.select_dtypes(exclude=["number", "bool"])}
    # The byte order mark makes Excel read UTF-8. With CRLF between the rows, a lone CR in a cell gets quoted.
    frame.assign(**text_columns).to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r\n")


def _csv_cell(cell: object) -> object:
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    return escape_formula(cell) if isinstance(cell, str) else cell


def save_figure(figure: Figure, path: str | os.PathLike[str], width: int | None = None) -> None:
    """Writes a figure to a file.

    Args:
        figure: The result of any `plot()`.
        path: Ends in .html, which works offline; or in .png, .svg or .pdf, which need the `export` extra and Chromium.
        width: The width of an image, in pixels.

    Example:
        >>> pp.save_figure(pp.propagation(model, pairs[0]).plot(), "propagation.html")
    """
    target = Path(path)
    file_format = target.suffix.lower().lstrip(".")
    check_choice("figure format", file_format, _FIGURE_FORMATS)
    if file_format != "html" and find_spec("kaleido") is None:
        raise InputError("Exporting images needs the export extra: run pip install '.[export]' in the checkout.")
    with atomic_write(target) as temporary:
        if file_format == "html":
            figure.write_html(temporary, config=PLOTLY_CONFIG)
        else:
            temporary.write_bytes(_render(figure, file_format, width))


def _render(figure: Figure, file_format: str, width: int | None) -> bytes:
    options = {
        "format": file_format,
        "scale": 2 if file_format == "png" else 1,
        "width": width or figure.layout.width or _IMAGE_WIDTH,
        "height": figure.layout.height or _IMAGE_HEIGHT,
    }
    # MathJax is switched off, since Kaleido would fetch it from the network.
    return kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False})

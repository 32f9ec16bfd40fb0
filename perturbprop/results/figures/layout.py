"""Divides a figure into panels, and gives it its heading and notes."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import pandas as pd
from plotly import graph_objects
from plotly.subplots import make_subplots

from perturbprop.results.conditions import AMOUNT, as_asked
from perturbprop.results.figures.labels import phrase, plain, titled
from perturbprop.results.figures.style import TEMPLATE, Figure
from perturbprop.results.frames import grouped, varying

# Sizes are in pixels.
MARGIN = {"l": 70, "r": 30, "t": 100, "b": 60}
ROW_GAP = 85
_NOTE_LINE_HEIGHT = 20
_NOTE_CHARACTERS = 84  # as many as fit on a line of the narrowest figure


class Place(TypedDict):
    """Where a panel is in its figure, counting from 1, as the arguments that Plotly takes."""

    row: int
    col: int


class Facets(NamedTuple):
    """Rows divided into panels."""

    subtitle: str  # what all rows share
    frames: dict[str, pd.DataFrame]  # each panel's rows, under a title that says what differs


def facets(frame: pd.DataFrame, keys: Sequence[str]) -> Facets:
    """Divides rows into one panel for each combination of the keys' values, and of the seeds if there are several.

    The key `rate` stands for the amount that was asked for, which may be a number of edits.
    """
    if "rate" in keys:
        frame = as_asked(frame)
        place = keys.index("rate")
        keys = [*keys[:place], *AMOUNT, *keys[place + 1 :]]
    differing = varying(frame, keys)
    if "seed" in frame and frame["seed"].nunique() > 1:
        differing.append("seed")
    shared = {key: frame[key].iloc[0] for key in keys if key in frame and key not in differing}
    subtitle = plain(phrase(shared))
    if not differing:
        return Facets(subtitle, {"": frame})
    return Facets(subtitle, {plain(phrase(labels)): rows for labels, rows in grouped(frame, differing)})


def panels(
    titles: Sequence[str], heading: str, columns: int = 3, height: float = 240, **subplot_options: object
) -> tuple[Figure, list[Place]]:
    """Returns an empty figure with a grid of panels, each `height` pixels tall, and the place of each."""
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    inner_height = rows * height + (rows - 1) * ROW_GAP
    spacing = {"vertical_spacing": ROW_GAP / inner_height, "horizontal_spacing": 0.27 / max(3, columns)}
    figure = make_subplots(rows, columns, subplot_titles=list(titles), figure=Figure(), **spacing | subplot_options)
    figure.update_annotations(font_size=13)
    figure.update_layout(margin=MARGIN, **base_layout(heading, inner_height + MARGIN["t"] + MARGIN["b"]))
    return figure, [Place(row=index // columns + 1, col=index % columns + 1) for index in range(len(titles))]


def model_panels(summary: pd.DataFrame, topic: str) -> tuple[Figure, list[tuple[pd.DataFrame, Place]]]:
    """Returns an empty figure with one panel for each model, and each model's rows with the place of its panel."""
    subtitle, frames = facets(summary.drop(columns="seed", errors="ignore"), ["model"])
    figure, places = panels(list(frames), titled(topic, subtitle), height=300)
    rows_of_models = [summary.loc[rows.index] for rows in frames.values()]
    return figure, list(zip(rows_of_models, places, strict=True))


def base_layout(heading: str, height: float) -> dict[str, object]:
    """Returns the layout that every figure has."""
    title = {"text": heading, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 22}, "font": {"size": 15}}
    return {"template": TEMPLATE, "height": height, "title": title}


def name_axes(figure: graph_objects.Figure, place: Place, x: str, y: str) -> None:
    """Gives one panel's axes their titles."""
    figure.update_xaxes(title_text=x, **place)
    figure.update_yaxes(title_text=y, **place)


def share_y_axis(figure: graph_objects.Figure) -> graph_objects.Figure:
    """Puts all panels on the first one's vertical scale, and shows the legend."""
    for axis in list(figure.select_yaxes())[1:]:
        axis.matches = "y"
    return figure.update_layout(showlegend=True)


def with_notes(figure: graph_objects.Figure, notes: Sequence[str]) -> graph_objects.Figure:
    """Puts sentences, which must already be safe as text, under the figure's heading."""
    lines = [line for note in notes for line in textwrap.wrap(note, _NOTE_CHARACTERS, break_long_words=False)]
    if not lines:
        return figure
    layout = figure.layout
    added_height = _NOTE_LINE_HEIGHT * len(lines)
    new_height = layout.height + added_height
    if layout.legend.yref == "container":  # such a legend lies just under the heading, so it must move down
        pixels_from_top = (1 - layout.legend.y) * layout.height + added_height
        layout.legend.y = 1 - pixels_from_top / new_height
    layout.title.text += "".join(f"<br><span style='font-size:12px;color:#8a4b00'>{line}</span>" for line in lines)
    return figure.update_layout(height=new_height, margin_t=layout.margin.t + added_height)

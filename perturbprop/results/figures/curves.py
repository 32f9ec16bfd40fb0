"""Draws curves with their intervals: against the amount of perturbation, or against the layer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from perturbprop.results.conditions import AMOUNT, as_asked, dose_axis
from perturbprop.results.figures.labels import name_of, phrase, plain, title_of, titled, without_unit
from perturbprop.results.figures.layout import Place, facets, name_axes, panels, share_y_axis
from perturbprop.results.figures.style import colours_for, dash_for, faded, in_usual_order
from perturbprop.results.frames import grouped, varying

_LAST_IN_LEGEND = 2000  # Plotly ranks a trace at 1000 by default
# Two labels cover each other if they are nearer than these shares of the horizontal and the vertical axis.
_LABEL_SIZE = (0.16, 0.08)


class Line(NamedTuple):
    """How one curve is named and drawn."""

    name: str
    colour: str
    dash: str = "solid"


def condition_lines(frame: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[Line, pd.DataFrame]]:
    """Yields each line with its rows. Each perturbation has a colour, and each value of the `keys` a dash."""
    frame = in_usual_order(frame)
    colours = colours_for(frame["perturbation"])
    for perturbation, own_rows in frame.groupby("perturbation", sort=False):
        differing = ["perturbation", *varying(own_rows, keys)]
        for index, (values, rows) in enumerate(own_rows.groupby(differing, dropna=False)):
            name = plain(name_of(dict(zip(differing, values, strict=True))))
            yield Line(name, colours[perturbation], dash_for(index)), rows


def draw_band(figure: go.Figure, place: Place, x: ArrayLike, low: ArrayLike, high: ArrayLike, line: Line) -> None:
    """Shades the area between the lower and the upper ends of a line's intervals, where it has any."""
    known = np.isfinite(np.asarray(low, float))
    x = np.asarray(x)[known]
    low = np.asarray(low)[known]
    high = np.asarray(high)[known]
    figure.add_scatter(
        x=np.concatenate([x, x[::-1]]),
        y=np.concatenate([low, high[::-1]]),
        fill="toself",
        fillcolor=faded(line.colour),
        mode="none",
        legendgroup=line.name,
        showlegend=False,
        hoverinfo="skip",
        **place,
    )


def draw_curve(
    figure: go.Figure,
    place: Place,
    x: Iterable[object],
    rows: pd.DataFrame,
    line: Line,
    value: str = "mean",
    band: bool = True,
) -> None:
    """Draws a line with its interval: a band, or a bar where there is one point. Each name enters the legend once.

    Args:
        figure: The figure to draw in.
        place: Its panel.
        x: Each row's place on the horizontal axis.
        rows: Rows of a summary, with `ci_low` and `ci_high`.
        line: The curve's name and look.
        value: The column to draw.
        band: If False, the curve is a thin line for reference, with no band and no markers.
    """
    x = np.asarray(x).tolist()
    y = rows[value].to_numpy(float)
    low = rows["ci_low"].to_numpy(float)
    high = rows["ci_high"].to_numpy(float)
    error_bars = None
    if len(rows) == 1:
        error_bars = {"array": high - y, "arrayminus": y - low, "thickness": 1.2}
    elif band:
        draw_band(figure, place, x, low, high, line)
    counts = rows["n"] if "n" in rows else [None] * len(rows)
    figure.add_scatter(
        x=x,
        y=y,
        error_y=error_bars,
        mode="lines+markers" if band else "lines",
        line={"color": line.colour, "dash": line.dash, "width": 2 if band else 1.2},
        marker_size=8 if error_bars else 4,
        name=line.name,
        legendgroup=line.name,
        showlegend=all(trace.name != line.name for trace in figure.data),
        text=list(map(_point_text, y, low, high, counts, strict=True)),
        hovertemplate="%{x}: %{text}",
        **place,
    )


def _point_text(value: float, low: float, high: float, count: int | None) -> str:
    text = f"{value:.3g}"
    if not np.isnan(low):
        text += f" [{low:.3g}, {high:.3g}]"
    if count is not None:
        text += f", n = {count}"
    return text


def topic_of(summary: pd.DataFrame) -> str:
    """Returns the title of a summary's first metric, without its unit."""
    return without_unit(title_of(summary["metric"].iloc[0]))


def dose_response(summary: pd.DataFrame) -> go.Figure:
    """Draws each metric against the rate or the edits. Without several of either, conditions stand side by side."""
    summary = in_usual_order(as_asked(summary))
    subtitle, models = facets(summary, ["model"])
    amounts = summary[AMOUNT].drop_duplicates()
    axis = dose_axis(summary) if len(amounts) > 1 else None
    line_keys = ["perturbation"]
    if len(amounts) == 1:
        subtitle = ", ".join(part for part in (subtitle, phrase(amounts.iloc[0].to_dict())) if part)
    elif axis is None:
        line_keys += AMOUNT  # rates and numbers of edits cannot share an axis, so each is a point of its own

    metrics = summary["metric"].unique()
    colours = colours_for(summary["perturbation"])
    figure, places = panels([""] * len(metrics), titled("Change from the clean run", subtitle))
    for metric, place in zip(metrics, places, strict=True):
        for model_index, (model, model_rows) in enumerate(models.items()):
            for labels, rows in grouped(model_rows[model_rows["metric"] == metric], line_keys):
                name = f"{plain(name_of(labels))} {model}".strip()
                rows = rows.sort_values(AMOUNT)
                x = [name] if axis is None else axis.places[rows.index]
                draw_curve(figure, place, x, rows, Line(name, colours[labels["perturbation"]], dash_for(model_index)))
        name_axes(figure, place, "" if axis is None else axis.title, title_of(metric))
    if axis is not None:
        figure.update_xaxes(tickvals=axis.ticks)
    return figure.update_layout(showlegend=axis is not None)


def by_layer(summary: pd.DataFrame, floor: pd.DataFrame | None = None) -> go.Figure:
    """Draws one metric against the layer, with a panel for each model and rate, and a line for each perturbation.

    Args:
        summary: The metric's summary.
        floor: The summary of its value for an unrelated text, which is drawn dotted.
    """
    subtitle, frames = facets(summary, ["model", "rate"])
    floors = {} if floor is None else facets(floor, ["model", "rate"]).frames
    colours = colours_for(summary["perturbation"])
    y_title = title_of(summary["metric"].iloc[0])
    figure, places = panels(list(frames), titled(f"{topic_of(summary)}, by layer", subtitle), height=280)
    for (title, frame), place in zip(frames.items(), places, strict=True):
        for perturbation, rows in in_usual_order(frame).groupby("perturbation", sort=False):
            colour = colours[perturbation]
            draw_curve(figure, place, rows["layer"], rows, Line(plain(perturbation), colour))
            if floors:
                floor_rows = floors[title][floors[title]["perturbation"] == perturbation]
                dotted = Line("floor (unrelated text)", colour, "dot")
                draw_curve(figure, place, floor_rows["layer"], floor_rows, dotted, band=False)
                figure.data[-1].legendrank = _LAST_IN_LEGEND
        name_axes(figure, place, "Layer", y_title if place["col"] == 1 else "")
    return share_y_axis(figure)


def points_to_label(points: Float[np.ndarray, "point 2"], most: int = 5) -> Bool[np.ndarray, " point"]:
    """Chooses a scatter plot's points that lie farthest from the middle, unless one's label would cover another's."""
    points = np.nan_to_num(points)
    extent = np.maximum(np.ptp(points, axis=0), 1e-12)  # never zero, even if all points coincide
    scaled = (points - np.median(points, 0)) / extent
    farthest_first = np.argsort(-np.linalg.norm(scaled, axis=1))
    chosen: list[int] = []
    for index in farthest_first[: 2 * most]:
        is_clear = all((np.abs(scaled[index] - scaled[other]) > _LABEL_SIZE).any() for other in chosen)
        if is_clear and len(chosen) < most:
            chosen.append(index)
    return np.isin(np.arange(len(points)), chosen)

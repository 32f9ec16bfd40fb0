"""Draws per-head heatmaps, and the other grids that look the same."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float, Int

from perturbprop.errors import InputError
from perturbprop.results.figures.labels import plain, shortened, title_of, titled, without_unit, words_for
from perturbprop.results.figures.layout import Place, facets, panels
from perturbprop.results.figures.style import POSITIVE_SCALE, SIGNED_SCALE

MISSING_COLOUR = "#d9d9d9"
_COLOUR_BAR_WIDTH = 90  # pixels, with its ticks and title
_WIDEST_FIXED_GRID = 40  # a grid with more columns than this takes the page's whole width
_MOST_TOKEN_TICKS = 64
_METRIC_AXES = ("metric", "other")  # the columns whose values are names of metrics

# With many passages nearly every cell is significant, so only a panel's largest are ringed: at most so many, and
# only those of at least this share of its largest value.
_MOST_RINGED = 8
_LEAST_RINGED_SHARE = 1 / 3
_MARKERS = frozendict(
    {
        "estimated": {"symbol": "line-ne", "size": 7, "line": {"width": 0.7, "color": "#777"}},
        "large and significant": {"size": 11, "color": "rgba(0,0,0,0)", "line": {"width": 2, "color": "#E6B800"}},
        "missing": {"symbol": "square", "size": 11, "color": MISSING_COLOUR},
    }
)


class _Axis(NamedTuple):
    key: str  # the column that it shows
    coordinates: Int[np.ndarray, " row"]
    layout: dict[str, Any]


def plot_heads(values: Any, *, title: str | None = None, label: str = "value", signed: bool | None = None) -> go.Figure:
    """Draws a heatmap of layers by heads.

    Rings mark large and significant cells, slashes mark estimated ones, and missing ones are grey.

    Args:
        values: A per-head result, a [layer, head] tensor, or a dict of tensors, which then share one scale.
        title: The figure's heading.
        label: What a tensor's colour bar says.
        signed: Whether a tensor's scale is centred on zero. By default it is if some value is negative.

    Returns:
        A Plotly figure, not yet shown.

    Example:
        >>> pp.plot_heads([[0.1, -0.2], [0.7, 0.0]], title="My measure")
    """
    if hasattr(values, "summary"):
        per_head = getattr(values, "attention", values)  # of a comparison, only the attention is per head
        figure = per_head.plot()
        return figure if title is None else figure.update_layout(title_text=plain(title))
    matrices = values if isinstance(values, Mapping) else {"": values}
    frames = {plain(name): head_rows(as_head_matrix(matrix)) for name, matrix in matrices.items()}
    if signed is None:
        signed = any((frame["value"] < 0).any() for frame in frames.values())
    return grids(frames, "value", plain(title or ""), plain(label), signed)


def as_head_matrix(values: Any) -> Float[np.ndarray, "layer head"]:
    """Returns a user's tensor, array or nested list as an array, once it is known to be a matrix of numbers."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().float()
    try:
        matrix = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected a [layer, head] tensor of numbers, not {type(values).__name__}.") from error
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"Expected a [layer, head] tensor, not shape {list(matrix.shape)}: give a dict for several.")
    return matrix


def head_rows(matrix: Float[np.ndarray, "layer head"]) -> pd.DataFrame:
    """Returns a matrix as tidy rows of `layer`, `head` and `value`."""
    layer, head = np.indices(matrix.shape).reshape(2, -1)
    return pd.DataFrame({"layer": layer, "head": head, "value": matrix.ravel()})


def head_grids(summary: pd.DataFrame, quantity: str, signed: bool) -> go.Figure:
    """Draws a per-head summary's means, with a heatmap for each condition, and for each metric if it has several."""
    keys = ["model", "perturbation", "rate"]
    if quantity == "score":  # the title does not say which score
        keys.append("metric")
    subtitle, frames = facets(summary, keys)
    topic = f"{without_unit(title_of(quantity))} of each head"
    return grids(frames, "mean", titled(topic, subtitle), title_of(quantity), signed)


def grids(
    frames: Mapping[str, pd.DataFrame],
    value: str,
    heading: str,
    label: str | Mapping[str, str],
    signed: bool,
    across: Mapping[str, str] | None = None,
    down: str = "layer",
) -> go.Figure:
    """Draws one heatmap for each frame.

    Args:
        frames: Each panel's rows, one for each cell, under the panel's title.
        value: The column that colours the cells.
        heading: The figure's heading.
        label: The title of the colour scale, or of each panel's. Panels with one title share a scale.
        signed: Whether the scales are centred on zero.
        across: The column on each panel's horizontal axis, by default `head`.
        down: The column on the vertical axis.
    """
    scale_titles = dict.fromkeys(frames, label) if isinstance(label, str) else label
    x_keys = dict.fromkeys(frames, "head") | dict(across or {})
    most_rows = max(rows[down].nunique() for rows in frames.values())
    most_columns = max(rows[x_keys[name]].nunique() for name, rows in frames.items())
    cell_height = float(np.clip(300 / most_rows, 13, 26))
    height = max(150, most_rows * cell_height)

    # Rows that have names need a wide margin, so all panels share the first one's.
    rows_have_names = down != "layer"
    sharing = {"shared_yaxes": True, "horizontal_spacing": 0.03} if rows_have_names else {}
    figure, places = panels(list(frames), heading, _panels_per_row(len(frames), most_columns), height, **sharing)

    colour_axes = {}
    for index, title in enumerate(dict.fromkeys(scale_titles.values())):
        colour_axes[title] = f"coloraxis{index + 1}" if index else "coloraxis"
        limit = largest_size(rows[value] for name, rows in frames.items() if scale_titles[name] == title)
        figure.layout[colour_axes[title]] = colour_axis(title, limit, signed, height)
        figure.layout[colour_axes[title]].colorbar.xpad = 10 + _COLOUR_BAR_WIDTH * index

    for (name, rows), place in zip(frames.items(), places, strict=True):
        x = _axis(rows, x_keys[name])
        y = _axis(rows, down)
        figure.add_trace(_heatmap(rows, value, x, y, colour_axes[scale_titles[name]]), **place)
        _draw_markers(figure, place, rows, value, x, y)
        figure.update_xaxes(x.layout, **place)
        figure.update_yaxes(y.layout | {"range": y.layout["range"][::-1]}, **place)  # the first row is at the top

    if len(frames) == 1 and most_columns <= _WIDEST_FIXED_GRID:
        cell_width, margins = (40, 380) if rows_have_names else (26, 230)
        figure.update_layout(width=max(560, most_columns * cell_width + margins))
    legend_under_heading = {
        "orientation": "h",
        "x": 1,
        "xanchor": "right",
        "y": 1 - 52 / figure.layout.height,
        "yref": "container",
        "yanchor": "top",
    }
    # The background shows through where a value is missing.
    return figure.update_layout(plot_bgcolor=MISSING_COLOUR, legend=legend_under_heading)


def _panels_per_row(panel_count: int, most_columns: int) -> int:
    if most_columns > _WIDEST_FIXED_GRID:
        return 1
    if most_columns > 17 or panel_count == 4:
        return 2
    return 3


def largest_size(columns: Iterable[pd.Series]) -> float:
    """Returns where a colour scale for these values ends."""
    values = np.concatenate([column.to_numpy(float) for column in columns])
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1


def colour_axis(label: str, limit: float, signed: bool, height: float) -> dict[str, object]:
    """Returns the layout of a colour scale that ends at `limit`, beside panels that are `height` pixels tall."""
    bar = {
        "title": {"text": label, "side": "right"},
        "thickness": 14,
        "lenmode": "pixels",
        "len": min(320, max(220, height)),
        "y": 1,
        "yanchor": "top",
    }
    return {
        "colorscale": SIGNED_SCALE if signed else POSITIVE_SCALE,
        "cmin": -limit if signed else 0,
        "cmax": limit,
        "colorbar": bar,
    }


def _draw_markers(figure: go.Figure, place: Place, rows: pd.DataFrame, value: str, x: _Axis, y: _Axis) -> None:
    """Marks cells of the heatmap that was drawn last. Each kind of marker enters the legend once."""
    points: dict[str, dict[str, object]] = {}
    for name, chosen in _marked_cells(rows, value).items():
        if chosen.any():
            points[name] = {"x": x.coordinates[chosen], "y": y.coordinates[chosen]}
    if np.isnan(figure.data[-1].z).any():
        points["missing"] = {"x": [None], "y": [None]}  # these cells are grey already, so this is only for the legend
    for name, coordinates in points.items():
        figure.add_scatter(
            **coordinates,
            mode="markers",
            marker=_MARKERS[name],
            hoverinfo="skip",
            name=name,
            legendgroup=name,
            showlegend=all(trace.name != name for trace in figure.data),
            **place,
        )


def _marked_cells(rows: pd.DataFrame, value: str) -> dict[str, Bool[np.ndarray, " row"]]:
    marked = {}
    if "exact" in rows:
        marked["estimated"] = ~rows["exact"].to_numpy(bool)
    if "significant" in rows:
        size = rows[value].abs()
        candidates = size.where(rows["significant"].eq(True) & (size >= _LEAST_RINGED_SHARE * size.max()))
        marked["large and significant"] = (candidates.rank(ascending=False, method="first") <= _MOST_RINGED).to_numpy()
    return marked


def _axis(rows: pd.DataFrame, key: str) -> _Axis:
    """Places the rows along one axis. A layer, head or position that was not asked for takes no room."""
    layout: dict[str, Any] = {"showgrid": False, "zeroline": False}
    if not pd.api.types.is_numeric_dtype(rows[key]):
        coordinates, names = pd.factorize(rows[key])
        texts = [plain(words_for(name) if key in _METRIC_AXES else name) for name in names]
        layout |= {"tickvals": list(range(len(names))), "ticktext": texts}
    elif key == "distance":
        coordinates = rows[key].to_numpy(int)
    else:
        numbers, first_rows, coordinates = np.unique(rows[key].to_numpy(int), return_index=True, return_inverse=True)
        if key == "position" and "token" in rows and rows["token"].iloc[first_rows].notna().any():
            layout |= _token_ticks(numbers, rows["token"].iloc[first_rows])
        else:
            layout |= _number_ticks(numbers, key.capitalize())
    layout["range"] = [coordinates.min() - 0.5, coordinates.max() + 0.5]
    return _Axis(key, coordinates, layout)


def _token_ticks(positions: Int[np.ndarray, " tick"], tokens: pd.Series) -> dict[str, object]:
    texts = [
        str(position) if pd.isna(token) else f"{plain(shortened(token))} {position}"
        for position, token in zip(positions, tokens, strict=True)
    ]
    step = math.ceil(len(texts) / _MOST_TOKEN_TICKS)
    return _ticks(texts, step) | {"tickangle": -90, "title": "Clean token and position"}


def _number_ticks(numbers: Int[np.ndarray, " tick"], title: str) -> dict[str, object]:
    if len(numbers) <= 14:
        step = 1
    elif len(numbers) <= 50:
        step = 2
    else:
        step = 10
    return _ticks(list(map(str, numbers)), step) | {"tickangle": 0, "title": title}


def _ticks(texts: Sequence[str], step: int) -> dict[str, object]:
    return {"tickvals": list(range(0, len(texts), step)), "ticktext": texts[::step]}


def _heatmap(rows: pd.DataFrame, value: str, x: _Axis, y: _Axis, colour_axis_name: str) -> go.Heatmap:
    x_values = np.arange(x.coordinates.min(), x.coordinates.max() + 1)
    y_values = np.arange(y.coordinates.min(), y.coordinates.max() + 1)
    cells = (y.coordinates - y_values[0], x.coordinates - x_values[0])
    z = np.full((len(y_values), len(x_values)), np.nan)
    z[cells] = rows[value].to_numpy(float)
    text = np.full(z.shape, "", dtype=object)
    text[cells] = [hover_text(row, value, [y.key, x.key]) for row in rows.to_dict("records")]
    return go.Heatmap(
        z=z,
        x=x_values.tolist(),
        y=y_values.tolist(),
        text=text.tolist(),
        coloraxis=colour_axis_name,
        hovertemplate="%{text}<extra></extra>",
    )


def hover_text(row: Mapping[str, Any], value: str, keys: Sequence[str]) -> str:
    """Returns a cell's place and the value that its colour shows, followed by whatever qualifies that value."""
    place = [plain(words_for(row[key])) if key in _METRIC_AXES else f"{key} {plain(row[key])}" for key in keys]
    if pd.notna(row.get("token")):
        place.append(f"'{plain(row['token'])}'")
    lines = [", ".join(place), "missing" if pd.isna(row[value]) else f"{row[value]:.3g}"]
    if value == "relative":  # the interval belongs to the mean, of which this is a share
        lines.append(f"mean {row['mean']:.3g}")
    if pd.notna(row.get("ci_low")):
        lines[-1] += f" [{row['ci_low']:.3g}, {row['ci_high']:.3g}]"
    if pd.notna(row.get("n")):
        lines.append(f"n = {row['n']:.0f}")
    if row.get("reason"):
        lines.append(row["reason"])
    if row.get("significant"):
        lines.append("significant")
    elif row.get("p_value", 1) < 0.05:
        lines.append("not significant after correcting for the number of cells")
    if not row.get("exact", True):
        lines.append("estimated")
    return "<br>".join(lines)

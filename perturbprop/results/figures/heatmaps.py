"""Per-head heatmaps, and the other grids that are drawn the same way."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from perturbprop.errors import InputError
from perturbprop.results.figures import style
from perturbprop.results.figures.style import plain, titled

_CORRECTED = "not significant after correcting for the number of cells"
MISSING = "#d9d9d9"
_COLOUR_BAR_WIDTH = 90  # pixels, with its ticks and title
# With many passages nearly every cell is significant, so only a panel's largest are ringed: at most so many, and
# only those of at least this share of its largest value.
_MOST_RINGED, _LARGE = 8, 1 / 3
_MARKS: dict[str, dict[str, Any]] = {
    "estimated": {"symbol": "line-ne", "size": 7, "line": {"width": 0.7, "color": "#777"}},
    "large and significant": {"size": 11, "color": "rgba(0,0,0,0)", "line": {"width": 2, "color": "#E6B800"}},
    "missing": {"symbol": "square", "size": 11, "color": MISSING},
}


def as_matrix(values: Any) -> Float[np.ndarray, "layer head"]:
    values = values.detach().cpu().float() if hasattr(values, "detach") else values
    try:
        matrix = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected a [layer, head] tensor of numbers, not {type(values).__name__}.") from error
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"Expected a [layer, head] tensor, not shape {list(matrix.shape)}: give a dict for several.")
    return matrix


def head_rows(matrix: Float[np.ndarray, "layer head"]) -> pd.DataFrame:
    layer, head = np.indices(matrix.shape).reshape(2, -1)
    return pd.DataFrame({"layer": layer, "head": head, "value": matrix.ravel()})


def plot_heads(values: Any, *, title: str | None = None, label: str = "value", signed: bool | None = None) -> go.Figure:
    """A heatmap of layers by heads. Rings mark large, significant cells, slashes estimated ones, and grey missing ones.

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
        figure = getattr(values, "attention", values).plot()
        return figure if title is None else figure.update_layout(title_text=plain(title))
    matrices = values if isinstance(values, Mapping) else {"": values}
    frames = {plain(name): head_rows(as_matrix(one)) for name, one in matrices.items()}
    negative = any((frame["value"] < 0).any() for frame in frames.values())
    return grids(frames, "value", plain(title or ""), plain(label), negative if signed is None else signed)


def of_summary(summary: pd.DataFrame, value: str, metric: str, signed: bool) -> go.Figure:
    keys = ["model", "perturbation", "rate", *(["metric"] if metric == "score" else [])]
    heading, frames = style.facets(summary, keys)
    topic = f"{style.title_of(metric).split(' (')[0]} of each head"
    return grids(frames, value, titled(topic, heading), style.title_of(metric), signed)


def signatures(summary: pd.DataFrame) -> go.Figure:
    heading, frames = style.facets(style.in_order(summary), ["model", "rate"])
    label, across = "Share of the largest effect", dict.fromkeys(frames, "perturbation")
    return grids(
        frames,
        "relative",
        titled("Each perturbation's signature", heading),
        label,
        bool((summary["relative"] < 0).any()),
        across,
        down="metric",
    )


def rank_agreement(table: pd.DataFrame) -> go.Figure:
    heading, frames = style.facets(table, ["model"])
    return grids(
        frames,
        "spearman",
        titled("Agreement between measures", heading),
        "Spearman over conditions",
        True,
        dict.fromkeys(frames, "other"),
        "metric",
    )


def grids(
    frames: Mapping[str, pd.DataFrame],
    value: str,
    heading: str,
    label: str | Mapping[str, str],
    signed: bool,
    across: Mapping[str, str] | None = None,
    down: str = "layer",
) -> go.Figure:
    """One heatmap per frame. `across` names each frame's horizontal axis, by default `head`.

    `label` is the title of the colour scale, or of each frame's. Frames with one title share a scale.
    """
    labels = dict.fromkeys(frames, label) if isinstance(label, str) else label
    titles = dict.fromkeys(labels.values())
    scales = {title: f"coloraxis{index + 1 if index else ''}" for index, title in enumerate(titles)}
    axes = {name: (across or {}).get(name, "head") for name in frames}
    tallest = max(rows[down].nunique() for rows in frames.values())
    widest = max(rows[axes[name]].nunique() for name, rows in frames.items())
    named = down != "layer"
    columns = 1 if widest > 40 else 2 if widest > 17 or len(frames) == 4 else 3
    height = max(150, tallest * float(np.clip(300 / tallest, 13, 26)))
    figure, places = style.panels(
        list(frames), heading, columns, height, **({"shared_yaxes": True, "horizontal_spacing": 0.03} if named else {})
    )
    marked: set[str] = set()
    for (name, rows), place in zip(frames.items(), places, strict=True):
        (y, y_axis), (x, x_axis) = _axis(rows, down), _axis(rows, axes[name])
        figure.add_trace(_heatmap(rows, value, [down, axes[name]], y, x, scales[labels[name]]), **place)
        places_of = {mark: (x[chosen], y[chosen]) for mark, chosen in _marked(rows, value).items() if chosen.any()}
        if np.isnan(figure.data[-1].z).any():
            places_of["missing"] = ([None], [None])  # only for the legend
        for mark, (xs, ys) in places_of.items():
            key = {"name": mark, "legendgroup": mark, "showlegend": mark not in marked}
            figure.add_scatter(x=xs, y=ys, mode="markers", marker=_MARKS[mark], hoverinfo="skip", **key, **place)
            marked.add(mark)
        figure.update_xaxes(x_axis, **place)
        figure.update_yaxes(y_axis | {"range": y_axis["range"][::-1]}, **place)
    for index, (title, scale) in enumerate(scales.items()):
        limit = largest_size(rows[value] for name, rows in frames.items() if labels[name] == title)
        figure.layout[scale] = colour_axis(title, limit, signed, height)
        figure.layout[scale].colorbar.xpad = 10 + _COLOUR_BAR_WIDTH * index
    if len(frames) == 1 and widest <= 40:
        figure.update_layout(width=max(560, widest * (40 if named else 26) + (380 if named else 230)))
    return figure.update_layout(
        plot_bgcolor=MISSING,  # what shows through where a value is missing
        legend={
            "orientation": "h",
            "x": 1,
            "xanchor": "right",
            "y": 1 - 52 / figure.layout.height,
            "yref": "container",
            "yanchor": "top",
        },
    )


def largest_size(columns: Iterable[pd.Series]) -> float:
    """Where a colour scale for these values ends."""
    values = np.concatenate([column.to_numpy(float) for column in columns])
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1


def colour_axis(label: str, limit: float, signed: bool, height: float) -> dict[str, Any]:
    bar = {
        "title": {"text": label, "side": "right"},
        "thickness": 14,
        "lenmode": "pixels",
        "len": min(320, max(220, height)),
    }
    return {
        "colorscale": style.SIGNED_SCALE if signed else style.POSITIVE_SCALE,
        "cmin": -limit if signed else 0,
        "cmax": limit,
        "colorbar": bar | {"y": 1, "yanchor": "top"},
    }


def _marked(rows: pd.DataFrame, value: str) -> dict[str, np.ndarray]:
    marks = {"estimated": ~rows["exact"].to_numpy(bool)} if "exact" in rows else {}
    if "significant" in rows:
        size = rows[value].abs()
        large = size.where(rows["significant"].eq(True) & (size >= _LARGE * size.max()))
        marks["large and significant"] = (large.rank(ascending=False, method="first") <= _MOST_RINGED).to_numpy()
    return marks


def _axis(rows: pd.DataFrame, key: str) -> tuple[np.ndarray, dict[str, Any]]:
    """Each row's coordinate, and the axis that shows them. What was not asked for takes no room."""
    labels, axis = rows[key], dict[str, Any](showgrid=False, zeroline=False)
    if not pd.api.types.is_numeric_dtype(labels):
        at, names = pd.factorize(labels)
        texts = [plain(style.words_for(name) if key in ("metric", "other") else name) for name in names]
        axis |= {"tickvals": list(range(len(names))), "ticktext": texts}
    elif key == "distance":
        at = labels.to_numpy(int)
    else:
        numbers, first, at = np.unique(labels.to_numpy(int), return_index=True, return_inverse=True)
        tokens = rows["token"].iloc[first] if key == "position" and "token" in rows else pd.Series([None] * len(first))
        texts = [
            f"{n}" if pd.isna(t) else f"{plain(style.shortened(t))} {n}" for n, t in zip(numbers, tokens, strict=True)
        ]
        worded = bool(tokens.notna().any())
        step = -(-len(texts) // 64) if worded else 1 if len(texts) <= 14 else 2 if len(texts) <= 50 else 10
        axis |= {"tickvals": list(range(0, len(texts), step)), "ticktext": texts[::step], "tickangle": -90 * worded}
        axis["title"] = "Clean token and position" if worded else key.capitalize()
    return at, axis | {"range": [at.min() - 0.5, at.max() + 0.5]}


def _heatmap(
    rows: pd.DataFrame, value: str, keys: Sequence[str], y: np.ndarray, x: np.ndarray, scale: str
) -> go.Heatmap:
    shape = (y.max() - y.min() + 1, x.max() - x.min() + 1)
    z, text = np.full(shape, np.nan), np.full(shape, "", dtype=object)
    z[y - y.min(), x - x.min()] = rows[value].to_numpy(float)
    text[y - y.min(), x - x.min()] = [hover_text(row, value, keys) for row in rows.to_dict("records")]
    return go.Heatmap(
        z=z,
        x=np.arange(x.min(), x.max() + 1).tolist(),
        y=np.arange(y.min(), y.max() + 1).tolist(),
        text=text.tolist(),
        coloraxis=scale,
        hovertemplate="%{text}<extra></extra>",
    )


def hover_text(row: Mapping[str, Any], value: str, keys: Sequence[str]) -> str:
    """A cell's place and the value that its colour shows, and then what qualifies that."""
    place = [
        plain(style.words_for(row[key])) if key in ("metric", "other") else f"{key} {plain(row[key])}" for key in keys
    ]
    place += [f"'{plain(row['token'])}'"] if pd.notna(row.get("token")) else []
    lines = [", ".join(place), "missing" if pd.isna(row[value]) else f"{row[value]:.3g}"]
    if value == "relative":
        lines.append(f"mean {row['mean']:.3g}")
    if not pd.isna(row.get("ci_low")):
        lines[-1] += f" [{row['ci_low']:.3g}, {row['ci_high']:.3g}]"
    notes = [
        f"n = {row['n']:.0f}" if pd.notna(row.get("n")) else "",
        row.get("reason"),
        "significant" if row.get("significant") else _CORRECTED if row.get("p_value", 1) < 0.05 else "",
        "" if row.get("exact", True) else "estimated",
    ]
    return "<br>".join([*lines, *filter(None, notes)])

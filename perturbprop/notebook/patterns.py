"""Draws one head's clean and perturbed attention, their difference, and below them the entropy of each token."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.inputs.pairs.pair import Side
from perturbprop.results.figures import style
from perturbprop.results.figures.labels import plain, shortened
from perturbprop.results.figures.layout import MARGIN, base_layout

type Properties = dict[str, Any]  # of a Plotly trace or layout: plain dicts are built much faster than its classes

_LINE_COLOURS = (style.CLEAN_COLOUR, "#0072B2")  # by side
# The scale is steep near zero, since most of the attention that matters is far below the largest.
_ATTENTION_SCALE = [[0, "#ffffff"], [0.05, "#d5e5f4"], [0.2, "#7fb3d9"], [0.5, "#2171b5"], [1, "#08306b"]]
_MOST_TICKS = 24


class _Panel(NamedTuple):
    title: str
    side: Side  # whose tokens label it
    domain: tuple[float, float]  # its left and right edges, as shares of the figure's width
    suffix: str  # of its axes' names in Plotly
    colour_axis: str


_PANELS = (
    _Panel("Clean", Side.CLEAN, (0, 0.25), "", "coloraxis"),
    _Panel("Perturbed", Side.PERTURBED, (0.36, 0.61), "2", "coloraxis"),
    _Panel("Perturbed − clean", Side.PERTURBED, (0.72, 0.97), "3", "coloraxis2"),
)


def head_figure(title: str, tokens: pd.DataFrame, patterns: Float[np.ndarray, "side query key"]) -> style.Figure:
    """Returns the figure, whose three panels zoom together. A token is numbered by its position on its own side.

    Args:
        title: The figure's heading.
        tokens: The rows of a `HeadInspection`.
        patterns: The attention between those tokens.
    """
    difference = patterns[Side.PERTURBED] - patterns[Side.CLEAN]
    traces = []
    layout: Properties = {"annotations": [_panel_title(panel) for panel in _PANELS]}
    for panel, values in zip(_PANELS, (*patterns, difference), strict=True):
        traces.append(_heatmap(panel, values, tokens))
        layout |= _panel_axes(panel, tokens)
    layout["yaxis"]["title"] = {"text": "Attending token", "standoff": 4}

    traces += _entropy_traces(tokens)
    layout["xaxis4"] = {"domain": [0, 0.97], "anchor": "y4", "title": "Clean position", "zeroline": False}
    layout["yaxis4"] = {"domain": [0, 0.22], "anchor": "x4", "title": "Entropy (0 to 1)", "range": [-0.08, 1.02]}
    layout["legend"] = {"x": 0.975, "y": 0.22, "yanchor": "top"}
    layout["margin"] = MARGIN | {"l": 110, "t": 65}
    return style.Figure(traces, layout | _colour_axes(patterns, difference) | base_layout(plain(title), 700))


def _tokens_with_positions(tokens: pd.DataFrame, side: Side) -> list[tuple[str, int]]:
    positions = tokens["position" if side is Side.CLEAN else "perturbed_position"]
    return list(zip(tokens[f"{side.label}_token"], positions, strict=True))


def _hover_names(tokens: pd.DataFrame, side: Side) -> np.ndarray:
    names = [f"'{plain(text)}' ({position})" for text, position in _tokens_with_positions(tokens, side)]
    return np.array(names, dtype=object)


def _panel_title(panel: _Panel) -> Properties:
    return {
        "text": panel.title,
        "showarrow": False,
        "x": sum(panel.domain) / 2,
        "y": 1,
        "xref": "paper",
        "yref": "paper",
        "xanchor": "center",
        "yanchor": "bottom",
    }


def _heatmap(panel: _Panel, values: Float[np.ndarray, "query key"], tokens: pd.DataFrame) -> Properties:
    names = _hover_names(tokens, panel.side)
    can_attend = np.tri(len(tokens), dtype=bool)
    return {
        "type": "heatmap",
        "z": values.astype(np.float32),
        "xaxis": f"x{panel.suffix}",
        "yaxis": f"y{panel.suffix}",
        "coloraxis": panel.colour_axis,
        "text": np.where(can_attend, names[:, None] + " attends to " + names, ""),
        "hovertemplate": "%{text}: %{z:.3f}<extra></extra>",
    }


def _panel_axes(panel: _Panel, tokens: pd.DataFrame) -> Properties:
    """Returns a panel's two axes, with the edited tokens' labels in colour."""
    labels = []
    for (text, position), is_edited in zip(_tokens_with_positions(tokens, panel.side), tokens["edited"], strict=True):
        label = f"{plain(shortened(text))} {position}"
        labels.append(f"<span style='color:{style.EDIT_COLOUR}'>{label}</span>" if is_edited else label)
    axis: Properties = {
        "labelalias": {str(index): label for index, label in enumerate(labels)},
        "tickfont": {"size": 9},
        "showline": True,
        "mirror": True,
        "showgrid": False,
        "zeroline": False,
        "automargin": False,
    }
    if len(labels) > _MOST_TICKS:
        # Automatic ticks thin out on long texts, and come back as the user zooms in.
        axis |= {"tickmode": "auto", "nticks": _MOST_TICKS}
    else:
        axis["dtick"] = 1

    across = axis | {"domain": panel.domain, "anchor": f"y{panel.suffix}", "tickangle": -90}
    down = axis | {"domain": [0.47, 1], "anchor": f"x{panel.suffix}", "autorange": "reversed"}
    if panel is not _PANELS[0]:
        across["matches"] = "x"
        down["matches"] = "y"
    return {f"xaxis{panel.suffix}": across, f"yaxis{panel.suffix}": down}


def _entropy_traces(tokens: pd.DataFrame) -> list[Properties]:
    """Returns a line for each side, and a mark under each edited token."""
    in_lower_panel = {"type": "scatter", "xaxis": "x4", "yaxis": "y4"}
    lines = [
        {
            **in_lower_panel,
            "name": side.label,
            "mode": "lines",
            "x": tokens["position"],
            "y": tokens[f"entropy_{side.label}"],
            "text": _hover_names(tokens, side),
            "line": {"color": _LINE_COLOURS[side], "width": 1.5},
            "hovertemplate": "%{text}: %{y:.3f}",
        }
        for side in Side
    ]
    edited_positions = tokens["position"][tokens["edited"]]
    marks = {
        **in_lower_panel,
        "name": "edit",
        "mode": "markers",
        "x": edited_positions,
        "y": np.full(len(edited_positions), -0.04),
        "marker": {"symbol": "triangle-up", "color": style.EDIT_COLOUR},
        "hoverinfo": "skip",
    }
    return [*lines, marks]


def _colour_axes(
    patterns: Float[np.ndarray, "side query key"], difference: Float[np.ndarray, "query key"]
) -> Properties:
    # Most heads rest on the first token, which would wash out the rest. So the scales end at the largest other weight.
    most_attention = float(patterns[..., 1:].max(initial=1e-6))
    most_change = float(np.abs(difference[..., 1:]).max(initial=1e-6))

    def colour_bar(title: str, top: float) -> Properties:
        place = {"x": 0.98, "y": top, "yanchor": "top"}
        return {"title": {"text": title, "side": "right"}, "thickness": 10, "len": 0.26, **place}

    return {
        "coloraxis": {
            "colorscale": _ATTENTION_SCALE,
            "cmin": 0,
            "cmax": most_attention,
            "colorbar": colour_bar("Attention", top=1),
        },
        "coloraxis2": {
            "colorscale": style.SIGNED_SCALE,
            "cmin": -most_change,
            "cmax": most_change,
            "colorbar": colour_bar("Difference", top=0.73),
        },
    }

"""A head's clean and perturbed attention, their difference, and entropy per token."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from perturbprop.results.figures import style
from perturbprop.results.figures.style import plain

_EDIT = style.COLOURS["char"]
# Steep near zero, since most of the attention that matters is far below 1.
_ATTENTION_SCALE = [[0, "#ffffff"], [0.05, "#d5e5f4"], [0.2, "#7fb3d9"], [0.5, "#2171b5"], [1, "#08306b"]]
_COLUMNS = ([0, 0.26], [0.355, 0.615], [0.71, 0.97])
_MOST_TICKS = 24


@cache
def _skeleton() -> dict[str, Any]:
    """Built once and copied, as laying out panels takes longer than switching heads may."""
    figure, _ = style.panels([""], "", height=560)
    for index, (name, domain) in enumerate(zip(("Clean", "Perturbed", "Perturbed − clean"), _COLUMNS, strict=True), 1):
        suffix = "" if index == 1 else str(index)
        common = {
            "type": "category",
            "showgrid": False,
            "tickfont": {"size": 9},
            "showline": True,
            "mirror": True,
            "automargin": False,
        }
        figure.layout[f"xaxis{suffix}"] = common | {
            "domain": domain,
            "anchor": f"y{suffix}",
            "tickangle": -90,
            "title": {"text": "Attended token", "standoff": 4},
        }
        figure.layout[f"yaxis{suffix}"] = common | {
            "domain": [0.47, 1],
            "anchor": f"x{suffix}",
            "autorange": "reversed",
        }
        figure.add_annotation(
            text=name,
            x=sum(domain) / 2,
            y=1,
            xref="paper",
            yref="paper",
            xanchor="center",
            yanchor="bottom",
            showarrow=False,
        )
        hover = "%{y} attends to %{x}: %{z:.3f}<extra></extra>"
        figure.add_heatmap(
            xaxis=f"x{suffix}",
            yaxis=f"y{suffix}",
            coloraxis="coloraxis2" if index == 3 else "coloraxis",
            hovertemplate=hover,
        )
    for name, colour in (("clean", "#555555"), ("perturbed", style.COLOURS["token"])):
        figure.add_scatter(
            xaxis="x4",
            yaxis="y4",
            name=name,
            mode="lines",
            line={"color": colour, "width": 1.5},
            hovertemplate="%{text}: %{y:.3f}",
        )
    figure.add_scatter(
        xaxis="x4",
        yaxis="y4",
        name="edit",
        mode="markers",
        marker={"symbol": "triangle-up", "color": _EDIT},
        hoverinfo="skip",
    )
    bar = {"thickness": 10, "x": 0.98, "len": 0.26, "yanchor": "top"}
    figure.update_layout(
        xaxis4={"domain": [0, 0.97], "anchor": "y4", "title": "Aligned token (index)", "zeroline": False},
        yaxis4={"domain": [0, 0.22], "anchor": "x4", "title": "Entropy (0 to 1)", "range": [-0.08, 1.02]},
        yaxis_title={"text": "Attending token", "standoff": 4},
        coloraxis={
            "colorscale": _ATTENTION_SCALE,
            "cmin": 0,
            "cmax": 1,
            "colorbar": bar | {"y": 1, "title": {"text": "Attention", "side": "right"}},
        },
        coloraxis2={
            "colorscale": style.SIGNED_SCALE,
            "cmid": 0,
            "colorbar": bar | {"y": 0.73, "title": {"text": "Difference", "side": "right"}},
        },
        legend={"x": 0.975, "y": 0.22, "yanchor": "top"},
        margin={"l": 110, "t": 65},
        width=1060,  # any narrower, and the labels of one panel run into the next
    )
    return figure.to_dict()


def empty_figure() -> go.Figure:
    return go.Figure(_skeleton())


def fill(
    figure: go.Figure, title: str, tokens: pd.DataFrame, patterns: Float[np.ndarray, "side query key"], relabel: bool
) -> go.Figure:
    figure.layout.title.text = plain(title)
    for trace, values in zip(figure.data, (*patterns, patterns[1] - patterns[0]), strict=False):
        trace.z = values.astype(float).round(4)  # a widget sends these as text, and short numbers draw sooner
    figure.data[3].y, figure.data[4].y = tokens["entropy_clean"].to_numpy(), tokens["entropy_perturbed"].to_numpy()
    if relabel:
        _label(figure, tokens)
    return figure


def _label(figure: go.Figure, tokens: pd.DataFrame) -> None:
    """A label ends with the token's index, so that repeated tokens keep their own rows and columns."""
    edited = tokens["edited"].to_numpy()
    clean, perturbed = (
        np.array(
            [
                f"<span style='color:{_EDIT}'><b>{plain(text)}</b> {index}</span>" if edit else f"{plain(text)} {index}"
                for index, (text, edit) in enumerate(zip(tokens[column].map(style.shortened), edited, strict=True))
            ],
            dtype=object,
        )
        for column in ("clean_token", "perturbed_token")
    )
    for trace, labels in zip(figure.data, (clean, perturbed, perturbed), strict=False):
        trace.x = trace.y = labels
        for axis in (trace.xaxis, trace.yaxis):
            # Automatic ticks thin out on long texts, and come back as the user zooms in.
            figure.layout[f"{axis[0]}axis{axis[1:]}"].update(
                tickmode="auto" if len(labels) > _MOST_TICKS else "linear", nticks=_MOST_TICKS
            )
    figure.data[3].text, figure.data[4].text = clean, perturbed
    figure.data[5].x, figure.data[5].y = np.flatnonzero(edited), np.full(edited.sum(), -0.04)

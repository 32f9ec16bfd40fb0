"""Figures with tokens on an axis. Axes hold positions, so that repeated tokens keep their own places."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.errors import InputError
from perturbprop.results.figures import heatmaps, style
from perturbprop.results.figures.style import plain

FARTHEST = 16  # distances from an edit are pooled from here on
_DISTANCE = "Tokens since the nearest edit"
_FLOOR = FARTHEST + 3  # where the axis of distances shows an unrelated text
_DISTANCE_TICKS = {
    "tickvals": [*range(0, FARTHEST + 1, 4), _FLOOR],
    "ticktext": [*map(str, range(0, FARTHEST, 4)), f"{FARTHEST}+", "floor"],
}


def token_axis(labels: Sequence[str], most: int) -> dict[str, Any]:
    """Ticks for at most `most` tokens, evenly spaced; hovering shows the others."""
    shown = list(range(0, len(labels), -(-len(labels) // most)))
    texts = [plain(style.shortened(labels[i])) for i in shown]
    return {"tickvals": shown, "ticktext": texts, "tickfont": {"size": 10}, "showgrid": False, "zeroline": False}


def by_distance(summary: pd.DataFrame, floor: pd.DataFrame | None) -> go.Figure:
    """`floor` has each layer's change for an unrelated text, which is drawn as a column of its own."""
    if floor is not None:
        summary = pd.concat([summary, floor.assign(distance=_FLOOR, reason="floor: an unrelated text")])
        summary = summary.fillna({"reason": ""})
    heading, frames = style.facets(summary, ["model", "perturbation", "rate"])
    figure = heatmaps.grids(
        frames,
        "mean",
        style.titled("Spread of an edit", heading),
        style.title_of("change"),
        False,
        dict.fromkeys(frames, "distance"),
    )
    return figure.update_xaxes(title_text=_DISTANCE, **_DISTANCE_TICKS)


def propagation_map(frame: pd.DataFrame, summary: pd.DataFrame) -> go.Figure:
    if frame.duplicated(["layer", "position"]).any():
        raise InputError("A propagation map shows one pair: choose it with .select(perturbation=..., rate=...).")
    tokens = frame[frame["layer"] == 0]
    change = frame.pivot(index="layer", columns="position", values="change").to_numpy()
    heading = style.facets(frame, ["model", "perturbation", "rate"])[0]
    height = max(200, 13 * len(change))
    figure, (left, right) = style.panels(
        ["By token (▼ marks an edit)", "Mean by distance"],
        style.titled("Where the change enters and how far it spreads", heading),
        height=height + 60,
        column_widths=[0.82, 0.18],
        shared_yaxes=True,
        horizontal_spacing=0.02,
    )
    names = [
        f"position {row.position}: '{plain(row.clean_token)}' → '{plain(row.perturbed_token)}'"
        for row in tokens.itertuples()
    ]
    hover = "%{text}<br>layer %{y}: %{z:.3g}<extra></extra>"
    figure.add_heatmap(z=change, text=[names] * len(change), coloraxis="coloraxis", hovertemplate=hover, **left)
    edits = np.flatnonzero(tokens["distance"] == 0)
    marker = {"symbol": "triangle-down", "size": 7, "color": style.COLOURS["char"]}
    figure.add_scatter(x=edits, y=np.full(len(edits), -0.9), mode="markers", marker=marker, hoverinfo="skip", **left)
    means = summary.pivot(index="layer", columns="distance", values="mean").reindex(columns=range(_FLOOR + 1))
    if "cosine_floor" in frame:
        means[_FLOOR] = 1 - frame[frame["position"] > 0].groupby("layer")["cosine_floor"].mean()
    names = ["an unrelated text" if distance == _FLOOR else f"{distance} tokens on" for distance in means]
    hover = "%{text}, layer %{y}: %{z:.3g}<extra></extra>"
    figure.add_heatmap(
        z=means.to_numpy(), text=[names] * len(means), coloraxis="coloraxis", hovertemplate=hover, **right
    )
    axis = token_axis(list(tokens["perturbed_token"]), 65)
    figure.update_xaxes(axis, title_text="Perturbed token", tickangle=-90, range=[-0.5, len(tokens) - 0.5], **left)
    figure.update_xaxes(title_text="Tokens since edit", showgrid=False, zeroline=False, **_DISTANCE_TICKS, **right)
    figure.update_yaxes(
        range=[len(change) - 0.5, -1.4],
        tickvals=list(range(0, len(change), 1 + len(change) // 15)),
        showgrid=False,
        zeroline=False,
    )
    figure.update_yaxes(title_text="Layer", **left)
    scale = heatmaps.colour_axis(
        style.title_of("change"), float(np.nanmax([*change.flat, *means[_FLOOR]])) or 1, False, height
    )
    return figure.update_layout(coloraxis=scale, showlegend=False)

"""Draws how a change spreads over tokens. The axes hold positions, so that repeated tokens keep their own places."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.errors import InputError
from perturbprop.results.figures import heatmaps
from perturbprop.results.figures.labels import plain, title_of, titled, token_axis
from perturbprop.results.figures.layout import Place, facets, panels
from perturbprop.results.figures.style import EDIT_COLOUR

FARTHEST = 16  # distances from an edit are pooled from here on
_FLOOR_PLACE = FARTHEST + 3  # where the axis of distances shows an unrelated text
_DISTANCE_TICKS = {
    "tickvals": [*range(0, FARTHEST + 1, 4), _FLOOR_PLACE],
    "ticktext": [*map(str, range(0, FARTHEST, 4)), f"{FARTHEST}+", "floor"],
}
_MOST_TOKEN_TICKS = 65
_EDIT_MARKER = {"symbol": "triangle-down", "size": 7, "color": EDIT_COLOUR}


def by_distance(summary: pd.DataFrame, floor: pd.DataFrame | None) -> go.Figure:
    """Draws layers by distances. `floor` has each layer's change for an unrelated text, which gets its own column."""
    if floor is not None:
        floor = floor.assign(distance=_FLOOR_PLACE, reason="floor: an unrelated text")
        summary = pd.concat([summary.assign(reason=""), floor])
    subtitle, frames = facets(summary, ["model", "perturbation", "rate"])
    figure = heatmaps.grids(
        frames,
        value="mean",
        heading=titled("Spread of an edit", subtitle),
        label=title_of("change"),
        signed=False,
        across=dict.fromkeys(frames, "distance"),
    )
    return figure.update_xaxes(title_text="Tokens since the nearest edit", **_DISTANCE_TICKS)


def propagation_map(frame: pd.DataFrame, summary: pd.DataFrame) -> go.Figure:
    """Draws one pair's change by layer and token, and beside it the mean by distance, on one colour scale."""
    if frame.duplicated(["layer", "position"]).any():
        raise InputError("A propagation map shows one pair: choose it with .select(perturbation=..., rate=...).")
    n_layers = frame["layer"].nunique()
    height = max(200, 13 * n_layers)
    subtitle, _ = facets(frame, ["model", "perturbation", "rate"])
    figure, (left, right) = panels(
        ["By token (▼ marks an edit)", "Mean by distance"],
        titled("Where the change enters and how far it spreads", subtitle),
        height=height + 60,
        column_widths=[0.82, 0.18],
        shared_yaxes=True,
        horizontal_spacing=0.02,
    )
    _draw_by_token(figure, left, frame)
    means = _means_by_distance(frame, summary)
    _draw_means(figure, right, means)

    # The first layer is at the top, with room above it for the markers.
    layer_ticks = list(range(0, n_layers, 1 + n_layers // 15))
    figure.update_yaxes(range=[n_layers - 0.5, -1.4], tickvals=layer_ticks, showgrid=False, zeroline=False)
    figure.update_yaxes(title_text="Layer", **left)
    limit = heatmaps.largest_size([frame["change"], means[_FLOOR_PLACE]])
    return figure.update_layout(
        coloraxis=heatmaps.colour_axis(title_of("change"), limit, signed=False, height=height), showlegend=False
    )


def _draw_by_token(figure: go.Figure, place: Place, frame: pd.DataFrame) -> None:
    tokens = frame[frame["layer"] == 0]
    change = frame.pivot(index="layer", columns="position", values="change").to_numpy()
    names = [
        f"position {row.position}: '{plain(row.clean_token)}' → '{plain(row.perturbed_token)}'"
        for row in tokens.itertuples()
    ]
    hover = "%{text}<br>layer %{y}: %{z:.3g}<extra></extra>"
    figure.add_heatmap(z=change, text=[names] * len(change), coloraxis="coloraxis", hovertemplate=hover, **place)
    edits = np.flatnonzero(tokens["distance"] == 0)
    above_first_layer = np.full(len(edits), -0.9)
    figure.add_scatter(x=edits, y=above_first_layer, mode="markers", marker=_EDIT_MARKER, hoverinfo="skip", **place)
    axis = token_axis(list(tokens["perturbed_token"]), _MOST_TOKEN_TICKS)
    figure.update_xaxes(axis, title_text="Perturbed token", tickangle=-90, range=[-0.5, len(tokens) - 0.5], **place)


def _means_by_distance(frame: pd.DataFrame, summary: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each layer, and a column for each place on the axis of distances."""
    means = summary.pivot(index="layer", columns="distance", values="mean").reindex(columns=range(_FLOOR_PLACE + 1))
    if "cosine_floor" in frame:
        # Position 0 is left out, since the unrelated text has the same BOS there.
        means[_FLOOR_PLACE] = 1 - frame[frame["position"] > 0].groupby("layer")["cosine_floor"].mean()
    return means


def _draw_means(figure: go.Figure, place: Place, means: pd.DataFrame) -> None:
    names = ["an unrelated text" if distance == _FLOOR_PLACE else f"{distance} tokens on" for distance in means]
    hover = "%{text}, layer %{y}: %{z:.3g}<extra></extra>"
    figure.add_heatmap(
        z=means.to_numpy(), text=[names] * len(means), coloraxis="coloraxis", hovertemplate=hover, **place
    )
    figure.update_xaxes(title_text="Tokens since edit", showgrid=False, zeroline=False, **_DISTANCE_TICKS, **place)

"""Draws a patching sweep, in a form that follows what the sweep went over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.analyses.patching import effect_figures
from perturbprop.graph.sites import SITES
from perturbprop.results.figures import heatmaps
from perturbprop.results.figures.curves import points_to_label
from perturbprop.results.figures.labels import plain, title_of, titled
from perturbprop.results.figures.layout import Place, facets, name_axes, panels, with_notes
from perturbprop.results.figures.style import colours_for
from perturbprop.results.frames import largest_first

SWEEP_KEYS = ["model", "perturbation", "rate", "metric"]  # each sweep has its own panel
_MOST_NEURONS = 30  # a layer has too many to draw each, so only the strongest are drawn


def of_sweep(summary: pd.DataFrame, value: str, info: Mapping[str, Any]) -> go.Figure:
    """Draws layers by heads, by positions or by component. Neurons, and a set that was patched together, get bars."""
    rows = effect_figures.to_draw(summary, value, _value_title(summary, value))
    topic = _topic("effect" if rows["undivided"].all() else value, info)
    if rows["layer"].isna().any() or "neuron" in rows:
        return _bars(rows, topic)
    return _heatmaps(rows, topic)


def _value_title(summary: pd.DataFrame, value: str) -> str:
    if value != "change":
        return title_of(value)
    metrics = summary["metric"].unique()
    return f"Change in {title_of(metrics[0])}" if len(metrics) == 1 else "Change (each metric's units)"


def _topic(value: str, info: Mapping[str, Any]) -> str:
    if info.get("ablation"):
        return f"{info['ablation'].replace('_', ' ').capitalize()} ablation"
    if info.get("receivers"):
        return f"Paths into {plain(', '.join(info['receivers']))}"
    side = "clean" if info["direction"] == "perturbed_to_clean" else "perturbed"
    return f"{value.capitalize()} from patching into the {side} run"


def _heatmaps(rows: pd.DataFrame, topic: str) -> go.Figure:
    is_head = rows["head"].notna()
    site_titles = rows["component"].map(lambda name: SITES[name].title)
    place_key = "mark" if "mark" in rows else "position"
    is_by_place = rows[place_key].notna().any()
    if is_by_place:  # the places take the horizontal axis, so each head number needs a panel of its own
        numbered = rows["component"] + " " + rows["head"].astype("Int64").astype(str)
        panel_names = site_titles.where(~is_head, numbered)
    else:
        panel_names = site_titles.where(is_head, "whole layers")
    subtitle, frames = facets(rows.assign(panel=panel_names), [*SWEEP_KEYS, "panel"])
    frames = effect_figures.starred(frames)

    def horizontal_key(frame: pd.DataFrame) -> str:
        if is_by_place:
            return place_key
        return "head" if frame["head"].notna().all() else "component"

    figure = heatmaps.grids(
        frames,
        value="drawn",
        heading=titled(topic, subtitle),
        label={title: frame["scale"].iloc[0] for title, frame in frames.items()},
        signed=True,
        across={title: horizontal_key(frame) for title, frame in frames.items()},
    )
    return with_notes(figure, effect_figures.notes(frames))


def _bars(summary: pd.DataFrame, topic: str) -> go.Figure:
    subtitle, frames = facets(summary, SWEEP_KEYS)
    frames = effect_figures.starred(frames)
    colours = colours_for(summary["perturbation"])
    figure, places = panels(list(frames), titled(topic, subtitle), columns=2, height=280)
    for rows, place in zip(frames.values(), places, strict=True):
        if "neuron" in rows and len(rows) > _MOST_NEURONS:
            rows = largest_first(rows, "drawn").head(_MOST_NEURONS)
        heights = rows["drawn"].to_numpy(float)
        figure.add_bar(
            x=[plain(cell_name(row)) for row in rows.to_dict("records")],
            y=heights,
            error_y={"array": rows["ci_high"] - heights, "arrayminus": heights - rows["ci_low"], "thickness": 1.2},
            marker_color=colours[rows["perturbation"].iloc[0]],
            hovertemplate="%{x}: %{y:.3g}<extra></extra>",
            **place,
        )
        figure.update_yaxes(title_text=rows["scale"].iloc[0], **place)
    figure.update_xaxes(type="category")
    figure.update_layout(showlegend=False, bargap=0.4)
    return with_notes(figure, effect_figures.notes(frames))


def cell_name(row: Mapping[str, Any]) -> str:
    """Returns a cell's name, such as `head 9.6`, `layer 3's mlp at position 5` or `the head set`."""
    numbers = [int(row[key]) for key in ("head", "neuron") if pd.notna(row.get(key))]
    if pd.isna(row["layer"]):
        name = f"the {row['component']} set"
    elif numbers:
        name = f"{row['component']} {int(row['layer'])}.{numbers[0]}"
    else:
        name = f"layer {int(row['layer'])}'s {row['component']}"
    if pd.notna(row.get("mark")):
        return f"{name} at {row['mark']}"
    if pd.notna(row["position"]):
        return f"{name} at position {int(row['position'])}"
    return name


def direct_against_total(both: pd.DataFrame) -> go.Figure:
    """Draws each cell's `recovery` against its `recovery_total`. What later layers add is the way to the diagonal."""
    subtitle, frames = facets(effect_figures.to_draw(both, "recovery", title=""), SWEEP_KEYS)
    frames = effect_figures.starred(frames)
    figure, places = panels(list(frames), titled("Direct and total effect", subtitle), columns=2, height=420)
    for rows, place in zip(frames.values(), places, strict=True):
        if rows["undivided"].any():
            _draw_points(figure, place, rows, "effect")
            unit = rows["scale"].iloc[0].removeprefix("Effect ").replace("<br>", ", ")
        else:
            _draw_points(figure, place, rows, "recovery")
            unit = "(fraction of gap)"
        hint = "<br><sup>Where the total effect is nearer zero, later layers repair the direct one</sup>"
        name_axes(figure, place, f"Direct effect on the logits {unit}{hint}", f"Total effect {unit}")
    by_layer = {"colorscale": "Viridis", "colorbar": {"title": {"text": "Layer", "side": "right"}, "thickness": 14}}
    figure.update_layout(coloraxis=by_layer, showlegend=False, width=680 if len(frames) == 1 else None)
    return with_notes(figure, effect_figures.notes(frames))


def _draw_points(figure: go.Figure, place: Place, rows: pd.DataFrame, value: str) -> None:
    points = rows[[value, f"{value}_total"]].to_numpy(float)
    names = [plain(cell_name(row).removeprefix("head ")) for row in rows.to_dict("records")]
    diagonal = [np.nanmin(points, initial=0), np.nanmax(points, initial=0)]
    dotted = {"color": "#999", "dash": "dot", "width": 1}
    figure.add_scatter(x=diagonal, y=diagonal, mode="lines", line=dotted, hoverinfo="skip", **place)
    figure.add_scatter(
        x=points[:, 0],
        y=points[:, 1],
        mode="markers+text",
        text=np.where(points_to_label(points, most=10), names, "").tolist(),
        textposition="top center",
        cliponaxis=False,
        hovertext=names,
        hovertemplate="%{hovertext}: direct %{x:.3g}, total %{y:.3g}<extra></extra>",
        marker={"color": rows["layer"], "coloraxis": "coloraxis", "size": 8},
        **place,
    )

"""The figure of a patching sweep, whose form follows what the sweep went over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.graph.sites import SITES
from perturbprop.results.figures import curves, effects, heatmaps, style
from perturbprop.results.figures.style import plain, titled

_KEYS = ["model", "perturbation", "rate", "metric"]
_NEURONS = 30  # a layer has too many to draw each, so the strongest are


def of_sweep(summary: pd.DataFrame, value: str, info: Mapping[str, Any]) -> go.Figure:
    """Layers by heads, by positions or by component. A set that was patched together, and neurons, get bars."""
    title = style.title_of(value)
    if value == "change":
        metrics = summary["metric"].unique()
        title = f"Change in {style.title_of(metrics[0])}" if len(metrics) == 1 else "Change (each metric's units)"
    summary = effects.to_draw(summary, value, title, info["direction"])
    topic = _topic("effect" if summary["undivided"].all() else value, info)
    if summary["layer"].isna().any() or "neuron" in summary:
        return _bars(summary, topic)
    heads = summary["head"].notna()
    place = "mark" if "mark" in summary else "position"
    if summary[place].notna().any():
        numbered = summary["component"] + " " + summary["head"].astype("Int64").astype(str)
        names = summary["component"].map(lambda name: SITES[name].title).where(~heads, numbered)
        heading, frames = style.facets(summary.assign(component=names), [*_KEYS, "component"])
        frames = effects.starred(frames)
        across = dict.fromkeys(frames, place)
    else:
        kinds = np.where(heads, summary["component"].map(lambda name: SITES[name].title), "whole layers")
        heading, frames = style.facets(summary.assign(kind=kinds), [*_KEYS, "kind"])
        frames = effects.starred(frames)
        across = {name: "head" if rows["head"].notna().all() else "component" for name, rows in frames.items()}
    scales = {name: rows["scale"].iloc[0] for name, rows in frames.items()}
    figure = heatmaps.grids(frames, "drawn", titled(topic, heading), scales, signed=True, across=across)
    return style.with_notes(figure, effects.notes(frames))


def _topic(value: str, info: Mapping[str, Any]) -> str:
    if info.get("ablation"):
        return f"{info['ablation'].replace('_', ' ').capitalize()} ablation"
    if info.get("receivers"):
        return f"Paths into {plain(', '.join(info['receivers']))}"
    into = "clean" if info.get("direction") == "perturbed_to_clean" else "perturbed"
    return f"{value.capitalize()} from patching into the {into} run"


def _bars(summary: pd.DataFrame, topic: str) -> go.Figure:
    heading, frames = style.facets(summary, _KEYS)
    frames = effects.starred(frames)
    figure, places = style.panels(list(frames), titled(topic, heading), columns=2, height=280)
    for rows, place in zip(frames.values(), places, strict=True):
        if len(rows) > _NEURONS and "neuron" in rows:
            rows = rows.sort_values("drawn", key=abs, ascending=False).head(_NEURONS)
        y = rows["drawn"].to_numpy(float)
        figure.add_bar(
            x=[plain(cell_name(row)) for row in rows.to_dict("records")],
            y=y,
            error_y={"array": rows["ci_high"] - y, "arrayminus": y - rows["ci_low"], "thickness": 1.2},
            marker_color=style.colour_of(rows["perturbation"].iloc[0]),
            hovertemplate="%{x}: %{y:.3g}<extra></extra>",
            **place,
        )
        figure.update_yaxes(title_text=rows["scale"].iloc[0], **place)
    figure.update_xaxes(type="category").update_layout(showlegend=False, bargap=0.4)
    return style.with_notes(figure, effects.notes(frames))


def cell_name(row: Mapping[str, Any]) -> str:
    """Such as `head 9.6`, `layer 3's mlp at position 5` or `the head set`."""
    unit = [int(row[key]) for key in ("head", "neuron") if pd.notna(row.get(key))]
    if pd.isna(row["layer"]):
        name = f"the {row['component']} set"
    else:
        name = (
            f"{row['component']} {int(row['layer'])}.{unit[0]}"
            if unit
            else f"layer {int(row['layer'])}'s {row['component']}"
        )
    if pd.notna(row.get("mark")):
        return f"{name} at {row['mark']}"
    return name if pd.isna(row["position"]) else f"{name} at position {int(row['position'])}"


def direct_against_total(both: pd.DataFrame, direction: str) -> go.Figure:
    """Each cell's `recovery` against its `recovery_total`. The distance from the diagonal is what later layers add."""
    heading, frames = style.facets(effects.to_draw(both, "recovery", "", direction), _KEYS)
    frames = effects.starred(frames)
    figure, places = style.panels(list(frames), titled("Direct and total effect", heading), columns=2, height=420)
    for rows, place in zip(frames.values(), places, strict=True):
        value, unit = "recovery", "(fraction of gap)"
        if rows["undivided"].any():
            value, unit = "effect", rows["scale"].iloc[0].removeprefix("Effect ").replace("<br>", ", ")
        points = rows[[value, f"{value}_total"]].to_numpy(float)
        names = np.array([cell_name(row).removeprefix("head ") for row in rows.to_dict("records")])
        ends = [np.nanmin(points, initial=0), np.nanmax(points, initial=0)]
        line = {"color": "#999", "dash": "dot", "width": 1}
        figure.add_scatter(x=ends, y=ends, mode="lines", line=line, hoverinfo="skip", **place)
        figure.add_scatter(
            x=points[:, 0],
            y=points[:, 1],
            mode="markers+text",
            text=np.where(curves.standing_out(points, 10), names, "").tolist(),
            textposition="top center",
            cliponaxis=False,
            hovertext=names.tolist(),
            hovertemplate="%{hovertext}: direct %{x:.3g}, total %{y:.3g}<extra></extra>",
            marker={"color": rows["layer"], "coloraxis": "coloraxis", "size": 8},
            **place,
        )
        x = f"Direct effect on the logits {unit}"
        x += "<br><sup>Where the total effect is nearer zero, later layers repair the direct one</sup>"
        curves.name_axes(figure, place, x, f"Total effect {unit}")
    colours = {"colorscale": "Viridis", "colorbar": {"title": {"text": "Layer", "side": "right"}, "thickness": 14}}
    figure.update_layout(coloraxis=colours, showlegend=False, width=680 if len(frames) == 1 else None)
    return style.with_notes(figure, effects.notes(frames))

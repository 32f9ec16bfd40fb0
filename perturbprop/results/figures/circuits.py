"""A circuit as a graph, and its faithfulness curve."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.results.figures import curves, effects, style
from perturbprop.results.figures.style import plain, titled

_KEYS = ["model", "perturbation", "rate", "metric"]
_SIGNS = {True: ("#B2182B", "carries the difference"), False: ("#2166AC", "works against it")}
# How an edge into a head's query, key or value is dashed, and how many pixels from the head's middle it arrives.
_PORTS = {
    "q": ("solid", -15, "into a query, an MLP or the logits"),
    "k": ("dash", 0, "into a key"),
    "v": ("dot", 15, "into a value"),
}
_ROW, _WIDTH, _BOX = 56, 980, (50, 20)  # pixels
_NAME = re.compile(r"(?P<kind>[am])(?P<layer>\d+)(?:\.(?P<role>h|kv)(?P<head>\d+))?(?:<(?P<port>.)>)?")


def _level(node: str) -> float:
    found = _NAME.fullmatch(node)
    return 2 * int(found["layer"]) + (found["kind"] == "m") if found else -1 if node == "input" else np.inf


def _layout(edges: list[tuple[str, str]]) -> dict[str, tuple[float, float]]:
    """Each node's place in pixels: a row for each layer's heads and MLP, and in it near the nodes that it joins."""
    rows, neighbours = defaultdict(list), defaultdict(list)
    for node in sorted({node for edge in edges for node in edge}, key=lambda node: (_level(node), node)):
        rows[_level(node)].append(node)
    for first, second in edges:
        neighbours[first].append(second)
        neighbours[second].append(first)
    x = dict.fromkeys(neighbours, _WIDTH / 2)
    for _ in range(8):
        for index, (level, row) in enumerate(rows.items()):
            row.sort(key=lambda node: np.mean([x[other] for other in neighbours[node]]))
            # Rows are shifted in turn, or the edges of nodes that are alone in theirs would all lie on one line.
            shift = 0 if level in (-1, np.inf) else 0.62 * ((0.618 * index) % 1 - 0.5)
            x |= {node: _WIDTH * (place + 0.5 + shift) / len(row) for place, node in enumerate(row)}
    return {node: (x[node], _ROW * index) for index, row in enumerate(rows.values()) for node in row}


def _path(start: np.ndarray, end: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """A curve that leaves and arrives upright, bowed as little as keeps it clear of the most other nodes."""
    t, rise = np.linspace(0, 1, 41)[:, None], np.array([0, min(70, (end[1] - start[1]) / 2)])
    straight = (
        (1 - t) ** 3 * start + 3 * (1 - t) ** 2 * t * (start + rise) + 3 * (1 - t) * t**2 * (end - rise) + t**3 * end
    )
    options = [straight + np.sin(np.pi * t) * [bow, 0] for bow in (0, 30, -30, 60, -60, 100, -100)]

    def crossings(points: np.ndarray) -> int:
        return int((np.abs(points[1:-1, None] - boxes) < np.array(_BOX) / 2 + [6, -1]).all(-1).any(0).sum())

    return min(options, key=crossings)


def _described(row: Any, value: str) -> str:
    def around(low: float, high: float) -> str:
        return "" if np.isnan(low) else f" [{low:.3g}, {high:.3g}]"

    lines = [
        plain(f"{row.sender} → {row.receiver}"),
        f"{value} {getattr(row, value):.3g}{around(row.ci_low, row.ci_high)}",
    ]
    if not np.isnan(row.exact_recovery):
        lines.append(f"patched exactly: {row.exact_recovery:.3g}{around(row.exact_low, row.exact_high)}")
    elif not np.isnan(getattr(row, "exact_score", np.nan)):  # a stored circuit may be older than that column
        lines.append(f"patched exactly: {row.exact_score:.3g}")
    return "<br>".join([*lines, f"{row.n} pairs"])


def _about(node: str, scores: pd.DataFrame | None) -> str:
    found = _NAME.fullmatch(node)
    if not found or not found["head"]:
        return f"the MLP of layer {found['layer']}" if found else node
    lines = [f"{'key/value ' * (found['role'] == 'kv')}head {found['head']} of layer {found['layer']}"]
    if scores is not None and found["role"] == "h":
        own = scores[(scores["layer"] == int(found["layer"])) & (scores["head"] == int(found["head"]))].dropna(
            subset="mean"
        )
        lines += [f"{row.metric.replace('_', '-')} {row.mean:.2f} (rank {row.rank})" for row in own.itertuples()]
    return "<br>".join(lines)


def graph(rows: pd.DataFrame, scores: pd.DataFrame | None, grouped: bool) -> go.Figure:
    """Under `grouped`-query attention, a key/value head is drawn as a node of its own."""
    value = "recovery" if rows["recovery"].notna().all() else "score"
    ports = [found["port"] if (found := _NAME.fullmatch(name)) else None for name in rows["receiver"]]
    ends = [name.split("<")[0] for name in rows["receiver"]]
    if grouped:
        ends = [end.replace(".h", ".kv") if port in ("k", "v") else end for end, port in zip(ends, ports, strict=True)]
    places = _layout(list(zip(rows["sender"], ends, strict=True)))
    height, boxes = max(y for _, y in places.values()) + _ROW, np.array(list(places.values()))
    heading = titled(f"The {len(rows)} strongest edges", style.facets(rows, _KEYS)[0])
    figure, largest = style.panels([""], heading, height=height)[0], rows[value].abs().max() or 1
    lines = []
    for row, end, port in reversed(list(zip(rows.itertuples(), ends, ports, strict=True))):
        (dash, offset, _), strength = _PORTS[port or "q"], abs(getattr(row, value)) / largest
        start = np.add(places[row.sender], [0, _BOX[1] / 2])
        points = _path(start, np.add(places[end], [offset * bool(port), -_BOX[1] / 2]), boxes)
        colour = style.faded(_SIGNS[getattr(row, value) > 0][0], 0.45 + 0.45 * np.sqrt(strength))
        pattern = {"solid": "solid", "dash": "9px,4px", "dot": "2px,3px"}[dash]
        line = {"color": colour, "width": 0.8 + 7 * strength, "dash": pattern}
        hover = f"{_described(row, value)}<extra></extra>"
        lines.append(
            go.Scatter(x=points[:, 0], y=points[:, 1], mode="lines", line=line, hovertemplate=hover, showlegend=False)
        )
    key = [(name, colour, "solid") for colour, name in _SIGNS.values()] + [
        (name, "#555", dash) for dash, _, name in _PORTS.values()
    ]
    lines += [
        go.Scatter(x=[None], y=[None], mode="lines", name=name, line={"color": c, "dash": d}) for name, c, d in key
    ]
    figure.add_traces(lines)
    fills = {node: "#FFF3D6" if node.startswith("m") else "#E8E8E8" if node.isalpha() else "white" for node in places}
    labels = [
        {"x": x, "y": y, "text": node, "hovertext": _about(node, scores), "bgcolor": fills[node], "showarrow": False}
        | {"bordercolor": "#444", "width": _BOX[0] - 4, "height": _BOX[1] - 4, "font": {"size": 11}}
        for node, (x, y) in places.items()
    ]
    figure.update_layout(
        annotations=labels,
        xaxis={"visible": False, "range": [0, _WIDTH]},
        yaxis={"visible": False, "range": [-_ROW / 2, height - _ROW / 2]},
        width=_WIDTH + 40,
        margin={"l": 20, "r": 20},
        hovermode="closest",
        legend={"orientation": "h", "y": 0, "yanchor": "top", "title": {"text": f"Widest: {value} {largest:.2g}"}},
    )
    note = f"Scores are in the metric's units, as there is no recovery: {plain(rows['reason'].iloc[0])}."
    return style.with_notes(figure, [note] if value == "score" else [])


def faithfulness(rows: pd.DataFrame) -> go.Figure:
    rows = effects.to_draw(rows, "faithfulness", "Faithfulness (1 = the whole model)", "clean_to_perturbed")
    heading, frames = style.facets(rows[rows["size"] > 0] if rows["size"].any() else rows, _KEYS)
    frames = effects.starred(frames)
    figure, places = style.panels(list(frames), titled("Faithfulness", heading), columns=2, height=320)
    looks = {
        "absolute": ("by absolute score", "#0072B2", "solid"),
        "signed": ("by signed score", "#D55E00", "solid"),
        "given": ("the given edges", "#0072B2", "solid"),
        "random": ("random edges", "#777777", "dash"),
    }
    for frame, place in zip(frames.values(), places, strict=True):
        for rank, own in frame.groupby("rank", sort=False):
            curves.curve(figure, place, own["size"], own, *looks[rank], value="drawn")
        whole_model = frame["gap"].iloc[0] if frame["undivided"].any() else 1
        figure.add_hline(
            whole_model,
            line={"color": "#999", "width": 1, "dash": "dot"},
            annotation_text="all edges",
            annotation_position="top left",
            **place,
        )
        curves.name_axes(figure, place, "Edges kept, before pruning (log scale)", frame["scale"].iloc[0])
    figure.update_xaxes(type="log", dtick=1).update_layout(showlegend=True)
    return style.with_notes(figure, effects.notes(frames, "faithfulness"))

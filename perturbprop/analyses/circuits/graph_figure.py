"""Draws a circuit as a graph. An edge's width shows its strength, its colour its sign, and its dash where it enters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.analyses.circuits.graph_layout import (
    BOX_HEIGHT,
    BOX_WIDTH,
    NODE_NAME,
    ROW_HEIGHT,
    WIDTH,
    Point,
    place_nodes,
    route_edge,
)
from perturbprop.analyses.patching.figures import SWEEP_KEYS
from perturbprop.results.figures.labels import plain, titled
from perturbprop.results.figures.layout import facets, panels, with_notes
from perturbprop.results.figures.style import faded
from perturbprop.results.frames import rows_where

_POSITIVE_COLOUR = "#B2182B"
_NEGATIVE_COLOUR = "#2166AC"


class _Port(NamedTuple):
    """How the edges into one kind of receiver are drawn."""

    dash: str
    offset: int  # pixels from the middle of the node at which they arrive


_PORTS: Mapping[str | None, _Port] = frozendict(
    {None: _Port("solid", 0), "q": _Port("solid", -15), "k": _Port("9px,4px", 0), "v": _Port("2px,3px", 15)}
)
_LEGEND = (
    ("carries the difference", _POSITIVE_COLOUR, "solid"),
    ("works against it", _NEGATIVE_COLOUR, "solid"),
    ("into a query, an MLP or the logits", "#555", "solid"),
    ("into a key", "#555", "dash"),
    ("into a value", "#555", "dot"),
)


class _DrawnEdge(NamedTuple):
    row: Mapping[str, Any]
    sender: str
    receiver: str  # the node that it enters
    port: _Port


def draw(rows: pd.DataFrame, head_scores: pd.DataFrame | None, has_grouped_queries: bool) -> go.Figure:
    """Draws some edges, strongest first.

    Args:
        rows: The edges' rows of a circuit.
        head_scores: The summary of the model's head scores, which hovering over a head shows.
        has_grouped_queries: Whether key/value heads are shared, and so are drawn as nodes of their own.
    """
    value = "recovery" if rows["recovery"].notna().all() else "score"
    largest = rows[value].abs().max() or 1
    edges = [_drawn_edge(row, has_grouped_queries) for row in rows.to_dict("records")]
    centres = place_nodes([(edge.sender, edge.receiver) for edge in edges])
    height = max(y for _, y in centres.values()) + ROW_HEIGHT

    subtitle, _ = facets(rows, SWEEP_KEYS)
    figure, _ = panels([""], titled(f"The {len(rows)} strongest edges", subtitle), height=height)
    # The strongest edges are drawn last, and so lie on top.
    figure.add_traces([_edge_trace(edge, centres, value, largest) for edge in reversed(edges)])
    for name, colour, dash in _LEGEND:
        figure.add_scatter(x=[None], y=[None], mode="lines", name=name, line={"color": colour, "dash": dash})
    figure.update_layout(
        annotations=[_node_box(node, centre, head_scores) for node, centre in centres.items()],
        xaxis={"visible": False, "range": [0, WIDTH]},
        yaxis={"visible": False, "range": [-ROW_HEIGHT / 2, height - ROW_HEIGHT / 2]},
        width=WIDTH + 40,
        margin={"l": 20, "r": 20},
        hovermode="closest",
        legend={"orientation": "h", "y": 0, "yanchor": "top", "title": {"text": f"Widest: {value} {largest:.2g}"}},
    )
    if value == "recovery":
        return figure
    reason = plain(rows["reason"].iloc[0])
    return with_notes(figure, [f"Scores are in the metric's units, as there is no recovery: {reason}."])


def _drawn_edge(row: Mapping[str, Any], has_grouped_queries: bool) -> _DrawnEdge:
    match = NODE_NAME.fullmatch(row["receiver"])
    port = match["port"] if match else None
    node, _, _ = row["receiver"].partition("<")
    if has_grouped_queries and port in ("k", "v"):
        node = node.replace(".h", ".kv")
    return _DrawnEdge(row, row["sender"], node, _PORTS[port])


def _edge_trace(edge: _DrawnEdge, centres: Mapping[str, Point], value: str, largest: float) -> go.Scatter:
    start = centres[edge.sender] + (0, BOX_HEIGHT / 2)
    end = centres[edge.receiver] + (edge.port.offset, -BOX_HEIGHT / 2)
    points = route_edge(start, end, np.array(list(centres.values())))
    strength = abs(edge.row[value]) / largest
    colour = _POSITIVE_COLOUR if edge.row[value] > 0 else _NEGATIVE_COLOUR
    line = {
        "color": faded(colour, 0.45 + 0.45 * np.sqrt(strength)),
        "width": 0.8 + 7 * strength,
        "dash": edge.port.dash,
    }
    hover = f"{_describe_edge(edge.row, value)}<extra></extra>"
    return go.Scatter(x=points[:, 0], y=points[:, 1], mode="lines", line=line, hovertemplate=hover, showlegend=False)


def _describe_edge(row: Mapping[str, Any], value: str) -> str:
    def with_interval(number: float, low: float, high: float) -> str:
        return f"{number:.3g}" if np.isnan(low) else f"{number:.3g} [{low:.3g}, {high:.3g}]"

    lines = [plain(f"{row['sender']} → {row['receiver']}")]
    lines.append(f"{value} {with_interval(row[value], row['ci_low'], row['ci_high'])}")
    if pd.notna(row["exact_recovery"]):
        lines.append(f"patched exactly: {with_interval(row['exact_recovery'], row['exact_low'], row['exact_high'])}")
    elif pd.notna(row.get("exact_score")):  # a stored circuit may be older than that column
        lines.append(f"patched exactly: {row['exact_score']:.3g}")
    lines.append(f"{row['n']} pairs")
    return "<br>".join(lines)


def _node_box(node: str, centre: Point, head_scores: pd.DataFrame | None) -> dict[str, object]:
    if node in ("input", "logits"):
        fill = "#E8E8E8"
    elif node.startswith("m"):
        fill = "#FFF3D6"
    else:
        fill = "white"
    x, y = centre
    return {
        "x": x,
        "y": y,
        "text": node,
        "hovertext": _describe_node(node, head_scores),
        "bgcolor": fill,
        "bordercolor": "#444",
        "showarrow": False,
        "width": BOX_WIDTH - 4,
        "height": BOX_HEIGHT - 4,
        "font": {"size": 11},
    }


def _describe_node(node: str, head_scores: pd.DataFrame | None) -> str:
    match = NODE_NAME.fullmatch(node)
    if match is None:
        return node
    if match["kind"] == "m":
        return f"the MLP of layer {match['layer']}"
    name = f"head {match['head']} of layer {match['layer']}"
    if match["role"] == "kv":
        return f"key/value {name}"
    lines = [name]
    if head_scores is not None:
        own = rows_where(head_scores, {"layer": int(match["layer"]), "head": int(match["head"])}).dropna(subset="mean")
        lines += [f"{row.metric.replace('_', '-')} {row.mean:.2f} (rank {row.rank})" for row in own.itertuples()]
    return "<br>".join(lines)

"""Draws faithfulness against the number of edges kept."""

import pandas as pd
import plotly.graph_objects as go

from perturbprop.analyses.patching import effect_figures
from perturbprop.analyses.patching.figures import SWEEP_KEYS
from perturbprop.results.figures.curves import Line, draw_curve
from perturbprop.results.figures.labels import titled
from perturbprop.results.figures.layout import facets, name_axes, panels, with_notes

_LINE_OF_RANKING = frozendict(
    absolute=Line("by absolute score", "#0072B2"),
    signed=Line("by signed score", "#D55E00"),
    given=Line("the given edges", "#0072B2"),
    random=Line("random edges", "#777777", "dash"),
)


def draw(curves: pd.DataFrame) -> go.Figure:
    """Draws a panel for each sweep, with a line for each ranking."""
    rows = effect_figures.to_draw(curves, "faithfulness", "Faithfulness (1 = the whole model)")
    if rows["size"].any():
        rows = rows[rows["size"] > 0]  # the axis is logarithmic
    subtitle, frames = facets(rows, SWEEP_KEYS)
    frames = effect_figures.starred(frames)
    figure, places = panels(list(frames), titled("Faithfulness", subtitle), columns=2, height=320)
    for frame, place in zip(frames.values(), places, strict=True):
        for ranking, curve in frame.groupby("rank", sort=False):
            draw_curve(figure, place, curve["size"], curve, _LINE_OF_RANKING[ranking], value="drawn")
        with_all_edges = abs(frame["gap"].iloc[0]) if frame["undivided"].any() else 1
        figure.add_hline(
            with_all_edges,
            line={"color": "#999", "width": 1, "dash": "dot"},
            annotation_text="all edges",
            annotation_position="top left",
            **place,
        )
        name_axes(figure, place, "Edges kept, before pruning (log scale)", frame["scale"].iloc[0])
    figure.update_xaxes(type="log", dtick=1)
    figure.update_layout(showlegend=True)
    return with_notes(figure, effect_figures.notes(frames, "faithfulness"))

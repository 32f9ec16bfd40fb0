"""Draws an attack beside its control, and the shortlist ablation."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.results.figures.curves import Line, draw_curve
from perturbprop.results.figures.labels import title_of, titled
from perturbprop.results.figures.layout import facets, name_axes, panels
from perturbprop.results.figures.style import ATTACK_COLOUR, CONTROL_COLOUR, dash_for

_COLOUR_OF_ARM = frozendict(attack=ATTACK_COLOUR, control=CONTROL_COLOUR)


def shortlist(summary: pd.DataFrame) -> go.Figure:
    """Draws three panels, with a line for each model and rate."""
    subtitle, frames = facets(summary, ["model", "rate"])
    figure, places = panels([""] * 3, titled("Length of HotFlip's shortlist", subtitle), height=280)
    for index, (name, rows) in enumerate(frames.items()):
        shown = {
            "Attack NLL (nats per token)": rows,
            "Gain per added candidate (nats)": rows.assign(
                mean=rows["gain_per_candidate"], ci_low=rows["gain_low"], ci_high=rows["gain_high"]
            ),
            "Time per passage (s)": rows.assign(mean=rows["seconds"], ci_low=np.nan, ci_high=np.nan),
        }
        for (title, values), place in zip(shown.items(), places, strict=True):
            draw_curve(figure, place, rows["candidates"], values, Line(name, ATTACK_COLOUR, dash_for(index)))
            name_axes(figure, place, "Candidates (count, log scale)", title)
    figure.update_xaxes(type="log", tickvals=sorted(summary["candidates"].unique()))
    return figure.update_layout(showlegend=len(frames) > 1)


def attack_against_control(frame: pd.DataFrame) -> go.Figure:
    """Draws every passage as a point, with boxes for the medians and dashed lines for the means."""
    subtitle, frames = facets(frame, ["model", "rate"])
    # Each model and rate is a category on the horizontal axis. Plotly would drop one whose name is empty.
    points = pd.concat([rows.assign(category=name or " ") for name, rows in frames.items()])
    metrics = list(frame["metric"].unique())
    heading = titled("HotFlip against its matched control", subtitle)
    figure, places = panels([""] * len(metrics), heading, columns=4, height=280)
    for metric, place in zip(metrics, places, strict=True):
        rows = points[points["metric"] == metric]
        for arm, colour in _COLOUR_OF_ARM.items():
            figure.add_box(
                x=list(rows["category"]),
                y=rows[arm],
                name=arm,
                legendgroup=arm,
                offsetgroup=arm,
                showlegend=metric == metrics[0],
                marker={"color": colour, "size": 4},
                line_width=1.2,
                fillcolor="rgba(0,0,0,0)",
                boxmean=True,
                boxpoints="all",
                pointpos=0,
                **place,
            )
        name_axes(figure, place, "", title_of(metric))
    figure.update_xaxes(type="category")
    return figure.update_layout(boxmode="group")

"""Draws accuracy against the amount of perturbation."""

import pandas as pd
import plotly.graph_objects as go

from perturbprop.results.conditions import AMOUNT, as_asked, dose_axis
from perturbprop.results.figures.curves import Line, condition_lines, draw_curve
from perturbprop.results.figures.layout import Place, model_panels, name_axes, share_y_axis
from perturbprop.results.figures.style import CLEAN_COLOUR

_TITLES = frozendict(
    accuracy="Accuracy (share of questions)",
    accuracy_normalized="Normalized accuracy (share of questions)",
    logprob="Correct answer's log-probability (nats)",
)


def accuracy(summary: pd.DataFrame, metric: str) -> go.Figure:
    """Draws a panel for each model. Where no perturbation has two amounts, they stand beside the clean value."""
    summary = as_asked(summary)
    has_several_amounts = summary.drop_duplicates(["perturbation", *AMOUNT]).duplicated("perturbation").any()
    axis = dose_axis(summary) if has_several_amounts else None
    if axis is not None:
        summary = summary.assign(dose=axis.places)

    figure, models = model_panels(summary, _TITLES[metric])
    draw = _draw_side_by_side if axis is None else _draw_dose_response
    for rows, place in models:
        clean = rows[rows["metric"] == f"{metric}_clean"]
        perturbed = rows[rows["metric"] == f"{metric}_perturbed"]
        draw(figure, place, clean, perturbed)
        name_axes(figure, place, "" if axis is None else axis.title, _TITLES[metric] if place["col"] == 1 else "")
    if axis is None:
        figure.update_xaxes(type="category")
    else:
        figure.update_xaxes(tickvals=axis.ticks)
    return share_y_axis(figure).update_layout(showlegend=axis is not None)


def _draw_side_by_side(figure: go.Figure, place: Place, clean: pd.DataFrame, perturbed: pd.DataFrame) -> None:
    # Conditions may have excluded different questions, so the clean value is that of the most complete one.
    draw_curve(figure, place, ["clean"], clean.nlargest(1, "n"), Line("clean", CLEAN_COLOUR))
    for line, rows in condition_lines(perturbed, [*AMOUNT, "seed"]):
        draw_curve(figure, place, [line.name], rows, Line(line.name, line.colour))


def _draw_dose_response(figure: go.Figure, place: Place, clean: pd.DataFrame, perturbed: pd.DataFrame) -> None:
    for line, rows in condition_lines(perturbed, ["seed"]):
        own_clean = clean[clean["perturbation"] == rows["perturbation"].iloc[0]]
        at_zero = own_clean.nlargest(1, "n").assign(dose=0)
        points = pd.concat([at_zero, rows[rows["dose"] > 0].sort_values("dose")])
        draw_curve(figure, place, points["dose"], points, line)

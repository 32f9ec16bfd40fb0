"""Draws each head's scores against its response."""

from itertools import product

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.analyses.heads.result import SCORES
from perturbprop.results.conditions import CONDITION, as_asked
from perturbprop.results.figures.curves import points_to_label
from perturbprop.results.figures.labels import phrase, plain, title_of, titled, words_for
from perturbprop.results.figures.layout import Place, facets, name_axes, panels, with_notes
from perturbprop.results.figures.style import colours_for
from perturbprop.results.frames import varying

_PANEL_KEYS = ["model", "perturbation", "rate", "response"]


def score_against_response(frame: pd.DataFrame, correlations: pd.DataFrame) -> go.Figure:
    """Draws one row of panels for each condition and response. The heads that stand out are labelled."""
    subtitle, heads = facets(frame, _PANEL_KEYS)
    _, correlations_of = facets(correlations, _PANEL_KEYS)
    differing = varying(as_asked(frame), [*CONDITION, "seed"])
    shown = list(product(heads, SCORES))
    titles = [_panel_title(heads[name], differing, correlations_of[name], score) for name, score in shown]
    heading = titled("Score against response", subtitle)
    figure, places = panels(titles, heading, len(SCORES), height=220, shared_yaxes=True, horizontal_spacing=0.03)
    figure.update_annotations(font_size=11)

    colours = colours_for(frame["perturbation"])
    for (name, score), place in zip(shown, places, strict=True):
        rows = heads[name]
        _draw_heads(figure, place, rows, score, colours[rows["perturbation"].iloc[0]])
        y_title = _response_title(rows["response"].iloc[0]) if place["col"] == 1 else ""
        name_axes(figure, place, f"{score.replace('_', '-').capitalize()} score (0 to 1)", y_title)

    reasons = [correlations_of[name]["reason"].iloc[0] for name, rows in heads.items() if rows["value"].isna().all()]
    notes = [f"Panels are empty where there is no response: {plain(reason)}." for reason in dict.fromkeys(reasons)]
    return with_notes(figure.update_layout(showlegend=False), notes)


def _panel_title(heads: pd.DataFrame, differing: list[str], correlations: pd.DataFrame, score: str) -> str:
    condition = plain(phrase({key: heads[key].iloc[0] for key in differing}))
    values = correlations.loc[correlations["score"] == score, "spearman"]
    overall, within_layers = ("none" if np.isnan(value) else f"{value:.2f}" for value in values)
    return f"{condition}<br>ρ = {overall}, within layers {within_layers}"


def _response_title(response: str) -> str:
    if response.endswith("_recovery"):
        return f"{title_of('recovery')}<br>{plain(words_for(response.removesuffix('_recovery')))}"
    return title_of(response)


def _draw_heads(figure: go.Figure, place: Place, rows: pd.DataFrame, score: str, colour: str) -> None:
    names = [f"{layer}.{head}" for layer, head in zip(rows["layer"], rows["head"], strict=True)]
    is_labelled = points_to_label(rows[[score, "value"]].to_numpy(float))
    figure.add_scatter(
        x=rows[score],
        y=rows["value"],
        mode="markers+text",
        text=np.where(is_labelled, names, "").tolist(),
        textposition="top center",
        textfont_size=10,
        cliponaxis=False,
        hovertext=names,
        hovertemplate="head %{hovertext}: %{x:.3g}, %{y:.3g}<extra></extra>",
        marker={"color": colour, "size": 5, "opacity": 0.7},
        **place,
    )

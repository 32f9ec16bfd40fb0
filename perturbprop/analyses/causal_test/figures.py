"""Draws the causal test's curve, inside the band of the random sets."""

import pandas as pd
import plotly.graph_objects as go

from perturbprop.analyses.patching import effect_figures
from perturbprop.analyses.patching.figures import SWEEP_KEYS
from perturbprop.results.figures.curves import Line, draw_curve
from perturbprop.results.figures.labels import plain, title_of, titled, words_for
from perturbprop.results.figures.layout import facets, name_axes, panels, with_notes
from perturbprop.results.figures.style import colours_for

_RANDOM_SETS = Line("random, same layers (95% of sets)", "#777777", "dash")


def curve_in_band(summary: pd.DataFrame, score: str) -> go.Figure:
    """Draws a panel for each metric, titled with the p-value of its whole curve."""
    subtitle, frames = facets(effect_figures.to_draw(summary, "recovery", title_of("recovery")), SWEEP_KEYS)
    frames = effect_figures.starred(frames)
    colours = colours_for(summary["perturbation"])
    titles = [f"{name} p = {rows['curve_p_value'].iloc[0]:.2g}".strip() for name, rows in frames.items()]
    figure, places = panels(titles, titled(f"Top heads by {plain(words_for(score))} score", subtitle), height=280)
    for rows, place in zip(frames.values(), places, strict=True):
        if rows["undivided"].any():
            null = rows.assign(
                drawn=rows["null_effect"], ci_low=rows["null_effect_low"], ci_high=rows["null_effect_high"]
            )
        else:
            null = rows.assign(drawn=rows["null_mean"], ci_low=rows["null_low"], ci_high=rows["null_high"])
        draw_curve(figure, place, rows["k"], null, _RANDOM_SETS, value="drawn")
        perturbation = rows["perturbation"].iloc[0]
        top_heads = Line(f"top heads, {plain(perturbation)}", colours[perturbation])
        draw_curve(figure, place, rows["k"], rows, top_heads, value="drawn")
        name_axes(figure, place, "Heads patched together (count)", rows["scale"].iloc[0])
        figure.update_xaxes(tickvals=list(rows["k"]), **place)
    return with_notes(figure, effect_figures.notes(frames))

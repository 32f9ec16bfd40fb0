"""Curves with bands, and scatter plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perturbprop.results.amounts import AMOUNT, as_asked, dose
from perturbprop.results.figures import effects, style
from perturbprop.results.figures.style import colour_of, facets, panels, plain, title_of, titled


def _band(figure: go.Figure, place: dict[str, int], x: Any, low: Any, high: Any, colour: str, name: str) -> None:
    known = np.isfinite(np.asarray(low, float))
    x, low, high = (np.asarray(values)[known] for values in (x, low, high))
    outline = {"x": np.r_[x, x[::-1]], "y": np.r_[low, high[::-1]], "fill": "toself", "fillcolor": style.faded(colour)}
    figure.add_scatter(**outline, mode="none", legendgroup=name, showlegend=False, hoverinfo="skip", **place)


def curve(
    figure: go.Figure,
    place: dict[str, int],
    x: Any,
    rows: pd.DataFrame,
    name: str,
    colour: str,
    dash: str = "solid",
    value: str = "mean",
    band: bool = True,
) -> None:
    """A line with its interval: a band, or a bar where there is one point. Each name enters the legend once."""
    y, low, high = (rows[column].to_numpy(float) for column in (value, "ci_low", "ci_high"))
    bars = {"array": high - y, "arrayminus": y - low, "thickness": 1.2} if len(rows) == 1 else None
    if band and bars is None:
        _band(figure, place, x, low, high, colour, name)
    figure.add_scatter(
        x=list(x),
        y=y,
        error_y=bars,
        mode="lines+markers" if band else "lines",
        line={"color": colour, "dash": dash, "width": 2 if band else 1.2},
        marker_size=8 if bars else 4,
        name=name,
        legendgroup=name,
        showlegend=all(trace.name != name for trace in figure.data),
        text=[
            f"{m:.3g}" + ("" if np.isnan(a) else f" [{a:.3g}, {b:.3g}]") + ("" if n is None else f", n = {n}")
            for m, a, b, n in zip(y, low, high, rows.get("n", [None] * len(rows)), strict=True)
        ],
        hovertemplate="%{x}: %{text}",
        **place,
    )


def one_scale(figure: go.Figure) -> go.Figure:
    for axis in list(figure.select_yaxes())[1:]:
        axis.matches = "y"
    return figure.update_layout(showlegend=True)


def name_axes(figure: go.Figure, place: dict[str, int], x: str, y: str) -> None:
    figure.update_xaxes(title_text=x, **place)
    figure.update_yaxes(title_text=y, **place)


def _topic(summary: pd.DataFrame) -> str:
    return title_of(summary["metric"].iloc[0]).split(" (")[0]


def dose_response(summary: pd.DataFrame) -> go.Figure:
    """Each metric against the rate or the edits. Without several of either, the conditions stand side by side."""
    summary = as_asked(summary)
    amounts = summary[AMOUNT].drop_duplicates()
    doses = dose(summary) if len(amounts) > 1 else None
    heading, models = facets(summary, ["model"])
    if len(amounts) == 1:
        heading = ", ".join(filter(None, [heading, style.phrase(amounts.iloc[0].to_dict())]))
    keys = ["perturbation", *AMOUNT] if doses is None and len(amounts) > 1 else ["perturbation"]
    metrics = list(summary["metric"].unique())
    figure, places = panels([""] * len(metrics), titled("Change from the clean run", heading))
    for metric, place in zip(metrics, places, strict=True):
        for index, (model, own) in enumerate(models.items()):
            for values, rows in style.in_order(own[own["metric"] == metric]).groupby(keys, dropna=False, sort=False):
                name = f"{plain(style.name_of(dict(zip(keys, values, strict=True))))} {model}".strip()
                rows = rows.sort_values(AMOUNT)
                x = [name] if doses is None else doses.places[rows.index]
                curve(figure, place, x, rows, name, colour_of(values[0]), style.DASHES[index % len(style.DASHES)])
        name_axes(figure, place, "" if doses is None else doses.title, title_of(metric))
    if doses is not None:
        figure.update_xaxes(tickvals=doses.ticks)
    return figure.update_layout(showlegend=doses is not None)


def by_layer(summary: pd.DataFrame, floor: pd.DataFrame | None = None) -> go.Figure:
    """One panel per model and rate, and one line per perturbation."""
    heading, frames = facets(summary, ["model", "rate"])
    floors = {} if floor is None else facets(floor, ["model", "rate"])[1]
    figure, places = panels(list(frames), titled(f"{_topic(summary)}, by layer", heading), height=280)
    for (title, frame), place in zip(frames.items(), places, strict=True):
        for kind, rows in style.in_order(frame).groupby("perturbation", sort=False):
            curve(figure, place, rows["layer"], rows, plain(kind), colour_of(kind))
            if floors:
                rows = floors[title][floors[title]["perturbation"] == kind]
                curve(figure, place, rows["layer"], rows, "floor (unrelated text)", colour_of(kind), "dot", band=False)
                figure.data[-1].legendrank = 2000
        name_axes(figure, place, "Layer", title_of(summary["metric"].iloc[0]) if place["col"] == 1 else "")
    return one_scale(figure)


def by_depth(summary: pd.DataFrame) -> go.Figure:
    """One panel per condition, and one line per model."""
    heading, frames = facets(style.in_order(summary), ["perturbation", "rate"])
    colours = dict(zip(summary["model"].unique(), style.OTHER_COLOURS * len(summary), strict=False))
    figure, places = panels(list(frames), titled(f"{_topic(summary)}, by depth", heading))
    for frame, place in zip(frames.values(), places, strict=True):
        for model, rows in frame.groupby("model", sort=False):
            curve(figure, place, rows["depth"], rows, plain(model), colours[model])
        name_axes(
            figure,
            place,
            "Relative depth (1 = last layer)",
            title_of(summary["metric"].iloc[0]) if place["col"] == 1 else "",
        )
    return one_scale(figure)


def causal(summary: pd.DataFrame, score: str, direction: str) -> go.Figure:
    summary = effects.to_draw(summary, "recovery", title_of("recovery"), direction)
    heading, frames = facets(summary, ["model", "perturbation", "rate", "metric"])
    frames = effects.starred(frames)
    titles = [f"{name} p = {rows['curve_p_value'].iloc[0]:.2g}".strip() for name, rows in frames.items()]
    figure, places = panels(titles, titled(f"Top heads by {plain(style.words_for(score))} score", heading), height=280)
    for rows, place in zip(frames.values(), places, strict=True):
        mean, prefix = ("null_effect", "null_effect") if rows["undivided"].any() else ("null_mean", "null")
        null = rows.assign(drawn=rows[mean], ci_low=rows[f"{prefix}_low"], ci_high=rows[f"{prefix}_high"])
        curve(figure, place, rows["k"], null, "random, same layers (95% of sets)", "#777777", "dash", "drawn")
        kind = rows["perturbation"].iloc[0]
        curve(figure, place, rows["k"], rows, f"top heads, {plain(kind)}", colour_of(kind), value="drawn")
        name_axes(figure, place, "Heads patched together (count)", rows["scale"].iloc[0])
        figure.update_xaxes(tickvals=list(rows["k"]), **place)
    return style.with_notes(figure, effects.notes(frames))


def shortlist(summary: pd.DataFrame) -> go.Figure:
    heading, frames = facets(summary, ["model", "rate"])
    figure, places = panels([""] * 3, titled("Length of HotFlip's shortlist", heading), height=280)
    titles = ("Attack NLL (nats per token)", "Gain per added candidate (nats)", "Time per passage (s)")
    for index, (name, rows) in enumerate(frames.items()):
        gains = rows.assign(mean=rows["gain_per_candidate"], ci_low=rows["gain_low"], ci_high=rows["gain_high"])
        costs = rows.assign(mean=rows["seconds"], ci_low=np.nan, ci_high=np.nan)
        for shown, place, title in zip((rows, gains, costs), places, titles, strict=True):
            curve(
                figure,
                place,
                rows["candidates"],
                shown,
                name,
                colour_of("hotflip"),
                style.DASHES[index % len(style.DASHES)],
            )
            name_axes(figure, place, "Candidates (count, log scale)", title)
    figure.update_xaxes(type="log", tickvals=sorted(summary["candidates"].unique()))
    return figure.update_layout(showlegend=len(frames) > 1)


def attack_against_control(frame: pd.DataFrame) -> go.Figure:
    """Every passage as a point, with boxes for the medians and dashed lines for the means."""
    heading, frames = facets(frame, ["model", "rate"])
    metrics = list(frame["metric"].unique())
    figure, places = panels(
        [""] * len(metrics), titled("HotFlip against its matched control", heading), columns=4, height=280
    )
    for metric, place in zip(metrics, places, strict=True):
        for side, kind in (("attack", "hotflip"), ("control", "hotflip_control")):
            own = {name: rows.loc[rows["metric"] == metric, side] for name, rows in frames.items()}
            figure.add_box(
                x=[name or " " for name, values in own.items() for _ in values],
                y=pd.concat(own.values()),
                name=side,
                legendgroup=side,
                offsetgroup=side,
                showlegend=metric == metrics[0],
                marker={"color": colour_of(kind), "size": 4},
                line_width=1.2,
                fillcolor="rgba(0,0,0,0)",
                boxmean=True,
                boxpoints="all",
                pointpos=0,
                **place,
            )
        name_axes(figure, place, "", title_of(metric))
    return figure.update_xaxes(type="category").update_layout(boxmode="group")


def score_against_response(frame: pd.DataFrame, correlations: pd.DataFrame, scores: Sequence[str]) -> go.Figure:
    """One row of panels per condition and response. The heads that stand out are labelled."""
    keys = ["model", "perturbation", "rate", "response"]
    heading, frames = facets(frame, keys)
    found = facets(correlations, keys)[1]
    titles = [
        "{}<br>ρ = {:.2f}, within layers {:.2f}".format(
            plain(style.phrase(dict(rows[style.varying(as_asked(frame), [*keys[:-1], "edits", "seed"])].iloc[0]))),
            *found[name].loc[found[name]["score"] == score, "spearman"],
        ).replace(" nan", " none")
        for name, rows in frames.items()
        for score in scores
    ]
    figure, places = panels(
        titles, titled("Score against response", heading), len(scores), 220, shared_yaxes=True, horizontal_spacing=0.03
    )
    figure.update_annotations(font_size=11)
    shown = ((rows, score) for rows in frames.values() for score in scores)
    for (rows, score), place in zip(shown, places, strict=True):
        heads = (rows["layer"].astype(str) + "." + rows["head"].astype(str)).to_numpy()
        labelled = standing_out(rows[[score, "value"]].to_numpy(float))
        figure.add_scatter(
            x=rows[score],
            y=rows["value"],
            mode="markers+text",
            text=np.where(labelled, heads, "").tolist(),
            textposition="top center",
            textfont_size=10,
            cliponaxis=False,
            hovertext=heads.tolist(),
            hovertemplate="head %{hovertext}: %{x:.3g}, %{y:.3g}<extra></extra>",
            marker={"color": colour_of(rows["perturbation"].iloc[0]), "size": 5, "opacity": 0.7},
            **place,
        )
        response = rows["response"].iloc[0]
        metric = response.removesuffix("_recovery")
        y = title_of(response) if metric == response else f"{title_of('recovery')}<br>{plain(style.words_for(metric))}"
        name_axes(figure, place, f"{score.replace('_', '-').capitalize()} score (0 to 1)", y * (place["col"] == 1))
    empty = [found[name]["reason"].iloc[0] for name, rows in frames.items() if rows["value"].isna().all()]
    notes = [f"Panels are empty where there is no response: {plain(reason)}." for reason in dict.fromkeys(empty)]
    return style.with_notes(figure.update_layout(showlegend=False), notes)


def standing_out(points: np.ndarray, most: int = 5) -> np.ndarray:
    """The points farthest from the middle, leaving out any whose label would cover an earlier one."""
    points = np.nan_to_num(points)
    scaled = (points - np.median(points, 0)) / np.maximum(np.ptp(points, axis=0), 1e-12)
    chosen: list[int] = []
    for index in np.argsort(-np.linalg.norm(scaled, axis=1))[: 2 * most]:
        if len(chosen) < most and all((np.abs(scaled[index] - scaled[i]) > [0.16, 0.08]).any() for i in chosen):
            chosen.append(index)
    return np.isin(np.arange(len(points)), chosen)

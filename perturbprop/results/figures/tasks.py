"""Accuracy against the rate, and word recovery by layer."""

from collections.abc import Iterator

import pandas as pd
import plotly.graph_objects as go

from perturbprop.results.amounts import AMOUNT, as_asked, dose
from perturbprop.results.figures import style
from perturbprop.results.figures.curves import curve, name_axes, one_scale
from perturbprop.results.figures.style import colour_of, facets, panels, plain, titled

_TITLES = {
    "accuracy": "Accuracy (share of questions)",
    "accuracy_normalized": "Normalized accuracy (share of questions)",
    "logprob": "Correct answer's log-probability (nats)",
}
_CLEAN = "#555555"


def _lines(frame: pd.DataFrame, keys: list[str]) -> Iterator[tuple[str, str, str, pd.DataFrame]]:
    """The name, colour, dash and rows of each line: a colour for each perturbation, and a dash for each of `keys`."""
    taken: list[str] = []
    for kind, own in style.in_order(frame).groupby("perturbation", sort=False):
        # A name without a colour of its own gets one by its hash, which two lines of a figure could share.
        taken.append(next((one for one in (colour_of(kind), *style.OTHER_COLOURS) if one not in taken), _CLEAN))
        differ = ["perturbation", *style.varying(own, keys)]
        for index, (values, rows) in enumerate(own.groupby(differ, dropna=False)):
            name = plain(style.name_of(dict(zip(differ, values, strict=True))))
            yield name, taken[-1], style.DASHES[index % len(style.DASHES)], rows


def _by_model(summary: pd.DataFrame, topic: str) -> tuple[go.Figure, list[tuple[pd.DataFrame, dict[str, int]]]]:
    heading, frames = facets(summary.drop(columns="seed", errors="ignore"), ["model"])
    figure, places = panels(list(frames), titled(topic, heading), height=300)
    return figure, [(summary.loc[rows.index], place) for rows, place in zip(frames.values(), places, strict=True)]


def accuracy(summary: pd.DataFrame, metric: str) -> go.Figure:
    """One panel per model. Where no perturbation has two amounts, they stand side by side with the clean value."""
    summary = as_asked(summary)
    doses = dose(summary)
    if not summary.drop_duplicates(["perturbation", *AMOUNT]).duplicated("perturbation").any():
        doses = None
    figure, models = _by_model(summary.assign(dose=0 if doses is None else doses.places), _TITLES[metric])
    for frame, place in models:
        clean, perturbed = (frame[frame["metric"] == f"{metric}_{side}"] for side in ("clean", "perturbed"))
        if doses is None:
            curve(figure, place, ["clean"], clean.nlargest(1, "n"), "clean", _CLEAN)
            for name, colour, _, rows in _lines(perturbed, [*AMOUNT, "seed"]):
                curve(figure, place, [name], rows, name, colour)
        else:
            for name, colour, dash, rows in _lines(perturbed, ["seed"]):
                own = clean[clean["perturbation"] == rows["perturbation"].iloc[0]].nlargest(1, "n").assign(dose=0)
                rows = pd.concat([own, rows[rows["dose"] > 0].sort_values("dose")])
                curve(figure, place, rows["dose"], rows, name, colour, dash)
        name_axes(figure, place, "" if doses is None else doses.title, _TITLES[metric] if place["col"] == 1 else "")
    if doses is None:
        figure.update_xaxes(type="category")
    else:
        figure.update_xaxes(tickvals=doses.ticks)
    return one_scale(figure).update_layout(showlegend=doses is not None)


def word_recovery(summary: pd.DataFrame) -> go.Figure:
    """One panel per model, and one line per condition."""
    title = "Word recovery (1 = the clean word)"
    figure, models = _by_model(as_asked(summary), title)
    for frame, place in models:
        for name, colour, dash, rows in _lines(frame, [*AMOUNT, "seed"]):
            curve(figure, place, rows["layer"], rows, name, colour, dash, value="recovery")
        name_axes(figure, place, "Layer", title if place["col"] == 1 else "")
    return one_scale(figure).update_yaxes(rangemode="tozero")

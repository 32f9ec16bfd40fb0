"""What all figures share: colours, axis titles with units, panels, and text that stays text."""

import math
import re
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd
from plotly import graph_objects
from plotly.colors import hex_to_rgb
from plotly.graph_objects import layout
from plotly.subplots import make_subplots

from perturbprop.inputs.display import visible
from perturbprop.metrics.table import BEHAVIOR, METRICS
from perturbprop.results.amounts import AMOUNT, as_asked

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "char": "#D55E00",
    "typo": "#E69F00",
    "token": "#0072B2",
    "shuffle": "#009E73",
    "word": "#56B4E9",
    "synonym": "#CC79A7",
    "delete": "#332288",
    "insert": "#999933",
    "swap": "#882255",
    "case": "#AA4499",
    "space": "#661100",
    "homoglyph": "#6699CC",
    "split": "#44AA99",
    "hotflip": "#000000",
    "hotflip_control": "#999999",
}
OTHER_COLOURS = ("#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#661100", "#6699CC", "#117733")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
SIGNED_SCALE, POSITIVE_SCALE = "RdBu_r", "Blues"
MARGIN = {"l": 70, "r": 30, "t": 100, "b": 60}
_NOTE_WIDTH, _NOTE_LINE = 84, 20  # characters that fit the narrowest figure, and pixels
GAP = 85  # pixels between rows of panels

TITLES = {
    **{metric.name: metric.title for metric in METRICS.values()},
    **{
        f"{metric.name}_{column}": metric.title.replace(" (", f"{words} (")
        for metric in BEHAVIOR
        for column, words in (("clean", ", clean"), ("perturbed", ", perturbed"), ("delta", " change"))
    },
    "cka": "CKA with clean (1 = same)",
    "cka_drop": "1 − CKA (mean of layers)",
    "cosine": "Cosine with clean (1 = same)",
    "change": "1 − cosine",
    "id_clean": "Clean dimension (TwoNN)",
    "id_perturbed": "Perturbed dimension (TwoNN)",
    "id_delta": "Dimension change (TwoNN)",
    "dimension_shift": "Dimension shift (dimensions)",
    "entropy_clean": "Clean entropy (0 to 1)",
    "entropy_perturbed": "Perturbed entropy (0 to 1)",
    "entropy_delta": "Entropy change (normalized)",
    "entropy_shift": "Entropy shift (normalized)",
    "recovery": "Recovery (fraction of gap)",
    "score": "Score (0 to 1)",
}
_WORDS = {
    "kl": "KL",
    "cka_drop": "fall in CKA",
    "previous_token": "previous-token",
    "achieved_rate": "achieved rate",
    "answer_logprob_delta": "change in the answer's log-probability",
}
_TEMPLATE = layout.Template(
    layout={
        "font": {"family": "system-ui, Helvetica, Arial, sans-serif", "size": 12, "color": "#222"},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "hoverlabel": {"align": "left", "namelength": -1},
        **{
            axis: {
                "zeroline": axis == "yaxis",
                "gridcolor": "#eee",
                "linecolor": "#999",
                "zerolinecolor": "#bbb",
                "automargin": True,
                "title": {"standoff": 6},
            }
            for axis in ("xaxis", "yaxis")
        },
    }
)


CONFIG = {"showSendToCloud": False, "displaylogo": False, "toImageButtonOptions": {"format": "svg"}}


class Figure(graph_objects.Figure):
    """A Plotly figure that is shown without the button that uploads it, since it may hold the user's texts."""

    def show(self, *arguments: Any, config: Mapping[str, Any] | None = None, **options: Any) -> Any:
        return super().show(*arguments, config=CONFIG | dict(config or {}), **options)

    def _ipython_display_(self) -> None:
        self.show()

    def _repr_mimebundle_(self, *arguments: Any, **options: Any) -> Any:
        return super()._repr_mimebundle_(*arguments, config=CONFIG, **options)


def plain(text: object) -> str:
    """Text that Plotly and MathJax will not read as markup, and that cannot reorder its neighbours."""
    shown = escape(visible(str(text)), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")
    return f"\u2068{shown}\u2069" if re.search("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]", shown) else shown


def shortened(token: str, most: int = 13) -> str:
    return token if len(token) <= most else f"{token[: most - 1]}…"


def title_of(metric: str) -> str:
    return TITLES.get(metric) or plain(metric)


def colour_of(perturbation: str) -> str:
    return COLOURS.get(perturbation) or OTHER_COLOURS[zlib.crc32(perturbation.encode()) % len(OTHER_COLOURS)]


def faded(colour: str, opacity: float = 0.18) -> str:
    return "rgba({}, {}, {}, {})".format(*hex_to_rgb(colour), opacity)


def name_of(labels: Mapping[str, Any]) -> str:
    """Such as `typo 30%`, or `swap with 1 edit`, which leaves out the rate that the edits came to."""
    known = {key: value for key, value in labels.items() if not pd.isna(value)}
    words: list[str] = []
    for key, value in known.items():
        if key == "rate":
            words += [] if "edits" in known else [f"{value * 100:g}%"]
        elif key == "edits":
            words += ["with"] if "perturbation" in known else []
            words.append("1 edit" if value == 1 else f"{value:.0f} edits")
        else:
            words.append(f"seed {value:.0f}" if key == "seed" else str(value))
    return " ".join(words)


def words_for(name: str) -> str:
    """A metric, score or response as the words of a sentence: `logit difference` for `logit_diff`."""
    if name in _WORDS:
        return _WORDS[name]
    if name.endswith("_recovery"):
        return f"recovery of the {words_for(name.removesuffix('_recovery'))}"
    title = TITLES.get(name, name).split(" (")[0]
    return title[0].lower() + title[1:] if name in TITLES and title[1:2].islower() else title


def phrase(labels: Mapping[str, Any]) -> str:
    """Such as `gpt2, typo 30%, logit difference`."""
    kind = {key: labels[key] for key in ("perturbation", *AMOUNT) if key in labels}
    parts = []
    for key, value in labels.items():
        if key == next(iter(kind), None):
            name = "your own pairs" if value == "custom" else name_of(kind)
            parts.append(f"rate {name}" if key == "rate" and name.endswith("%") else name)
        elif key not in kind:
            parts.append(words_for(value) if key in ("metric", "response") else name_of({key: value}))
    return ", ".join(filter(None, parts))


def titled(topic: str, shared: str) -> str:
    """A heading: what is drawn, without its units, and on a second line for what."""
    return topic.split(" (")[0] + f"<br><span style='font-size:12px'>{shared}</span>" * bool(shared)


def varying(frame: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key in frame and frame[key].nunique(dropna=False) > 1]


def facets(frame: pd.DataFrame, keys: Sequence[str]) -> tuple[str, dict[str, pd.DataFrame]]:
    """A name for what all rows share, and the rows of each panel under a name for what differs.

    The key `rate` stands for the amount that was asked for, which may be a number of edits.
    """
    if "rate" in keys:
        frame, place = as_asked(frame), keys.index("rate")
        keys = [*keys[:place], *AMOUNT, *keys[place + 1 :]]
    differ = varying(frame, keys) + ["seed"] * ("seed" in frame and frame["seed"].nunique() > 1)
    shared = phrase({key: frame[key].iloc[0] for key in keys if key in frame and key not in differ})
    if not differ:
        return plain(shared), {"": frame}
    groups = frame.groupby(differ, dropna=False, sort=False)
    return plain(shared), {plain(phrase(dict(zip(differ, key, strict=True)))): rows for key, rows in groups}


def panels(
    titles: Sequence[str], heading: str, columns: int = 3, height: float = 240, **options: Any
) -> tuple[Figure, list[dict[str, int]]]:
    """A grid of panels, each `height` pixels tall, and the place of each."""
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    inner = rows * height + (rows - 1) * GAP
    spacing = {"vertical_spacing": GAP / inner, "horizontal_spacing": 0.27 / max(3, columns)}
    figure = make_subplots(rows, columns, subplot_titles=list(titles), figure=Figure(), **spacing | options)
    figure.update_annotations(font_size=13)
    figure.update_layout(margin=MARGIN, **frame(heading, inner + MARGIN["t"] + MARGIN["b"]))
    return figure, [{"row": index // columns + 1, "col": index % columns + 1} for index in range(len(titles))]


def frame(heading: str, height: float) -> dict[str, Any]:
    """The layout that every figure has."""
    title = {"text": heading, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 22}, "font": {"size": 15}}
    return {"template": _TEMPLATE, "height": height, "title": title}


def with_notes(figure: graph_objects.Figure, notes: Sequence[str]) -> graph_objects.Figure:
    """The figure with some sentences, which are already safe as text, under its heading."""
    lines = [line for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH, break_long_words=False)]
    if not lines:
        return figure
    room, shape = _NOTE_LINE * len(lines), figure.layout
    if shape.legend.yref == "container":  # it lies just under the heading
        shape.legend.y = 1 - ((1 - shape.legend.y) * shape.height + room) / (shape.height + room)
    shape.title.text += "".join(f"<br><span style='font-size:12px;color:#8a4b00'>{line}</span>" for line in lines)
    return figure.update_layout(height=shape.height + room, margin_t=shape.margin.t + room)


def in_order(frame: pd.DataFrame) -> pd.DataFrame:
    """Rows with the perturbations in their usual order, whatever order they were computed in."""
    if "perturbation" not in frame:
        return frame
    order = {name: index for index, name in enumerate(COLOURS)}
    return frame.sort_values("perturbation", key=lambda names: names.map(order), kind="stable")

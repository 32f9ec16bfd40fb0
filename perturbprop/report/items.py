"""A figure or a table of the report, with its caption."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from markupsafe import Markup
from plotly.graph_objects import Figure

from perturbprop.results.figures.style import name_of, words_for
from perturbprop.results.table import table_html

_HEADINGS = {
    "n": "Sample size",
    "p_value": "p-value",
    "q_value": "p-value, corrected",
    "metric": "Measure",
    "sample": "Passage",
    "spearman": "Spearman's correlation",
    "exact_recovery": "Recovery, patched exactly",
    "exact_score": "Score, patched exactly",
    "random": "Random edges",
    "size": "Edges kept",
    "edges": "After pruning",
    "first_edits": "First's edits",
    "second_edits": "Second's edits",
    "against": "Measures against",
    "of": "Of measures",
    "verdict": "More disruptive",
    "scale": "Within an architecture",
    "family": "Between architectures",
    "compared": "Positions compared",
    "coverage": "Share of tokens aligned",
}


class Item(NamedTuple):
    """`figure` is JSON that is safe inside a script element. `words` is what it shows, for the glossary to search."""

    caption: str
    words: str
    figure: Markup | None = None
    table: Markup | None = None


def figure_item(caption: str, figure: Figure) -> Item:
    layout = figure.layout
    bars = [axis.colorbar for axis in _colour_axes(figure)]
    titles = [part.title.text for part in (layout, *bars, *figure.select_yaxes())]
    names = [name for axis in (*figure.select_xaxes(), *figure.select_yaxes()) for name in axis.ticktext or ()]
    names += [note.text for note in layout.annotations] + [trace.name for trace in figure.data]
    words = " ".join(filter(None, [caption, *titles, *names]))
    return Item(caption, words, figure=Markup(figure.to_json().replace("<", "\\u003c")))


def on_one_scale(figures: Sequence[Figure]) -> Sequence[Figure]:
    """Heatmaps of several models, so that one colour means one value in all scales of one quantity."""
    by_quantity = defaultdict(list)
    for figure in figures:
        for axis in _colour_axes(figure):
            by_quantity[axis.colorbar.title.text].append(axis)
    for axes in by_quantity.values():
        limit = max(axis.cmax for axis in axes)
        for axis in axes:
            axis.update(cmax=limit, cmin=-limit if axis.cmin else 0)
    return figures


def _colour_axes(figure: Figure) -> list[Any]:
    axes = [figure.layout[name] for name in figure.layout if name.startswith("coloraxis")]
    return [axis for axis in axes if axis.cmax is not None]


def table_item(caption: str, frame: pd.DataFrame, most: int = 12) -> Item:
    """Without empty columns, with each interval in one, and with words in place of column and metric names."""
    shown = {}
    for column, values in frame.items():
        name = str(column)
        if (values.isna() | (values.astype(str) == "")).all() or name.endswith("_high"):
            continue
        if name.endswith("_low"):
            ends = zip(values, frame[name.replace("_low", "_high")], strict=True)
            heading = "95% interval" if "95% interval" not in shown else f"That of the {name.removesuffix('_low')}"
            shown[heading] = ["" if pd.isna(low) else f"{low:.3g} to {high:.3g}" for low, high in ends]
            continue
        heading = _HEADINGS.get(name) or name.replace("_", " ").capitalize()
        if name.endswith("rate"):
            shown[heading] = [name_of({"rate": round(rate, 3)}) for rate in values]
        elif name == "metric":
            shown[heading] = list(map(words_for, values))
        else:
            shown[heading] = [("yes" if v else "no") if isinstance(v, bool) else v for v in values.tolist()]
    table = pd.DataFrame(shown)
    named = table.select_dtypes(exclude="number").head(100).astype(str).to_numpy().ravel()
    return Item(caption, " ".join([caption, *table, *map(str, named)]), table=Markup(table_html(table, most)))

"""What an analysis puts into its section of the report: figures and tables, each with a caption."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup
from plotly.graph_objects import Figure, layout

from perturbprop.results.base import Table
from perturbprop.results.conditions import middle_rate
from perturbprop.results.display import format_cell, is_empty, table_html
from perturbprop.results.figures.labels import name_of, words_for

# A column that is not listed here is headed by its own name.
_HEADINGS = frozendict(
    n="Sample size",
    p_value="p-value",
    q_value="p-value, corrected",
    metric="Measure",
    sample="Passage",
    spearman="Spearman's correlation",
    exact_recovery="Recovery, patched exactly",
    exact_score="Score, patched exactly",
    random="Random edges",
    size="Edges kept",
    edges="After pruning",
    first_edits="First's edits",
    second_edits="Second's edits",
    against="Measures against",
    of="Of measures",
    verdict="More disruptive",
    scale="Within an architecture",
    family="Between architectures",
    compared="Positions compared",
    coverage="Share of tokens aligned",
)
_SEARCHED_ROWS = 100  # the glossary looks for its terms in this many of a table's rows


class Item(NamedTuple):
    """A figure or a table of the report.

    Attributes:
        caption: What stands under it.
        words: All the text that it shows, in which the glossary looks for its terms.
        figure: A figure as JSON that is safe inside a script element.
        table: A table as HTML.
    """

    caption: str
    words: str
    figure: Markup | None = None
    table: Markup | None = None


class Damage(NamedTuple):
    """How badly each pair fared, by one measure.

    Attributes:
        rows: One row for each pair, with its condition, seed and sample, and the measure in the column `damage`.
        words: What the measure is called in a sentence.
        lower_is_worse: Whether the worst pairs have the lowest values.
    """

    rows: pd.DataFrame
    words: str
    lower_is_worse: bool = False


def figure_item(caption: str, figure: Figure) -> Item:
    """Returns a figure with its caption, which gains a sentence if the figure has bands or bars."""
    caption = " ".join([caption, *_interval_sentence(figure)])
    colour_bars = [axis.colorbar for axis in _colour_axes(figure)]
    axes = [*figure.select_xaxes(), *figure.select_yaxes()]
    texts = [caption]
    texts += [part.title.text for part in (figure.layout, *colour_bars, *figure.select_yaxes())]
    texts += [tick for axis in axes for tick in axis.ticktext or ()]
    texts += [annotation.text for annotation in figure.layout.annotations]
    texts += [trace.name for trace in figure.data]
    words = " ".join(text for text in texts if text)
    return Item(caption, words, figure=Markup(figure.to_json().replace("<", "\\u003c")))


def _interval_sentence(figure: Figure) -> list[str]:
    lines = [trace for trace in figure.data if trace.type == "scatter"]
    drawn = []
    if any(trace.fill and len(trace.x) for trace in lines):
        drawn.append("bands")
    if any(trace.error_y.array is not None and pd.notna(trace.error_y.array).any() for trace in lines):
        drawn.append("bars")
    return [f"{' and '.join(drawn).capitalize()} are 95% intervals."] if drawn else []


def each_model[Kind: Table](table: Kind) -> list[Kind]:
    """Returns a result's part for each of its models."""
    return [table.select(model=model) for model in table.frame["model"].unique()]


def figures_by_model(caption: str, table: Table, at_middle_rate: bool = False) -> Iterator[Item]:
    """Yields a result's figure for each model, all on one colour scale.

    Args:
        caption: What stands under each.
        table: The result.
        at_middle_rate: Draw only the middle rate, for a figure that would fill pages in a study of many rates.
    """
    parts = each_model(table)
    if at_middle_rate:
        parts = [part.select(rate=middle_rate(part.frame)) for part in parts]
    figures = [part.plot() for part in parts]
    share_colour_scales(figures)
    for figure in figures:
        yield figure_item(caption, figure)


def share_colour_scales(figures: Sequence[Figure]) -> None:
    """Changes heatmaps so that one colour means one value in all scales of one quantity."""
    by_quantity = defaultdict(list)
    for figure in figures:
        for axis in _colour_axes(figure):
            by_quantity[axis.colorbar.title.text].append(axis)
    for axes in by_quantity.values():
        limit = max(axis.cmax for axis in axes)
        for axis in axes:
            is_signed = axis.cmin != 0
            axis.update(cmax=limit, cmin=-limit if is_signed else 0)


def _colour_axes(figure: Figure) -> list[layout.Coloraxis]:
    axes = [figure.layout[name] for name in figure.layout if name.startswith("coloraxis")]
    return [axis for axis in axes if axis.cmax is not None]


def table_item(caption: str, frame: pd.DataFrame, most_rows: int = 12) -> Item:
    """Returns a table for readers: without empty columns, with each interval in one, and with words for names."""
    shown: dict[str, Sequence[object]] = {}
    for column, values in frame.items():
        name = str(column)
        if is_empty(values) or name.endswith("_high"):
            continue
        if name.endswith("_low"):
            quantity = name.removesuffix("_low")
            heading = f"That of the {quantity}" if "95% interval" in shown else "95% interval"
            shown[heading] = list(map(_interval_text, values, frame[f"{quantity}_high"], strict=True))
        else:
            heading = _HEADINGS.get(name) or name.replace("_", " ").capitalize()
            shown[heading] = [_readable(name, value) for value in values.tolist()]
    table = pd.DataFrame(shown)
    texts = table.select_dtypes(exclude="number").head(_SEARCHED_ROWS).to_numpy().ravel()
    words = " ".join([caption, *table, *map(str, texts)])
    return Item(caption, words, table=Markup(table_html(table, most_rows)))


def _interval_text(low: float, high: float) -> str:
    return "" if pd.isna(low) else f"{format_cell(low)} to {format_cell(high)}"


def _readable(column: str, value: object) -> object:
    if column.endswith("rate") and isinstance(value, float):
        return name_of({"rate": round(value, 3)})
    if column == "metric":
        return words_for(str(value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value

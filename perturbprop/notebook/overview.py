"""Draws the explorer's heatmap of heads as plain HTML, which needs no script and so also serves a saved notebook."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pandas as pd
from plotly.colors import sample_colorscale

from perturbprop.analyses.heads.result import HeadScores, check_same_model
from perturbprop.analyses.levels.result import Attention
from perturbprop.analyses.patching import effect_figures
from perturbprop.analyses.patching.result import Patching
from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.display import as_html
from perturbprop.results.base import Result, Tables
from perturbprop.results.figures import style
from perturbprop.results.figures.heatmaps import MISSING_COLOUR, as_head_matrix, head_rows, hover_text, largest_size
from perturbprop.results.figures.layout import facets

type Panels = Mapping[str, pd.DataFrame]  # under each panel's title, as HTML: a row for each head, with its `value`

_PANEL_KEYS = ["perturbation", "rate", "metric", "component"]


def head_panels(name: str, measure: object, model: Model) -> Panels:
    """Returns a measure's panels, after checking it against the model.

    Args:
        name: What an error calls the measure.
        measure: A per-head result, a [layer, head] tensor, or a dict of such tensors.
        model: The model whose heads are shown.
    """
    if isinstance(measure, Tables):
        measure = measure.table(Attention, "attention")
    if isinstance(measure, Result):
        return _panels_of_result(name, measure, model)
    return _panels_of_tensors(name, measure if isinstance(measure, Mapping) else {"": measure}, model)


def _panels_of_tensors(name: str, tensors: Mapping[str, object], model: Model) -> Panels:
    panels = {}
    for title, tensor in tensors.items():
        matrix = as_head_matrix(tensor)
        if matrix.shape != (model.n_layers, model.n_heads):
            raise InputError(
                f"The measure {name!r} has shape {list(matrix.shape)}: "
                f"give {model.n_layers} layers by {model.n_heads} heads."
            )
        panels[as_html(str(title))] = head_rows(matrix)
    return panels


def _panels_of_result(name: str, result: Result, model: Model) -> Panels:
    rows = result.summary() if isinstance(result, Attention | HeadScores | Patching) else pd.DataFrame()
    if not _is_by_head(rows):
        raise InputError(f"The measure {name!r} is not one value a head: give head scores, attention, or a head sweep.")
    check_same_model(rows, model.name, model.n_layers, model.n_heads, f"The measure {name!r}")
    if not isinstance(result, Patching):
        return facets(rows.assign(value=rows["mean"]), _PANEL_KEYS).frames
    rows = effect_figures.to_draw(rows, result.usual_value, title="")
    return effect_figures.starred(facets(rows.assign(value=rows["drawn"]), _PANEL_KEYS).frames)


def _is_by_head(summary: pd.DataFrame) -> bool:
    """Returns whether each row is about a whole query head."""
    if summary.empty or summary["head"].isna().any():
        return False
    if "component" in summary and summary["component"].isin(["k", "v"]).any():
        return False
    return not any(summary[key].notna().any() for key in ("position", "mark", "neuron") if key in summary)


def overview_html(panels: Panels, model: Model) -> str:
    """Returns a grid of buttons for each panel. A sweep without a recovery shows its effect, on a scale of its own."""
    panels_by_scale: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    for title, rows in panels.items():
        scale_title = rows["scale"].iloc[0] if "scale" in rows else ""
        panels_by_scale[scale_title][title] = rows
    return "".join(_on_one_scale(own, model, scale_title) for scale_title, own in panels_by_scale.items())


class _ColourScale:
    """One scale for several panels. It is symmetric about zero if any value is negative."""

    def __init__(self, panels: Panels) -> None:
        is_signed = any((rows["value"] < 0).any() for rows in panels.values())
        self.high = largest_size(rows["value"] for rows in panels.values())
        self.low = -self.high if is_signed else 0
        self.colours = sample_colorscale(style.SIGNED_SCALE if is_signed else style.POSITIVE_SCALE, 101)

    def colour_of(self, value: float) -> str:
        if not np.isfinite(value):
            return MISSING_COLOUR
        return self.colours[round(100 * (value - self.low) / (self.high - self.low))]

    def html(self) -> str:
        gradient = ",".join(self.colours[::10])
        bar = f'<span class="pp-bar" style="background:linear-gradient(90deg,{gradient})"></span>'
        return f"{self.low:.2g} {bar} {self.high:.2g}"


def _on_one_scale(panels: Panels, model: Model, scale_title: str) -> str:
    scale = _ColourScale(panels)
    grids = [f"<div><b>{title}</b>{_grid_html(rows, model, scale)}</div>" for title, rows in panels.items()]
    notes = [f"Layers down, heads across. {scale.html()}. Grey is missing."]
    if scale_title:
        notes += [*effect_figures.notes(panels), f"{scale_title.replace('<br>', ', ')}."]
    return f'<div class="pp-panels">{"".join(grids)}</div><div class="pp-note">{" ".join(notes)}</div>'


def _grid_html(rows: pd.DataFrame, model: Model, scale: _ColourScale) -> str:
    row_of_head = {(row["layer"], row["head"]): row for row in rows.to_dict("records")}
    cells = ["<i></i>", *(f"<i>{head}</i>" for head in range(model.n_heads))]
    for layer in range(model.n_layers):
        cells.append(f"<i>{layer}</i>")
        for head in range(model.n_heads):
            row = row_of_head.get((layer, head), {"layer": layer, "head": head, "value": np.nan})
            hover = hover_text(row, "value", ["layer", "head"]).replace("<br>", "&#10;").replace('"', "&quot;")
            colour = scale.colour_of(row["value"])
            cells.append(f'<button data-head="{layer}.{head}" title="{hover}" style="background:{colour}"></button>')
    columns = f"grid-template-columns:repeat({model.n_heads + 1},minmax(0,24px))"
    return f'<div class="pp-grid" style="{columns}">{"".join(cells)}</div>'

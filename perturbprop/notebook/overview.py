"""The explorer's heatmap of heads, as plain HTML: it needs no script, and so also serves a saved notebook."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from plotly.colors import sample_colorscale

from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.inputs.display import as_html
from perturbprop.results.comparison import Attention, Comparison
from perturbprop.results.figures import effects, style
from perturbprop.results.figures.heatmaps import MISSING, as_matrix, head_rows, hover_text, largest_size
from perturbprop.results.heads import HeadScores, check_model
from perturbprop.results.patching import Patching
from perturbprop.results.table import Result

Panels = Mapping[str, pd.DataFrame]  # by title, as HTML: a row for each head, with its `value`


def head_panels(name: str, values: Any, model: Model) -> Panels:
    """A per-head result, a [layer, head] tensor or a dict of tensors, checked against the model."""
    values = values.attention if isinstance(values, Comparison) else values
    if not isinstance(values, Result):
        panels = {}
        for title, one in (values if isinstance(values, Mapping) else {"": values}).items():
            if (matrix := as_matrix(one)).shape != (model.n_layers, model.n_heads):
                shape = f"{model.n_layers} layers by {model.n_heads} heads"
                raise InputError(f"The measure {name!r} has shape {list(matrix.shape)}: give {shape}.")
            panels[as_html(str(title))] = head_rows(matrix)
        return panels
    rows = values.summary() if isinstance(values, Attention | HeadScores | Patching) else pd.DataFrame()
    by_place = any(rows[key].notna().any() for key in ("position", "mark", "neuron") if key in rows)
    if rows.empty or by_place or rows["head"].isna().any() or rows.get("component", pd.Series()).isin(["k", "v"]).any():
        raise InputError(f"The measure {name!r} is not one value a head: give head scores, attention, or a head sweep.")
    check_model(rows, model.name, model.n_layers, model.n_heads, f"The measure {name!r}")
    keys = ["perturbation", "rate", "metric", "component"]
    if not isinstance(values, Patching):
        return style.facets(rows.assign(value=rows["mean"]), keys)[1]
    rows = effects.to_draw(rows, values.usual_value, "", values.direction)
    return effects.starred(style.facets(rows.assign(value=rows["drawn"]), keys)[1])


def overview_html(panels: Panels, model: Model) -> str:
    """One grid of buttons for each panel. A sweep without a recovery shows its effect, on a colour scale of its own."""
    by_scale: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    for title, rows in panels.items():
        by_scale[rows["scale"].iloc[0] if "scale" in rows else ""][title] = rows
    return "".join(_on_one_scale(own, model, scale.replace("<br>", ", ")) for scale, own in by_scale.items())


def _on_one_scale(panels: Panels, model: Model, scale: str) -> str:
    signed = any((rows["value"] < 0).any() for rows in panels.values())
    limit = largest_size(rows["value"] for rows in panels.values())
    colours = sample_colorscale(style.SIGNED_SCALE if signed else style.POSITIVE_SCALE, 101)
    low, grids = -limit if signed else 0, []
    for title, rows in panels.items():
        known = {(row["layer"], row["head"]): row for row in rows.to_dict("records")}
        cells = ["<i></i>", *(f"<i>{head}</i>" for head in range(model.n_heads))]
        for layer in range(model.n_layers):
            cells.append(f"<i>{layer}</i>")
            for head in range(model.n_heads):
                row = known.get((layer, head), {"layer": layer, "head": head, "value": np.nan})
                shade = (
                    colours[round(100 * (row["value"] - low) / (limit - low))] if np.isfinite(row["value"]) else MISSING
                )
                hover = hover_text(row, "value", ["layer", "head"]).replace("<br>", "&#10;").replace('"', "&quot;")
                cells.append(f'<button data-head="{layer}.{head}" title="{hover}" style="background:{shade}"></button>')
        columns = f"grid-template-columns:repeat({model.n_heads + 1},minmax(0,24px))"
        grids.append(f'<div><b>{title}</b><div class="pp-grid" style="{columns}">{"".join(cells)}</div></div>')
    bar = f'<span class="pp-bar" style="background:linear-gradient(90deg,{",".join(colours[::10])})"></span>'
    key = f"Layers down, heads across. {low:.2g} {bar} {limit:.2g}. Grey is missing."
    if scale:
        key = " ".join([key, *effects.notes(panels), f"{scale}."])
    return f'<div class="pp-panels">{"".join(grids)}</div><div class="pp-note">{key}</div>'

"""A head's clean and perturbed attention, their difference, and entropy per token."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from perturbprop.results.figures import style
from perturbprop.results.figures.style import plain

_EDIT = style.COLOURS["char"]
# Steep near zero, since most of the attention that matters is far below the largest.
_ATTENTION_SCALE = [[0, "#ffffff"], [0.05, "#d5e5f4"], [0.2, "#7fb3d9"], [0.5, "#2171b5"], [1, "#08306b"]]
_PANELS = {"Clean": [0, 0.25], "Perturbed": [0.36, 0.61], "Perturbed − clean": [0.72, 0.97]}
_MOST_TICKS = 24


def of_head(title: str, tokens: pd.DataFrame, patterns: Float[np.ndarray, "side query key"]) -> go.Figure:
    """The three panels zoom together. A token is numbered by its position on its own side."""
    sides = [
        list(zip(tokens[f"{side}_token"], tokens[at], strict=True))
        for side, at in (("clean", "position"), ("perturbed", "perturbed_position"))
    ]
    names = [np.array([f"'{plain(text)}' ({at})" for text, at in side], dtype=object) for side in sides]
    panels, edited = [*patterns, patterns[1] - patterns[0]], tokens["edited"].to_numpy()
    layout: dict = {"annotations": []}
    data = []
    for index, (name, domain) in enumerate(_PANELS.items()):
        side, suffix = min(index, 1), str(index + 1) if index else ""
        labels = (f"{plain(style.shortened(text))} {at}" for text, at in sides[side])
        marked = [
            f"<span style='color:{_EDIT}'>{label}</span>" if edit else label
            for label, edit in zip(labels, edited, strict=True)
        ]
        # Automatic ticks thin out on long texts, and come back as the user zooms in.
        ticks = {"tickmode": "auto", "nticks": _MOST_TICKS} if len(marked) > _MOST_TICKS else {"dtick": 1}
        axis = {"tickfont": {"size": 9}, "showline": True, "mirror": True, **ticks}
        axis |= {
            "labelalias": {str(at): label for at, label in enumerate(marked)},
            "showgrid": False,
            "zeroline": False,
            "automargin": False,
        }
        across = {"domain": domain, "anchor": f"y{suffix}", "tickangle": -90, "matches": "x" if index else None}
        down = {"domain": [0.47, 1], "anchor": f"x{suffix}", "autorange": "reversed", "matches": "y" if index else None}
        layout |= {f"xaxis{suffix}": axis | across, f"yaxis{suffix}": axis | down}
        place = {
            "x": sum(domain) / 2,
            "y": 1,
            "xref": "paper",
            "yref": "paper",
            "xanchor": "center",
            "yanchor": "bottom",
        }
        layout["annotations"].append({"text": name, "showarrow": False, **place})
        data.append(
            {"type": "heatmap", "z": panels[index].astype(np.float32), "xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
            | {
                "coloraxis": "coloraxis2" if index == 2 else "coloraxis",
                "hovertemplate": "%{text}: %{z:.3f}<extra></extra>",
            }
            | {
                "text": np.where(
                    np.tri(len(edited), dtype=bool), names[side][:, None] + " attends to " + names[side], ""
                )
            }
        )
    below = {"type": "scatter", "xaxis": "x4", "yaxis": "y4"}
    for side, (name, colour) in enumerate((("clean", "#555555"), ("perturbed", style.COLOURS["token"]))):
        line = {
            "name": name,
            "mode": "lines",
            "line": {"color": colour, "width": 1.5},
            "hovertemplate": "%{text}: %{y:.3f}",
        }
        data.append(below | line | {"x": tokens["position"], "y": tokens[f"entropy_{name}"], "text": names[side]})
    marks = {
        "name": "edit",
        "mode": "markers",
        "marker": {"symbol": "triangle-up", "color": _EDIT},
        "hoverinfo": "skip",
    }
    data.append(below | marks | {"x": tokens["position"][edited], "y": np.full(edited.sum(), -0.04)})
    # Most heads rest on the first token, which would wash out the rest. So the scales end at the largest other weight.
    top, change = (float(np.abs(values[..., 1:]).max(initial=1e-6)) for values in (patterns, panels[2]))
    bar = {"thickness": 10, "x": 0.98, "len": 0.26, "yanchor": "top"}
    layout["yaxis"]["title"] = {"text": "Attending token", "standoff": 4}
    layout |= {
        "xaxis4": {"domain": [0, 0.97], "anchor": "y4", "title": "Clean position", "zeroline": False},
        "yaxis4": {"domain": [0, 0.22], "anchor": "x4", "title": "Entropy (0 to 1)", "range": [-0.08, 1.02]},
        "coloraxis": {"colorscale": _ATTENTION_SCALE, "cmin": 0, "cmax": top}
        | {"colorbar": bar | {"y": 1, "title": {"text": "Attention", "side": "right"}}},
        "coloraxis2": {"colorscale": style.SIGNED_SCALE, "cmin": -change, "cmax": change}
        | {"colorbar": bar | {"y": 0.73, "title": {"text": "Difference", "side": "right"}}},
        "legend": {"x": 0.975, "y": 0.22, "yanchor": "top"},
        "margin": style.MARGIN | {"l": 110, "t": 65},
    }
    return style.Figure(data, layout | style.frame(plain(title), 700))

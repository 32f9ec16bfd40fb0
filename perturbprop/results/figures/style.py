"""The look that all figures share: colours, dashes, the template, and a figure that offers no upload."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from plotly import graph_objects
from plotly.colors import hex_to_rgb

from perturbprop.inputs.pairs.pairs import control_name
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS

CLEAN_COLOUR = "#555555"
EDIT_COLOUR = "#D55E00"  # marks the edited tokens
ATTACK_COLOUR = "#000000"
CONTROL_COLOUR = "#999999"
# These are from Paul Tol's palettes, which colour-blind readers can tell apart.
OTHER_COLOURS = ("#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#661100", "#6699CC", "#117733")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
SIGNED_SCALE = "RdBu_r"
POSITIVE_SCALE = "Blues"

PLOTLY_CONFIG = {"showSendToCloud": False, "displaylogo": False, "toImageButtonOptions": {"format": "svg"}}

_AXIS = {
    "gridcolor": "#eee",
    "linecolor": "#999",
    "zerolinecolor": "#bbb",
    "automargin": True,
    "title": {"standoff": 6},
}
TEMPLATE = graph_objects.layout.Template(
    layout={
        "font": {"family": "system-ui, Helvetica, Arial, sans-serif", "size": 12, "color": "#222"},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "hoverlabel": {"align": "left", "namelength": -1},
        "xaxis": {**_AXIS, "zeroline": False},
        "yaxis": {**_AXIS, "zeroline": True},
    }
)


class Figure(graph_objects.Figure):
    """A Plotly figure that is shown without the button that uploads it, since it may hold the user's texts."""

    def show(self, *arguments: Any, config: Mapping[str, object] | None = None, **options: Any) -> Any:
        return super().show(*arguments, config=PLOTLY_CONFIG | dict(config or {}), **options)

    def _ipython_display_(self) -> None:
        self.show()

    def _repr_mimebundle_(self, *arguments: Any, **options: Any) -> Any:
        return super()._repr_mimebundle_(*arguments, config=PLOTLY_CONFIG, **options)


def colours_for(perturbations: Iterable[str]) -> dict[str, str]:
    """Returns a colour for each perturbation of one figure.

    A built-in kind has its own. A search's attack is black beside its grey control. Any other name gets a colour by
    its hash, so that it is the same in every figure, unless another line of this one has taken that.
    """
    names = list(dict.fromkeys(perturbations))
    colours = {}
    for name in names:
        if name in PERTURBATIONS and PERTURBATIONS[name].colour:
            colours[name] = PERTURBATIONS[name].colour
        elif control_name(name) in names:
            colours[name] = ATTACK_COLOUR
            colours[control_name(name)] = CONTROL_COLOUR
    for name in names:
        if name not in colours:
            preferred = OTHER_COLOURS[zlib.crc32(name.encode()) % len(OTHER_COLOURS)]
            free = (colour for colour in (preferred, *OTHER_COLOURS) if colour not in colours.values())
            colours[name] = next(free, preferred)
    return colours


def dash_for(index: int) -> str:
    """Returns the dash of the line with this index, among lines that share a colour."""
    return DASHES[index % len(DASHES)]


def faded(colour: str, opacity: float = 0.18) -> str:
    """Returns a translucent form of a colour that is written as `#rrggbb`."""
    red, green, blue = hex_to_rgb(colour)
    return f"rgba({red}, {green}, {blue}, {opacity})"


def in_usual_order(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows with the built-in perturbations in their usual order, and any others after them."""
    if "perturbation" not in frame:
        return frame
    place = {name: index for index, name in enumerate(PERTURBATIONS)}
    return frame.sort_values("perturbation", key=lambda names: names.map(place), kind="stable")

"""`explore`: a heatmap of heads, on which a click inspects a head."""

from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets as widgets
import numpy as np
import traitlets
lazy from IPython.display import display

from perturbprop.analyses.comparison import compare
from perturbprop.analyses.patching.patch import patch
from perturbprop.engine.architecture import layers_with
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError, check_index
from perturbprop.inputs.display import as_html, direction, visible
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.notebook.inspector import Inspector, Kept, state_of
from perturbprop.notebook.overview import Panels, head_panels, overview_html
from perturbprop.results.heads import SCORES, HeadScores

_THIS_PAIR = "entropy change, this pair"
_STYLE = files(__package__).joinpath("explorer.css").read_text("utf-8")


class _Screen(anywidget.AnyWidget):
    """Everything that is drawn is in these two values, so a new view, or a reloaded page, shows the same."""

    _esm = files(__package__).joinpath("explorer.js").read_text("utf-8")
    _css = _STYLE
    overview = traitlets.Unicode().tag(sync=True)
    head = traitlets.Dict().tag(sync=True)


class Explorer(widgets.VBox):
    """The widget. `inspection` is the head on show; `pair` and `measure` are its two menus."""

    def __init__(self, model: Model, pairs: Pairs, scores: HeadScores | None, measures: Mapping[str, Any]) -> None:
        self._model, self._pairs, self._scores = model, pairs, scores
        self._inspector = Inspector(model, pairs.protocol, scores, Kept(state_of(model)))
        given = {name: head_panels(name, values, model) for name, values in measures.items()}
        self._measures: dict[str, Callable[[], Panels]] = {
            _THIS_PAIR: self._entropy_of_pair,
            "entropy change, all pairs": lambda: self._of(compare(model, pairs, levels="attention", progress=False)),
            "KL recovery, all pairs (estimated)": lambda: self._of(
                patch(model, pairs, method="attribution", progress=False)
            ),
            **{
                f"{score.replace('_', '-')} score": lambda score=score: self._of(self._inspector.scores.matrix(score))  # type: ignore[misc]
                for score in SCORES
            },
            **{str(name): lambda panels=panels: panels for name, panels in given.items()},  # type: ignore[misc]
        }
        self._overviews: dict[tuple[str, int | None], str] = {}
        names = [(f"{pair.sample}: {visible(pair.clean_text[:40])}", index) for index, pair in enumerate(pairs)]
        menu = {"width": "26em", "max_width": "100%"}
        self.pair = widgets.Dropdown(options=names, description="Pair", layout=menu)
        self.measure = widgets.Dropdown(options=list(self._measures), description="Measure", layout=menu)
        self._screen = _Screen()
        start = self._inspector.scores.frame.sort_values("induction", na_position="first").iloc[-1]
        self.select(int(start["layer"]), int(start["head"]))
        for dropdown in (self.pair, self.measure):
            dropdown.observe(lambda _: self._respond(self._head), "value")
        self._screen.on_msg(lambda _, clicked, __: self._respond(tuple(clicked)))
        super().__init__([widgets.HBox([self.pair, self.measure], layout={"flex_flow": "row wrap"}), self._screen])

    def _of(self, values: Any) -> Panels:
        return head_panels(self.measure.value, values, self._model)

    def _entropy_of_pair(self) -> Panels:
        pair = self._pairs[self.pair.value]
        clean, perturbed = self._inspector.entropy(pair)[..., pair.compared_rows].nanmean(-1)
        return self._of(perturbed - clean)

    def _respond(self, head: tuple[int, ...]) -> None:
        """Act on the user's choice. A failure is shown where its result would have been."""
        try:
            if head[0] in layers_with(self._model.bridge, "pattern"):
                self.select(*head)
        except (Exception, KeyboardInterrupt) as error:
            why = "Interrupted: click a head, or choose again." if isinstance(error, KeyboardInterrupt) else str(error)
            self._screen.overview = f'<p class="pp-note">{as_html(why)}</p>'

    def select(self, layer: int, head: int) -> None:
        """Inspect a head, as a click on its cell does.

        Args:
            layer: Its layer, from 0.
            head: Its number in that layer, from 0.
        """
        check_index("layer", layer, self._model.n_layers)
        check_index("head", head, self._model.n_heads)
        if (state := state_of(self._model)) != self._inspector.kept.state:
            self._inspector, self._overviews = (
                Inspector(self._model, self._pairs.protocol, self._scores, Kept(state)),
                {},
            )
        index, measure, screen = self.pair.value, self.measure.value, self._screen
        key = measure, index if measure == _THIS_PAIR else None
        # What belongs to an earlier choice goes before anything slow begins.
        screen.overview = self._overviews.get(key, '<p class="pp-note">Computing…</p>')
        if screen.head.get("pair") != index:
            screen.head = {}
        self.inspection, self._head = self._inspector.inspect(self._pairs[index], layer, head), (layer, head)
        frame = self.inspection.frame
        screen.head = {
            "pair": index,
            "name": f"{layer}.{head}",
            "facts": self.inspection.facts_html(),
            "diff": self._pairs[index]._repr_html_(),
            "direction": direction(self._pairs[index].clean_text),
            "labels": [list(map(visible, frame[f"{side}_token"])) for side in ("clean", "perturbed")],
            "positions": [frame[name].tolist() for name in ("position", "perturbed_position")],
            "edited": frame["edited"].tolist(),
            "entropy": [frame[f"entropy_{side}"].fillna(0).round(3).tolist() for side in ("clean", "perturbed")],
            "patterns": self.inspection.patterns.astype(np.float32).tobytes(),
        }
        if key not in self._overviews:
            self._overviews[key] = overview_html(self._measures[measure](), self._model)
        screen.overview = self._overviews[key]

    def _ipython_display_(self) -> None:
        """The widget, and a still of it that shows only where the widget cannot, as in a saved notebook."""
        still = (
            f'<style>{_STYLE}</style><div class="pp-still"><p class="pp-note">The explorer as it first showed '
            f"{as_html(self.measure.value)}. Run the cell to use it.</p>{self._screen.overview}"
            f"{self._screen.head.get('facts', '')}{self._screen.head.get('diff', '')}</div>"
        )
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": still, "text/plain": ""}, raw=True)


def explore(
    model: ModelLike, pairs: Pairs, *, scores: HeadScores | None = None, measures: Mapping[str, Any] | None = None
) -> Explorer:
    """A notebook widget: a heatmap of heads, and for the head that you click, its attention on both sides.

    Each pair and measure is computed when first shown, and kept until the model's weights or hooks change.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The pairs to choose from.
        scores: The result of `head_scores` for this model. By default it is scored on the bundled sample.
        measures: Your own for the menu, by name: per-head results, or [layer, head] tensors.

    Returns:
        The widget. Its `select(layer, head)` does what a click does, and `inspection` is the head on show.

    Example:
        >>> pp.explore(model, pairs, measures={"recovery": pp.patch(model, pairs)})
    """
    model = as_model(model)
    model.check(pairs)
    if not isinstance(measures, Mapping | None):
        raise InputError(f"measures must be a dict by name, not a {type(measures).__name__}: give {{'mine': result}}.")
    return Explorer(model, pairs, scores, measures or {})

"""`explore`: a heatmap of heads, on which a click inspects a head."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.resources import files

import anywidget
import ipywidgets as widgets
import numpy as np
import traitlets
from jaxtyping import Float
from torch import Tensor
lazy from IPython.display import display

from perturbprop.analyses.heads.result import SCORES, HeadScores
from perturbprop.analyses.levels.compare import compare
from perturbprop.analyses.patching.patch import patch
from perturbprop.engine.architecture import layers_with
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError, check_index
from perturbprop.inputs.display import as_html, direction, visible
from perturbprop.inputs.pairs.pair import Side
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.notebook.inspector import Inspector, token_entropy
from perturbprop.notebook.kept import KeptRuns, state_of
from perturbprop.notebook.overview import head_panels, overview_html

_THIS_PAIR = "entropy change, this pair"
_STYLE = files(__package__).joinpath("explorer.css").read_text("utf-8")
_MENU_LAYOUT = {"width": "26em", "max_width": "100%"}


def explore(
    model: ModelLike, pairs: Pairs, *, scores: HeadScores | None = None, measures: Mapping[str, object] | None = None
) -> Explorer:
    """Makes a notebook widget: a heatmap of heads, and for the head that you click, its attention on both sides.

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


class _Screen(anywidget.AnyWidget):
    """What `explorer.js` draws. It is all in these two values, so a new view or a reloaded page shows the same."""

    _esm = files(__package__).joinpath("explorer.js").read_text("utf-8")
    _css = _STYLE
    overview = traitlets.Unicode().tag(sync=True)
    head = traitlets.Dict().tag(sync=True)


class Explorer(widgets.VBox):
    """The widget that `explore` returns.

    Attributes:
        inspection: The head on show.
        pair: The menu of pairs.
        measure: The menu of measures, which colour the heatmap.
    """

    def __init__(self, model: Model, pairs: Pairs, scores: HeadScores | None, measures: Mapping[str, object]) -> None:
        self._model = model
        self._pairs = pairs
        self._inspector = Inspector(model, pairs.protocol, scores, KeptRuns(state_of(model)))
        self._given_panels = {str(name): head_panels(name, values, model) for name, values in measures.items()}
        self._built_in_measures = self._list_built_in_measures()
        self._overviews: dict[tuple[str, int | None], str] = {}  # by measure, and by pair if it depends on one

        pair_names = [(f"{pair.sample}: {visible(pair.clean_text[:40])}", index) for index, pair in enumerate(pairs)]
        measure_names = list(self._built_in_measures | self._given_panels)
        self.pair = widgets.Dropdown(options=pair_names, description="Pair", layout=_MENU_LAYOUT)
        self.measure = widgets.Dropdown(options=measure_names, description="Measure", layout=_MENU_LAYOUT)
        self._screen = _Screen()

        best_induction = self._inspector.scores.frame.sort_values("induction", na_position="first").iloc[-1]
        self.select(int(best_induction["layer"]), int(best_induction["head"]))
        for menu in (self.pair, self.measure):
            menu.observe(lambda change: self._respond(*self._selected_head), "value")
        self._screen.on_msg(lambda widget, clicked, buffers: self._respond(*clicked))
        super().__init__([widgets.HBox([self.pair, self.measure], layout={"flex_flow": "row wrap"}), self._screen])

    def select(self, layer: int, head: int) -> None:
        """Inspects a head, as a click on its cell does.

        Args:
            layer: Its layer, from 0.
            head: Its number in that layer, from 0.
        """
        check_index("layer", layer, self._model.n_layers)
        check_index("head", head, self._model.n_heads)
        self._forget_if_model_changed()
        measure = self.measure.value
        overview_key = (measure, self.pair.value if measure == _THIS_PAIR else None)

        # What belongs to an earlier choice is taken off the screen before anything slow begins.
        self._screen.overview = self._overviews.get(overview_key, '<p class="pp-note">Computing…</p>')
        if self._screen.head.get("pair") != self.pair.value:
            self._screen.head = {}

        self.inspection = self._inspector.inspect(self._pairs[self.pair.value], layer, head)
        self._selected_head = (layer, head)
        self._screen.head = self._head_view(layer, head)
        if overview_key not in self._overviews:
            self._overviews[overview_key] = self._overview_of(measure)
        self._screen.overview = self._overviews[overview_key]

    def _respond(self, layer: int, head: int) -> None:
        """Acts on the user's choice. A failure is shown where its result would have been."""
        try:
            if layer in layers_with(self._model.bridge, "pattern"):
                self.select(layer, head)
        except KeyboardInterrupt:
            self._screen.overview = '<p class="pp-note">Interrupted: click a head, or choose again.</p>'
        except Exception as error:
            self._screen.overview = f'<p class="pp-note">{as_html(str(error))}</p>'

    def _forget_if_model_changed(self) -> None:
        state = state_of(self._model)
        if state != self._inspector.kept.state:
            scores = self._inspector.given_scores
            self._inspector = Inspector(self._model, self._pairs.protocol, scores, KeptRuns(state))
            self._overviews = {}

    def _list_built_in_measures(self) -> dict[str, Callable[[], object]]:
        """Returns, under each measure's name in the menu, a function that computes it."""
        model = self._model
        pairs = self._pairs
        measures: dict[str, Callable[[], object]] = {
            _THIS_PAIR: self._entropy_change_of_pair,
            "entropy change, all pairs": lambda: compare(model, pairs, levels="attention", progress=False),
            "KL recovery, all pairs (estimated)": lambda: patch(model, pairs, method="attribution", progress=False),
        }
        for score in SCORES:
            measures[f"{score.replace('_', '-')} score"] = partial(self._score_matrix, score)
        return measures

    def _entropy_change_of_pair(self) -> Float[Tensor, "layer head"]:
        pair = self._pairs[self.pair.value]
        patterns = self._inspector.kept.attention(self._model, pair).patterns
        clean, perturbed = token_entropy(patterns)[..., pair.compared_rows].nanmean(-1)
        return perturbed - clean

    def _score_matrix(self, score: str) -> Float[np.ndarray, "layer head"]:
        return self._inspector.scores.matrix(score)

    def _overview_of(self, measure: str) -> str:
        if measure in self._given_panels:
            panels = self._given_panels[measure]
        else:
            panels = head_panels(measure, self._built_in_measures[measure](), self._model)
        return overview_html(panels, self._model)

    def _head_view(self, layer: int, head: int) -> dict[str, object]:
        """Returns the current inspection as `explorer.js` takes it. A list of two has an entry for each side."""
        pair = self._pairs[self.pair.value]
        tokens = self.inspection.frame
        return {
            "pair": self.pair.value,
            "name": f"{layer}.{head}",
            "facts": self.inspection.facts_html(),
            "diff": pair._repr_html_(),
            "direction": direction(pair.clean_text),
            "labels": [list(map(visible, tokens[f"{side.label}_token"])) for side in Side],
            "positions": [tokens["position"].tolist(), tokens["perturbed_position"].tolist()],
            "edited": tokens["edited"].tolist(),
            "entropy": [tokens[f"entropy_{side.label}"].fillna(0).round(3).tolist() for side in Side],
            "patterns": self.inspection.patterns.astype(np.float32).tobytes(),
        }

    def _ipython_display_(self) -> None:
        """Displays the widget, and a still of it that shows only where the widget cannot, as in a saved notebook."""
        still = (
            f'<style>{_STYLE}</style><div class="pp-still"><p class="pp-note">The explorer as it first showed '
            f"{as_html(self.measure.value)}. Run the cell to use it.</p>{self._screen.overview}"
            f"{self._screen.head.get('facts', '')}{self._screen.head.get('diff', '')}</div>"
        )
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": still, "text/plain": ""}, raw=True)

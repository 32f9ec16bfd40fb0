"""`explore`: a heatmap of heads, on which a click inspects a head."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import ipywidgets as widgets
from plotly.graph_objects import Figure, FigureWidget

from perturbprop.analyses.comparison import compare
from perturbprop.analyses.patching.patch import patch
from perturbprop.engine.architecture import layers_with
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import check_index
from perturbprop.inputs.display import visible
from perturbprop.inputs.pairs import Pairs
from perturbprop.notebook.inspector import Inspector, Kept
from perturbprop.results.figures.heatmaps import plot_heads
from perturbprop.results.figures.style import TITLES
from perturbprop.results.heads import SCORES, HeadScores

_THIS_PAIR = "entropy change, this pair"


class Explorer(widgets.VBox):
    """The widget. `inspection` is the head on show; `pair` and `measure` are its two menus."""

    def __init__(self, model: ModelLike, pairs: Pairs, scores: HeadScores | None, measures: Mapping[str, Any]) -> None:
        self._pairs, self._inspector = pairs, Inspector(model, pairs.protocol, scores, Kept())
        makers: dict[str, Callable[[], Figure]] = {
            "entropy change, all pairs": lambda: compare(
                model, pairs, levels="attention", progress=False
            ).attention.plot(),
            "KL recovery, all pairs (estimated)": lambda: patch(
                model, pairs, method="attribution", progress=False
            ).plot(),
            **{f"{score.replace('_', '-')} score": partial(self._inspector.scores.plot, score) for score in SCORES},
            **{name: partial(Figure, plot_heads(values)) for name, values in measures.items()},
        }
        self._figures = {name: cache(make) for name, make in makers.items()}
        self._pair_figure = cache(self._entropy_of_pair)

        names = [(f"{pair.sample}: {visible(pair.clean_text[:40])}", index) for index, pair in enumerate(pairs)]
        self.pair = widgets.Dropdown(options=names, description="Pair", layout={"width": "26em"})
        self.measure = widgets.Dropdown(options=[_THIS_PAIR, *makers], description="Measure", layout={"width": "26em"})
        self.heatmap, self._facts, self._diff = FigureWidget(), widgets.HTML(layout={"flex": "1"}), widgets.HTML()
        start = self._inspector.scores.frame.sort_values("induction", na_position="first").iloc[-1]
        self.inspection = self._inspector.inspect(pairs[0], int(start["layer"]), int(start["head"]))
        self._patterns = FigureWidget(self.inspection.plot())
        self._diff.value = pairs[0]._repr_html_()
        self._show_measure()
        self.pair.observe(self._show_pair, "value")
        self.measure.observe(self._show_measure, "value")
        overview = widgets.HBox([widgets.Box([self.heatmap], layout={"flex": "none"}), self._facts])
        super().__init__([widgets.HBox([self.pair, self.measure]), overview, self._patterns, self._diff])

    def _entropy_of_pair(self, index: int) -> Figure:
        pair = self._pairs[index]
        clean, perturbed = self._inspector.entropy(pair)[..., pair.compared_rows].nanmean(-1)
        return plot_heads(perturbed - clean, title="Click a head", label=TITLES["entropy_delta"], signed=True)

    def _show_measure(self, _: Any = None) -> None:
        name = self.measure.value
        figure = self._pair_figure(self.pair.value) if name == _THIS_PAIR else self._figures[name]()
        self.heatmap.data = ()
        self.heatmap.add_traces(figure.data)
        self.heatmap.layout = figure.layout
        # A shape moves without the heatmap being drawn again, which a marker would not.
        self.heatmap.add_shape(type="rect", line={"color": "black", "width": 2}, fillcolor="rgba(0,0,0,0)", opacity=1)
        for trace in self.heatmap.select_traces({"type": "heatmap"}):
            trace.on_click(self._clicked)
        self._show_choice()

    def _clicked(self, trace: Any, points: Any, state: Any) -> None:
        if points.xs and int(points.ys[0]) in layers_with(self._inspector.model.bridge, "pattern"):
            self.select(int(points.ys[0]), int(points.xs[0]))

    def _show_pair(self, _: Any) -> None:
        self._diff.value = self._pairs[self.pair.value]._repr_html_()
        self.select(self.inspection.info["layer"], self.inspection.info["head"], same_pair=False)
        if self.measure.value == _THIS_PAIR:
            self._show_measure()

    def _show_choice(self) -> None:
        self._facts.value = self.inspection.facts_html()
        x, y = self.inspection.info["head"], self.inspection.info["layer"]
        self.heatmap.layout.shapes[-1].update(x0=x - 0.5, x1=x + 0.5, y0=y - 0.5, y1=y + 0.5)

    def select(self, layer: int, head: int, same_pair: bool = True) -> None:
        """Inspect a head, as a click on its cell does."""
        check_index("layer", layer, self._inspector.model.n_layers)
        check_index("head", head, self._inspector.model.n_heads)
        self.inspection = self._inspector.inspect(self._pairs[self.pair.value], layer, head)
        self._show_choice()  # first, so that the browser draws it while the patterns are being sent
        with self._patterns.batch_update():
            self.inspection.draw_into(self._patterns, tokens=not same_pair)


def explore(
    model: ModelLike, pairs: Pairs, *, scores: HeadScores | None = None, measures: Mapping[str, Any] | None = None
) -> Explorer:
    """A notebook widget. Each pair and measure is computed when first shown, and kept.

    `measures` adds your own to the menu: per-head results or [layer, head] tensors, by name.
    """
    model = as_model(model)
    model.check(pairs)
    return Explorer(model, pairs, scores, measures or {})

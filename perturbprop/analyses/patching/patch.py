"""`patch`: patches one node at a time or several together, exactly, by estimates, or by screening."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.edge_estimates import EdgeEstimates
from perturbprop.analyses.patching.edge_patches import exact_edge_procedure
from perturbprop.analyses.patching.estimates import HELD_PASSES_SHARE, NodeEstimates
from perturbprop.analyses.patching.exact import CellFilter, ExactPatching, every_cell
from perturbprop.analyses.patching.options import Ablation, Direction, PatchOptions
from perturbprop.analyses.patching.residual_stream import ResidualStream
from perturbprop.analyses.patching.result import Patching
from perturbprop.analyses.patching.screening import cells_to_verify, with_exact_values
from perturbprop.analyses.patching.sweep import Procedure, Sweep, check_row_count
from perturbprop.analyses.patching.targets import Targets
from perturbprop.engine.architecture import node_counts
from perturbprop.engine.base import Engine
from perturbprop.engine.model import Model, ModelLike, Precision, as_model
from perturbprop.errors import InputError
from perturbprop.graph.edges import INPUT
from perturbprop.graph.sites import Component, Method, Node
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.given import MetricLike
from perturbprop.options import GenerationOptions, takes

type _HeadsOrNeurons = int | Sequence[int] | Sequence[tuple[int, int]]


@takes(PatchOptions, GenerationOptions)
def patch(
    model: ModelLike,
    pairs: Pairs,
    metric: MetricLike | Sequence[MetricLike] = "kl",
    *,
    component: Component | Sequence[Component] = "head",
    method: Method = "exact",
    layers: int | Sequence[int] | None = None,
    heads: _HeadsOrNeurons | None = None,
    neurons: _HeadsOrNeurons | None = None,
    together: bool = False,
    receivers: str | Sequence[str] | None = None,
    positions: str | int | Sequence[int] = "all",
    by_position: bool | Literal["marks"] = False,
    direction: Direction = "clean_to_perturbed",
    ablation: Ablation | None = None,
    mean_over: Pairs | None = None,
    top: int | None = None,
    steps: int | None = None,
    generate: int = 32,
    precision: Precision | None = None,
    progress: bool = True,
) -> Patching:
    """Sets each chosen node to its value in the other run, through the alignment, and scores the result.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The clean and perturbed texts, which may tokenize differently.
        metric: A metric's name, a `LogitDiff`, a function from logits [1, pos, vocab] to one number, or a list.
        mean_over: The pairs that an ablation by a mean averages, by default `pairs`. Their side is the one that
            `direction` patches into.
        precision: Overrides the model's.
        progress: Whether to show a progress bar.

    Returns:
        One row per pair, cell and metric. Its `summary()` has each cell's recovery, and `plot()` the heatmap.
        A sweep of over 5 million rows is refused.

    Example:
        >>> pp.patch(model, pairs, "kl", component=["q", "k", "v"], method="screened").plot()
    """
    options = PatchOptions.from_call(locals())
    generate = GenerationOptions(generate=generate).generate
    model = as_model(model).with_precision(precision)
    if mean_over is not None and not options.needs_means:
        raise InputError("mean_over= gives the pairs that an ablation averages: drop it, or add ablation='mean'.")
    sweep = Sweep(model, pairs, metric, options, mean_over)
    options.check_metrics(sweep.metrics, generate)
    nodes = _chosen_nodes(model, options)
    check_row_count(sweep.count_rows(1 if options.together else len(nodes)))

    with model.session() as engine:
        patcher = _Patcher(sweep, engine, nodes, generate, progress)
        frame = patcher.run()
    return Patching(_with_integer_columns(frame), {**sweep.describe(engine, patcher.precision_used), "method": method})


def _chosen_nodes(model: Model, options: PatchOptions) -> list[Node]:
    nodes = options.nodes(model.n_layers, node_counts(model.bridge))
    hooks = model.bridge.hook_dict
    if not any(node.hook in hooks for node in nodes):
        raise InputError(f"{model.name} has no {nodes[0].component} in these layers: choose another component.")
    return nodes


def _with_integer_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Gives the columns that number a cell an integer type: pandas' own where any is missing."""
    types = {"position": "Int64"}
    for name in ("layer", "head", "neuron"):
        if name in frame:
            types[name] = "Int64" if frame[name].isna().any() else "int64"
    return frame.astype(types)


class _Patcher:
    """Carries out one call of `patch` on an engine. Afterwards `precision_used` says how the patches were run."""

    def __init__(self, sweep: Sweep, engine: Engine, nodes: Sequence[Node], generate: int, progress: bool) -> None:
        self.sweep = sweep
        self.options = sweep.options
        self.engine = engine
        self.precision_used = engine.precision
        self.generate = generate
        self.progress = progress
        # With receivers, it is the nodes' edges into those that are patched.
        self.stream = ResidualStream(engine, sweep.model.name) if self.options.receivers else None
        self.targets = Targets.of(engine, nodes, self.options, self.stream.graph if self.stream else None)

    def run(self) -> pd.DataFrame:
        """Returns one row for each pair, cell and metric."""
        if self.options.method == "exact":
            self.engine.expect_heavy_use()
            frame = self._exact_rows(len(self.targets.patched), every_cell)
        else:
            frame = self._rows(self._estimating()).assign(exact=False)
        if frame.empty:
            raise InputError(
                f"No pair has an aligned position among positions={self.options.positions!r}: see pair.alignment."
            )
        if self.options.method == "screened":
            frame = self._verified(frame)
        return frame.drop(columns="target")

    def _rows(self, procedure: Procedure) -> pd.DataFrame:
        labels = self.targets.labels() | {"target": np.arange(len(self.targets.patched))}
        is_absent = [not target for target in self.targets.patched]
        values = self.sweep.run(self.engine, procedure, self.progress)
        return self.sweep.frame(self.sweep.rows(of_pair, labels, is_absent) for of_pair in values)

    def _exact_rows(self, n_targets_run: int, is_chosen: CellFilter) -> pd.DataFrame:
        if self.stream is not None:
            procedure = exact_edge_procedure(self.stream, self.targets.patched, "paths", self.generate, is_chosen)
            return self._rows(procedure).assign(exact=True)
        precision = self.sweep.model.precision
        exact = ExactPatching(self.engine, self.targets.patched, precision, self.generate, is_chosen)
        frame = self._rows(Procedure("patch", exact, self.targets.hooks, runs_per_place=n_targets_run))
        self.precision_used = exact.precision_used
        return frame.assign(exact=True)

    def _estimating(self) -> Procedure:
        steps = self.options.integration_steps
        if self.stream is not None:
            return EdgeEstimates(self.stream, steps, self.targets.patched).procedure()
        return Procedure(
            description=self.options.estimator,
            measure=NodeEstimates(self.engine, self.targets.patched, steps),
            # Integration goes from one side's embeddings to the other's.
            kept_names=[*self.targets.hooks, INPUT.hook] if steps else self.targets.hooks,
            values_per_place=len(self.targets.patched),
            held_share=HELD_PASSES_SHARE,
            runs_perturbed_side=self.options.is_denoising and not steps,
        )

    def _verified(self, estimates: pd.DataFrame) -> pd.DataFrame:
        """Runs the cells that screening picks, and puts their exact values in the place of their estimates."""
        cannot_be_estimated = [nodes[0].site.screening == "exact" for nodes in self.targets.nodes]
        reasons = cells_to_verify(estimates, cannot_be_estimated, self.options.top, self.options.patched_side)
        n_targets = len({cell.target for cell in reasons})
        exact = self._exact_rows(n_targets, lambda target, place: (target, place) in reasons)
        return with_exact_values(estimates, exact, reasons)

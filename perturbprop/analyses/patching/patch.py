"""`patch`: one node at a time or several together; exact, estimated or screened."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.edges import EdgeEstimates, exact_work
from perturbprop.analyses.patching.estimates import Estimates
from perturbprop.analyses.patching.exact import Chosen, Exact, Target
from perturbprop.analyses.patching.paths import paths
from perturbprop.analyses.patching.screening import merge_verified, screen
from perturbprop.analyses.patching.specification import Ablation, Direction, Specification
from perturbprop.analyses.patching.stream import Stream
from perturbprop.analyses.patching.sweep import Sweep, Work, check_rows
from perturbprop.engine.architecture import unit_counts
from perturbprop.engine.model import PRECISIONS, ModelLike, Precision, as_model
from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.graph.edges import INPUT
from perturbprop.graph.sites import Component, Method, Node
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.given import MetricLike
from perturbprop.results.patching import Patching

Units = int | Sequence[int] | Sequence[tuple[int, int]]


def patch(
    model: ModelLike,
    pairs: Pairs,
    metric: MetricLike | Sequence[MetricLike] = "kl",
    *,
    component: Component | Sequence[Component] = "head",
    method: Method = "exact",
    layers: int | Sequence[int] | None = None,
    heads: Units | None = None,
    neurons: Units | None = None,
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
    """Set each chosen node to its value in the other run, through the alignment, and score the result.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The clean and perturbed texts, which may tokenize differently.
        metric: A metric's name, a `LogitDiff`, a function from logits [1, pos, vocab] to one number, or a list.
        component: What is patched. `head` is one head's output, `attention` and `mlp` are a block's, and `residual`
            is the stream after it. `pattern` needs pairs that are aligned by index.
        method: `exact` runs every patch. `attribution` estimates all from one gradient, and `integrated` from
            several. `screened` estimates, and then runs the largest.
        layers: The layers to patch, by default all.
        heads: Head numbers such as `[1, 2]`, taken in every chosen layer; or one `(layer, head)` pair, or a list of
            them. For `k` and `v` under grouped-query attention, they count key/value heads.
        neurons: Likewise, for `neuron`.
        together: Patch the whole selection as one set.
        receivers: Path patching: only these see the patch, named as in `a9.h6<q>`, `m8` and `logits`.
        positions: `all`, `edited`, `untouched`, a mark's name, or clean positions, negative from the end.
        by_position: Patch one position at a time, or with `marks` one mark at a time.
        direction: `clean_to_perturbed` asks what restores the perturbed run, and the other what breaks the clean one.
        ablation: Patch in zero, the mean, or the mean at each position, and not the other run's values.
        mean_over: The pairs that an ablation by a mean averages, by default `pairs`. Their side is the one that
            `direction` patches into.
        top: How many cells of each metric screening runs exactly, by default 20.
        steps: How many gradients `integrated` averages, by default 5.
        generate: The length of the continuations of `generation_divergence`.
        precision: Overrides the model's.
        progress: Whether to show a progress bar.

    Returns:
        One row per pair, cell and metric. Its `summary()` has each cell's recovery, and `plot()` the heatmap.
        A sweep of over 5 million rows is refused.

    Example:
        >>> pp.patch(model, pairs, "kl", component=["q", "k", "v"], method="screened").plot()
    """
    given = dict(locals())
    spec = Specification(**{name: given[name] for name in Specification.model_fields if given[name] is not None})
    if mean_over is not None and not spec.needs_means:
        raise InputError("mean_over= gives the pairs that an ablation averages: drop it, or add ablation='mean'.")
    model = as_model(model)
    check_choice("precision", precision or model.precision, PRECISIONS)
    check_count("generate", generate)
    sweep, counts = Sweep(model, pairs, metric, spec, mean_over), unit_counts(model.bridge)
    nodes, known = spec.nodes(model.n_layers, counts), model.bridge.hook_dict
    if not any(node.hook in known for node in nodes):
        raise InputError(f"{model.name} has no {nodes[0].component} in these layers: choose another component.")
    check_rows(sweep.count_rows(1 if together else len(nodes)))
    integrated = spec.steps if spec.estimator == "integrated" else None

    with model.session() as engine:
        stream = Stream(engine, model.name) if spec.receivers else None
        parts: Mapping[Node, Target] = {node: (node,) * (node.hook in known) for node in nodes}
        parts = parts if stream is None else paths(stream.graph, spec, nodes)
        groups = [tuple(parts)] if together else [(node,) for node in parts]
        targets = [tuple(part for node in group for part in parts[node]) for group in groups]
        names = list(dict.fromkeys(node.hook for node in parts if node.hook in known))
        for name in {node.component: node.hook for node in parts if node.hook in known}.values():
            engine.check_writable(name)

        def table(work: Work) -> pd.DataFrame:
            labels, absent = {**_labels(groups), "target": np.arange(len(targets))}, [not target for target in targets]
            outcomes = sweep.outcomes(engine, work, progress)
            return sweep.frame(sweep.rows(engine, outcome, absent, **labels) for outcome in outcomes)

        def exactly(count: int, chosen: Chosen = lambda *_: True) -> tuple[pd.DataFrame, str]:
            if stream is not None:
                work = exact_work(stream, targets, "paths", generate=generate, chosen=chosen)
                return table(work).assign(exact=True), engine.precision
            exact = Exact(engine, targets, precision or model.precision, generate, chosen)
            return table(Work("patch", exact, names, count)).assign(exact=True), exact.precision

        if spec.method == "exact":
            engine.expect_heavy_use()
            frame, ran = exactly(len(targets))
        else:
            if stream is not None:
                work = EdgeEstimates(stream, integrated, targets).work()
            else:
                estimates, kept = (
                    Estimates(engine, targets, counts, integrated),
                    [*names, *[INPUT.hook] * bool(integrated)],
                )
                work = Work(spec.estimator, estimates, kept, 0, spec.into == 1 and not integrated, results=len(targets))
            frame, ran = table(work).assign(exact=False), engine.precision
        if frame.empty:
            raise InputError(f"No pair has an aligned position among positions={positions!r}: see pair.alignment.")
        if spec.method == "screened":
            roles = screen(frame, [group[0].site.screening == "exact" for group in groups], spec.top, spec.into)
            verified, ran = exactly(len({target for target, _ in roles}), lambda *cell: cell in roles)
            frame = merge_verified(frame, verified, roles)
    whole = {
        name: "Int64" if frame[name].isna().any() else "int64" for name in ("layer", "head", "neuron") if name in frame
    }
    frame = frame.drop(columns="target").astype(whole | {"position": "Int64"})
    return Patching(frame, {**sweep.describe(engine, ran), "method": method})


def _labels(groups: Sequence[Sequence[Node]]) -> dict[str, np.ndarray]:
    """The columns that name each group. A set of several nodes has no one layer or head."""

    def label(group: Sequence[Node]) -> dict[str, Any]:
        if len(group) > 1:
            return {"component": "+".join(dict.fromkeys(node.component for node in group))}
        (node,) = group
        return {"component": node.component, "layer": node.layer, _UNIT_COLUMNS[node.site.unit]: node.unit}

    named = list(map(label, groups))
    columns = ["component", "layer", "head", *["neuron"] * any("neuron" in one for one in named)]
    return {name: np.array([one.get(name) for one in named], dtype=object) for name in columns}


_UNIT_COLUMNS = {"head": "head", "kv_head": "head", None: "head", "neuron": "neuron"}

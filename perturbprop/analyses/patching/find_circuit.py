"""`find_circuit`: a score for every edge, and an exact check of the strongest."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.edges import EdgeEstimates, exact_work
from perturbprop.analyses.patching.specification import Specification
from perturbprop.analyses.patching.stream import Stream
from perturbprop.analyses.patching.sweep import Sweep, Work
from perturbprop.engine.base import Engine
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.graph.edges import name_of
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.maths.ranges import ANY, Range
from perturbprop.maths.stats import Moments
from perturbprop.metrics.given import MetricLike
from perturbprop.results.circuits import Circuit, recoveries
from perturbprop.results.ranges import recovery_range

EdgeMethod = Literal["integrated", "attribution", "exact"]
_EXACT_COLUMNS = {"recovery": "exact_recovery", "ci_low": "exact_low", "ci_high": "exact_high", "score": "exact_score"}


def edge_sweep(model: Model, pairs: Pairs, metric: MetricLike, **options: Any) -> Sweep:
    """Circuits take the clean tokens, and ask what is lost when edges carry their perturbed values."""
    sweep = Sweep(model, pairs, metric, Specification(direction="perturbed_to_clean", **options))
    if len(sweep.metrics) > 1:
        raise InputError("A circuit belongs to one metric: give one, and call again for another.")
    if sweep.metrics[0].of_continuations:
        raise InputError(f"Edges cannot be scored by {sweep.metrics[0].name!r}, which reads a generation: use 'kl'.")
    return sweep


def find_circuit(
    model: ModelLike,
    pairs: Pairs,
    metric: MetricLike = "kl",
    *,
    method: EdgeMethod = "integrated",
    steps: int | None = None,
    verify: int = 100,
    progress: bool = True,
) -> Circuit:
    """Score every edge by how much of the clean-to-perturbed gap opens when it alone carries its perturbed value.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The clean and perturbed texts, which may tokenize differently.
        metric: One metric, as for `patch`. Every method but `exact` needs its gradient.
        method: `attribution` takes one gradient, on the clean run. `integrated` averages several between the two
            inputs, and is the more reliable. `exact` runs the model once for every edge.
        steps: How many gradients `integrated` averages, by default 5.
        verify: How many of the strongest edges are also patched exactly.
        progress: Whether to show a progress bar.

    Returns:
        One row per edge, strongest first. Only sums over the pairs are kept, so that a large graph fits.

    Example:
        >>> circuit = pp.find_circuit(model, pairs, "logit_diff")
        >>> circuit.plot(edges=40)
    """
    check_choice("method", method, ("integrated", "attribution", "exact"))
    check_count("verify", verify, least=0)
    model = as_model(model)
    sweep = edge_sweep(model, pairs, metric, method=method, **({} if steps is None else {"steps": steps}))
    with model.session() as engine:
        stream = Stream(engine, model.name)
        graph = stream.graph

        def exactly(indices: np.ndarray, description: str) -> pd.DataFrame:
            work = exact_work(stream, [(edge,) for edge in graph.edges(indices)], description)
            return _summed(sweep, engine, work, progress, recovery_range(sweep.metrics[0].name, sweep.spec.direction))

        if method == "exact":
            engine.expect_heavy_use()
            frame = exactly(np.arange(graph.mask.sum()), "edges")
        else:
            estimates = EdgeEstimates(stream, sweep.spec.steps if method == "integrated" else None)
            frame = _summed(sweep, engine, estimates.work(), progress)
        order = np.argsort(-frame["score"].abs().to_numpy(), kind="stable")
        checked = frame if method == "exact" else frame[:0]
        if verify and method != "exact":
            checked = exactly(order[:verify], "verify").set_index(order[:verify])
    exact = checked[list(_EXACT_COLUMNS)].rename(columns=_EXACT_COLUMNS)
    if frame["recovery"].isna().all():  # the few edges that were verified are no exception
        exact = exact.assign(exact_recovery=np.nan, exact_low=np.nan, exact_high=np.nan)
    ends = {
        role: pd.Categorical.from_codes(codes, list(map(name_of, nodes)))
        for role, nodes, codes in zip(
            ("sender", "receiver"), (graph.senders, graph.receivers), graph.mask.nonzero(), strict=True
        )
    }
    labels = {"model": model.name, **pairs.condition, "metric": sweep.metrics[0].name}
    rows = pd.DataFrame(labels | ends).join([frame, exact]).iloc[order].reset_index(drop=True)
    return Circuit(rows, {**sweep.describe(engine, engine.precision), "method": method})


def _summed(sweep: Sweep, engine: Engine, work: Work, progress: bool, within: Range = ANY) -> pd.DataFrame:
    """Each target's recovery, from running sums over the pairs."""
    moments, gaps, noises = Moments(), [], []
    for outcome in sweep.outcomes(engine, work, progress):
        clean, perturbed = outcome.baselines[:, 0]
        if not np.isnan(clean):
            moments.add(outcome.patched[None, :, 0, 0] - clean, np.array([[perturbed - clean]]))
            gaps.append(perturbed - clean)
            noises.append(sweep.noise(engine, outcome.baselines)[0])
    return recoveries(moments, np.array(gaps), float(np.mean(noises)), within)

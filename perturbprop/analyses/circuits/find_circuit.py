"""`find_circuit`: gives every edge a score, and checks the strongest exactly."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from perturbprop.analyses.circuits.options import CircuitOptions, EdgeMethod
from perturbprop.analyses.circuits.result import Circuit
from perturbprop.analyses.patching.edge_estimates import EdgeEstimates
from perturbprop.analyses.patching.edge_patches import exact_edge_procedure
from perturbprop.analyses.patching.options import PatchOptions
from perturbprop.analyses.patching.recovery import UNBOUNDED, gap_direction, recovery_range, why_undividable
from perturbprop.analyses.patching.residual_stream import ResidualStream
from perturbprop.analyses.patching.sweep import Procedure, Sweep
from perturbprop.engine.base import Engine
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError
from perturbprop.graph.edges import Graph, node_name
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.maths import stats
from perturbprop.maths.ranges import ANY, Range
from perturbprop.metrics.given import MetricLike
from perturbprop.options import takes

_EXACT_COLUMNS = {"recovery": "exact_recovery", "ci_low": "exact_low", "ci_high": "exact_high", "score": "exact_score"}


@takes(CircuitOptions)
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
    """Scores every edge by how much of the clean-to-perturbed gap opens when it alone carries its perturbed value.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The clean and perturbed texts, which may tokenize differently.
        metric: One metric, as for `patch`. Every method but `exact` needs its gradient.
        progress: Whether to show a progress bar.

    Returns:
        One row per edge, strongest first. Only sums over the pairs are kept, so that a large graph fits.

    Example:
        >>> circuit = pp.find_circuit(model, pairs, "logit_diff")
        >>> circuit.plot(edges=40)
    """
    options = CircuitOptions.from_call(locals())
    model = as_model(model)
    sweep = edge_sweep(model, pairs, metric, options.method)
    with model.session() as engine:
        stream = ResidualStream(engine, model.name)
        if options.method == "exact":
            engine.expect_heavy_use()
            scores = _exact_scores(sweep, stream, np.arange(stream.graph.n_edges), "edges", progress)
            verified = scores
        else:
            estimates = EdgeEstimates(stream, options.steps if options.method == "integrated" else None)
            scores = _scores(sweep, engine, estimates.procedure(), progress)
            verified = scores.iloc[:0]
            if options.verify:
                verified = _exact_scores(sweep, stream, _strongest_first(scores)[: options.verify], "verify", progress)

    exact = verified[list(_EXACT_COLUMNS)].rename(columns=_EXACT_COLUMNS)
    if scores["recovery"].isna().all():  # if the gap cannot be divided by, the few verified edges are no exception
        exact = exact.assign(exact_recovery=np.nan, exact_low=np.nan, exact_high=np.nan)
    labels = {"model": model.name, **pairs.condition, "metric": sweep.metrics[0].name}
    rows = pd.DataFrame(labels | _edge_names(stream.graph)).join([scores, exact])
    rows = rows.iloc[_strongest_first(scores)].reset_index(drop=True)
    return Circuit(rows, {**sweep.describe(engine, engine.precision), "method": method})


def edge_sweep(model: Model, pairs: Pairs, metric: MetricLike, method: EdgeMethod = "exact") -> Sweep:
    """Returns the sweep of a circuit, which runs the clean tokens while edges carry their perturbed values."""
    sweep = Sweep(model, pairs, metric, PatchOptions(direction="perturbed_to_clean", method=method))
    if len(sweep.metrics) > 1:
        raise InputError("A circuit belongs to one metric: give one, and call again for another.")
    if sweep.metrics[0].of_continuations:
        raise InputError(f"Edges cannot be scored by {sweep.metrics[0].name!r}, which reads a generation: use 'kl'.")
    sweep.options.check_metrics(sweep.metrics, generate=0)
    return sweep


def _strongest_first(scores: pd.DataFrame) -> Int[np.ndarray, " edge"]:
    return np.argsort(-scores["score"].abs().to_numpy(), kind="stable")


def _edge_names(graph: Graph) -> dict[str, pd.Categorical]:
    """Returns the columns `sender` and `receiver` of all edges, as categories, since each name occurs many times."""
    senders, receivers = graph.all_edges.nonzero()
    return {
        "sender": pd.Categorical.from_codes(senders, list(map(node_name, graph.senders))),
        "receiver": pd.Categorical.from_codes(receivers, list(map(node_name, graph.receivers))),
    }


def _exact_scores(
    sweep: Sweep, stream: ResidualStream, indices: Int[np.ndarray, " edge"], description: str, progress: bool
) -> pd.DataFrame:
    """Patches the edges with these indices one at a time. Their rows are returned under those indices."""
    procedure = exact_edge_procedure(stream, [(edge,) for edge in stream.graph.edges(indices)], description)
    within = recovery_range(sweep.metrics[0].name, sweep.options.direction)
    return _scores(sweep, stream.engine, procedure, progress, within).set_index(indices)


def _scores(sweep: Sweep, engine: Engine, procedure: Procedure, progress: bool, within: Range = ANY) -> pd.DataFrame:
    """Returns one row for each target, from running sums over the pairs."""
    sums = stats.RatioSums()
    gaps = []
    noises = []
    for values in sweep.run(engine, procedure, progress):
        clean, perturbed = values.baselines[:, 0]
        if np.isnan(clean):
            continue
        changes = values.patched[:, 0, 0] - clean  # there is one place, and one metric
        sums.add(changes[None], np.array([[perturbed - clean]]))
        gaps.append(perturbed - clean)
        noises.append(values.noise[0])
    return _summarize(sums, np.array(gaps), float(np.mean(noises)), within)


def _summarize(sums: stats.RatioSums, gaps: Float[np.ndarray, " pair"], noise: float, within: Range) -> pd.DataFrame:
    """`score` is an edge's effect: it is in the metric's units, and positive for what opens the gap."""
    mean_change = sums.numerator / len(gaps)
    recovery = sums.numerator / (gaps.sum() or np.nan)
    low, high = within.clipped(sums.interval(), recovery)
    ratios = {"recovery": recovery, "ci_low": low, "ci_high": high}
    (reason,) = why_undividable(gaps[:, None], noise, np.abs(mean_change).max())
    if reason:
        ratios = {name: np.full(len(recovery), np.nan) for name in ratios}
    elif np.isnan(low).all():
        reason = UNBOUNDED
    p_values = sums.p_value()
    return pd.DataFrame(ratios).assign(
        score=mean_change * gap_direction(gaps),
        n=len(gaps),
        p_value=p_values,
        q_value=stats.false_discovery(p_values),
        reason=reason,
    )

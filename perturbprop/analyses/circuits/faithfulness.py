"""`faithfulness`: how much of the model's behavior a set of edges keeps on its own."""

import reprlib
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from perturbprop.analyses.circuits.find_circuit import edge_sweep
from perturbprop.analyses.circuits.options import FaithfulnessOptions
from perturbprop.analyses.circuits.result import RANKS, Circuit, Faithfulness, Rank
from perturbprop.analyses.patching.edge_patches import Target, exact_edge_procedure
from perturbprop.analyses.patching.residual_stream import ResidualStream
from perturbprop.analyses.patching.sweep import Sweep
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError, as_list, check_choice, check_count
from perturbprop.graph.edges import EdgeMask, End, Graph
from perturbprop.graph.sites import Node
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.given import MetricLike
from perturbprop.options import takes

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)  # Mueller et al. 2025

type NamedEdges = Sequence[tuple[str, str] | str]
type Ranking = Int[np.ndarray, "edge 2"]  # the entries of some edges in a mask, best first


@takes(FaithfulnessOptions)
def faithfulness(
    model: ModelLike,
    pairs: Pairs,
    metric: MetricLike,
    circuit: Circuit | NamedEdges,
    *,
    sizes: int | Sequence[int] | None = None,
    rank: Rank = "absolute",
    seed: int = 0,
    progress: bool = True,
) -> Faithfulness:
    """Runs the clean tokens while every edge outside a set carries its perturbed value, for sets of growing size.

    Faithfulness is (value - perturbed) / (clean - perturbed): 1 with all edges, and 0 with none.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The texts to test on. Other pairs than those that found the circuit make the fairer test.
        metric: One metric, as for `patch`.
        circuit: The result of `find_circuit`; or edges, best first, as ("a9.h9", "logits") or "a9.h9->logits".
        rank: `absolute` ranks by the size of the score. `signed` leaves out what works against the answer, and so can
            exceed 1.
        seed: Seeds the random edges that each size is compared with.
        progress: Whether to show a progress bar.

    Returns:
        The curve over sizes, beside that of random edges.

    Example:
        >>> pp.faithfulness(model, pairs, "logit_diff", circuit, sizes=[10, 100]).summary()
    """
    options = FaithfulnessOptions.from_call(locals())
    check_count("seed", seed, least=0)
    if not isinstance(rank, str):
        raise InputError("rank names a ranking, 'absolute' or 'signed': pass a list of edges as the circuit.")
    check_choice("rank", rank, RANKS)
    model = as_model(model)
    sweep = edge_sweep(model, pairs, metric)
    source = circuit if isinstance(circuit, Circuit) else _parse_edges(circuit)
    if rank == "signed" and not isinstance(source, Circuit):
        raise InputError("rank='signed' needs scores, and a list of edges has none: drop it, or pass the circuit.")

    with model.session() as engine:
        stream = ResidualStream(engine, model.name)
        graph = stream.graph
        if isinstance(source, Circuit):
            ranks = [rank] if options.sizes else list(dict.fromkeys([rank, *RANKS]))
            rankings = {str(name): _ranking_of_circuit(graph, source, name) for name in ranks}
            usual_sizes = [int(share * graph.n_edges) for share in MIB_SHARES]
        else:
            rankings = {"given": _ranking_of_list(graph, source)}
            usual_sizes = [len(rankings["given"])]
        chosen_sizes = _checked_sizes(options.sizes or usual_sizes, rankings)
        rankings["random"] = np.random.default_rng(seed).permutation(np.argwhere(graph.all_edges))
        kept = {(name, size): order[:size] for name, order in rankings.items() for size in chosen_sizes}
        frame = _run_sets(sweep, stream, kept, progress)
    return Faithfulness(frame, {**sweep.describe(engine, engine.precision), "rank": next(iter(rankings))})


def _checked_sizes(sizes: Sequence[int], rankings: Mapping[str, Ranking]) -> list[int]:
    available = min(map(len, rankings.values()))
    if max(sizes) > available:
        raise InputError(f"There are {available:,} edges to choose from, fewer than the size {max(sizes):,}: lower it.")
    return sorted(set(sizes))


def _pruned(graph: Graph, edges: Ranking) -> EdgeMask:
    mask = np.zeros_like(graph.all_edges)
    senders, receivers = edges.T
    mask[senders, receivers] = True
    return graph.pruned(mask)


def _run_sets(
    sweep: Sweep, stream: ResidualStream, kept: Mapping[tuple[str, int], Ranking], progress: bool
) -> pd.DataFrame:
    """Returns each pair's row for each set of kept edges, which are given by their ranking's name and their size."""
    graph = stream.graph
    # Small random sets are all pruned to nothing, so equal sets share one run.
    index_of_set: dict[bytes, int] = {}
    targets: list[Target] = []
    target_of_set = []
    counts = []
    for ranked in kept.values():
        edges = _pruned(graph, ranked)
        key = np.packbits(edges).tobytes()
        if key not in index_of_set:
            index_of_set[key] = len(targets)
            patched = graph.all_edges & ~edges
            targets.append((patched,) if patched.any() else ())
        target_of_set.append(index_of_set[key])
        counts.append(edges.sum())
    labels = {
        "rank": np.array([name for name, _ in kept]),
        "size": np.array([size for _, size in kept]),
        "edges": np.array(counts),
    }

    all_values = sweep.run(stream.engine, exact_edge_procedure(stream, targets, "faithfulness"), progress)
    by_set = (values._replace(patched=values.patched[target_of_set]) for values in all_values)
    frame = sweep.frame(sweep.rows(values, labels) for values in by_set)
    return frame.drop(columns=["position", "direction"]).assign(all_edges=graph.n_edges)


def _parse_edges(given: object) -> list[tuple[str, str]]:
    """Returns the names of each listed edge's sender and receiver."""
    edges = []
    for edge in as_list(given):
        ends = [end.strip() for end in edge.split("->")] if isinstance(edge, str) else as_list(edge)
        if len(ends) != 2 or not all(isinstance(end, str) for end in ends):
            is_plain = isinstance(edge, str | tuple | list)
            shown = reprlib.Repr(maxlevel=1).repr(edge) if is_plain else f"a {type(edge).__name__}"
            raise InputError(
                f"The circuit holds {shown}, which is not an edge: give the result of find_circuit, or a list of "
                "edges such as ('a0.h0', 'logits') or 'a0.h0->logits'."
            )
        sender, receiver = ends
        edges.append((sender, receiver))
    return edges


def _ranking_of_list(graph: Graph, edges: Sequence[tuple[str, str]]) -> Ranking:
    entries = dict.fromkeys(graph.entry(sender, receiver) for sender, receiver in edges)
    return np.array(list(entries), dtype=int).reshape(-1, 2)


def _ranking_of_circuit(graph: Graph, circuit: Circuit, rank: Rank) -> Ranking:
    rows = circuit.ranked(rank)

    def indices(end: End, index_of_node: Mapping[Node, int]) -> Int[np.ndarray, " edge"]:
        index_of_name = {name: index_of_node[graph.node(end, name)] for name in rows[end].unique()}
        return rows[end].map(index_of_name).to_numpy(int)

    senders = indices("sender", graph.senders)
    receivers = indices("receiver", graph.receivers)
    if not graph.all_edges[senders, receivers].all():
        raise InputError("This circuit has edges that the model lacks: pass the model that it was found in.")
    return np.stack([senders, receivers], axis=1)

"""`faithfulness`: how much of the model's behavior a set of edges keeps on its own."""

import reprlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Int

from perturbprop.analyses.patching.edges import exact_work
from perturbprop.analyses.patching.find_circuit import edge_sweep
from perturbprop.analyses.patching.stream import Stream
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError, as_list, check_choice, check_count
from perturbprop.graph.edges import Graph, Mask
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.given import MetricLike
from perturbprop.results.circuits import Circuit, Faithfulness

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)  # Mueller et al. 2025
Edges = Sequence[tuple[str, str] | str]
Ranking = Int[np.ndarray, "edge 2"]  # entries of a mask, best first


def faithfulness(
    model: ModelLike,
    pairs: Pairs,
    metric: MetricLike,
    circuit: Circuit | Edges,
    *,
    sizes: int | Sequence[int] | None = None,
    rank: Literal["absolute", "signed"] | Edges = "absolute",
    seed: int = 0,
    progress: bool = True,
) -> Faithfulness:
    """Run the clean tokens while every edge outside a set carries its perturbed value, for sets of growing size.

    Faithfulness is (value - perturbed) / (clean - perturbed): 1 with all edges, and 0 with none.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The texts to test on. Other pairs than those that found the circuit make the fairer test.
        metric: One metric, as for `patch`.
        circuit: The result of `find_circuit`; or edges, best first, as ("a9.h9", "logits") or "a9.h9->logits".
        sizes: How many of the best edges to keep. By default the whole of a list, and for a circuit the MIB
            benchmark's ten shares of all edges, under both rankings, so that both `cpr` and `cmd` are known.
        rank: `absolute` ranks by the size of the score. `signed` leaves out what works against the answer, and so can
            exceed 1. A list of edges here is used in place of `circuit`.
        seed: Seeds the random edges that each size is compared with.
        progress: Whether to show a progress bar.

    Returns:
        The curve over sizes, beside that of random edges.

    Example:
        >>> pp.faithfulness(model, pairs, "logit_diff", circuit, sizes=[10, 100]).summary()
    """
    check_count("seed", seed, least=0)
    model = as_model(model)
    sweep = edge_sweep(model, pairs, metric)
    if isinstance(rank, str):
        check_choice("rank", rank, ("absolute", "signed"))
    else:
        circuit = rank
    if not isinstance(circuit, Circuit):
        circuit = _ends_of(circuit)
        if isinstance(rank, str) and rank == "signed":
            raise InputError("rank='signed' needs scores, and a list of edges has none: drop it, or pass the circuit.")
    with model.session() as engine:
        stream = Stream(engine, model.name)
        graph, everything = stream.graph, np.argwhere(stream.graph.mask)
        if isinstance(circuit, Circuit):
            ranks = dict.fromkeys([str(rank), *(("absolute", "signed") if sizes is None else ())])
            rankings = {name: _ranked(graph, circuit, name) for name in ranks}
            usual = [int(share * len(everything)) for share in MIB_SHARES]
        else:
            rankings = {"given": _listed(graph, circuit)}
            usual = [len(rankings["given"])]
        counts, most = sorted(set(usual if sizes is None else as_list(sizes))), min(map(len, rankings.values()))
        for count in counts or [None]:
            check_count("A size", count, least=0)
        if counts[-1] > most:
            raise InputError(f"There are {most:,} edges to choose from, fewer than the size {counts[-1]:,}: lower it.")
        rankings["random"] = np.random.default_rng(seed).permutation(everything)
        kept = {(name, count): _kept(graph, order[:count]) for name, order in rankings.items() for count in counts}
        # Small random sets are all pruned to nothing, and need one run between them.
        distinct = {edges.tobytes(): graph.mask & ~edges for edges in kept.values()}
        order = [list(distinct).index(edges.tobytes()) for edges in kept.values()]
        work = exact_work(
            stream, [(patched,) if patched.any() else () for patched in distinct.values()], "faithfulness"
        )
        labels: dict[str, Any] = dict(zip(("rank", "size"), zip(*kept, strict=True), strict=True))
        labels["edges"] = [edges.sum() for edges in kept.values()]
        frame = sweep.frame(
            sweep.rows(engine, outcome._replace(patched=outcome.patched[order]), **labels)
            for outcome in sweep.outcomes(engine, work, progress)
        )
    frame = frame.drop(columns=["position", "direction"]).assign(all_edges=len(everything))
    return Faithfulness(frame, sweep.describe(engine, engine.precision) | {"rank": next(iter(rankings))})


def _kept(graph: Graph, edges: Ranking) -> Mask:
    mask = np.zeros_like(graph.mask)
    mask[tuple(edges.T)] = True
    return graph.pruned(mask)


def _ends_of(edges: Any) -> list[tuple[str, str]]:
    """The names of each listed edge's sender and receiver."""
    found = []
    for edge in as_list(edges):
        ends = [end.strip() for end in edge.split("->")] if isinstance(edge, str) else as_list(edge)
        if len(ends) != 2 or not all(isinstance(end, str) for end in ends):
            what = (
                reprlib.Repr(maxlevel=1).repr(edge)
                if isinstance(edge, str | tuple | list)
                else f"a {type(edge).__name__}"
            )
            raise InputError(
                f"The circuit holds {what}, which is not an edge: give the result of find_circuit, or a list of "
                "edges such as ('a0.h0', 'logits') or 'a0.h0->logits'."
            )
        found.append((ends[0], ends[1]))
    return found


def _listed(graph: Graph, edges: Edges) -> Ranking:
    places = [graph.place(*ends) for ends in edges]
    return np.array(list(dict.fromkeys(places)), dtype=int).reshape(-1, 2)


def _ranked(graph: Graph, circuit: Circuit, rank: str) -> Ranking:
    rows = circuit.ranked(rank)
    columns = []
    for role, index in (("sender", graph.senders), ("receiver", graph.receivers)):
        columns.append(rows[role].map({name: index[graph.node(role, name)] for name in rows[role].unique()}))
    places = np.stack([column.to_numpy(int) for column in columns], axis=1)
    if not graph.mask[tuple(places.T)].all():
        raise InputError("This circuit has edges that the model lacks: pass the model that it was found in.")
    return places

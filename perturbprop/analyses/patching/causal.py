"""`causal_test`: do the heads that score highest matter more than others from the same layers?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perturbprop.analyses.patching.exact import Exact
from perturbprop.analyses.patching.specification import Ablation, Direction, Specification
from perturbprop.analyses.patching.sweep import Sweep, Work, check_rows
from perturbprop.engine.architecture import layers_with
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError, check_count
from perturbprop.graph.sites import Node, hook_names
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.given import MetricLike
from perturbprop.results.figures.heatmaps import as_matrix
from perturbprop.results.heads import HeadScores, Score
from perturbprop.results.patching import CausalTest


def causal_test(
    model: ModelLike,
    pairs: Pairs,
    scores: Any,
    score: Score | None = None,
    *,
    k: Sequence[int] | None = None,
    n_random: int = 99,
    metric: MetricLike | Sequence[MetricLike] = "kl",
    direction: Direction = "clean_to_perturbed",
    ablation: Ablation | None = None,
    seed: int = 0,
    progress: bool = True,
) -> CausalTest:
    """Patch or ablate the top k heads by a score together, for growing k, against sets matched on layer.

    A random set is the top set after the heads of each layer have been permuted, so its curve grows through the
    same layers.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: The clean and perturbed texts.
        scores: The result of `head_scores`, or any [layer, head] tensor.
        score: Which of the head scores ranks the heads, by default `copying`.
        k: The sizes of the sets, by default 1, 2, 4, 8 and 16.
        n_random: How many random sets of each size. The smallest p-value is 2 / (n_random + 1).
        metric: As for `patch`.
        direction: As for `patch`.
        ablation: As for `patch`.
        seed: Seeds the random sets.
        progress: Whether to show a progress bar.

    Returns:
        The curve, the band of the random sets, and `p_value`.

    Example:
        >>> pp.causal_test(model, pairs, pp.head_scores(model, texts), "induction", k=[1, 2, 4]).plot()
    """
    model = as_model(model)
    sweep = Sweep(model, pairs, metric, Specification(direction=direction, ablation=ablation))
    check_count("n_random", n_random)
    check_count("seed", seed, least=0)
    shape = (model.n_layers, model.n_heads)
    if isinstance(scores, HeadScores):
        name: str = score or "copying"
        values = scores.matrix(name)
    elif score is None:
        name, values = "given", as_matrix(scores)
    else:
        raise InputError(f"score={score!r} chooses among the scores of head_scores, and a tensor has one: drop it.")
    attending = layers_with(model.bridge, "z")
    if values.shape != shape or np.isnan(values[attending]).any():
        raise InputError(f"The scores must be {shape[0]} layers by {shape[1]} heads, with none missing.")
    values, count = np.where(np.isin(np.indices(shape)[0], attending), values, np.nan), len(attending) * shape[1]
    sizes = [size for size in (1, 2, 4, 8, 16) if size <= count] if k is None else sorted(set(np.ravel(k).tolist()))
    if not sizes or not all(isinstance(size, int) and 1 <= size <= count for size in sizes):
        raise InputError(f"k={k!r} must hold whole numbers from 1 to {count}.")
    check_rows(sweep.count_rows((n_random + 1) * len(sizes)))

    layers, heads = np.divmod(np.argsort(-values, axis=None, kind="stable"), model.n_heads)
    rng, identity = np.random.default_rng(seed), np.indices(shape)[1]
    rankings = [heads, *(rng.permuted(identity, axis=1)[layers, heads] for _ in range(n_random))]
    sets = [
        tuple(sorted(Node("head", int(layer), int(head)) for layer, head in zip(layers[:size], ranking, strict=False)))
        for ranking in rankings
        for size in sizes
    ]
    distinct = {cells: index for index, cells in enumerate(dict.fromkeys(sets))}
    draws, counts = np.repeat(np.arange(len(rankings)), len(sizes)), np.tile(sizes, len(rankings))

    with model.session() as engine:
        engine.expect_heavy_use()
        work = Work("causal test", Exact(engine, list(distinct)), hook_names(["z"], attending), len(distinct))
        order = [distinct[one] for one in sets]
        frame = sweep.frame(
            sweep.rows(engine, outcome._replace(patched=outcome.patched[order]), draw=draws, k=counts)
            for outcome in sweep.outcomes(engine, work, progress)
        ).drop(columns="position")
    top = [f"{layer}.{head}" for layer, head in zip(layers[: sizes[-1]], heads, strict=False)]
    return CausalTest(frame, {**sweep.describe(engine, engine.precision), "score": name, "heads": top})

"""`causal_test`: do the heads that score highest matter more than others from the same layers?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perturbprop.analyses.patching.sweep import Sweep, select_cells
from perturbprop.analyses.patching.trial import Cell
from perturbprop.engine.architecture import layers_with
from perturbprop.engine.model import as_model
from perturbprop.errors import InputError, check_count
from perturbprop.inputs.pairs import Pairs
from perturbprop.results.figures.heatmaps import as_matrix
from perturbprop.results.heads import HeadScores
from perturbprop.results.patching import CausalTest


def causal_test(
    model: Any,
    pairs: Pairs,
    scores: Any,
    score: str = "copying",
    *,
    k: Sequence[int] | None = None,
    n_random: int = 99,
    metric: Any = "kl",
    direction: str = "clean_to_perturbed",
    ablation: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> CausalTest:
    """Patch or ablate the top k heads by a score together, for growing k, against sets matched on layer.

    `scores` is the result of `head_scores`, or any [layer, head] tensor. A random set is the top set after
    the heads of each layer have been permuted, so its curve grows through the same layers.
    """
    model = as_model(model)
    model.check(pairs)
    check_count("n_random", n_random)
    check_count("seed", seed, least=0)
    shape = (model.n_layers, model.n_heads)
    values = scores.matrix(score) if isinstance(scores, HeadScores) else as_matrix(scores)
    attending = layers_with(model.bridge, "z")
    if values.shape != shape or np.isnan(values[attending]).any():
        raise InputError(f"The scores must be {shape[0]} layers by {shape[1]} heads, with none missing.")
    values, count = np.where(np.isin(np.indices(shape)[0], attending), values, np.nan), len(attending) * shape[1]
    sizes = [size for size in (1, 2, 4, 8, 16) if size <= count] if k is None else sorted(set(np.ravel(k).tolist()))
    if not sizes or not all(isinstance(size, int) and 1 <= size <= count for size in sizes):
        raise InputError(f"k={k!r} must hold whole numbers from 1 to {count}.")

    layers, heads = np.divmod(np.argsort(-values, axis=None, kind="stable"), model.n_heads)
    rng, identity = np.random.default_rng(seed), np.indices(shape)[1]
    rankings = [heads, *(rng.permuted(identity, axis=1)[layers, heads] for _ in range(n_random))]
    sets = [
        tuple(sorted(Cell("head", int(layer), int(head)) for layer, head in zip(layers[:size], ranking, strict=False)))
        for ranking in rankings
        for size in sizes
    ]
    distinct = {cells: index for index, cells in enumerate(dict.fromkeys(sets))}
    draws, counts = np.repeat(np.arange(len(rankings)), len(sizes)), np.tile(sizes, len(rankings))

    cells = select_cells(*shape, "head", None, None)
    sweep = Sweep(model, pairs, metric, cells, direction, "all", ablation, None, 32, "float32")
    with model.session() as engine:
        engine.expect_heavy_use()
        frame = sweep.frame(
            sweep.rows(trial, trial.exact(list(distinct))[[distinct[one] for one in sets]], draw=draws, k=counts)
            for trial in sweep.trials(engine, "causal test", progress)
        )
    top = [f"{layer}.{head}" for layer, head in zip(layers[: sizes[-1]], heads, strict=False)]
    name = score if isinstance(scores, HeadScores) else "given"
    return CausalTest(frame, {**sweep.describe(engine), "score": name, "heads": top})

"""`causal_test`: patches the top heads together, and compares that with random sets from the same layers."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from perturbprop.analyses.causal_test.result import CausalTest
from perturbprop.analyses.heads.result import HeadScores, Score
from perturbprop.analyses.patching.exact import ExactPatching
from perturbprop.analyses.patching.options import Ablation, Direction, PatchOptions
from perturbprop.analyses.patching.sweep import Procedure, Sweep, check_row_count
from perturbprop.engine.architecture import layers_with
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError, as_list, check_count, is_whole_number
from perturbprop.graph.sites import Node, hook_names
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.given import MetricLike
from perturbprop.options import GenerationOptions
from perturbprop.results.figures.heatmaps import as_head_matrix

_USUAL_SIZES = (1, 2, 4, 8, 16)


def causal_test(
    model: ModelLike,
    pairs: Pairs,
    scores: HeadScores | ArrayLike,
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
    """Patches or ablates the top k heads by a score together, for growing k, against sets matched on layer.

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
    sweep = Sweep(model, pairs, metric, PatchOptions(direction=direction, ablation=ablation))
    check_count("n_random", n_random)
    check_count("seed", seed, least=0)
    score_name, values = _score_matrix(scores, score)
    top_heads = _ranked_heads(model, values)
    sizes = _checked_sizes(k, len(top_heads))
    check_row_count(sweep.count_rows((n_random + 1) * len(sizes)))

    # Draw 0 is the top heads themselves.
    rng = np.random.default_rng(seed)
    rankings = [top_heads, *(_permuted_within_layers(top_heads, model, rng) for _ in range(n_random))]
    head_sets = [tuple(sorted(ranking[:size])) for ranking in rankings for size in sizes]
    labels = {"draw": np.repeat(np.arange(len(rankings)), len(sizes)), "k": np.tile(sizes, len(rankings))}
    index_of_set = {heads: index for index, heads in enumerate(dict.fromkeys(head_sets))}  # equal sets are run once
    target_of_set = [index_of_set[heads] for heads in head_sets]

    with model.session() as engine:
        engine.expect_heavy_use()
        exact = ExactPatching(engine, list(index_of_set), generate=GenerationOptions().generate)
        kept_names = hook_names(["z"], layers_with(model.bridge, "z"))
        all_values = sweep.run(engine, Procedure("causal test", exact, kept_names, len(index_of_set)), progress)
        by_set = (of_pair._replace(patched=of_pair.patched[target_of_set]) for of_pair in all_values)
        frame = sweep.frame(sweep.rows(of_pair, labels) for of_pair in by_set)
    names = [f"{head.layer}.{head.number}" for head in top_heads[: max(sizes)]]
    info = {**sweep.describe(engine, engine.precision), "score": score_name, "heads": names}
    return CausalTest(frame.drop(columns="position"), info)


def _score_matrix(scores: HeadScores | ArrayLike, score: Score | None) -> tuple[str, Float[np.ndarray, "layer head"]]:
    """Returns the name and the values of the score that ranks the heads."""
    if isinstance(scores, HeadScores):
        name = score or "copying"
        return name, scores.matrix(name)
    if score is not None:
        raise InputError(f"score={score!r} chooses among the scores of head_scores, and a tensor has one: drop it.")
    return "given", as_head_matrix(scores)


def _ranked_heads(model: Model, values: Float[np.ndarray, "layer head"]) -> list[Node]:
    """Returns the heads of the layers that have attention, highest score first."""
    layers = layers_with(model.bridge, "z")
    if values.shape != (model.n_layers, model.n_heads) or np.isnan(values[layers]).any():
        raise InputError(f"The scores must be {model.n_layers} layers by {model.n_heads} heads, with none missing.")
    heads = [Node("head", layer, number) for layer in layers for number in range(model.n_heads)]
    return [heads[index] for index in np.argsort(-values[layers], axis=None, kind="stable")]


def _checked_sizes(k: Sequence[int] | None, n_heads: int) -> list[int]:
    sizes = [size for size in _USUAL_SIZES if size <= n_heads] if k is None else as_list(k)
    if not sizes or not all(is_whole_number(size) and 1 <= size <= n_heads for size in sizes):
        raise InputError(f"k={k!r} must hold whole numbers from 1 to {n_heads}.")
    return sorted(set(map(int, sizes)))


def _permuted_within_layers(heads: Sequence[Node], model: Model, rng: np.random.Generator) -> list[Node]:
    new_numbers = rng.permuted(np.tile(np.arange(model.n_heads), (model.n_layers, 1)), axis=1)
    return [head._replace(number=int(new_numbers[head.layer, head.number])) for head in heads]

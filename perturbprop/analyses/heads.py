"""`head_scores`: what each head does on clean input."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.copying import OVCircuits, undefined_circuit
from perturbprop.analyses.rows import Rows, broadcast
from perturbprop.engine.activations import Run
from perturbprop.engine.architecture import NO_ATTENTION
from perturbprop.engine.base import Engine
from perturbprop.engine.memory import in_batches
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import check_count
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.perturb import perturb
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.maths.ranges import FRACTION
from perturbprop.maths.stats import share_interval
from perturbprop.progress import progress_bar
from perturbprop.results.heads import HeadScores

REPEAT_LENGTH = 128
REPEATED_SEQUENCES = 8
COPYING_TOKENS = 5000


def head_scores(
    model: ModelLike,
    texts: Any,
    *,
    protocol: str = "aligned",
    max_tokens: int = 128,
    seed: int = 0,
    progress: bool = True,
) -> HeadScores:
    """Previous-token, duplicate, induction and copying scores of every head, each from 0 to 1.

    Args:
        model: A `Model` or a `TransformerBridge`.
        texts: The passages for the previous-token score, or `Pairs`, whose clean side and protocol are then used.
        protocol: `aligned`, or `paper` for no BOS and a copying score from raw weights.
        max_tokens: Cuts each passage.
        seed: Seeds the random tokens that the other three scores use.
        progress: Whether to show a progress bar.

    Returns:
        One row per head. `matrix(score)` gives one score as [layer, head].

    Example:
        >>> pp.head_scores(model, texts).plot("induction")
    """
    model = as_model(model)
    check_count("seed", seed, least=0)
    pairs = (
        texts
        if isinstance(texts, Pairs)
        else perturb(model, texts, "token", 0, max_tokens=max_tokens, protocol=protocol)
    )
    model.check(pairs)
    steps = len(pairs) + REPEATED_SEQUENCES + model.n_layers
    with model.session() as engine, progress_bar(steps, "head scores", progress, "step") as bar:
        previous = _offset_attention(engine, [pair.clean_tokens for pair in pairs], 1, [1], bar.update)
        sequences, length = repeated_sequences(model, pairs.protocol, seed)
        repeats = _offset_attention(engine, sequences, len(sequences[0]) - length, [length, length - 1], bar.update)
        tokens, obstacle = copying_tokens(model, seed).to(engine.device), undefined_circuit(model.bridge)
        copied = np.full((model.n_layers, model.n_heads), np.nan)
        for layer in range(model.n_layers):
            if layer in engine.attention_layers and not obstacle:
                copied[layer] = OVCircuits(model.bridge, pairs.protocol).copied(layer, tokens).sum(-1).tolist()
            bar.update()

    attention = {"previous_token": previous[:, 0], "duplicate": repeats[:, 0], "induction": repeats[:, 1]}
    scores = {name: values.mean(0) for name, values in attention.items()} | {"copying": copied.ravel() / len(tokens)}
    bounds: dict[str, Any] = {name: FRACTION.mean_interval(values) for name, values in attention.items()}
    bounds["copying"] = share_interval(copied.ravel(), len(tokens))
    for name, (low, high) in bounds.items():
        scores |= {f"{name}_low": low, f"{name}_high": high}
    layers, heads = np.divmod(np.arange(copied.size), model.n_heads)
    reason = np.where(np.isin(layers, engine.attention_layers), obstacle, NO_ATTENTION)
    frame = Rows([broadcast(layer=layers, head=heads, **scores, reason=reason)]).to_frame(model=model.name)
    info = {"protocol": pairs.protocol, "passages": len(pairs), "seed": seed}
    return HeadScores(frame, model.describe(engine) | info)


def repeated_sequences(model: Model, protocol: str, seed: int) -> tuple[list[Tensor], int]:
    """Random tokens followed by themselves, and the length of one half."""
    tokenization = Tokenization.of(model, protocol)
    length = min(REPEAT_LENGTH, tokenization.room // 2)
    halves = np.random.default_rng(seed).choice(model.vocabulary.ordinary, (REPEATED_SEQUENCES, length)).tolist()
    return [torch.tensor([*tokenization.prefix, *half, *half]) for half in halves], length


def copying_tokens(model: Model, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).permutation(model.vocabulary.ordinary)[:COPYING_TOKENS])


def _offset_attention(
    engine: Engine, sequences: Sequence[Tensor], first: int, offsets: Sequence[int], advance: Callable[[int], Any]
) -> Float[np.ndarray, "sequence offset head"]:
    """Mean attention from each position t, from `first` on, to t - offset. Heads of all layers are in one axis."""
    names = hook_names(["pattern"], engine.attention_layers)

    def mean_at(run: Run, offset: int) -> Float[Tensor, " head"]:
        means = torch.full((engine.n_layers, engine.n_heads), torch.nan, device=engine.device)
        for layer in engine.attention_layers:
            means[layer] = run["pattern", layer].diagonal(-offset, 1, 2)[:, first - offset :].float().mean(1)
        return means.flatten()

    def work(batch: Sequence[Tensor]) -> list[Tensor]:
        return [torch.stack([mean_at(run, offset) for offset in offsets]).cpu() for run in engine.run(batch, names)]

    longest, means = max(map(len, sequences)), []
    size = min(engine.batch_size(longest), engine.fitting(engine.kept_floats(longest, names)))
    for done in in_batches(sequences, size, work):
        means += done
        advance(len(done))
    return torch.stack(means).double().numpy()

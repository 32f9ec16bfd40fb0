"""`head_scores`: what each head does on clean input.

Three scores are a head's mean attention to the position at a fixed distance back. In text, the previous token is 1
back. In random tokens that repeat after n, the duplicate is n back, and the token that followed it, which an induction
head reads, n - 1 back. The fourth score, copying, is read from the weights.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from perturbprop.analyses.heads.copying import OVCircuits, why_undefined
from perturbprop.analyses.heads.result import HeadScores
from perturbprop.analyses.row_blocks import RowBlocks, broadcast
from perturbprop.engine.activations import Run
from perturbprop.engine.architecture import NO_ATTENTION
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.memory import in_batches
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.engine.transfers import constant, download
from perturbprop.errors import check_count
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.files.passages import Texts
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.perturb import perturb
from perturbprop.inputs.vocabulary import Tokenization
from perturbprop.maths.ranges import FRACTION
from perturbprop.maths.stats import share_interval
from perturbprop.progress import progress_bar

REPEAT_LENGTH = 128
REPEATED_SEQUENCES = 8
COPYING_TOKENS = 5000


def head_scores(
    model: ModelLike,
    texts: Texts | Pairs,
    *,
    protocol: str = "aligned",
    max_tokens: int = 128,
    seed: int = 0,
    progress: bool = True,
) -> HeadScores:
    """Gives every head its previous-token, duplicate, induction and copying score, each from 0 to 1.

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
    if isinstance(texts, Pairs):
        pairs = texts
    else:  # at a rate of 0, this only tokenizes and cuts the texts
        pairs = perturb(model, texts, "token", 0, max_tokens=max_tokens, protocol=protocol)
    model.check(pairs)
    repeated, period = repeated_sequences(model, pairs.protocol, seed)
    tokens = copying_tokens(model, seed)

    n_steps = len(pairs) + REPEATED_SEQUENCES + model.n_layers
    with model.session() as engine, progress_bar(n_steps, "head scores", progress, "step") as bar:
        (previous,) = _attention_at_distances(engine, [pair.clean_tokens for pair in pairs], 1, [1], bar)
        second_half = len(repeated[0]) - period
        duplicate, induction = _attention_at_distances(engine, repeated, second_half, [period, period - 1], bar)
        n_copied = _count_copied(engine, pairs.protocol, tokens, bar).ravel()

    by_sequence = {"previous_token": previous, "duplicate": duplicate, "induction": induction}
    columns = {score: values.mean(0) for score, values in by_sequence.items()}
    columns["copying"] = n_copied / len(tokens)
    for score, values in by_sequence.items():
        columns[f"{score}_low"], columns[f"{score}_high"] = FRACTION.mean_interval(values)
    columns["copying_low"], columns["copying_high"] = share_interval(n_copied, len(tokens))
    layers, heads = np.divmod(np.arange(len(n_copied)), model.n_heads)
    reason = np.where(np.isin(layers, engine.attention_layers), why_undefined(model.bridge), NO_ATTENTION)
    frame = RowBlocks([broadcast(layer=layers, head=heads, **columns, reason=reason)]).to_frame(model=model.name)
    return HeadScores(
        frame, {**model.describe(engine), "protocol": pairs.protocol, "passages": len(pairs), "seed": seed}
    )


def repeated_sequences(model: Model, protocol: str, seed: int) -> tuple[list[Tokens], int]:
    """Returns sequences of random tokens followed by themselves, and the length of one half."""
    tokenization = Tokenization.of(model, protocol)
    length = min(REPEAT_LENGTH, tokenization.room // 2)
    halves = np.random.default_rng(seed).choice(model.vocabulary.ordinary, (REPEATED_SEQUENCES, length)).tolist()
    return [torch.tensor([*tokenization.prefix, *half, *half]) for half in halves], length


def copying_tokens(model: Model, seed: int) -> Int[Tensor, " token"]:
    """Returns the random tokens on which copying is measured."""
    return torch.from_numpy(np.random.default_rng(seed).permutation(model.vocabulary.ordinary)[:COPYING_TOKENS])


def _count_copied(
    engine: Engine, protocol: str, tokens: Int[Tensor, " token"], bar: tqdm
) -> Float[np.ndarray, "layer head"]:
    counts = np.full((engine.n_layers, engine.n_heads), np.nan)
    circuits = None if why_undefined(engine.bridge) else OVCircuits(engine, protocol)
    for layer in range(engine.n_layers):
        if circuits is not None and layer in engine.attention_layers:
            counts[layer] = circuits.copied(layer, constant(tokens, engine.device)).sum(-1).tolist()
        bar.update()
    return counts


def _attention_at_distances(
    engine: Engine, sequences: Sequence[Tokens], first: int, distances: Sequence[int], bar: tqdm
) -> Float[np.ndarray, "distance sequence head"]:
    """Returns the mean attention from each position, from `first` on, to the one that lies each distance back.

    The heads of all layers are in one axis.
    """
    names = hook_names(["pattern"], engine.attention_layers)

    def mean_attention(run: Run, distance: int) -> Float[Tensor, " head"]:
        means = torch.full((engine.n_layers, engine.n_heads), torch.nan, device=engine.device)
        for layer in engine.attention_layers:
            diagonal = run["pattern", layer].diagonal(-distance, dim1=1, dim2=2)  # it starts at position `distance`
            means[layer] = diagonal[:, first - distance :].float().mean(1)
        return means.flatten()

    def measure(batch: Sequence[Tokens]) -> list[Float[Tensor, "distance head"]]:
        runs = engine.run(batch, names)
        return download([torch.stack([mean_attention(run, distance) for distance in distances]) for run in runs])

    longest = max(map(len, sequences))
    batch_size = min(engine.batch_size(longest), engine.fitting(engine.kept_floats(longest, names)))
    by_sequence = []
    for measured in in_batches(sequences, batch_size, measure):
        by_sequence += measured
        bar.update(len(measured))
    return torch.stack(by_sequence, dim=1).double().numpy()

"""`word_recovery`: by layer, how far a model has rebuilt an edited word, against another word in its place."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.conditions import checked_conditions
from perturbprop.analyses.row_blocks import RowBlock, RowBlocks, broadcast
from perturbprop.analyses.shared_prefixes import resuming, run_common_prefix, samples_at_once
from perturbprop.analyses.word_recovery.controls import ControlledWord, Word, words_with_controls
from perturbprop.analyses.word_recovery.result import WordRecovery
from perturbprop.engine.activations import Run, keeping
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.memory import in_batches
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.engine.transfers import constant
from perturbprop.errors import InputError, check_count
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.progress import progress_bar


def word_recovery(
    model: ModelLike, pairs: Pairs | Sequence[Pairs], *, seed: int = 0, progress: bool = True
) -> WordRecovery:
    """Measures, after each layer, how near an edited word's state is to the clean word's.

    At the word's last token, d is 1 - cosine between the clean and the perturbed residual. The control puts another
    pair's edited word in that place. Recovery is 1 - mean d / mean control d: 1 if the model has rebuilt the word, and
    0 if it is no nearer to it than to another. Without the control, d would mislead, as all late states are alike.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pairs: One condition or a list of them, each with edits to different words in at least two pairs.
        seed: Decides which word is whose control.
        progress: Whether to show a progress bar.

    Returns:
        One row per edited word and layer. `.summary()` gives each layer's recovery with its interval.

    Example:
        >>> pp.word_recovery(model, [pp.perturb(model, texts, kind, edits=1) for kind in ("split", "swap")]).plot()
    """
    model = as_model(model)
    conditions = checked_conditions(model, pairs)
    check_count("seed", seed, least=0)
    words_by_condition = [_checked_words(condition, seed) for condition in conditions]
    n_measured = sum(map(len, words_by_condition))

    frames = []
    with model.session() as engine, progress_bar(n_measured, "word_recovery", progress) as bar:
        names = _kept_names(engine)
        for condition, words_by_pair in zip(conditions, words_by_condition, strict=True):
            prefix = run_common_prefix(engine, [pair.clean_tokens for pair in condition], names)
            batch_size = samples_at_once(engine, [len(pair.perturbed_tokens) for pair in condition], prefix, names)
            rows = RowBlocks()
            for n_pairs, block in in_batches(words_by_pair, batch_size, partial(_measure, engine, prefix)):
                rows.add(block)
                bar.update(n_pairs)
            frames.append(rows.to_frame(model=model.name, **condition.condition))
    excluded = sum(len(condition.samples) for condition in conditions) - n_measured
    return WordRecovery(pd.concat(frames, ignore_index=True), {**model.describe(engine), "excluded": excluded})


def _checked_words(condition: Pairs, seed: int) -> list[list[ControlledWord]]:
    words_by_pair = words_with_controls(condition, seed)
    if not words_by_pair:
        raise InputError(
            f"Word recovery needs two pairs with different edited words, as each is the other's control, and "
            f"{condition.perturbation!r} has none: give more texts, or make sure of an edit in each with edits=1."
        )
    return words_by_pair


def _residual_names(engine: Engine) -> list[str]:
    return hook_names(["resid_post"], range(engine.n_layers))


def _kept_names(engine: Engine) -> list[str]:
    return [*_residual_names(engine), *engine.prefix_names]


def _measure(
    engine: Engine, prefix: Run | None, words_by_pair: Sequence[Sequence[ControlledWord]]
) -> tuple[int, RowBlock]:
    """Returns how many pairs were measured, and their words' rows."""
    # Nothing after a pair's last edited word bears on any state that is read, so the runs end there.
    last_words = [words[-1].word for words in words_by_pair]
    clean_rows = [resuming(word.pair.clean_tokens[: word.place.clean.stop], prefix) for word in last_words]
    clean_runs = engine.run(clean_rows, _kept_names(engine))
    perturbed_rows = [
        resuming(word.pair.perturbed_tokens[: word.place.perturbed.stop], clean)
        for word, clean in zip(last_words, clean_runs, strict=True)
    ]
    perturbed_runs = engine.run(perturbed_rows, _kept_names(engine))

    residuals = _residual_names(engine)
    clean_states = []
    perturbed_states = []
    control_rows = []
    for words, clean, perturbed in zip(words_by_pair, clean_runs, perturbed_runs, strict=True):
        for word, control in words:
            clean_states.append(_state_at(clean, word.place.clean[-1], residuals))
            perturbed_states.append(_state_at(perturbed, word.place.perturbed[-1], residuals))
            control_rows.append(resuming(_with_control(word, control, engine.context), perturbed))
    control_states = _last_states(engine, control_rows, residuals)

    # The cosines are near 1, and so are taken in float64, on the CPU as MPS has none.
    reference = torch.stack(clean_states).cpu().double()
    return len(words_by_pair), broadcast(
        **_word_columns([controlled for words in words_by_pair for controlled in words]),
        layer=np.arange(engine.n_layers),
        distance=1 - F.cosine_similarity(reference, torch.stack(perturbed_states).cpu().double(), dim=-1),
        control_distance=1 - F.cosine_similarity(reference, control_states.cpu().double(), dim=-1),
    )


def _word_columns(words: Sequence[ControlledWord]) -> dict[str, np.ndarray]:
    """Returns the columns that describe each word, shaped to broadcast against the layers."""
    columns = {
        "sample": [word.pair.sample for word, _ in words],
        "position": [word.place.clean[-1] for word, _ in words],
        "clean_word": [word.clean for word, _ in words],
        "perturbed_word": [word.perturbed for word, _ in words],
        "control_word": [control.perturbed for _, control in words],
        "added_tokens": [len(word.place.perturbed) - len(word.place.clean) for word, _ in words],
    }
    return {name: np.array(values)[:, None] for name, values in columns.items()}


def _state_at(run: Run, position: int, residuals: Sequence[str]) -> Float[Tensor, "layer d_model"]:
    return torch.stack([run.activations[name][position] for name in residuals])


def _with_control(word: Word, control: Word, context: int) -> Tokens:
    """Returns the perturbed text up to a word, and then its control. If that is too long, the text's start goes."""
    before = word.pair.perturbed_tokens[: word.place.perturbed.start]
    return torch.cat([before, control.perturbed_tokens])[-context:]


def _last_states(engine: Engine, rows: Sequence[Row], residuals: Sequence[str]) -> Float[Tensor, "row layer d_model"]:
    """Returns the residuals at each row's last token. `Engine.run` would also copy every earlier position."""

    def work(indices: Sequence[int], batch: Batch) -> dict[int, Tensor]:
        kept: dict[str, Tensor] = {}
        engine.forward(batch, keeping(residuals, kept))
        members = torch.arange(len(indices), device=engine.device)
        last_columns = constant([row.length - 1 for row in batch.rows], engine.device)
        states = torch.stack([kept[name][members, last_columns] for name in residuals], dim=1)
        return dict(zip(indices, states, strict=True))

    by_index: dict[int, Tensor] = {}
    for states in engine.batched(rows, work):
        by_index |= states
    return torch.stack([by_index[index] for index in range(len(rows))])

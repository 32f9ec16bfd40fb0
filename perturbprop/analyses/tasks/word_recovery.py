"""`word_recovery`: by layer, how far a model has rebuilt an edited word, against another word in its place."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.conditions import checked_conditions
from perturbprop.analyses.rows import Columns, Rows, broadcast
from perturbprop.analyses.tasks.sharing import common_start, resuming, samples_at_once
from perturbprop.engine.activations import Run, keeping
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.memory import in_batches
from perturbprop.engine.model import ModelLike, as_model
from perturbprop.errors import InputError, check_count
from perturbprop.graph.sites import hook_names
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.pairs.regions import EditedWord
from perturbprop.progress import progress_bar
from perturbprop.results.word_recovery import WordRecovery


class Word(NamedTuple):
    """An edited word of a pair, with its spelling on each side."""

    pair: Pair
    place: EditedWord
    clean: str
    perturbed: str
    identity: str  # what makes two clean words the same word
    spaced: bool  # whether the perturbed word's first token holds a space

    @property
    def tokens(self) -> Tokens:
        return self.pair.perturbed_tokens[self.place.perturbed.start : self.place.perturbed.stop]


Trials = list[tuple[Word, Word]]  # the edited words of one pair, each with its control


def word_recovery(
    model: ModelLike, pairs: Pairs | Sequence[Pairs], *, seed: int = 0, progress: bool = True
) -> WordRecovery:
    """Measure, after each layer, how near an edited word's state is to the clean word's.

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
    plans = [plan_trials(condition, seed) for condition in conditions]
    for condition, plan in zip(conditions, plans, strict=True):
        if not plan:
            raise InputError(
                f"Word recovery needs two pairs with different edited words, as each is the other's control, and "
                f"{condition.perturbation!r} has none: give more texts, or make sure of an edit in each with edits=1."
            )
    frames = []
    with model.session() as engine, progress_bar(sum(map(len, plans)), "word_recovery", progress) as bar:
        residuals = hook_names(["resid_post"], range(engine.n_layers))
        names = [*residuals, *engine.prefix_names]
        for condition, plan in zip(conditions, plans, strict=True):
            start = common_start(engine, [pair.clean_tokens for pair in condition], names)
            size = samples_at_once(engine, [len(pair.perturbed_tokens) for pair in condition], start, names)
            rows = Rows()
            for done, found in in_batches(plan, size, partial(_measure, engine, residuals, start)):
                rows.add(found)
                bar.update(done)
            frames.append(rows.to_frame(model=model.name, **condition.condition))
    excluded = sum(len(condition.samples) for condition in conditions) - sum(map(len, plans))
    return WordRecovery(pd.concat(frames, ignore_index=True), {**model.describe(engine), "excluded": excluded})


def plan_trials(pairs: Pairs, seed: int) -> list[Trials]:
    """For each pair that has some, its edited words with their controls."""
    words = [word for pair in pairs for word in _words(pair)]
    order = [words[index] for index in np.random.default_rng(seed).permutation(len(words))]
    controls = {id(word): _control(order, index) for index, word in enumerate(order)}
    trials: dict[int, Trials] = defaultdict(list)
    for word in words:
        if (control := controls[id(word)]) is not None:
            trials[word.pair.sample].append((word, control))
    return list(trials.values())


def _words(pair: Pair) -> list[Word]:
    """The edited words, without punctuation marks and without position 0, whose state is unlike any other."""
    words = []
    for place in pair.edited_words:
        clean, perturbed = pair.spelling(place)
        identity = "".join(filter(str.isalnum, clean)).casefold()
        if identity and min(place.clean[-1], place.perturbed[-1]) > 0:
            first = pair.vocabulary.token_bytes(int(pair.perturbed_tokens[place.perturbed.start]))
            words.append(Word(pair, place, clean, perturbed, identity, first.startswith(b" ")))
    return words


def _control(order: Sequence[Word], index: int) -> Word | None:
    """The next word of a random order that is another word of another pair, if possible with the same spacing."""
    word, fallback = order[index], None
    for step in range(1, len(order)):
        other = order[(index + step) % len(order)]
        if other.pair is not word.pair and other.identity != word.identity:
            if other.spaced == word.spaced:
                return other
            fallback = fallback or other
    return fallback


def _measure(
    engine: Engine, residuals: Sequence[str], start: Run | None, plan: Sequence[Trials]
) -> tuple[int, Columns]:
    # Nothing after a pair's last edited word bears on any state that is read.
    names, last = [*residuals, *engine.prefix_names], [trials[-1][0] for trials in plan]
    clean = engine.run([resuming(word.pair.clean_tokens[: word.place.clean.stop], start) for word in last], names)
    texts = [word.pair.perturbed_tokens[: word.place.perturbed.stop] for word in last]
    perturbed = engine.run(list(map(resuming, texts, clean, strict=True)), names)
    trials = [(index, word, control) for index, own in enumerate(plan) for word, control in own]

    def state(run: Run, position: int) -> Float[Tensor, "layer d_model"]:
        return torch.stack([run.activations[name][position] for name in residuals])

    reference = torch.stack([state(clean[index], word.place.clean[-1]) for index, word, _ in trials]).double()
    edited = torch.stack([state(perturbed[index], word.place.perturbed[-1]) for index, word, _ in trials])
    rows = [resuming(_with_control(word, control, engine.context), perturbed[index]) for index, word, control in trials]
    controlled = _last_states(engine, rows, residuals)
    labels = {
        "sample": [word.pair.sample for _, word, _ in trials],
        "position": [word.place.clean[-1] for _, word, _ in trials],
        "clean_word": [word.clean for _, word, _ in trials],
        "perturbed_word": [word.perturbed for _, word, _ in trials],
        "control_word": [control.perturbed for *_, control in trials],
        "added_tokens": [len(word.place.perturbed) - len(word.place.clean) for _, word, _ in trials],
    }
    return len(plan), broadcast(
        **{name: np.array(values)[:, None] for name, values in labels.items()},
        layer=np.arange(len(residuals)),
        distance=1 - F.cosine_similarity(reference, edited.double(), dim=-1),
        control_distance=1 - F.cosine_similarity(reference, controlled.double(), dim=-1),
    )


def _with_control(word: Word, control: Word, context: int) -> Tokens:
    """The perturbed text up to a word, then its control. At the context's very end, the text's start makes room."""
    return torch.cat([word.pair.perturbed_tokens[: word.place.perturbed.start], control.tokens])[-context:]


def _last_states(engine: Engine, rows: Sequence[Row], residuals: Sequence[str]) -> Float[Tensor, "row layer d_model"]:
    """The residuals at each row's last token. `Engine.run` would also copy every earlier position for each row."""

    def work(indices: Sequence[int], batch: Batch) -> dict[int, Tensor]:
        kept: dict[str, Tensor] = {}
        engine.forward(batch, keeping(residuals, kept))
        places, last = torch.arange(len(indices)), torch.tensor([row.length - 1 for row in batch.rows])
        return dict(zip(indices, torch.stack([kept[name][places, last] for name in residuals], 1), strict=True))

    found = {index: states for done in engine.batched(rows, work) for index, states in done.items()}
    return torch.stack([found[index] for index in range(len(rows))])

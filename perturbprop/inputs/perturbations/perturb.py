"""`perturb`: passages or a task's questions to pairs, under either protocol."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from perturbprop.errors import InputError, check_choice, check_count, check_rate
from perturbprop.inputs.alignment import diff
from perturbprop.inputs.pairs.builder import PairBuilder, edited_share
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.inputs.perturbations.kinds.record import CannotAct, Edited, Noise, Perturbation, Synonyms
from perturbprop.inputs.perturbations.windows import Window, Windows, windows

if TYPE_CHECKING:
    from perturbprop.engine.model import ModelLike

OwnFunction = Callable[[str, float, np.random.Generator], str]
DEFAULT_RATE = 0.3


def perturb(
    model: "ModelLike",
    texts: Any,
    kind: str | OwnFunction,
    rate: float | None = None,
    seed: int = 0,
    *,
    edits: int | None = None,
    only: Any = None,
    max_tokens: int | None = None,
    protocol: str = "aligned",
    synonyms: Synonyms | None = None,
    name: str | None = None,
) -> Pairs:
    """Perturb each text, or each question of a task, and align it with its clean form.

    Args:
        model: Its tokenizer reads the texts.
        texts: Passages, or a task from `load_task`. Of a task's prompts, only the question is edited.
        kind: `char`, `typo`, `token`, `shuffle`, `word`, `synonym`, `delete`, `insert`, `swap`, `case`, `space`,
            `homoglyph`, `split`, or a function `(text, rate, rng) -> str`.
        rate: The share of letters, words or tokens to edit: 0.3, unless `edits` is given.
        seed: With the kind and the text, it decides the edits.
        edits: An exact number of edits for each text. A text that has no room for them is excluded.
        only: Where the edits may fall: for each text or for all, a word (wherever it stands whole), a span
            `(start, end)` of characters, or a compiled regex.
        max_tokens: Passages are cut to this many tokens, by default 128. A task's prompts are never cut.
        protocol: `aligned`, or `paper` to compare with the published figures.
        synonyms: Replaces WordNet with a function from a lower-case word to its synonyms.
        name: What the `perturbation` column calls these pairs, by default the kind.

    Returns:
        The pairs. With `edits`, kinds are compared by that number, and `rate` is the mean rate that it comes to.

    Example:
        >>> pairs = pp.perturb(model, ["The capital of France is"], "swap", edits=1, only="France")
    """
    builder = PairBuilder(model, protocol)
    found = windows(builder, texts, max_tokens, only=only)
    pairs = make_pairs(builder, found, kind, rate, seed, synonyms, edits)
    return replace(pairs, perturbation=name or pairs.perturbation).announced()


def passage_rng(seed: int, kind: str, text: str) -> np.random.Generator:
    """Randomness that depends on the seed, the kind and the text, and on nothing else."""
    digest = hashlib.sha256(f"{seed}\0{kind}\0{text}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))


def checked_rate(rate: float | None, edits: int | None, protocol: str) -> float:
    """The rate to perturb at, which is NaN where an exact number of edits takes its place."""
    if edits is None:
        check_rate(DEFAULT_RATE if rate is None else rate)
        return DEFAULT_RATE if rate is None else rate
    check_count("edits", edits, least=0)
    if rate is not None:
        raise InputError(f"Both rate={rate} and edits={edits} say how much to edit: give one of them.")
    if protocol == "paper":
        raise InputError("The paper protocol cuts a text after editing it, which would lose edits: use 'aligned'.")
    return float("nan")


def make_pairs(
    builder: PairBuilder,
    found: Windows,
    kind: str | OwnFunction,
    rate: float | None,
    seed: int,
    synonyms: Synonyms | None = None,
    edits: int | None = None,
) -> Pairs:
    """Perturb the windows. Unlike `perturb`, this is silent about exclusions and may return no pair."""
    rate = checked_rate(rate, edits, builder.protocol)
    check_count("seed", seed, least=0)
    if not callable(kind):
        check_choice("perturbation", kind, PERTURBATIONS)
    record = _own(kind) if callable(kind) else PERTURBATIONS[kind]
    if edits is not None and not record.countable:
        raise InputError(f"{record.name!r} makes no separate edits that edits= could count: give it a rate.")

    edited: dict[int, Edited] = {}
    vocabulary, idle = builder.vocabulary, rate == 0 or edits == 0
    for sample, window in found.items():
        _, ids, ends = window.encoded
        by_token = record.level == "token"
        editable = window.editable_tokens(vocabulary) if by_token else window.editable_characters(vocabulary)
        rng = passage_rng(seed, record.name, window.text)
        noise = Noise(rng, rate, builder.protocol, vocabulary, editable, synonyms, edits, ends - window.start)
        try:
            if not idle and not editable.any():
                raise CannotAct(_nothing_editable(window, builder))
            if by_token:
                new = ids if idle else record.function(ids, noise)
                builder.add_tokens(sample, window.encoded, new, editable, found.cut)
            else:
                edited[sample] = Edited(window.text, diff("", ""), 0.0) if idle else record.function(window.text, noise)
        except CannotAct as reason:
            builder.excluded[sample] = str(reason)

    whole = [_in_place(one, found[sample]) for sample, one in edited.items()]
    encoded = vocabulary.encode([one.text for one in whole])
    for sample, one, new in zip(edited, whole, encoded, strict=True):
        old = found[sample].encoded
        if not callable(kind) and vocabulary.is_markup(new.ids).sum() > vocabulary.is_markup(old.ids).sum():
            builder.excluded[sample] = "the edits happened to spell a special token"
        else:
            builder.add_texts(sample, old, new if len(one.spans) else old, one.spans, one.achieved_rate, found.cut)
    return Pairs.collected(builder, record.name, rate, seed, edits)


def _nothing_editable(window: Window, builder: PairBuilder) -> str:
    if window.editable_characters(builder.vocabulary).any():
        return "no whole token lies in the part that may be edited"
    return "the text holds nothing but special tokens"


def _in_place(edited: Edited, window: Window) -> Edited:
    """An edited question back inside its prompt."""
    whole = window.encoded.text
    text = whole[: window.start] + edited.text + whole[window.end :]
    return Edited(text, edited.spans + window.start, edited.achieved_rate)


def _own(function: OwnFunction) -> Perturbation:
    """A user's function, called on each stretch of text that may be edited."""

    def edit(text: str, noise: Noise) -> Edited:
        new = ""
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(noise.editable)) + 1), len(text)]):
            piece = function(text[start:end], noise.rate, noise.rng) if noise.editable[start] else text[start:end]
            if not isinstance(piece, str):
                raise InputError(f"A perturbation function must return the new text, not {type(piece).__name__}.")
            new += piece
        spans = diff(text, new)
        return Edited(new, spans, edited_share(spans, text))

    name = getattr(function, "__name__", "custom")
    return Perturbation(name, edit, "text", False, 1, "Your own function.", countable=False)

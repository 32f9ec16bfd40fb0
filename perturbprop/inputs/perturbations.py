"""`perturb`: passages to pairs, under either protocol."""

import hashlib
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from perturbprop.errors import InputError, check_choice, check_count, check_rate
from perturbprop.inputs.alignment import diff
from perturbprop.inputs.edits import PERTURBATIONS, TEXT_LEVEL, TOKEN_LEVEL, CannotAct, Edited, Noise, Synonyms
from perturbprop.inputs.pairs import PairBuilder, Pairs, edited_share
from perturbprop.inputs.texts import as_passages
from perturbprop.inputs.vocabulary import Encoded

Perturbation = Callable[[str, float, np.random.Generator], str]


def perturb(
    model: Any,
    texts: Any,
    kind: str | Perturbation,
    rate: float = 0.3,
    seed: int = 0,
    *,
    max_tokens: int = 128,
    protocol: str = "aligned",
    synonyms: Synonyms | None = None,
) -> Pairs:
    """Perturb each text, and align it with its clean form.

    `kind` is `char`, `typo`, `token`, `shuffle`, `word`, `synonym`, or a function `(text, rate, rng) -> str`.
    `synonyms` replaces WordNet with a function from a lower-case word to its synonyms.
    """
    builder = PairBuilder(model, protocol)
    return make_pairs(builder, windows(builder, as_passages(texts), max_tokens), kind, rate, seed, synonyms).announced()


class Windows(dict[int, Encoded]):
    """The span of each usable sample that gets perturbed, and how many tokens are kept afterwards."""

    cut: int | None = None


def windows(builder: PairBuilder, passages: list[str], max_tokens: int, first_sample: int = 0) -> Windows:
    """Under `aligned` the first `max_tokens` of each passage; under `paper` all of it, to be cut later."""
    check_count("max_tokens", max_tokens)
    spans, length = Windows(), min(max_tokens, builder.tokenization.room)
    encoded = builder.vocabulary.encode(passages)
    if length < max_tokens and any(len(one.ids) > length for one in encoded):
        warnings.warn(f"The model has room for {length} tokens of text, so passages are cut there.", stacklevel=3)
    if builder.protocol == "paper":
        spans.cut = length
    for sample, whole in enumerate(encoded, first_sample):
        span = whole if spans.cut else whole.cut(length)
        if span is not whole and span.text[-1:].isspace():
            # Trailing spaces split differently once nothing follows them.
            span = builder.vocabulary.encode([span.text])[0].cut(length)
        if builder.usable(sample, len(builder.with_bos(span.ids[:length]))):
            spans[sample] = span
    return spans


def passage_rng(seed: int, kind: str, text: str) -> np.random.Generator:
    """Randomness that depends on the seed, the kind and the text, and on nothing else."""
    digest = hashlib.sha256(f"{seed}\0{kind}\0{text}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))


def make_pairs(
    builder: PairBuilder,
    spans: Windows,
    kind: str | Perturbation,
    rate: float,
    seed: int,
    synonyms: Synonyms | None = None,
) -> Pairs:
    """Perturb the windows. Unlike `perturb`, this is silent about exclusions and may return no pair."""
    check_rate(rate)
    check_count("seed", seed, least=0)
    if callable(kind):
        name, edit = getattr(kind, "__name__", "custom"), _own(kind)
    else:
        check_choice("perturbation", kind, PERTURBATIONS)
        name, edit = kind, TEXT_LEVEL.get(kind)  # type: ignore[assignment]

    edited: dict[int, Edited] = {}
    vocabulary = builder.vocabulary
    for sample, span in spans.items():
        editable = ~vocabulary.is_markup(span.ids)
        if edit is not None:
            editable = _by_character(editable, span)
        noise = Noise(passage_rng(seed, name, span.text), rate, builder.protocol, vocabulary, editable, synonyms)
        try:
            if rate and not editable.any():
                raise CannotAct("the text holds nothing but special tokens")
            if edit is None:
                ids = TOKEN_LEVEL[name](span.ids, noise) if rate else span.ids
                builder.add_tokens(sample, span.ids[: spans.cut], ids[: spans.cut])
            else:
                edited[sample] = edit(span.text, noise) if rate else Edited(span.text, diff("", ""), 0.0)
        except CannotAct as reason:
            builder.excluded[sample] = str(reason)

    encoded = vocabulary.encode([one.text for one in edited.values()])
    for (sample, one), new in zip(edited.items(), encoded, strict=True):
        old = spans[sample]
        if not callable(kind) and vocabulary.is_markup(new.ids).sum() > vocabulary.is_markup(old.ids).sum():
            builder.excluded[sample] = "the edits happened to spell a special token"
        else:
            builder.add_texts(sample, old, new if len(one.spans) else old, one.spans, one.achieved_rate, spans.cut)
    return builder.build(name, rate, seed)


def _by_character(by_token: np.ndarray, span: Encoded) -> np.ndarray:
    """A mask over tokens as a mask over characters."""
    mask = np.ones(len(span.text), dtype=bool)
    for token in np.flatnonzero(~by_token):
        mask[span.ends[token - 1] if token else 0 : span.ends[token]] = False
    return mask


def _own(function: Perturbation) -> Callable[[str, Noise], Edited]:
    """A user's function, called on each stretch of text between special tokens."""

    def edit(text: str, noise: Noise) -> Edited:
        new = ""
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(noise.editable)) + 1), len(text)]):
            piece = function(text[start:end], noise.rate, noise.rng) if noise.editable[start] else text[start:end]
            if not isinstance(piece, str):
                raise InputError(f"A perturbation function must return the new text, not {type(piece).__name__}.")
            new += piece
        spans = diff(text, new)
        return Edited(new, spans, edited_share(spans, text))

    return edit

"""`perturb`: edits each text or question, and pairs it with its clean form."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from perturbprop.errors import InputError, check_choice, check_count, check_rate
from perturbprop.inputs.alignment import as_edits, diff, edited_share
from perturbprop.inputs.files.passages import Texts
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from perturbprop.inputs.perturbations.noise import CannotAct, Edited, Noise, Synonyms
from perturbprop.inputs.perturbations.record import Perturbation
from perturbprop.inputs.perturbations.windows import Only, Window, Windows, find_windows
from perturbprop.inputs.tasks.task import Task
from perturbprop.inputs.vocabulary import TokenizerSource, Vocabulary

type OwnFunction = Callable[[str, float, np.random.Generator], str]

DEFAULT_RATE = 0.3


def perturb(
    model: TokenizerSource,
    texts: Texts | Task,
    kind: str | OwnFunction,
    rate: float | None = None,
    seed: int = 0,
    *,
    edits: int | None = None,
    only: Only | None = None,
    max_tokens: int | None = None,
    protocol: str = "aligned",
    synonyms: Synonyms | None = None,
    name: str | None = None,
) -> Pairs:
    """Perturbs each text, or each question of a task, and aligns it with its clean form.

    Args:
        model: Its tokenizer reads the texts.
        texts: Passages, or a task from `load_task`. Of a task's prompts, only the question is edited.
        kind: A built-in kind's name, such as `typo`, `swap`, `token` or `synonym`; docs/method.md has them all. Or a
            function `(text, rate, rng) -> str`.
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
    windows = find_windows(builder, texts, max_tokens, only=only)
    pairs = perturb_windows(builder, windows, kind, rate, seed, synonyms, edits)
    return replace(pairs, perturbation=name or pairs.perturbation).report_exclusions()


def passage_rng(seed: int, kind: str, text: str) -> np.random.Generator:
    """Returns randomness that depends on the seed, the kind and the text, and on nothing else."""
    digest = hashlib.sha256(f"{seed}\0{kind}\0{text}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest[:16]))


def checked_rate(rate: float | None, edits: int | None, protocol: str) -> float:
    """Returns the rate to perturb at, which is NaN where an exact number of edits takes its place."""
    if edits is None:
        rate = DEFAULT_RATE if rate is None else rate
        check_rate(rate)
        return rate
    check_count("edits", edits, least=0)
    if rate is not None:
        raise InputError(f"Both rate={rate} and edits={edits} say how much to edit: give one of them.")
    if protocol == "paper":
        raise InputError("The paper protocol cuts a text after editing it, which would lose edits: use 'aligned'.")
    return float("nan")


def perturb_windows(
    builder: PairBuilder,
    windows: Windows,
    kind: str | OwnFunction,
    rate: float | None,
    seed: int,
    synonyms: Synonyms | None = None,
    edits: int | None = None,
) -> Pairs:
    """Makes the windows' pairs. Unlike `perturb`, this is silent about exclusions, and may return no pair."""
    rate = checked_rate(rate, edits, builder.protocol)
    check_count("seed", seed, least=0)
    perturbation = _record_of(kind)
    if edits is not None and not perturbation.countable:
        raise InputError(f"{perturbation.name!r} makes no separate edits that edits= could count: give it a rate.")

    vocabulary = builder.vocabulary
    edits_tokens = perturbation.level == "token"
    asks_for_nothing = rate == 0 or edits == 0
    edited_texts: dict[int, Edited] = {}
    for sample, window in windows.by_sample.items():
        editable = window.editable_tokens(vocabulary) if edits_tokens else window.editable_characters(vocabulary)
        noise = Noise(
            rng=passage_rng(seed, perturbation.name, window.text),
            rate=rate,
            protocol=builder.protocol,
            vocabulary=vocabulary,
            editable=editable,
            synonyms=synonyms,
            edits=edits,
            token_ends=window.encoded.ends - window.start,
        )
        try:
            if not asks_for_nothing and not editable.any():
                raise CannotAct(_why_nothing_is_editable(window, vocabulary))
            if edits_tokens:
                ids = window.encoded.ids
                edited_ids = ids if asks_for_nothing else perturbation.function(ids, noise)
                builder.add_edited_tokens(sample, window.encoded, edited_ids, editable, windows.cut)
            elif asks_for_nothing:
                edited_texts[sample] = Edited(window.text, as_edits([]), 0.0)
            else:
                edited_texts[sample] = perturbation.function(window.text, noise)
        except CannotAct as reason:
            builder.excluded[sample] = str(reason)
    _add_edited_texts(builder, windows, edited_texts, may_add_special_tokens=callable(kind))
    return Pairs.from_builder(builder, perturbation.name, rate, seed, edits)


def _add_edited_texts(
    builder: PairBuilder, windows: Windows, edited_texts: Mapping[int, Edited], may_add_special_tokens: bool
) -> None:
    """Tokenizes all the edited texts in one call, each inside its prompt, and adds their pairs."""
    vocabulary = builder.vocabulary
    wholes = {sample: _inside_prompt(edited, windows.by_sample[sample]) for sample, edited in edited_texts.items()}
    encoded = vocabulary.encode([whole.text for whole in wholes.values()])
    for (sample, whole), perturbed in zip(wholes.items(), encoded, strict=True):
        clean = windows.by_sample[sample].encoded
        has_more_markup = vocabulary.is_markup(perturbed.ids).sum() > vocabulary.is_markup(clean.ids).sum()
        if has_more_markup and not may_add_special_tokens:
            builder.excluded[sample] = "the edits happened to spell a special token"
            continue
        if not len(whole.spans):
            perturbed = clean  # a passage that was cut short may tokenize otherwise when it is read again
        builder.add_edited_text(sample, clean, perturbed, whole.spans, whole.achieved_rate, windows.cut)


def _why_nothing_is_editable(window: Window, vocabulary: Vocabulary) -> str:
    if window.editable_characters(vocabulary).any():
        return "no whole token lies in the part that may be edited"
    return "the text holds nothing but special tokens"


def _inside_prompt(edited: Edited, window: Window) -> Edited:
    whole = window.encoded.text
    text = whole[: window.start] + edited.text + whole[window.end :]
    return Edited(text, edited.spans + window.start, edited.achieved_rate)


def _record_of(kind: str | OwnFunction) -> Perturbation:
    """Returns a built-in kind's record, or makes one of a user's function."""
    if not callable(kind):
        check_choice("perturbation", kind, PERTURBATIONS)
        return PERTURBATIONS[kind]

    def edit_each_stretch(text: str, noise: Noise) -> Edited:
        # The function sees only the stretches that may be edited, one at a time.
        boundaries = np.flatnonzero(np.diff(noise.editable)) + 1
        edited = ""
        for start, end in pairwise([0, *boundaries, len(text)]):
            stretch = text[start:end]
            if noise.editable[start]:
                stretch = kind(stretch, noise.rate, noise.rng)
            if not isinstance(stretch, str):
                raise InputError(f"A perturbation function must return the new text, not {type(stretch).__name__}.")
            edited += stretch
        edits = diff(text, edited)
        return Edited(edited, edits, edited_share(edits, text))

    return Perturbation(name=getattr(kind, "__name__", "custom"), function=edit_each_stretch, countable=False)

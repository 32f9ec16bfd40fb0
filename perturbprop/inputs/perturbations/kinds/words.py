"""Perturbations that replace whole words: `word` and `synonym`."""

import re
from itertools import accumulate, pairwise

import numpy as np

from perturbprop.errors import InputError
from perturbprop.inputs.perturbations.kinds.characters import masked
from perturbprop.inputs.perturbations.kinds.record import CannotAct, Edited, Noise, Perturbation
from perturbprop.inputs.synonyms import all_synonyms, common_synonyms

_PARTS = re.compile(r"(\W*)(.*?)(\W*)")


def _split(text: str, noise: Noise) -> list[str]:
    """The editable words at the odd places, and what lies between them at the even ones."""
    parts = re.split(r"(\S+)", masked(text, noise))
    if len(parts) == 1:
        raise CannotAct("there is no word to replace")
    if noise.editable.all():
        return parts
    return [text[start:end] for start, end in pairwise([0, *accumulate(map(len, parts))])]


def _with_words(parts: list[str], new: dict[int, str]) -> Edited:
    edited = parts.copy()
    places = sorted(2 * word + 1 for word in new if new[word] != parts[2 * word + 1])
    for place in places:
        edited[place] = new[place // 2]
    bounds = np.array(places, dtype=np.int64)[:, None] + np.array([-1, 0])
    spans = np.hstack([np.cumsum(list(map(len, side)))[bounds] for side in (parts, edited)])
    return Edited("".join(edited), spans, len(places) / (len(parts) // 2))


def word(text: str, noise: Noise) -> Edited:
    parts, pool = _split(text, noise), noise.vocabulary.word_pool
    if not pool:
        raise CannotAct("word cannot act, as the tokenizer's first 10,000 ids hold no word")
    n = len(parts) // 2
    chosen = noise.rng.permutation(n)[: noise.count(n)].tolist()
    new = noise.draw(pool, [parts[2 * place + 1] for place in chosen])
    return _with_words(parts, dict(zip(chosen, new, strict=True)))


def synonym(text: str, noise: Noise) -> Edited:
    aligned = noise.protocol == "aligned"
    look_up = noise.synonyms or (common_synonyms if aligned else all_synonyms)
    parts = _split(text, noise)
    n = len(parts) // 2
    count, new, any_found = noise.count(n), dict[int, str](), False
    for tried, (place, draw) in enumerate(zip(noise.rng.permutation(n).tolist(), noise.rng.random(n), strict=True)):
        enough = (len(new) if aligned else tried) >= count
        if enough and any_found:
            break
        old = parts[2 * place + 1]
        before, core, after = ("", old, "") if old.isalpha() else _PARTS.fullmatch(old).groups()  # type: ignore[union-attr]
        # A capital inside a sentence marks a name, such as Mark, which WordNet would take for the common word.
        name = core.istitle() and place > 0 and parts[2 * place - 1].rstrip("\"')”’")[-1:] not in ".!?:"
        options = look_up(core.lower()) if core and not (name and look_up is common_synonyms) else ()
        if isinstance(options, str):
            raise InputError(f"The synonym function must return a list of words, not the string {options!r}.")
        options = sorted(options or ())  # a set's order depends on PYTHONHASHSEED
        if noise.edits is not None:
            options = [option for option in options if _cased_like(core, option) != core]
        if options:
            any_found = True
            if not enough:
                new[place] = before + _cased_like(core, options[int(draw * len(options))]) + after
    if not any_found:
        raise CannotAct("synonym cannot act, as no word has a synonym")
    noise.require(len(new))
    return _with_words(parts, new)


def _cased_like(old: str, new: str) -> str:
    if len(old) > 1 and old.isupper():
        return new.upper()
    return new[:1].upper() + new[1:] if old[0].isupper() else new


KINDS = [
    Perturbation("word", word, "text", False, 1, "Replaces words by random ones."),
    Perturbation("synonym", synonym, "text", False, 1, "Replaces words by WordNet synonyms."),
]

"""Perturbations that replace whole words: `word` and `synonym`."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

from perturbprop.errors import InputError
from perturbprop.inputs.perturbations.record import Perturbation
from perturbprop.inputs.synonyms import all_synonyms, common_synonyms
lazy from perturbprop.inputs.alignment import as_edits
lazy from perturbprop.inputs.perturbations.noise import CannotAct, Edited, Noise, Synonyms

_WITH_PUNCTUATION = re.compile(r"(\W*)(.*?)(\W*)")


class _Words:
    """A text, divided into its editable words and the gaps around them. There is one gap more than words."""

    def __init__(self, text: str, noise: Noise) -> None:
        parts = re.split(r"(\S+)", noise.masked(text))
        if len(parts) == 1:
            raise CannotAct("there is no word to replace")
        if not noise.editable.all():  # the gaps must hold what the mask has hidden
            parts = [text[start:end] for start, end in pairwise([0, *accumulate(map(len, parts))])]
        self.gaps = parts[0::2]
        self.words = parts[1::2]

    def with_replacements(self, replacements: Mapping[int, str]) -> Edited:
        """Returns the text in which the words with these indices are replaced."""
        pieces = []
        edits = []
        clean_length = 0
        edited_length = 0
        for index, (gap, old) in enumerate(zip(self.gaps, self.words, strict=False)):
            new = replacements.get(index, old)
            clean_length += len(gap) + len(old)
            edited_length += len(gap) + len(new)
            pieces += [gap, new]
            if new != old:
                edits.append((clean_length - len(old), clean_length, edited_length - len(new), edited_length))
        return Edited("".join(pieces) + self.gaps[-1], as_edits(edits), len(edits) / len(self.words))

    def opens_sentence(self, index: int) -> bool:
        return index == 0 or self.words[index - 1].rstrip("\"')”’")[-1:] in ".!?:"


def word(text: str, noise: Noise) -> Edited:
    divided = _Words(text, noise)
    pool = noise.vocabulary.word_pool
    if not pool:
        raise CannotAct("word cannot act, as the tokenizer's first 10,000 ids hold no word")
    random_order = noise.rng.permutation(len(divided.words))
    chosen = random_order[: noise.count(len(divided.words))].tolist()
    new_words = noise.replacements(pool, [divided.words[index] for index in chosen])
    return divided.with_replacements(dict(zip(chosen, new_words, strict=True)))


def synonym(text: str, noise: Noise) -> Edited:
    """Under `aligned`, words are tried until enough have been replaced. Under `paper`, each try counts."""
    is_aligned = noise.protocol == "aligned"
    thesaurus = noise.synonyms or (common_synonyms if is_aligned else all_synonyms)
    divided = _Words(text, noise)
    count = noise.count(len(divided.words))
    random_order = noise.rng.permutation(len(divided.words)).tolist()
    draws = noise.rng.random(len(divided.words))

    replacements: dict[int, str] = {}
    has_any_synonym = False
    for tried, (index, draw) in enumerate(zip(random_order, draws, strict=True)):
        has_enough = (len(replacements) if is_aligned else tried) >= count
        # Even with enough, the search goes on until it is known that the text has any synonym at all.
        if has_enough and has_any_synonym:
            break
        if options := _synonyms_in_place(divided, index, thesaurus, noise):
            has_any_synonym = True
            if not has_enough:
                replacements[index] = options[int(draw * len(options))]
    if not has_any_synonym:
        raise CannotAct("synonym cannot act, as no word has a synonym")
    noise.require_room(len(replacements))
    return divided.with_replacements(replacements)


def _synonyms_in_place(divided: _Words, index: int, thesaurus: Synonyms, noise: Noise) -> list[str]:
    """Returns a word's synonyms in a fixed order, each with the word's own case and punctuation."""
    match = _WITH_PUNCTUATION.fullmatch(divided.words[index])
    assert match is not None
    before, core, after = match.groups()
    # A capital inside a sentence marks a name, such as Mark, which WordNet would take for the common word.
    is_name = core.istitle() and not divided.opens_sentence(index)
    if not core or (is_name and thesaurus is common_synonyms):
        return []
    found = thesaurus(core.lower())
    if isinstance(found, str):
        raise InputError(f"The synonym function must return a list of words, not the string {found!r}.")
    options = [_cased_like(core, option) for option in sorted(found or ())]  # a set's order would vary between runs
    if noise.edits is not None:  # an exact number counts real changes
        options = [option for option in options if option != core]
    return [before + option + after for option in options]


def _cased_like(old: str, new: str) -> str:
    if len(old) > 1 and old.isupper():
        return new.upper()
    if old[0].isupper():
        return new[:1].upper() + new[1:]
    return new


KINDS = [
    Perturbation(name="word", function=word, description="Replaces words by random ones.", colour="#56B4E9"),
    Perturbation(name="synonym", function=synonym, description="Replaces words by WordNet synonyms.", colour="#CC79A7"),
]

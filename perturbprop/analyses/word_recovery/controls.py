"""Gives each edited word its control: another pair's edited word, which will be put in its place."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perturbprop.engine.base import Tokens
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.pairs.regions import EditedWord


class Word(NamedTuple):
    """An edited word of a pair.

    Attributes:
        pair: The pair that it is in.
        place: Its positions on each side.
        clean: Its spelling on the clean side.
        perturbed: Its spelling on the perturbed side.
        identity: Its clean letters and digits in one case, by which two words count as the same.
        has_space: Whether its first perturbed token holds a space.
    """

    pair: Pair
    place: EditedWord
    clean: str
    perturbed: str
    identity: str
    has_space: bool

    @property
    def perturbed_tokens(self) -> Tokens:
        return self.pair.perturbed_tokens[self.place.perturbed.start : self.place.perturbed.stop]


class ControlledWord(NamedTuple):
    word: Word
    control: Word


def words_with_controls(pairs: Pairs, seed: int) -> list[list[ControlledWord]]:
    """Returns, for each pair that has any, its edited words with their controls, in the order of its text."""
    words = [word for pair in pairs for word in _edited_words(pair)]
    order = np.random.default_rng(seed).permutation(len(words))
    shuffled = [words[index] for index in order]
    place_in_shuffled = np.argsort(order)

    by_sample = defaultdict(list)
    for word, place in zip(words, place_in_shuffled.tolist(), strict=True):
        if (control := _next_other_word(shuffled, place)) is not None:
            by_sample[word.pair.sample].append(ControlledWord(word, control))
    return list(by_sample.values())


def _edited_words(pair: Pair) -> list[Word]:
    """Punctuation marks are left out, and so is a word at position 0, whose state is unlike any other."""
    words = []
    for place in pair.edited_words:
        clean, perturbed = pair.spelling(place)
        identity = "".join(filter(str.isalnum, clean)).casefold()
        if identity and place.clean[-1] > 0 and place.perturbed[-1] > 0:
            first_token = int(pair.perturbed_tokens[place.perturbed.start])
            has_space = pair.vocabulary.token_bytes(first_token).startswith(b" ")
            words.append(Word(pair, place, clean, perturbed, identity, has_space))
    return words


def _next_other_word(shuffled: Sequence[Word], place: int) -> Word | None:
    """Returns the next word after this place that is another word of another pair, if possible with like spacing."""
    word = shuffled[place]
    with_other_spacing = None
    for step in range(1, len(shuffled)):
        other = shuffled[(place + step) % len(shuffled)]
        if other.pair is word.pair or other.identity == word.identity:
            continue
        if other.has_space == word.has_space:
            return other
        with_other_spacing = with_other_spacing or other
    return with_other_spacing

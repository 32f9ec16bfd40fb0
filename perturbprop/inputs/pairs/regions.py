"""Places in a pair that mean the same in every pair: the edited words, the roles around them, and users' marks."""

from collections.abc import Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from perturbprop.errors import InputError
from perturbprop.inputs.alignment import in_one_word, occurrences

ROLES = ("edited", "next", "later", "last")


class EditedWord(NamedTuple):
    """The positions of one edited word on each side. The last of each are aligned with each other."""

    clean: range
    perturbed: range


def edited_words(
    tokens: Sequence[list[int]], labels: Sequence[list[str]], alignment: Sequence[Sequence[int]]
) -> list[EditedWord]:
    """Cut both sides wherever an aligned token ends a word on each, and keep the stretches that differ.

    `tokens` and `labels` are given by side. Two words that an edit has joined are one stretch.
    """
    ends = [_word_ends(side) for side in labels]
    words, clean_start, perturbed_start = [], 0, 0
    for clean, perturbed in alignment:
        if ends[0][clean] and ends[1][perturbed]:
            if tokens[0][clean_start : clean + 1] != tokens[1][perturbed_start : perturbed + 1]:
                words.append(EditedWord(range(clean_start, clean + 1), range(perturbed_start, perturbed + 1)))
            clean_start, perturbed_start = clean + 1, perturbed + 1
    return words


def _word_ends(labels: list[str]) -> list[bool]:
    """Whether each token is the last of a word or mark. An empty label is the start of a character."""
    ends, following = [], ""
    for label in reversed(labels):
        ends.append(bool(label) and not in_one_word(label[-1], following[:1]))
        following = label or following
    return ends[::-1]


def roles(words: Sequence[EditedWord], aligned: Sequence[int], last: int) -> dict[str, list[int]]:
    """The clean positions of each of `ROLES`. The last position may also be edited or next, but is never later."""
    inside = {position for word in words for position in word.clean}
    after = {word.clean.stop for word in words} - inside
    first = min(inside, default=last)
    return {
        "edited": [position for position in aligned if position in inside],
        "next": [position for position in aligned if position in after],
        "later": [position for position in aligned if first < position < last and position not in inside | after],
        "last": [last],
    }


def locate(name: str, place: Any, labels: list[str], sample: int) -> int:
    """The position that a mark stands for: a position as it is, or the last token of a text's last occurrence."""
    if isinstance(place, str):
        text, wanted = "".join(labels), place.strip() or place
        # "Al" means the name before it means the start of "Also".
        whole = occurrences(wanted, text)
        if not place or wanted not in text:
            raise InputError(f"The mark {name} is {place[:80]!r}, which the clean text of sample {sample} lacks.")
        end = whole[-1][1] if whole else text.rindex(wanted) + len(wanted)
        return position_reading(end, labels)
    if isinstance(place, bool) or not isinstance(place, Integral) or not -len(labels) <= int(place) < len(labels):
        raise InputError(
            f"The mark {name} is {repr(place)[:80]} for sample {sample}: "
            f"give a text, or a position from {-len(labels)} to {len(labels) - 1}."
        )
    return int(place) % len(labels)


def position_reading(characters: int, labels: list[str]) -> int:
    """The first position at which a model has read that many characters."""
    return int(np.searchsorted(list(accumulate(map(len, labels))), characters))


def moved(position: int, old_labels: list[str], new_labels: list[str], growth: int = 0) -> int:
    """A position under another tokenizer. Text is counted from the end, as the two may start with another BOS.

    `growth` is how many more characters follow the question in the new chat template. The end stays the end.
    """
    unread = sum(map(len, old_labels[position + 1 :]))
    return position_reading(sum(map(len, new_labels)) - (unread and max(0, unread + growth)), new_labels)

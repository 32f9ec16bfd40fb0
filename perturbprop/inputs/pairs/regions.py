"""Finds places that mean the same in every pair: the edited words, the roles around them, and users' marks."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from perturbprop.errors import InputError, is_whole_number
from perturbprop.inputs.alignment import in_one_word, occurrences

ROLES = ("edited_word", "next", "later", "last")
# These values of `positions=` choose tokens by whether they were edited, so no mark may be named so.
EDIT_SELECTIONS = ("all", "edited", "untouched")


class EditedWord(NamedTuple):
    """The positions of one edited word on each side. The last of each are aligned with each other."""

    clean: range
    perturbed: range


def find_edited_words(
    tokens: Sequence[list[int]], labels: Sequence[list[str]], alignment: Sequence[Sequence[int]]
) -> list[EditedWord]:
    """Cuts both sides wherever an aligned token ends a word on each, and returns the stretches that differ.

    `tokens` and `labels` are given by side. Two words that an edit has joined are one stretch.
    """
    clean_tokens, perturbed_tokens = tokens
    ends_clean_word, ends_perturbed_word = map(_ends_word, labels)
    words = []
    clean_start = 0
    perturbed_start = 0
    for clean_last, perturbed_last in alignment:
        if not (ends_clean_word[clean_last] and ends_perturbed_word[perturbed_last]):
            continue
        clean_stop = clean_last + 1
        perturbed_stop = perturbed_last + 1
        if clean_tokens[clean_start:clean_stop] != perturbed_tokens[perturbed_start:perturbed_stop]:
            words.append(EditedWord(range(clean_start, clean_stop), range(perturbed_start, perturbed_stop)))
        clean_start = clean_stop
        perturbed_start = perturbed_stop
    return words


def _ends_word(labels: list[str]) -> list[bool]:
    """Returns whether each token is the last of a word or mark. An empty label is only the start of a character."""
    ends = []
    following = ""
    for label in reversed(labels):
        ends.append(bool(label) and not in_one_word(label[-1], following[:1]))
        following = label or following
    return ends[::-1]


def role_positions(words: Sequence[EditedWord], aligned: Sequence[int], last: int) -> dict[str, list[int]]:
    """Returns the clean positions of each of `ROLES`.

    The last position may also be in an edited word or next to one, but it is never `later`.

    Args:
        words: The edited words.
        aligned: The clean positions that are aligned.
        last: The last clean position.
    """
    inside = {position for word in words for position in word.clean}
    following = {word.clean.stop for word in words} - inside
    later = set(range(min(inside, default=last) + 1, last)) - inside - following
    return {
        "edited_word": [position for position in aligned if position in inside],
        "next": [position for position in aligned if position in following],
        "later": [position for position in aligned if position in later],
        "last": [last],
    }


def mark_position(name: str, place: object, labels: list[str], sample: int) -> int:
    """Returns the position that a mark stands for: a position as it is, or a text's last token where it last occurs."""
    if isinstance(place, str):
        text = "".join(labels)
        wanted = place.strip() or place
        if not wanted or wanted not in text:
            raise InputError(f"The mark {name} is {place[:80]!r}, which the clean text of sample {sample} lacks.")
        # A whole word is preferred: "Al" means the name before it means the start of "Also".
        if as_whole_word := occurrences(wanted, text):
            _, end = as_whole_word[-1]
        else:
            end = text.rindex(wanted) + len(wanted)
        return position_after_reading(end, labels)
    if not is_whole_number(place) or not -len(labels) <= place < len(labels):
        raise InputError(
            f"The mark {name} is {repr(place)[:80]} for sample {sample}: "
            f"give a text, or a position from {-len(labels)} to {len(labels) - 1}."
        )
    return int(place) % len(labels)


def position_after_reading(characters: int, labels: list[str]) -> int:
    """Returns the first position at which a model has read that many characters."""
    return int(np.searchsorted(list(accumulate(map(len, labels))), characters))

"""The typos that people make, in any alphabet, and `split`, their control.

A word is a run of letters, and a letter takes its accents and vowel signs with it. Readers and models lean on a word's
first letter, and typists rarely miss it, so only `case` and `homoglyph` touch it.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex

from perturbprop.inputs.perturbations.kinds.keyboard import NEIGHBOURS
from perturbprop.inputs.perturbations.kinds.record import CannotAct, Edited, Noise, Perturbation

_WORD = regex.compile(r"(\p{L}\p{M}*)+")
# Each group is a Latin letter, followed by the Cyrillic and Greek letters that most fonts draw like it.
_LOOK_ALIKES = (
    "aа cс dԁ eе hһ iі jј oоο pр qԛ sѕ vν wԝ xх yу AАΑ BВΒ CС EЕΕ HНΗ IІΙ JЈ KКΚ MМΜ NΝ OОΟ PРΡ SЅ TТΤ XХΧ YΥ ZΖ"
)
_HOMOGLYPHS = {letter: group.replace(letter, "") for group in _LOOK_ALIKES.split() for letter in group}


class Letter(NamedTuple):
    start: int
    end: int
    text: str


class Change(NamedTuple):
    """The characters from `start` to `end` become `new`."""

    start: int
    end: int
    new: str


def _words(text: str, noise: Noise) -> list[list[Letter]]:
    """The editable letters of each word that has some."""
    words = (
        [Letter(start, end, text[start:end]) for start, end in word.spans(1) if noise.editable[start:end].all()]
        for word in _WORD.finditer(text)
    )
    return [word for word in words if word]


def _is_inner(letter: Letter, text: str) -> bool:
    """Whether another letter stands before this one, editable or not."""
    return letter.start > 0 and regex.match(r"[\p{L}\p{M}]", text[letter.start - 1]) is not None


def _letters(text: str, noise: Noise) -> list[Letter]:
    return [letter for word in _words(text, noise) for letter in word]


def _pick(options: Sequence[Change], noise: Noise) -> Change:
    return options[int(noise.rng.integers(len(options)))]


def _apply(text: str, changes: Sequence[Change], units: int) -> Edited:
    pieces, spans, done, growth = [], [], 0, 0
    for start, end, new in sorted(changes):
        pieces += [text[done:start], new]
        spans.append((start, end, start + growth, start + growth + len(new)))
        done, growth = end, growth + len(new) - (end - start)
    return Edited("".join(pieces) + text[done:], np.array(spans, dtype=np.int64).reshape(-1, 4), len(spans) / units)


def _edit_some(text: str, noise: Noise, units: Sequence[Sequence[Change]], lacking: str) -> Edited:
    """Make one of a unit's possible changes, in as many units as the rate or `edits` asks for.

    A unit is a letter or a word. One that has no possible change still counts towards the rate.
    """
    possible = [options for options in units if options]
    if not possible:
        raise CannotAct(f"there is no {lacking}")
    chosen = noise.sample(len(possible), noise.count(len(units)))
    return _apply(text, [_pick(possible[index], noise) for index in chosen], len(units))


def _for_inner_letters(text: str, noise: Noise, changes: Callable[[Letter], list[Change]]) -> Edited:
    units = [changes(letter) if _is_inner(letter, text) else [] for letter in _letters(text, noise)]
    return _edit_some(text, noise, units, "word of two letters or more")


def delete(text: str, noise: Noise) -> Edited:
    return _for_inner_letters(text, noise, lambda letter: [Change(letter.start, letter.end, "")])


def insert(text: str, noise: Noise) -> Edited:
    """The new letter goes after the one whose key it lies next to, so a word keeps its first letter."""
    units = [
        [Change(letter.end, letter.end, new) for new in NEIGHBOURS.get(letter.text, [letter.text])]
        for letter in _letters(text, noise)
    ]
    return _edit_some(text, noise, units, "letter")


def swap(text: str, noise: Noise) -> Edited:
    letters = _letters(text, noise)
    possible = [
        Change(first.start, second.end, second.text + first.text)
        for first, second in pairwise(letters)
        if first.end == second.start and first.text != second.text and _is_inner(first, text)
    ]
    if not possible:
        raise CannotAct("there is no word with two different letters after its first")
    count = noise.count(len(letters))
    chosen = _disjoint([possible[index] for index in noise.rng.permutation(len(possible))])
    if len(chosen) < count:
        # A random order can strand letters between swaps. From left to right, as many swaps fit as ever can.
        packed = _disjoint(possible)
        chosen = [packed[index] for index in noise.sample(len(packed), count)]
    return _apply(text, chosen[:count], len(letters))


def _disjoint(changes: Sequence[Change]) -> list[Change]:
    """The changes, without each one that overlaps an earlier one that was kept."""
    kept, taken = [], set[int]()
    for change in changes:
        if taken.isdisjoint(range(change.start, change.end)):
            kept.append(change)
            taken.update(range(change.start, change.end))
    return kept


def case(text: str, noise: Noise) -> Edited:
    def flipped(letter: Letter) -> list[Change]:
        # The capital of "ß" is "SS", which is another spelling and not only another case.
        new = letter.text.swapcase()
        return [Change(letter.start, letter.end, new)] if new != letter.text and len(new) == len(letter.text) else []

    return _edit_some(text, noise, list(map(flipped, _letters(text, noise))), "letter that has a case")


def homoglyph(text: str, noise: Noise) -> Edited:
    units = [
        [Change(letter.start, letter.end, new) for new in _HOMOGLYPHS[letter.text]]
        for letter in _letters(text, noise)
        if letter.text in _HOMOGLYPHS
    ]
    return _edit_some(text, noise, units, "letter that has a look-alike")


def space(text: str, noise: Noise) -> Edited:
    """A word is broken in two or joined to the next, with equal chances where it can be either."""
    words, units = _words(text, noise), []
    starts = {word[0].start for word in words}
    for word in words:
        breaks = [Change(letter.start, letter.start, " ") for letter in word[1:]]
        options, end = [_pick(breaks, noise)] if breaks else [], word[-1].end
        if end + 1 in starts and text[end] == " " and noise.editable[end]:
            options.append(Change(end, end + 1, ""))
        units.append(options)
    return _edit_some(text, noise, units, "word to break or join")


def split(text: str, noise: Noise) -> Edited:
    """A cut where a token ends anyway would change nothing, so the cuts lie inside tokens."""
    ends = set(noise.token_ends.tolist())
    units = [
        [Change(letter.start, letter.start, "") for letter in word[1:] if letter.start not in ends]
        for word in _words(text, noise)
    ]
    return _edit_some(text, noise, units, "token of two letters or more")


KINDS = [
    Perturbation("delete", delete, "text", False, 1, "Drops letters."),
    Perturbation("insert", insert, "text", False, 1, "Adds neighbouring keys, or off the keyboard repeats letters."),
    Perturbation("swap", swap, "text", False, 1, "Exchanges adjacent letters."),
    Perturbation("case", case, "text", False, 1, "Flips the case of letters."),
    Perturbation("space", space, "text", False, 1, "Puts a space inside words, or removes the one between them."),
    Perturbation("homoglyph", homoglyph, "text", False, 1, "Replaces letters by look-alikes from another script."),
    Perturbation("split", split, "text", False, 2, "Keeps the text, and tokenizes words as two parts."),
]

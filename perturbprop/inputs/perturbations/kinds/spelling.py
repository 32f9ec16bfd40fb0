"""The typos that people make, in any alphabet, and `split`, their control.

A word is a run of letters, and a letter takes its accents and vowel signs with it. Readers and models lean on a word's
first letter, and typists rarely miss it, so only `case` and `homoglyph` touch it.

Each kind lists, for every letter or word, the changes that it could make there. `_edit_some` then picks among them.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

from perturbprop.inputs.perturbations.keyboard import NEIGHBOURS
from perturbprop.inputs.perturbations.record import Perturbation
lazy from perturbprop.inputs.alignment import as_edits
lazy from perturbprop.inputs.perturbations.noise import CannotAct, Edited, Noise

_WORD = regex.compile(r"(\p{L}\p{M}*)+")
_PART_OF_LETTER = regex.compile(r"[\p{L}\p{M}]")
# Each group is a Latin letter, followed by the Cyrillic and Greek letters that most fonts draw like it.
_LOOK_ALIKES = (
    "aа cс dԁ eе hһ iі jј oоο pр qԛ sѕ vν wԝ xх yу AАΑ BВΒ CС EЕΕ HНΗ IІΙ JЈ KКΚ MМΜ NΝ OОΟ PРΡ SЅ TТΤ XХΧ YΥ ZΖ"
)
_HOMOGLYPHS = frozendict({letter: group.replace(letter, "") for group in _LOOK_ALIKES.split() for letter in group})


class Letter(NamedTuple):
    """The characters from `start` to `end`, which are one letter with its accents."""

    start: int
    end: int
    text: str


class Change(NamedTuple):
    """The characters from `start` to `end` become `new`."""

    start: int
    end: int
    new: str


def delete(text: str, noise: Noise) -> Edited:
    changes = [
        [Change(letter.start, letter.end, "")] if _follows_a_letter(letter, text) else []
        for letter in _letters(text, noise)
    ]
    return _edit_some(text, noise, changes, "word of two letters or more")


def insert(text: str, noise: Noise) -> Edited:
    """The new letter goes after the one whose key it lies next to, so a word keeps its first letter."""
    changes = [
        [Change(letter.end, letter.end, new) for new in NEIGHBOURS.get(letter.text, [letter.text])]
        for letter in _letters(text, noise)
    ]
    return _edit_some(text, noise, changes, "letter")


def swap(text: str, noise: Noise) -> Edited:
    letters = _letters(text, noise)
    possible = [
        Change(first.start, second.end, second.text + first.text)
        for first, second in pairwise(letters)
        if first.end == second.start and first.text != second.text and _follows_a_letter(first, text)
    ]
    if not possible:
        raise CannotAct("there is no word with two different letters after its first")
    count = noise.count(len(letters))
    chosen = _without_overlaps(possible[index] for index in noise.rng.permutation(len(possible)))
    if len(chosen) < count:
        # A random order can strand letters between swaps. From left to right, as many swaps fit as ever can.
        packed = _without_overlaps(possible)
        chosen = [packed[index] for index in noise.choose(len(packed), count)]
    return _apply(text, chosen[:count], len(letters))


def case(text: str, noise: Noise) -> Edited:
    changes = []
    for letter in _letters(text, noise):
        flipped = letter.text.swapcase()
        # The capital of "ß" is "SS", which is another spelling and not only another case.
        is_other_case = flipped != letter.text and len(flipped) == len(letter.text)
        changes.append([Change(letter.start, letter.end, flipped)] if is_other_case else [])
    return _edit_some(text, noise, changes, "letter that has a case")


def homoglyph(text: str, noise: Noise) -> Edited:
    changes = [
        [Change(letter.start, letter.end, new) for new in _HOMOGLYPHS[letter.text]]
        for letter in _letters(text, noise)
        if letter.text in _HOMOGLYPHS
    ]
    return _edit_some(text, noise, changes, "letter that has a look-alike")


def space(text: str, noise: Noise) -> Edited:
    """A word is broken in two or joined to the next, with equal chances where it can be either."""
    words = _words(text, noise)
    word_starts = {word[0].start for word in words}
    changes = []
    for word in words:
        options = []
        if breaks := [Change(letter.start, letter.start, " ") for letter in word[1:]]:
            options.append(_pick(breaks, noise))
        end = word[-1].end
        if end + 1 in word_starts and text[end] == " " and noise.editable[end]:
            options.append(Change(end, end + 1, ""))
        changes.append(options)
    return _edit_some(text, noise, changes, "word to break or join")


def split(text: str, noise: Noise) -> Edited:
    """A boundary where a token ends anyway would change nothing, so the new ones lie inside tokens."""
    token_ends = set(noise.token_ends.tolist())
    changes = [
        [Change(letter.start, letter.start, "") for letter in word[1:] if letter.start not in token_ends]
        for word in _words(text, noise)
    ]
    return _edit_some(text, noise, changes, "token of two letters or more")


def _words(text: str, noise: Noise) -> list[list[Letter]]:
    """Returns the editable letters of each word that has some."""
    words = []
    for match in _WORD.finditer(text):
        letters = [Letter(start, end, text[start:end]) for start, end in match.spans(1)]
        if editable := [letter for letter in letters if noise.editable[letter.start : letter.end].all()]:
            words.append(editable)
    return words


def _letters(text: str, noise: Noise) -> list[Letter]:
    return [letter for word in _words(text, noise) for letter in word]


def _follows_a_letter(letter: Letter, text: str) -> bool:
    """Returns whether another letter stands just before this one, editable or not."""
    return letter.start > 0 and _PART_OF_LETTER.match(text[letter.start - 1]) is not None


def _pick(options: Sequence[Change], noise: Noise) -> Change:
    return options[int(noise.rng.integers(len(options)))]


def _edit_some(text: str, noise: Noise, changes_by_place: Sequence[Sequence[Change]], needed: str) -> Edited:
    """Makes one of a place's possible changes, at as many places as the rate or `edits` asks for.

    Args:
        text: The clean text.
        noise: Its randomness and settings.
        changes_by_place: The possible changes of each letter or word. One that has none still counts towards the rate.
        needed: What the text lacks if no change is possible, for the reason of its exclusion.
    """
    possible = [options for options in changes_by_place if options]
    if not possible:
        raise CannotAct(f"there is no {needed}")
    chosen = noise.choose(len(possible), noise.count(len(changes_by_place)))
    return _apply(text, [_pick(possible[index], noise) for index in chosen], len(changes_by_place))


def _apply(text: str, changes: Sequence[Change], n_places: int) -> Edited:
    pieces = []
    edits = []
    copied_up_to = 0
    growth = 0  # how much longer the edited text is so far
    for start, end, new in sorted(changes):
        pieces += [text[copied_up_to:start], new]
        edits.append((start, end, start + growth, start + growth + len(new)))
        copied_up_to = end
        growth += len(new) - (end - start)
    return Edited("".join(pieces) + text[copied_up_to:], as_edits(edits), len(edits) / n_places)


def _without_overlaps(changes: Iterable[Change]) -> list[Change]:
    """Returns the changes, without each one that overlaps an earlier one that was kept."""
    kept = []
    taken: set[int] = set()
    for change in changes:
        characters = range(change.start, change.end)
        if taken.isdisjoint(characters):
            kept.append(change)
            taken.update(characters)
    return kept


KINDS = [
    Perturbation(name="delete", function=delete, description="Drops letters.", colour="#332288"),
    Perturbation(
        name="insert",
        function=insert,
        description="Adds neighbouring keys, or off the keyboard repeats letters.",
        colour="#999933",
    ),
    Perturbation(name="swap", function=swap, description="Exchanges adjacent letters.", colour="#882255"),
    Perturbation(name="case", function=case, description="Flips the case of letters.", colour="#AA4499"),
    Perturbation(
        name="space",
        function=space,
        description="Puts a space inside words, or removes the one between them.",
        colour="#661100",
    ),
    Perturbation(
        name="homoglyph",
        function=homoglyph,
        description="Replaces letters by look-alikes from another script.",
        colour="#6699CC",
    ),
    Perturbation(
        name="split",
        function=split,
        description="Keeps the text, and tokenizes words as two parts.",
        colour="#44AA99",
        version=2,
    ),
]

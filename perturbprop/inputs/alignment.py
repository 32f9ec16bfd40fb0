"""Aligns two token sequences: it finds the clean and perturbed tokens that end at the same place in the text.

The two texts differ by some edits. Each edit is a row of (clean start, clean end, perturbed start, perturbed end), and
the rows are in order and do not overlap. An alignment has rows of (clean position, perturbed position).
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import numpy as np
import regex
from jaxtyping import Int
from rapidfuzz.distance import Levenshtein

type Span = tuple[int, int]  # (start, end), as in a slice
type EditRow = tuple[int, int, int, int]
type Edits = Int[np.ndarray, "edit 4"]
type Alignment = Int[np.ndarray, "n 2"]

# The columns of `Edits`.
CLEAN_START, CLEAN_END, PERTURBED_START, PERTURBED_END = range(4)

_NO_TOKEN = -1
# Thai, Lao, kana and Chinese characters are written without spaces between words.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# A word takes the space before it. Punctuation, and the characters of scripts without spaces, stand alone.
_WORD = re.compile(rf"\s*(?:[^\W{_UNSPACED}]+|\S)|\s+")
# Unlike `re`, the `regex` package counts accents and vowel signs as parts of a word.
_INSIDE_WORD = regex.compile(rf"[^\W{_UNSPACED}]{{2}}")


def in_one_word(first: str, second: str) -> bool:
    """Returns whether two neighbouring characters belong to one word. An empty string is the edge of the text."""
    return _INSIDE_WORD.fullmatch(first + second) is not None


def occurrences(word: str, text: str) -> list[Span]:
    """Returns the spans at which a word or phrase stands whole in a text, and not as part of a longer word."""
    if not word:
        return []
    spans = []
    for match in re.finditer(re.escape(word), text):
        start, end = match.span()
        if not in_one_word(text[start - 1 : start], word[0]) and not in_one_word(word[-1], text[end : end + 1]):
            spans.append((start, end))
    return spans


def as_edits(rows: Sequence[EditRow]) -> Edits:
    """Returns the rows as an array, which has four columns even if there is no row."""
    return np.array(rows, dtype=np.int64).reshape(-1, 4)


def single_edits(positions: Int[np.ndarray, " edit"]) -> Edits:
    """Returns edits that each replace one character, or one token, in place."""
    return positions[:, None] + np.array([0, 1, 0, 1])


def edit_lengths(edits: Edits) -> tuple[Int[np.ndarray, " edit"], Int[np.ndarray, " edit"]]:
    """Returns the length of each edit on the clean side, and on the perturbed side."""
    clean_lengths = edits[:, CLEAN_END] - edits[:, CLEAN_START]
    perturbed_lengths = edits[:, PERTURBED_END] - edits[:, PERTURBED_START]
    return clean_lengths, perturbed_lengths


def edited_share(edits: Edits, clean: str) -> float:
    """Returns the number of edited characters per clean character. Each edit counts with its longer side."""
    edited_characters = np.maximum(*edit_lengths(edits)).sum()
    return float(edited_characters / max(1, len(clean)))


def forced_boundaries(edits: Edits) -> list[int]:
    """Returns the offsets in the perturbed text that no token may reach across.

    The `split` perturbation records each of them as an edit that is empty on both sides.
    """
    clean_lengths, perturbed_lengths = edit_lengths(edits)
    is_empty = (clean_lengths == 0) & (perturbed_lengths == 0)
    return edits[is_empty, PERTURBED_START].tolist()


def diff(clean: str, perturbed: str) -> Edits:
    """Returns the edits between two texts, found by words, and then by characters in replacements of equal length."""
    clean_words = _WORD.findall(clean)
    perturbed_words = _WORD.findall(perturbed)
    clean_offsets = list(accumulate(map(len, clean_words), initial=0))
    perturbed_offsets = list(accumulate(map(len, perturbed_words), initial=0))

    edits: list[EditRow] = []
    for old_first, old_stop, new_first, new_stop in _word_edits(clean_words, perturbed_words):
        old_start = clean_offsets[old_first]
        old_end = clean_offsets[old_stop]
        new_start = perturbed_offsets[new_first]
        new_end = perturbed_offsets[new_stop]
        if old_end - old_start != new_end - new_start:
            edits.append((old_start, old_end, new_start, new_end))
            continue
        for old, new in zip(range(old_start, old_end), range(new_start, new_end), strict=True):
            if clean[old] != perturbed[new]:
                edits.append((old, old + 1, new, new + 1))
    return as_edits(edits)


def _word_edits(clean_words: list[str], perturbed_words: list[str]) -> Iterator[EditRow]:
    """Yields the edits between two lists of words, counted in words.

    A run of changed words is one edit, unless it has as many words on each side. Then each word is an edit.
    """
    opcodes = Levenshtein.opcodes(clean_words, perturbed_words)
    for is_unchanged, group in groupby(opcodes, key=lambda opcode: opcode.tag == "equal"):
        if is_unchanged:
            continue
        run = list(group)
        old_words = range(run[0].src_start, run[-1].src_end)
        new_words = range(run[0].dest_start, run[-1].dest_end)
        if len(old_words) == len(new_words):
            for old, new in zip(old_words, new_words, strict=True):
                yield old, old + 1, new, new + 1
        else:
            yield old_words.start, old_words.stop, new_words.start, new_words.stop


def widen_at_word_ends(edits: Edits, clean: str, perturbed: str) -> Edits:
    """Returns the edits, with each that adds or drops a word's last letter widened to the letter before it.

    `align` would pair "cat" with the "cat" of "catt". Once "t" to "tt" is the edit, it pairs the two words' ends.
    """
    widened = edits.copy()
    clean_lengths, perturbed_lengths = edit_lengths(edits)
    inserts_or_deletes = (clean_lengths == 0) != (perturbed_lengths == 0)
    for row in np.flatnonzero(inserts_or_deletes):
        old_start, old_end, new_start, new_end = edits[row]
        added_or_dropped = clean[old_start:old_end] + perturbed[new_start:new_end]
        before = clean[old_start - 1 : old_start]
        after = perturbed[new_end : new_end + 1]
        if in_one_word(before, added_or_dropped[0]) and not in_one_word(before, after):
            widened[row, CLEAN_START] -= 1
            widened[row, PERTURBED_START] -= 1
    return widened


def align_by_index(clean_length: int, perturbed_length: int) -> Alignment:
    """Aligns position i with position i, as far as the shorter side goes."""
    return np.arange(min(clean_length, perturbed_length)).repeat(2).reshape(-1, 2)


def align(
    clean_ends: Int[np.ndarray, " clean"],
    perturbed_ends: Int[np.ndarray, " perturbed"],
    edits: Edits,
    bos_lengths: tuple[int, int],
) -> Alignment:
    """Aligns the tokens that end at the same place in the text, once that place is mapped through the edits.

    Args:
        clean_ends: The character offset at which each clean token ends, without any BOS.
        perturbed_ends: The same for the perturbed tokens.
        edits: The edits between the two texts, counted in characters.
        bos_lengths: How many BOS tokens, 0 or 1, the clean and the perturbed side get in front of those tokens.

    Returns:
        Positions that count the BOS, and that increase strictly in both columns.
    """
    # Where several byte-level tokens end on one character, only the last has read all of it.
    ends_character = np.append(clean_ends[1:] > clean_ends[:-1], True)
    clean_positions = np.flatnonzero(ends_character)
    perturbed_positions = _counterparts(clean_ends[clean_positions], perturbed_ends, edits)

    rows = np.stack([clean_positions, perturbed_positions], axis=1)
    rows = rows[perturbed_positions != _NO_TOKEN] + bos_lengths

    # Position 0 aligns only with position 0.
    clean_positions, perturbed_positions = rows.T
    rows = rows[(clean_positions == 0) == (perturbed_positions == 0)]
    if any(bos_lengths):
        rows = np.concatenate([align_by_index(1, 1), rows])

    # Both ends of a deletion map to one perturbed token. The first is kept, since it has read the same text.
    _, perturbed_positions = rows.T
    is_first = np.diff(perturbed_positions, prepend=_NO_TOKEN) > 0
    return rows[is_first]


def _counterparts(
    clean_offsets: Int[np.ndarray, " offset"], perturbed_ends: Int[np.ndarray, " perturbed"], edits: Edits
) -> Int[np.ndarray, " offset"]:
    """Returns, for each offset in the clean text, the perturbed token that ends at the same place, or `_NO_TOKEN`."""
    clean_lengths, perturbed_lengths = edit_lengths(edits)
    growth = perturbed_lengths - clean_lengths
    # An edit that keeps its length moves no offset.
    changes_length = growth != 0
    if not changes_length.any():
        return _token_ending_at(clean_offsets, perturbed_ends)

    shift_after_edits = np.append(0, growth[changes_length].cumsum())
    edits_begun = np.searchsorted(edits[changes_length, CLEAN_START], clean_offsets)
    edits_ended = np.searchsorted(edits[changes_length, CLEAN_END], clean_offsets, side="right")

    # At an insertion, one clean offset maps to both ends of the new text. The token that ends before the new text is
    # preferred, since it has read the same text. Anywhere else, the two candidates are the same.
    before_insertion = _token_ending_at(clean_offsets + shift_after_edits[edits_begun], perturbed_ends)
    after_insertion = _token_ending_at(clean_offsets + shift_after_edits[edits_ended], perturbed_ends)
    tokens = np.where(before_insertion != _NO_TOKEN, before_insertion, after_insertion)

    is_inside_edit = edits_begun > edits_ended
    return np.where(is_inside_edit, _NO_TOKEN, tokens)


def _token_ending_at(offsets: Int[np.ndarray, " offset"], ends: Int[np.ndarray, " pos"]) -> Int[np.ndarray, " offset"]:
    """Returns, for each offset, the last token that ends exactly there, or `_NO_TOKEN`."""
    last = np.searchsorted(ends, offsets, side="right") - 1
    return np.where(ends[last] == offsets, last, _NO_TOKEN)

"""Which clean and perturbed tokens end at the same place in the text.

Edits are rows of (clean start, clean end, perturbed start, perturbed end), in order and not overlapping.
"""

import re
from itertools import accumulate, groupby

import numpy as np
import regex
from jaxtyping import Int
from rapidfuzz.distance import Levenshtein

Edits = Int[np.ndarray, "edit 4"]
Alignment = Int[np.ndarray, "n 2"]

# A word with the space before it. Marks, and the characters of scripts without spaces, stand alone.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\s*(?:[^\W{_UNSPACED}]+|\S)|\s+")
# Unlike `re`, the `regex` package counts accents and vowel signs as parts of a word.
_INSIDE_WORD = regex.compile(rf"[^\W{_UNSPACED}]{{2}}")


def in_one_word(first: str, second: str) -> bool:
    """Whether two neighbouring characters belong to one word. An empty string is the edge of the text."""
    return _INSIDE_WORD.fullmatch(first + second) is not None


def occurrences(word: str, text: str) -> list[tuple[int, int]]:
    """The spans at which a word or phrase stands whole in a text."""
    spans = [match.span() for match in re.finditer(re.escape(word), text)] if word else []
    return [
        (start, end)
        for start, end in spans
        if not in_one_word(text[start - 1 : start], word[0]) and not in_one_word(word[-1], text[end : end + 1])
    ]


def by_index(clean_length: int, perturbed_length: int) -> Alignment:
    return np.arange(min(clean_length, perturbed_length)).repeat(2).reshape(-1, 2)


def single_edits(positions: Int[np.ndarray, " edit"]) -> Edits:
    """Edits that each replace one character, or one token, in place."""
    return positions[:, None] + np.array([0, 1, 0, 1])


def diff(clean: str, perturbed: str) -> Edits:
    """Edits between two texts: by words, then by characters inside replacements of equal length."""
    old, new = _WORD.findall(clean), _WORD.findall(perturbed)
    old_at, new_at = [0, *accumulate(map(len, old))], [0, *accumulate(map(len, new))]
    edits: list[tuple[int, int, int, int]] = []
    for equal, run in groupby(Levenshtein.opcodes(old, new), key=lambda op: op.tag == "equal"):
        if equal:
            continue
        ops = list(run)
        i, i_end, j, j_end = ops[0].src_start, ops[-1].src_end, ops[0].dest_start, ops[-1].dest_end
        if i_end - i == j_end - j:
            blocks = [(i + k, i + k + 1, j + k, j + k + 1) for k in range(i_end - i)]
        else:
            blocks = [(i, i_end, j, j_end)]
        for i, i_end, j, j_end in blocks:
            a, b, c, d = old_at[i], old_at[i_end], new_at[j], new_at[j_end]
            if b - a != d - c:
                edits.append((a, b, c, d))
            else:
                changed = (k for k in range(b - a) if clean[a + k] != perturbed[c + k])
                edits.extend((a + k, a + k + 1, c + k, c + k + 1) for k in changed)
    return np.array(edits, dtype=np.int64).reshape(-1, 4)


def cuts(edits: Edits) -> list[int]:
    """Where the perturbed text's tokens must break: at the edits that are empty on both sides, as `split` makes."""
    return edits[(edits[:, 0] == edits[:, 1]) & (edits[:, 2] == edits[:, 3]), 2].tolist()


def to_word_ends(edits: Edits, clean: str, perturbed: str) -> Edits:
    """The edits, with each that adds or drops a word's last letter widened to the letter before it.

    `align` would pair "cat" with the "cat" of "catt". Once "t" to "tt" is the edit, it pairs the two words' ends.
    """
    widened = edits.copy()
    for row in np.flatnonzero((edits[:, 0] == edits[:, 1]) != (edits[:, 2] == edits[:, 3])):
        start, end, new_start, new_end = edits[row]
        changed, before = clean[start:end] + perturbed[new_start:new_end], clean[start - 1 : start]
        if in_one_word(before, changed[0]) and not in_one_word(before, perturbed[new_end : new_end + 1]):
            widened[row, ::2] -= 1
    return widened


def align(
    clean_ends: Int[np.ndarray, " clean"],
    perturbed_ends: Int[np.ndarray, " perturbed"],
    edits: Edits,
    bos: tuple[int, int],
) -> Alignment:
    """Strictly increasing (clean, perturbed) positions, counted after each side's `bos` leading tokens."""
    # Where several byte-level tokens end on one character, only the last has read all of it.
    clean = np.flatnonzero(np.append(clean_ends[1:] > clean_ends[:-1], True))
    places = clean_ends[clean]

    def ending_at(offsets: np.ndarray) -> np.ndarray:
        last = np.searchsorted(perturbed_ends, offsets, side="right") - 1
        return np.where(perturbed_ends[last] == offsets, last, -1)

    growth = (edits[:, 3] - edits[:, 2]) - (edits[:, 1] - edits[:, 0])
    starts, ends = edits[growth != 0, :2].T
    if len(starts):
        shifts = np.append(0, growth[growth != 0].cumsum())
        begun, ended = np.searchsorted(starts, places), np.searchsorted(ends, places, side="right")
        # An insertion gives one clean place two images. The one before it has read the same text.
        before, after = ending_at(places + shifts[begun]), ending_at(places + shifts[ended])
        perturbed = np.where(begun > ended, -1, np.where(before >= 0, before, after))
    else:
        perturbed = ending_at(places)

    rows = np.stack([clean, perturbed], axis=1)[perturbed >= 0] + bos
    rows = rows[(rows[:, 0] == 0) == (rows[:, 1] == 0)]
    if any(bos):
        rows = np.concatenate([by_index(1, 1), rows])
    # A deletion gives two clean places one image; again the first has read the same text.
    return rows[np.append(True, rows[1:, 1] > rows[:-1, 1])[: len(rows)]]

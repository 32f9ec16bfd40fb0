"""The six perturbations, each a function from one passage to its edited form."""

import math
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from perturbprop.errors import InputError
from perturbprop.inputs.alignment import Edits, single_edits
from perturbprop.inputs.synonyms import all_synonyms, common_synonyms
from perturbprop.inputs.vocabulary import Vocabulary

Synonyms = Callable[[str], Sequence[str]]


class CannotAct(Exception):
    """The perturbation finds nothing of its kind in a passage. The message is the reason."""


class Edited(NamedTuple):
    text: str
    spans: Edits
    achieved_rate: float


@dataclass(frozen=True)
class Noise:
    """One passage's source of randomness, and the settings that a perturbation reads."""

    rng: np.random.Generator
    rate: float
    protocol: str
    vocabulary: Vocabulary
    editable: Bool[np.ndarray, " place"]  # which characters, or for an edit of tokens which tokens, may change
    synonyms: Synonyms | None = None

    def count(self, n: int) -> int:
        """rate * n, rounded down under `paper` and at random under `aligned`."""
        # The allowance keeps 0.29 * 100 = 28.999... from rounding down.
        nudge = self.rng.random() if self.protocol == "aligned" else 1e-9
        return min(n, math.floor(self.rate * n + nudge))

    def hits(self, n: int) -> Int[np.ndarray, " hit"]:
        """Each of n places, with probability `rate`."""
        return np.flatnonzero(self.rng.random(n) < self.rate)


def _keyboard() -> tuple[np.ndarray, np.ndarray]:
    """For each ASCII code, the codes that it is mistyped as, and how many there are."""
    rows = [("qwertyuiop", 0.0), ("asdfghjkl", 0.25), ("zxcvbnm", 0.75)]
    keys = {key: (x + indent, y) for y, (row, indent) in enumerate(rows) for x, key in enumerate(row)}
    near = {
        key: "".join(k for k, (u, v) in keys.items() if k != key and abs(u - x) <= 1 and abs(v - y) <= 1)
        for key, (x, y) in keys.items()
    }
    near |= {key.upper(): others.upper() for key, others in near.items()}
    near |= {".": ",", ",": ".", ";": ":", ":": ";", "'": '"', '"': "'", "!": "?", "?": "!", "-": "_"}
    near |= {"(": "[", ")": "]"}
    table, counts = np.zeros((128, 6), dtype=np.uint32), np.zeros(128, dtype=np.int64)
    for key, others in near.items():
        table[ord(key), : len(others)], counts[ord(key)] = list(map(ord, others)), len(others)
    return table, counts


_NEIGHBOURS, _NEIGHBOUR_COUNTS = _keyboard()
_SYMBOLS = np.array(list(map(ord, string.ascii_letters + string.digits + string.punctuation)), dtype=np.uint32)
_PARTS = re.compile(r"(\W*)(.*?)(\W*)")


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def _with_codes(codes: np.ndarray, places: np.ndarray, new: np.ndarray, units: int) -> Edited:
    edited = codes.copy()
    edited[places] = new
    changed = np.flatnonzero(edited != codes)
    return Edited(edited.tobytes().decode("utf-32-le"), single_edits(changed), len(changed) / units)


def char(text: str, noise: Noise) -> Edited:
    free = np.flatnonzero(noise.editable)
    places = free[noise.hits(len(free))]
    return _with_codes(_codes(text), places, _SYMBOLS[noise.rng.integers(len(_SYMBOLS), size=len(places))], len(free))


def typo(text: str, noise: Noise) -> Edited:
    if not re.search("[A-Za-z]", _masked(text, noise)):
        raise CannotAct("typo cannot act on text without QWERTY letters")
    codes = _codes(text)
    keys = np.flatnonzero(_NEIGHBOUR_COUNTS[np.minimum(codes, 127)] * noise.editable)
    places = keys[noise.hits(len(keys))]
    new = _NEIGHBOURS[codes[places], noise.rng.integers(_NEIGHBOUR_COUNTS[codes[places]])]
    # Letters off the keyboard count too, so that the achieved rate shows how little could be reached.
    foreign = sum(chr(code).isalpha() for code in codes[(codes > 127) & noise.editable].tolist())
    return _with_codes(codes, places, new, len(keys) + foreign)


def _masked(text: str, noise: Noise) -> str:
    """The text with spaces in place of what may not be edited."""
    return np.where(noise.editable, _codes(text), ord(" ")).astype("<u4").tobytes().decode("utf-32-le")


def _split(text: str, noise: Noise) -> list[str]:
    """The editable words at the odd places, and what lies between them at the even ones."""
    parts = re.split(r"(\S+)", _masked(text, noise))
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
    draws = noise.rng.integers(len(pool), size=len(chosen)).tolist()
    return _with_words(parts, {place: pool[draw] for place, draw in zip(chosen, draws, strict=True)})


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
        if options := sorted(options or ()):  # a set's order depends on PYTHONHASHSEED
            any_found = True
            if not enough:
                new[place] = before + _cased_like(core, options[int(draw * len(options))]) + after
    if not any_found:
        raise CannotAct("synonym cannot act, as no word has a synonym")
    return _with_words(parts, new)


def _cased_like(old: str, new: str) -> str:
    if len(old) > 1 and old.isupper():
        return new.upper()
    return new[:1].upper() + new[1:] if old[0].isupper() else new


def token(ids: Int[np.ndarray, " pos"], noise: Noise) -> Int[np.ndarray, " pos"]:
    free, edited, ordinary = np.flatnonzero(noise.editable), ids.copy(), noise.vocabulary.ordinary
    places = free[noise.hits(len(free))]
    edited[places] = ordinary[noise.rng.integers(len(ordinary), size=len(places))]
    return edited


def shuffle(ids: Int[np.ndarray, " pos"], noise: Noise) -> Int[np.ndarray, " pos"]:
    free = np.flatnonzero(noise.editable)
    if len(set(ids[free].tolist())) < 2:
        raise CannotAct("shuffle cannot act on fewer than two distinct tokens")
    width, edited = noise.count(len(free)), ids.copy()
    start = noise.rng.integers(len(free) - width + 1)
    window = free[start : start + width]
    edited[window] = noise.rng.permutation(ids[window])
    return edited


TEXT_LEVEL = {"char": char, "typo": typo, "word": word, "synonym": synonym}
TOKEN_LEVEL = {"token": token, "shuffle": shuffle}
PERTURBATIONS = ("char", "typo", "token", "shuffle", "word", "synonym")

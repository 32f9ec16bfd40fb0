"""Offline synonyms, from tables that `scripts/build_synonyms.py` derives from WordNet 3.0."""

import gzip
from bisect import bisect_left
from functools import cache, lru_cache
from importlib.resources import files

# Morphy's rules of detachment, for nouns, verbs, adjectives and adverbs: (ending, the base form's ending).
_DETACHMENTS = {
    "n": [
        ("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"), ("men", "man"),
        ("ies", "y"),
    ],
    "v": [("s", ""), ("ies", "y"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")],
    "a": [("er", ""), ("est", ""), ("er", "e"), ("est", "e")],
    "r": [],
}  # fmt: skip


@lru_cache(maxsize=1 << 17)
def all_synonyms(word: str) -> tuple[str, ...]:
    """The one-word lemmas of every sense of a lower-case word, uninflected: the `paper` protocol's look-up.

    Base forms come from WordNet's exception lists or, failing those, from morphy's rules.
    """
    found: list[str] = []
    for pos, rules in _DETACHMENTS.items():
        bases = _look_up("all_synonyms", f"{word} {pos} base") or [
            word.removesuffix(ending) + base for ending, base in rules if word.endswith(ending)
        ]
        for form in (word, *bases):
            found += _look_up("all_synonyms", f"{form} {pos}")
    return tuple(synonym for synonym in dict.fromkeys(found) if synonym != word)


@lru_cache(maxsize=1 << 17)
def common_synonyms(word: str) -> tuple[str, ...]:
    """Synonyms in a lower-case word's common senses, inflected like it: the `aligned` protocol's look-up.

    Function words, names and abbreviations have none, and are never offered.
    """
    return tuple(_look_up("common_synonyms", word))


def _look_up(table: str, key: str) -> list[str]:
    lines, prefix = _lines(table), key + "\t"
    index = bisect_left(lines, prefix)
    if index == len(lines) or not lines[index].startswith(prefix):
        return []
    return lines[index].removeprefix(prefix).split()


@cache
def _lines(table: str) -> list[str]:
    """Sorted lines of a key, a tab and words. Bisecting them saves building a dictionary at start-up."""
    packed = files(__package__).joinpath("data", f"{table}.tsv.gz").read_bytes()
    return gzip.decompress(packed).decode("ascii").splitlines()

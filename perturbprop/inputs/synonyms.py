"""Looks up synonyms offline, in tables that `scripts/build_synonyms.py` derives from WordNet 3.0."""

import gzip
from bisect import bisect_left
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal

type _TableName = Literal["all_synonyms", "common_synonyms"]

_CACHED_WORDS = 2**17
# These are the "rules of detachment" of WordNet's lemmatizer, Morphy, for nouns, verbs, adjectives and adverbs.
# Each rule is (an inflected ending, the base form's ending).
_SUFFIX_RULES = frozendict(
    n=[
        ("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"), ("men", "man"),
        ("ies", "y"),
    ],
    v=[("s", ""), ("ies", "y"), ("es", ""), ("ed", "e"), ("ed", ""), ("ing", "e"), ("ing", "")],
    a=[("er", ""), ("est", ""), ("er", "e"), ("est", "e")],
    r=[],
)  # fmt: skip


@lru_cache(maxsize=_CACHED_WORDS)
def all_synonyms(word: str) -> tuple[str, ...]:
    """Returns the one-word lemmas of every sense of a word, uninflected. The `paper` protocol uses this look-up.

    Args:
        word: A word in lower case. The senses of its base forms count too.
    """
    lemmas: list[str] = []
    for part_of_speech in _SUFFIX_RULES:
        for form in (word, *_base_forms(word, part_of_speech)):
            lemmas += _look_up("all_synonyms", f"{form} {part_of_speech}")
    return tuple(lemma for lemma in dict.fromkeys(lemmas) if lemma != word)


@lru_cache(maxsize=_CACHED_WORDS)
def common_synonyms(word: str) -> tuple[str, ...]:
    """Returns the synonyms in a word's common senses, inflected like it. The `aligned` protocol uses this look-up.

    Function words, names and abbreviations have none, and are never offered.

    Args:
        word: A word in lower case.
    """
    return tuple(_look_up("common_synonyms", word))


def _base_forms(word: str, part_of_speech: str) -> list[str]:
    """Returns a word's possible base forms, from WordNet's lists of exceptions or, failing those, from the rules."""
    if irregular := _look_up("all_synonyms", f"{word} {part_of_speech} base"):
        return irregular
    rules = _SUFFIX_RULES[part_of_speech]
    return [word.removesuffix(ending) + base_ending for ending, base_ending in rules if word.endswith(ending)]


def _look_up(table: _TableName, key: str) -> list[str]:
    """Returns the words that a table has for a key. Bisecting its lines saves building a dictionary at start-up."""
    lines = _lines(table)
    prefix = key + "\t"
    index = bisect_left(lines, prefix)
    if index == len(lines) or not lines[index].startswith(prefix):
        return []
    return lines[index].removeprefix(prefix).split()


@cache
def _lines(table: _TableName) -> list[str]:
    """Returns a table's sorted lines, each of which is a key, a tab and some words."""
    compressed = files(__package__).joinpath("data", f"{table}.tsv.gz").read_bytes()
    return gzip.decompress(compressed).decode("ascii").splitlines()

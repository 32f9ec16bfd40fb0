"""Decides whether a text that a model wrote holds an accepted answer."""

import unicodedata
from collections.abc import Sequence

import regex

from perturbprop.inputs.alignment import occurrences

_THOUSANDS_SEPARATOR = regex.compile(r"(?<=\d),(?=\d{3}\b)")
# A decimal point and a minus sign belong to their number: "3.5" and "-3" do not hold the answer "3".
_DECIMAL_POINT = regex.compile(r"(?<=\d)\.(?=\d)")
_MINUS_SIGN = regex.compile(r"(?<!\w)[-−](?=\d)")
_PUNCTUATION = regex.compile(r"\p{P}")


def holds_answer(text: str, accepted: Sequence[str]) -> bool:
    """Returns whether the text has one of the answers as whole words, case and punctuation aside."""
    # Punctuation may part words, as in "Paris-based", or only decorate one, as in "U.S.". Both are tried.
    return any(_holds(text, answer, punctuation_as) for answer in accepted for punctuation_as in (" ", ""))


def _holds(text: str, answer: str, punctuation_as: str) -> bool:
    wanted = _normalized(answer, punctuation_as)
    if not wanted:  # the answer is nothing but punctuation
        return answer.strip() in text
    return bool(occurrences(wanted, _normalized(text, punctuation_as)))


def _normalized(text: str, punctuation_as: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    text = _THOUSANDS_SEPARATOR.sub("", text)
    text = _DECIMAL_POINT.sub("point", text)
    text = _MINUS_SIGN.sub("minus", text)
    text = _PUNCTUATION.sub(punctuation_as, text)
    return " ".join(text.split())

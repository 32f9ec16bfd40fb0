"""Whether a text that a model wrote holds an accepted answer."""

import unicodedata
from collections.abc import Sequence

import regex

from perturbprop.inputs.alignment import occurrences

_THOUSANDS = regex.compile(r"(?<=\d),(?=\d{3}\b)")
# A decimal point and a minus sign belong to their number: "3.5" and "-3" do not hold the answer "3".
_POINT, _MINUS = regex.compile(r"(?<=\d)\.(?=\d)"), regex.compile(r"(?<!\w)[-−](?=\d)")
_PUNCTUATION = regex.compile(r"\p{P}")


def holds_answer(text: str, accepted: Sequence[str]) -> bool:
    """Whether the text has one of the answers as whole words, case and punctuation aside."""
    for answer in accepted:
        # Punctuation may part words, as in "Paris-based", or only decorate one, as in "U.S.".
        for gap in (" ", ""):
            wanted = _normalized(answer, gap)
            if occurrences(wanted, _normalized(text, gap)) if wanted else answer.strip() in text:
                return True
    return False


def _normalized(text: str, gap: str) -> str:
    text = _THOUSANDS.sub("", unicodedata.normalize("NFKC", text).casefold())
    text = _MINUS.sub("minus", _POINT.sub("point", text))
    return " ".join(_PUNCTUATION.sub(gap, text).split())

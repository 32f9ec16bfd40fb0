"""Shows users' text safely in a terminal or a page, and draws a pair as a token-level diff."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import regex

SIDE_COLOURS = frozendict(clean="rgba(0,114,178,.25)", perturbed="rgba(230,159,0,.4)")

# These are the control characters, the line separators, and the marks that override the direction of later text.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_PRINTABLE_ASCII = re.compile("[!-~]")
_SPECIAL_TOKEN = re.compile("<.+>")
_GRAPHEME = regex.compile(r"\X")


class _DrawnToken(NamedTuple):
    """A token's text, and the HTML that shows it."""

    text: str
    html: str


def visible(text: str) -> str:
    r"""Returns the text with the characters that would act on a terminal or page spelt out, as `\n` or `\x1b`."""
    return _INVISIBLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def as_html(text: str) -> str:
    """Returns the text escaped for a page.

    Each dollar sign stands in its own element, where a notebook's MathJax cannot pair it with another.
    """
    return escape(visible(text)).replace("$", "<span>$</span>")


def html_table(headings: Iterable[str], rows: Iterable[Iterable[str]], cell_style: str = "") -> str:
    """Returns an HTML table. The headings and cells must already be escaped."""
    style = f' style="{cell_style}"' if cell_style else ""

    def table_row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}{style}>{cell}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(table_row("td", cells) for cells in rows)
    return f"<table><thead>{table_row('th', headings)}</thead><tbody>{body}</tbody></table>"


def direction(text: str) -> Literal["rtl", "ltr"]:
    """Returns `rtl` for a text that is mostly in a right-to-left script, and otherwise `ltr`."""
    right_to_left = len(RIGHT_TO_LEFT.findall(text))
    letters = sum(1 for character in text if character.isalpha())
    return "rtl" if right_to_left > letters / 2 else "ltr"


def diff_html(record: Mapping[str, Any]) -> str:
    """Returns HTML that shows both sides of a pair token by token, with the changed tokens marked.

    Args:
        record: The result of `Pair.record`, or a row of a stored table of pairs.
    """
    text_style = "white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace;line-height:1.6"
    text_direction = direction(record["clean_text"])
    unchanged = _unchanged_positions(record)
    rows = ""
    for side, colour in SIDE_COLOURS.items():
        tokens = _draw_tokens(record[f"{side}_labels"], unchanged[side], colour)
        words = "".join(_word_html(word) for word in _group_into_words(tokens))
        rows += f'<div style="opacity:.7">{side}</div><div dir="{text_direction}" style="{text_style}">{words}</div>'
    layout = "display:grid;grid-template-columns:auto 1fr;gap:.5em 1em;font-size:13px"
    return f'<div class="pp-diff tex2jax_ignore mathjax_ignore" style="{layout}">{rows}</div>'


def _unchanged_positions(record: Mapping[str, Any]) -> dict[str, set[int]]:
    """Returns, by the name of each side, the positions whose token also stands on the other side."""
    clean_tokens = record["clean_tokens"]
    perturbed_tokens = record["perturbed_tokens"]
    aligned = zip(map(int, record["aligned_clean"]), map(int, record["aligned_perturbed"]), strict=True)

    unchanged: dict[str, set[int]] = {"clean": set(), "perturbed": set()}
    # The tokens between two aligned positions are compared from the later one backwards, until they differ.
    for (previous_clean, previous_perturbed), (clean, perturbed) in pairwise([(-1, -1), *aligned]):
        while clean > previous_clean and perturbed > previous_perturbed:
            if clean_tokens[clean] != perturbed_tokens[perturbed]:
                break
            unchanged["clean"].add(clean)
            unchanged["perturbed"].add(perturbed)
            clean -= 1
            perturbed -= 1
    return unchanged


def _with_whole_graphemes(labels: Sequence[str]) -> list[str]:
    """Returns the tokens' texts, with a grapheme of several characters (a flag, say) moved whole to its last token."""
    text = "".join(labels)
    grapheme_ends = [0, *(grapheme.end() for grapheme in _GRAPHEME.finditer(text))]
    boundaries = [0]
    for token_end in accumulate(map(len, labels)):
        last_complete = bisect_right(grapheme_ends, token_end) - 1
        boundaries.append(grapheme_ends[last_complete])
    return [text[start:end] for start, end in pairwise(boundaries)]


def _draw_tokens(labels: Sequence[str], unchanged: set[int], colour: str) -> list[_DrawnToken]:
    """Draws one side's tokens, and highlights those that are not among the `unchanged` positions."""
    tokens = []
    highlighted = False
    for position, text in enumerate(_with_whole_graphemes(labels)):
        if position not in unchanged:
            highlighted = True
        if not text:
            # This token is part of a grapheme that a later token ends, so that token takes over its highlight.
            continue
        style = "border-inline-end:1px solid #8884"
        if highlighted:
            style += f";background:{colour};text-decoration:underline"
        tokens.append(_DrawnToken(text, f'<span title="position {position}" style="{style}">{as_html(text)}</span>'))
        highlighted = False
    return tokens


def _group_into_words(tokens: Iterable[_DrawnToken]) -> list[list[_DrawnToken]]:
    """Groups tokens into words. White space starts a word, and a special token is a word of its own."""
    words: list[list[_DrawnToken]] = []
    previous_is_special = False
    for token in tokens:
        is_special = _SPECIAL_TOKEN.fullmatch(token.text) is not None
        if not words or token.text[0].isspace() or is_special or previous_is_special:
            words.append([])
        words[-1].append(token)
        previous_is_special = is_special
    return words


def _word_html(word: Sequence[_DrawnToken]) -> str:
    text = "".join(token.text for token in word)
    html = "".join(token.html for token in word)
    # A Latin letter in a right-to-left word would make the browser swap the parts around it, as if they were shuffled.
    if RIGHT_TO_LEFT.search(text) and _PRINTABLE_ASCII.search(text):
        return f'<span dir="rtl" style="unicode-bidi:bidi-override">{html}</span>'
    return html

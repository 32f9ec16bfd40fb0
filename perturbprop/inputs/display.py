"""Showing users' text as text, and a pair as a token-level diff."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import accumulate, pairwise
from typing import Any

import regex

# Control characters, line separators, and the marks that override the direction of the text after them.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
SIDE_COLOURS = {"clean": "rgba(0,114,178,.25)", "perturbed": "rgba(230,159,0,.4)"}


def visible(text: str) -> str:
    r"""The text with characters that would act on a terminal or page spelt out, as `\n` or `\x1b`."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def as_html(text: str) -> str:
    """Safe in a page. Each dollar sign stands in its own element, where a notebook's MathJax cannot pair it."""
    return escape(visible(text)).replace("$", "<span>$</span>")


def html_table(headings: Iterable[str], rows: Iterable[Iterable[str]], cell_style: str = "") -> str:
    """A table whose headings and cells are already safe as HTML."""
    style = f' style="{cell_style}"' if cell_style else ""

    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}{style}>{cell}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", cells) for cells in rows)
    return f"<table><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"


def unchanged_positions(record: Mapping[str, Any]) -> tuple[set[int], set[int]]:
    """On each side of a pair's record, the positions whose token also stands on the other side."""
    old, new = record["clean_tokens"], record["perturbed_tokens"]
    kept: tuple[set[int], set[int]] = (set(), set())
    before = (-1, -1)
    for ends in zip(map(int, record["aligned_clean"]), map(int, record["aligned_perturbed"]), strict=True):
        i, j = ends
        while i > before[0] and j > before[1] and old[i] == new[j]:
            kept[0].add(i)
            kept[1].add(j)
            i, j = i - 1, j - 1
        before = ends
    return kept


def direction(text: str) -> str:
    """`rtl` for a text that is mostly in a right-to-left script, and otherwise `ltr`."""
    return "rtl" if 2 * len(_RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text)) else "ltr"


def _whole_symbols(labels: Sequence[str]) -> list[str]:
    """Tokens' texts, with a symbol of several characters, such as a flag, given whole to the token that ends it."""
    text, ends = "".join(labels), list(accumulate(map(len, labels)))
    bounds = [0, *(symbol.end() for symbol in regex.finditer(r"\X", text))]
    cuts = [0, *(bounds[bisect_right(bounds, end) - 1] for end in ends)]
    return [text[start:end] for start, end in pairwise(cuts)]


def _side_html(labels: Sequence[str], kept: set[int], colour: str) -> str:
    words: list[list[tuple[str, str]]] = [[]]
    changed = False
    for position, label in enumerate(_whole_symbols(labels)):
        changed |= position not in kept
        if label:  # otherwise the token is part of a symbol that a later one ends
            style = f"border-inline-end:1px solid #8884{f';background:{colour};text-decoration:underline' * changed}"
            special = bool(re.fullmatch("<.+>", label))  # a word of its own, whatever it touches
            words += [[]] * (label[0].isspace() or special)
            words[-1].append((label, f'<span title="position {position}" style="{style}">{as_html(label)}</span>'))
            words += [[]] * special
            changed = False
    # A Latin letter in a right-to-left word would make the browser swap the parts around it, as if they were shuffled.
    forced = '<span dir="rtl" style="unicode-bidi:bidi-override">{}</span>'
    joined = [("".join(text for text, _ in word), "".join(html for _, html in word)) for word in words]
    mixed = [bool(_RIGHT_TO_LEFT.search(text) and re.search("[!-~]", text)) for text, _ in joined]
    return "".join(forced.format(html) if force else html for (_, html), force in zip(joined, mixed, strict=True))


def diff_html(record: Mapping[str, Any]) -> str:
    """Both sides of a pair's record, token by token, with the changed tokens marked."""
    style = "white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace;line-height:1.6"
    rows = [
        f'<div style="opacity:.7">{side}</div><div dir="{direction(record["clean_text"])}" style="{style}">'
        f"{_side_html(record[f'{side}_labels'], kept, colour)}</div>"
        for (side, colour), kept in zip(SIDE_COLOURS.items(), unchanged_positions(record), strict=True)
    ]
    layout = "display:grid;grid-template-columns:auto 1fr;gap:.5em 1em;font-size:13px"
    return f'<div class="pp-diff tex2jax_ignore mathjax_ignore" style="{layout}">{"".join(rows)}</div>'

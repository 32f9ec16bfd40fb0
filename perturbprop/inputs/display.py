"""Showing users' text as text, and a pair as a token-level diff."""

import re
from collections.abc import Mapping
from html import escape
from itertools import pairwise
from typing import Any

from perturbprop.inputs.alignment import diff

# Control characters, line separators, and the marks that override the direction of the text after them.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_COLOURS = {"clean": "rgba(0,114,178,.25)", "perturbed": "rgba(230,159,0,.4)"}


def visible(text: str) -> str:
    r"""The text with characters that would act on a terminal or page spelt out, as `\n` or `\x1b`."""
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def as_html(text: str) -> str:
    """Safe in a page. Each dollar sign stands in its own element, where a notebook's MathJax cannot pair it."""
    return escape(visible(text)).replace("$", "<span>$</span>")


def marked_html(clean: str, perturbed: str) -> list[str]:
    """Two texts, safe in a page, each with the characters that differ from the other marked."""
    spans, sides = diff(clean, perturbed), []
    for text, own, colour in zip((clean, perturbed), (spans[:, :2], spans[:, 2:]), _COLOURS.values(), strict=True):
        pieces = [as_html(text[start:end]) for start, end in pairwise([0, *own.ravel().tolist(), len(text)])]
        pieces[1::2] = [f'<span style="background:{colour};text-decoration:underline">{x}</span>' for x in pieces[1::2]]
        sides.append("".join(pieces))
    return sides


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


def diff_html(record: Mapping[str, Any]) -> str:
    """Both sides of a pair's record, token by token, with the changed tokens marked."""
    rows = []
    for (side, colour), kept in zip(_COLOURS.items(), unchanged_positions(record), strict=True):
        marked = f";background:{colour};text-decoration:underline"
        tokens, changed = [], False
        for position, label in enumerate(record[f"{side}_labels"]):
            changed |= position not in kept
            if label:  # otherwise the token is part of a character that a later one ends
                style = f"border-right:1px solid #8884{marked if changed else ''}"
                tokens.append(f'<span title="position {position}" style="{style}">{as_html(label)}</span>')
                changed = False
        rows.append(
            f'<div style="opacity:.7">{side}</div><div style="white-space:pre-wrap;overflow-wrap:anywhere;'
            f'font-family:monospace;line-height:1.6">{"".join(tokens)}</div>'
        )
    layout = "display:grid;grid-template-columns:auto 1fr;gap:.5em 1em;font-size:13px"
    return f'<div class="pp-diff tex2jax_ignore mathjax_ignore" style="{layout}">{"".join(rows)}</div>'

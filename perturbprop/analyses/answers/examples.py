"""`Examples`: some questions with their edits and both answers, for reading."""

from itertools import pairwise

import numpy as np
import pandas as pd
from jaxtyping import Int

from perturbprop.inputs.alignment import diff
from perturbprop.inputs.display import SIDE_COLOURS, as_html, html_table
from perturbprop.results.display import wrap
from perturbprop.results.figures.labels import name_of

_HEADINGS = (
    "Sample",
    "Question, clean and perturbed",
    "Edits, by token",
    "Expected",
    "Clean answer",
    "Perturbed answer",
)
_CELL_STYLE = "text-align:left;white-space:normal;overflow-wrap:break-word"
_HANGING_INDENT = " " * len("  perturbed  ")


class Examples:
    """Shows as a table in a notebook, and as lines of text elsewhere.

    Args:
        rows: The questions to show, as rows of `Answers`.
        total: How many questions have this outcome in all.
        outcome: `broken` or `fixed`.
        condition_keys: The columns that tell these questions' conditions apart.
    """

    def __init__(self, rows: pd.DataFrame, total: int, outcome: str, condition_keys: list[str]) -> None:
        self.rows = rows
        self.heading = f"{len(rows)} of {total} {outcome} questions" if total else f"No question is {outcome}"
        self.names = [
            f"{row['sample']} {name_of({key: row[key] for key in condition_keys})}".strip()
            for row in rows.to_dict("records")
        ]

    def __repr__(self) -> str:
        lines = [self.heading]
        for name, row in zip(self.names, self.rows.itertuples(), strict=True):
            lines.append("")
            lines += wrap(f"Sample {name}: {row.edited_words} (expected: {row.expected})", _HANGING_INDENT)
            lines += wrap(f"  clean      {row.question_clean}  ⇒  {row.answer_clean}", _HANGING_INDENT)
            lines += wrap(f"  perturbed  {row.question_perturbed}  ⇒  {row.answer_perturbed}", _HANGING_INDENT)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        body = []
        for name, row in zip(self.names, self.rows.itertuples(), strict=True):
            questions = _questions_html(row.question_clean, row.question_perturbed)
            texts = (row.edited_words, row.expected, row.answer_clean, row.answer_perturbed)
            body.append([as_html(name), questions, *map(as_html, texts)])
        table = html_table(_HEADINGS, body, _CELL_STYLE) if body else ""
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{self.heading}</p>{table}</div>'


def _questions_html(clean: str, perturbed: str) -> str:
    """Returns one question above the other, each with the characters that differ from the other's marked."""
    edits = diff(clean, perturbed)
    sides = (
        _with_spans_marked(clean, edits[:, :2], SIDE_COLOURS["clean"]),
        _with_spans_marked(perturbed, edits[:, 2:], SIDE_COLOURS["perturbed"]),
    )
    return "".join(f'<div style="min-width:22em;margin:.2em 0">{side}</div>' for side in sides)


def _with_spans_marked(text: str, spans: Int[np.ndarray, "span 2"], colour: str) -> str:
    html = ""
    # The boundaries divide the text into stretches that lie outside and inside a span by turns.
    for index, (start, end) in enumerate(pairwise([0, *spans.ravel().tolist(), len(text)])):
        stretch = as_html(text[start:end])
        is_inside = index % 2 == 1
        html += (
            f'<span style="background:{colour};text-decoration:underline">{stretch}</span>' if is_inside else stretch
        )
    return html

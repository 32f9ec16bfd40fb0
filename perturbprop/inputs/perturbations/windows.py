"""The text of each sample that a perturbation works on, and which of its characters and tokens may change."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import regex
from jaxtyping import Bool

from perturbprop.errors import InputError, check_count
from perturbprop.inputs.alignment import occurrences
from perturbprop.inputs.files.texts import as_passages
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.tasks.question import Question
from perturbprop.inputs.tasks.task import Task
from perturbprop.inputs.vocabulary import Encoded, Vocabulary

PASSAGE_TOKENS = 128
Pattern = re.Pattern | regex.Pattern


@dataclass(frozen=True)
class Window:
    """A model's whole input, of which the characters from `start` to `end` are the passage or the question.

    `chosen` narrows the edits to some spans of that part, counted from its start.
    """

    encoded: Encoded
    start: int
    end: int
    chosen: Sequence[tuple[int, int]] | None = None

    @property
    def text(self) -> str:
        return self.encoded.text[self.start : self.end]

    def editable_characters(self, vocabulary: Vocabulary) -> Bool[np.ndarray, " character"]:
        """A mask over `text`."""
        mask, ends = np.ones(len(self.encoded.text), dtype=bool), self.encoded.ends
        for token in np.flatnonzero(vocabulary.is_markup(self.encoded.ids)):
            mask[ends[token - 1] if token else 0 : ends[token]] = False
        return mask[self.start : self.end] & self._chosen_characters()

    def editable_tokens(self, vocabulary: Vocabulary) -> Bool[np.ndarray, " pos"]:
        """A mask over all tokens. A token that holds any of the template, if only its space, stays as it is."""
        text, ids, ends = self.encoded
        # The tokens that share one character all begin where that character does.
        starts = np.append(0, ends)[np.searchsorted(ends, ends)]
        mask = ~vocabulary.is_markup(ids) & (starts >= self.start) & (ends <= self.end)
        if self.chosen is not None:
            chosen = self._chosen_characters()
            for token in np.flatnonzero(mask):
                # A chosen word's first token also holds the space before it.
                first = starts[token] + (text[starts[token] : ends[token]].startswith(" "))
                inside = chosen[min(first, ends[token] - 1) - self.start : ends[token] - self.start]
                mask[token] = inside.size and inside.all()
        return mask

    def _chosen_characters(self) -> Bool[np.ndarray, " character"]:
        mask = np.full(self.end - self.start, self.chosen is None)
        for start, end in self.chosen or ():
            mask[start:end] = True
        return mask


class Windows(dict[int, Window]):
    """The window of each usable sample, and how many tokens are kept once it has been perturbed."""

    cut: int | None = None


def windows(
    builder: PairBuilder, texts: Any, max_tokens: int | None, first_sample: int = 0, only: Any = None
) -> Windows:
    """The windows of passages or of a task's questions. Samples that cannot be used go to `builder.excluded`."""
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    if isinstance(texts, Task):
        samples, found = texts, _question_windows(builder, texts, max_tokens, first_sample)
    else:
        samples = as_passages(texts)  # type: ignore[assignment]
        found = _passage_windows(builder, samples, max_tokens or PASSAGE_TOKENS, first_sample)  # type: ignore[arg-type]
    if only is not None:
        targets = one_for_each(only, len(samples))
        for sample, window in list(found.items()):
            if chosen := _spans(targets[sample - first_sample], window.text, sample):
                found[sample] = replace(window, chosen=chosen)
            else:
                builder.excluded[sample] = "only= finds nothing in it"
                del found[sample]
    return found


def _passage_windows(builder: PairBuilder, passages: list[str], max_tokens: int, first_sample: int) -> Windows:
    """Under `aligned` the first `max_tokens` of each passage; under `paper` all of it, to be cut later."""
    found, length = Windows(), min(max_tokens, builder.tokenization.room)
    encoded = builder.vocabulary.encode(passages)
    if length < max_tokens and any(len(one.ids) > length for one in encoded):
        warnings.warn(f"The model has room for {length} tokens of text, so passages are cut there.", stacklevel=4)
    if builder.protocol == "paper":
        found.cut = length
    for sample, whole in enumerate(encoded, first_sample):
        span = whole if found.cut else whole.cut(length)
        if span is not whole and span.text[-1:].isspace():
            # Trailing spaces split differently once nothing follows them.
            span = builder.vocabulary.encode([span.text])[0].cut(length)
        if builder.usable(sample, len(builder.with_bos(sample, span.ids[:length]))):
            found[sample] = Window(span, 0, len(span.text))
    return found


def _question_windows(
    builder: PairBuilder, questions: Sequence[Question], max_tokens: int | None, first_sample: int
) -> Windows:
    if builder.protocol == "paper":
        raise InputError("The paper protocol cuts its texts, and a task's prompt is never cut: use 'aligned'.")
    asked = {sample: builder.ask(sample, question) for sample, question in enumerate(questions, first_sample)}
    encoded = builder.vocabulary.encode([prompt.around(text) for prompt, text in asked.values()])
    found = Windows()
    for (sample, (prompt, text)), whole in zip(asked.items(), encoded, strict=True):
        if max_tokens is not None and len(whole.ids) > max_tokens:
            raise InputError(
                f"The prompt of question {sample} has {len(whole.ids)} tokens, and a prompt is never cut: "
                f"leave out max_tokens={max_tokens}."
            )
        if not text.strip():
            builder.excluded[sample] = "the question is empty"
        elif builder.usable(sample, len(builder.with_bos(sample, whole.ids))):
            found[sample] = Window(whole, len(prompt.head), len(prompt.head) + len(text))
    return found


def _is_span(target: Any) -> bool:
    return isinstance(target, tuple | list) and len(target) == 2 and all(isinstance(end, Integral) for end in target)


def one_for_each(only: Any, count: int) -> list[Any]:
    """What `only=` chooses in each text."""
    only = only.tolist() if hasattr(only, "tolist") else only
    if not isinstance(only, list | tuple) or _is_span(only):
        return [only] * count
    if len(only) != count:
        raise InputError(f"only= has {len(only)} items for {count} texts: give one word or span for each, or a regex.")
    return list(only)


def _spans(target: Any, text: str, sample: int) -> list[tuple[int, int]]:
    """Where a word, a pattern or a span of `only=` lies in a text."""
    if isinstance(target, str):
        return occurrences(target.strip(), text)
    if isinstance(target, Pattern):
        return [match.span() for match in target.finditer(text) if match[0]]
    if not _is_span(target) or not 0 <= target[0] < target[1]:
        raise InputError(
            f"only= has {repr(target)[:80]} for text {sample}: give a word, a compiled regex, "
            "or a span (start, end) of characters."
        )
    return [(target[0], target[1])] if target[1] <= len(text) else []

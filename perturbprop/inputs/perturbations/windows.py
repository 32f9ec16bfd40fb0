"""Finds each sample's *window*: the text that a perturbation works on, and which parts of it may change."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import regex
from jaxtyping import Bool

from perturbprop.errors import InputError, check_count, is_whole_number, to_builtin
from perturbprop.inputs.alignment import Span, occurrences
from perturbprop.inputs.files.passages import Texts, as_passages
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.tasks.task import Task
from perturbprop.inputs.vocabulary import Encoded, Vocabulary

PASSAGE_TOKENS = 128  # a passage is cut to this many tokens by default

type Target = str | Span | re.Pattern[str] | regex.Pattern[str]
type Only = Target | Sequence[Target]  # where edits may fall, in all texts or in each


@dataclass(frozen=True)
class Window:
    """A model's whole input, of which the characters from `start` to `end` are the passage or the question.

    `chosen` narrows the edits to some spans of that part, counted from its start.
    """

    encoded: Encoded
    start: int
    end: int
    chosen: Sequence[Span] | None = None

    @property
    def text(self) -> str:
        return self.encoded.text[self.start : self.end]

    def editable_characters(self, vocabulary: Vocabulary) -> Bool[np.ndarray, " character"]:
        """Returns a mask over `text`. The characters that spell a special token stay as they are."""
        token_starts = np.append(0, self.encoded.ends)
        is_ordinary = np.ones(len(self.encoded.text), dtype=bool)
        for token in np.flatnonzero(vocabulary.is_markup(self.encoded.ids)):
            is_ordinary[token_starts[token] : token_starts[token + 1]] = False
        return is_ordinary[self.start : self.end] & self._chosen_characters()

    def editable_tokens(self, vocabulary: Vocabulary) -> Bool[np.ndarray, " pos"]:
        """Returns a mask over all tokens. A token that holds any of the template, if only a space, stays as it is."""
        text, ids, ends = self.encoded
        # The tokens that share one character all begin where that character does.
        starts = np.append(0, ends)[np.searchsorted(ends, ends)]
        editable = ~vocabulary.is_markup(ids) & (starts >= self.start) & (ends <= self.end)
        if self.chosen is None:
            return editable
        is_chosen = self._chosen_characters()
        for token in np.flatnonzero(editable):
            start = starts[token]
            end = ends[token]
            if end - start > 1 and text[start] == " ":  # a chosen word's first token also holds the space before it
                start += 1
            own_characters = is_chosen[start - self.start : end - self.start]
            editable[token] = own_characters.size > 0 and own_characters.all()
        return editable

    def _chosen_characters(self) -> Bool[np.ndarray, " character"]:
        if self.chosen is None:
            return np.ones(self.end - self.start, dtype=bool)
        is_chosen = np.zeros(self.end - self.start, dtype=bool)
        for start, end in self.chosen:
            is_chosen[start:end] = True
        return is_chosen


class Windows(NamedTuple):
    """The window of each usable sample. `cut` is how many tokens are kept once it is perturbed, if not all."""

    by_sample: dict[int, Window]
    cut: int | None = None


def find_windows(
    builder: PairBuilder, texts: Texts | Task, max_tokens: int | None, first_sample: int = 0, only: Only | None = None
) -> Windows:
    """Returns the windows of passages or of a task's questions. A sample that has none goes to `builder.excluded`."""
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    if isinstance(texts, Task):
        count = len(texts)
        windows = _question_windows(builder, texts, max_tokens, first_sample)
    else:
        passages = as_passages(texts)
        count = len(passages)
        windows = _passage_windows(builder, passages, max_tokens or PASSAGE_TOKENS, first_sample)
    if only is None:
        return windows

    targets = one_for_each(only, count)
    narrowed = {}
    for sample, window in windows.by_sample.items():
        if chosen := _spans_of(targets[sample - first_sample], window.text, sample):
            narrowed[sample] = replace(window, chosen=chosen)
        else:
            builder.excluded[sample] = "only= finds nothing in it"
    return Windows(narrowed, windows.cut)


def _passage_windows(builder: PairBuilder, passages: list[str], max_tokens: int, first_sample: int) -> Windows:
    """Under `aligned` a passage is cut before it is edited. Under `paper` it is edited whole, and cut afterwards."""
    length = min(max_tokens, builder.tokenization.room)
    encoded = builder.vocabulary.encode(passages)
    if length < max_tokens and any(len(passage.ids) > length for passage in encoded):
        warnings.warn(f"The model has room for {length} tokens of text, so passages are cut there.", stacklevel=4)
    cuts_afterwards = builder.protocol == "paper"
    by_sample = {}
    for sample, passage in enumerate(encoded, first_sample):
        if not cuts_afterwards:
            passage = _cut_short(passage, length, builder.vocabulary)
        if builder.check_lengths(sample, len(builder.with_bos(sample, passage.ids[:length]))):
            by_sample[sample] = Window(passage, 0, len(passage.text))
    return Windows(by_sample, length if cuts_afterwards else None)


def _cut_short(passage: Encoded, length: int, vocabulary: Vocabulary) -> Encoded:
    short = passage.truncated(length)
    if short is not passage and short.text[-1:].isspace():
        # Trailing spaces are tokenized differently once nothing follows them.
        return vocabulary.encode([short.text])[0].truncated(length)
    return short


def _question_windows(builder: PairBuilder, task: Task, max_tokens: int | None, first_sample: int) -> Windows:
    if builder.protocol == "paper":
        raise InputError("The paper protocol cuts its texts, and a task's prompt is never cut: use 'aligned'.")
    rendered = [builder.set_question(sample, question) for sample, question in enumerate(task, first_sample)]
    encoded = builder.vocabulary.encode([prompt.around(text) for prompt, text in rendered])
    by_sample = {}
    for sample, ((prompt, text), whole) in enumerate(zip(rendered, encoded, strict=True), first_sample):
        if max_tokens is not None and len(whole.ids) > max_tokens:
            raise InputError(
                f"The prompt of question {sample} has {len(whole.ids)} tokens, and a prompt is never cut: "
                f"leave out max_tokens={max_tokens}."
            )
        if not text.strip():
            builder.excluded[sample] = "the question is empty"
        elif builder.check_lengths(sample, len(builder.with_bos(sample, whole.ids))):
            by_sample[sample] = Window(whole, len(prompt.head), len(prompt.head) + len(text))
    return Windows(by_sample)


def _is_span(target: object) -> TypeGuard[Span]:
    return isinstance(target, tuple | list) and len(target) == 2 and all(map(is_whole_number, target))


def one_for_each(only: object, count: int) -> list[Any]:
    """Returns what `only=` chooses in each of so many texts."""
    only = to_builtin(only)
    if not isinstance(only, list | tuple) or _is_span(only):
        return [only] * count
    if len(only) != count:
        raise InputError(f"only= has {len(only)} items for {count} texts: give one word or span for each, or a regex.")
    return list(only)


def _spans_of(target: object, text: str, sample: int) -> list[Span]:
    """Returns where a word, a pattern or a span of `only=` lies in a text."""
    if isinstance(target, str):
        return occurrences(target.strip(), text)
    if isinstance(target, re.Pattern | regex.Pattern):
        return [match.span() for match in target.finditer(text) if match[0]]
    if not _is_span(target) or not 0 <= target[0] < target[1]:
        raise InputError(
            f"only= has {repr(target)[:80]} for text {sample}: give a word, a compiled regex, "
            "or a span (start, end) of characters."
        )
    start, end = target
    return [(start, end)] if end <= len(text) else []

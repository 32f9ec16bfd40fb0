"""Moves a pair to another tokenizer, with its edits, answers and marks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perturbprop.inputs.alignment import Edits, diff, forced_boundaries
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.pairs.pair import Answer, Pair
from perturbprop.inputs.pairs.regions import position_after_reading
from perturbprop.inputs.tasks.question import Prompt


class _EditedText(NamedTuple):
    clean: str
    perturbed: str
    edits: Edits


def add_retokenized(builder: PairBuilder, pair: Pair) -> None:
    """Adds a pair's texts to a builder for another model. A chat is put into that model's own template."""
    if pair.prompt:
        texts = _in_new_prompt(builder, pair, pair.prompt)
        tail_growth = len(builder.prompts[pair.sample].tail) - len(pair.prompt.tail)
    else:
        edits = pair.spans if _has_usable_edits(pair) else diff(pair.clean_text, pair.perturbed_text)
        texts = _EditedText(pair.clean_text, pair.perturbed_text, edits)
        tail_growth = 0

    clean, perturbed = builder.vocabulary.encode([texts.clean, texts.perturbed])
    has_same_vocabulary = builder.vocabulary.fingerprint == pair.vocabulary.fingerprint
    if has_same_vocabulary and np.array_equal(builder.with_bos(pair.sample, clean.ids), pair.clean_tokens):
        builder.items.append(pair)
        return
    builder.add_edited_text(pair.sample, clean, perturbed, texts.edits, pair.achieved_rate)
    if pair.sample in builder.excluded:
        return
    added = builder.items.pop()
    marks = {
        name: _moved_position(position, pair.clean_labels, added.clean_labels, tail_growth)
        for name, position in pair.marks.items()
    }
    builder.items.append(
        replace(added, correct=_as_text(pair.correct, pair), incorrect=_as_text(pair.incorrect, pair), marks=marks)
    )


def _has_usable_edits(pair: Pair) -> bool:
    """Edits of tokens mean nothing under another tokenizer, and the paper protocol may have cut some edits off."""
    return pair.unit == "character" and (pair.protocol == "aligned" or bool(forced_boundaries(pair.spans)))


def _in_new_prompt(builder: PairBuilder, pair: Pair, old_prompt: Prompt) -> _EditedText:
    """Puts the clean and the perturbed question into the prompt that the builder's model makes of it."""
    old_question = old_prompt.inside(pair.clean_text)
    perturbed_question = old_prompt.inside(pair.perturbed_text)
    prompt, question = builder.set_question(pair.sample, old_prompt.question)
    # The two questions differ if one of the two chat templates trims them.
    if len(question) < len(old_question):
        perturbed_question = perturbed_question.strip()
    if question == old_question and _has_usable_edits(pair):
        edits = pair.spans - len(old_prompt.head)
    else:
        edits = diff(question, perturbed_question)
    return _EditedText(prompt.around(question), prompt.around(perturbed_question), edits + len(prompt.head))


def _moved_position(position: int, old_labels: list[str], new_labels: list[str], tail_growth: int) -> int:
    """Returns a position under another tokenizer. Text is counted from the end, as the two may differ in their BOS.

    `tail_growth` is how many more characters follow the question in the new chat template.
    """
    unread = sum(map(len, old_labels[position + 1 :]))
    if unread:  # the last position stays the last
        unread = max(0, unread + tail_growth)
    return position_after_reading(sum(map(len, new_labels)) - unread, new_labels)


def _as_text(answer: Answer | None, pair: Pair) -> str | None:
    """A token id belongs to one tokenizer, so its text is what moves."""
    return pair.vocabulary.label([answer]) if isinstance(answer, int) else answer

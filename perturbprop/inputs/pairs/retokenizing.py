"""Moving a pair to another tokenizer, with its edits, answers and marks."""

from dataclasses import replace

import numpy as np

from perturbprop.inputs.alignment import cuts, diff
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.pairs.pair import Answer, Pair
from perturbprop.inputs.pairs.regions import moved


def add_retokenized(builder: PairBuilder, pair: Pair) -> None:
    """Add a pair's texts to a builder for another model. A chat is put into that model's own template."""
    clean, perturbed = pair.clean_text, pair.perturbed_text
    # Edits of tokens mean nothing under another tokenizer, and the paper protocol may have cut some edits off.
    known = pair.unit == "character" and (pair.protocol == "aligned" or bool(cuts(pair.spans)))
    spans, tail_growth = pair.spans if known else diff(clean, perturbed), 0
    if pair.prompt:
        asked, edited = pair.prompt.inside(clean), pair.prompt.inside(perturbed)
        prompt, text = builder.ask(pair.sample, pair.prompt.question)
        if text != asked:  # one of the two chat templates trims the question
            edited, known = edited.strip() if len(text) < len(asked) else edited, False
        spans = (spans - len(pair.prompt.head) if known else diff(text, edited)) + len(prompt.head)
        clean, perturbed = prompt.around(text), prompt.around(edited)
        tail_growth = len(prompt.tail) - len(pair.prompt.tail)

    old, new = builder.vocabulary.encode([clean, perturbed])
    same_vocabulary = builder.vocabulary.fingerprint == pair.vocabulary.fingerprint
    if same_vocabulary and np.array_equal(builder.with_bos(pair.sample, old.ids), pair.clean_tokens):
        builder.items.append(pair)
        return
    builder.add_texts(pair.sample, old, new, spans, pair.achieved_rate)
    if pair.sample not in builder.excluded:
        added = builder.items[-1]
        builder.items[-1] = replace(
            added,
            correct=_as_text(pair.correct, pair),
            incorrect=_as_text(pair.incorrect, pair),
            marks={
                name: moved(at, pair.clean_labels, added.clean_labels, tail_growth) for name, at in pair.marks.items()
            },
        )


def _as_text(answer: Answer | None, pair: Pair) -> str | None:
    """A token id belongs to one tokenizer, so its text is what moves."""
    return pair.vocabulary.label([answer]) if isinstance(answer, int) else answer

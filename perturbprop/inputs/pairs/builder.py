"""`PairBuilder`: makes pairs from texts or tokens. It adds the BOS, aligns the sides, and leaves out what won't fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.alignment import (
    Alignment,
    Edits,
    align,
    align_by_index,
    diff,
    edited_share,
    forced_boundaries,
    single_edits,
    widen_at_word_ends,
)
from perturbprop.inputs.pairs.checks import check_counts
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.tasks.question import Prompt, Question, render
from perturbprop.inputs.vocabulary import Encoded, Tokenization, TokenizerSource

PROTOCOLS = ("aligned", "paper")

type Ids = Int[np.ndarray, " pos"]


class _Input(NamedTuple):
    """One side as the model gets it: its text, and its ids with any BOS."""

    text: str
    ids: Ids


class PairBuilder:
    """Collects pairs under one protocol.

    Attributes:
        items: The pairs so far.
        excluded: The reason for each sample that could not make one.
        prompts: The prompt of each sample that is a task's question.
    """

    def __init__(self, model: TokenizerSource, protocol: str) -> None:
        check_choice("protocol", protocol, PROTOCOLS)
        self.protocol = protocol
        self.tokenization = Tokenization.of(model, protocol)
        self.vocabulary = self.tokenization.vocabulary
        self.items: list[Pair] = []
        self.excluded: dict[int, str] = {}
        self.prompts: dict[int, Prompt] = {}

    def set_question(self, sample: int, question: Question) -> tuple[Prompt, str]:
        """Makes a sample a task's question. Returns its prompt, and the question's text as it stands there."""
        prompt, text = render(question, self.vocabulary)
        self.prompts[sample] = prompt
        return prompt, text

    def with_bos(self, sample: int, ids: Ids) -> Ids:
        """Returns a sample's ids with their BOS, as TransformerLens gives a passage and Hugging Face a prompt."""
        if sample in self.prompts:
            prefix = self._prefix_of_prompt(self.prompts[sample].question)
        else:
            prefix = self.tokenization.prefix_for(ids)
        return np.concatenate([np.array(prefix, dtype=np.int64), ids])

    def _prefix_of_prompt(self, question: Question) -> tuple[int, ...]:
        if question.chat or self.vocabulary.bos is None:  # a chat's template writes its own BOS
            return ()
        is_wanted = self.vocabulary.adds_bos if question.bos is None else question.bos
        return (self.vocabulary.bos,) if is_wanted else ()

    def check_lengths(self, sample: int, *lengths: int) -> bool:
        """Returns whether sequences of these lengths can be run and scored. If not, it excludes the sample."""
        if min(lengths) < 2:
            self.excluded[sample] = "empty, or too short to predict a token"
        elif max(lengths) > self.tokenization.context:
            self.excluded[sample] = f"outgrows the model's context of {self.tokenization.context} tokens"
        return sample not in self.excluded

    def add_edited_text(
        self, sample: int, clean: Encoded, perturbed: Encoded, edits: Edits, rate: float, cut: int | None = None
    ) -> None:
        """Adds a pair of texts whose edits are known.

        Args:
            sample: The pair's number.
            clean: The text before the edits.
            perturbed: The text after them.
            edits: The edits, counted in characters.
            rate: The rate that they achieved.
            cut: If given, each side is cut to this many tokens once the two are aligned.
        """
        if boundaries := forced_boundaries(edits):
            perturbed = self.vocabulary.encode_parts(perturbed.text, boundaries)
        whole_clean = clean
        whole_perturbed = perturbed
        edits_to_align = widen_at_word_ends(edits, clean.text, perturbed.text)
        if cut is not None:
            clean = clean.truncated(cut, whole_characters=self.protocol == "aligned")
            perturbed = perturbed.truncated(cut, whole_characters=self.protocol == "aligned")
            _, clean_ends, _, perturbed_ends = edits.T
            edits = edits[(clean_ends <= len(clean.text)) & (perturbed_ends <= len(perturbed.text))]

        clean_ids = self.with_bos(sample, clean.ids)
        perturbed_ids = self.with_bos(sample, perturbed.ids)
        lengths = len(clean_ids), len(perturbed_ids)
        if not self.check_lengths(sample, *lengths):
            return
        if self.protocol == "paper":
            alignment = align_by_index(*lengths)
        else:
            bos_lengths = len(clean_ids) - len(clean.ids), len(perturbed_ids) - len(perturbed.ids)
            alignment = align(whole_clean.ends, whole_perturbed.ends, edits_to_align, bos_lengths)
        if cut is not None:
            alignment = alignment[(alignment < lengths).all(1)]
        inputs = _Input(clean.text, clean_ids), _Input(perturbed.text, perturbed_ids)
        self._add(sample, *inputs, alignment, edits, "character", rate)

    def add_own_texts(
        self, clean_texts: Sequence[str], perturbed_texts: Sequence[str], max_tokens: int | None, first_sample: int = 0
    ) -> None:
        """Adds the user's own texts, whose edits are found by a diff."""
        check_counts(clean_texts, perturbed_texts)
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        encoded = zip(self.vocabulary.encode(clean_texts), self.vocabulary.encode(perturbed_texts), strict=True)
        for sample, (clean, perturbed) in enumerate(encoded, first_sample):
            longest = max(len(clean.ids), len(perturbed.ids))
            bos_length = max(len(self.tokenization.prefix_for(side.ids)) for side in (clean, perturbed))
            room = self.tokenization.context - bos_length
            if min(longest, max_tokens or longest) > room:
                raise InputError(
                    f"Pair {sample} has {longest} tokens and the model has room for {room}: "
                    f"shorten it, or cut it with max_tokens={room}."
                )
            edits = diff(clean.text, perturbed.text)
            self.add_edited_text(sample, clean, perturbed, edits, edited_share(edits, clean.text), max_tokens)

    def add_edited_tokens(
        self, sample: int, clean: Encoded, edited_ids: Ids, editable: Bool[np.ndarray, " pos"], cut: int | None = None
    ) -> None:
        """Adds a text and a copy of its ids that was edited in place. Each is cut to `cut` tokens and gets its BOS."""
        clean_ids = self.with_bos(sample, clean.ids[:cut])
        perturbed_ids = self.with_bos(sample, edited_ids[:cut])
        if not self.check_lengths(sample, len(clean_ids), len(perturbed_ids)):
            return
        if sample in self.prompts:
            inputs = _Input(clean.text, clean_ids), _Input(self._respelt(clean, edited_ids), perturbed_ids)
        else:
            bos_length = len(clean_ids) - len(clean.ids[:cut])
            inputs = self._decoded(clean_ids, bos_length), self._decoded(perturbed_ids, bos_length)
        self._add_by_index(sample, *inputs, n_editable=int(editable[:cut].sum()))

    def _decoded(self, ids: Ids, bos_length: int) -> _Input:
        return _Input(self.vocabulary.decode(ids[bos_length:].tolist()), ids)

    def _respelt(self, clean: Encoded, edited_ids: Ids) -> str:
        """Returns the text of edited ids. Only the edited stretch is decoded, as decoding may normalize a template."""
        changed = np.flatnonzero(clean.ids != edited_ids)
        if not len(changed):
            return clean.text
        # The stretch is widened to whole characters, each of which may be several tokens with the same end.
        first = np.searchsorted(clean.ends, clean.ends[changed[0]])
        stop = np.searchsorted(clean.ends, clean.ends[changed[-1]], side="right")
        stretch = edited_ids[first:stop].tolist()
        after = clean.text[clean.ends[stop - 1] :]
        if first == 0:
            return self.vocabulary.decode(stretch) + after
        before = clean.text[: clean.ends[first - 1]]
        return before + b"".join(map(self.vocabulary.token_bytes, stretch)).decode(errors="replace") + after

    def add_own_tokens(self, sample: int, clean_ids: Ids, perturbed_ids: Ids) -> None:
        """Adds the user's whole sequences. Where the two tokenize differently, index i is not one place in both."""
        if not self.check_lengths(sample, len(clean_ids), len(perturbed_ids)):
            return
        bos_length = 1 if clean_ids[0] == perturbed_ids[0] == self.vocabulary.bos else 0
        clean = self.vocabulary.decode_with_ends(clean_ids[bos_length:])
        perturbed = self.vocabulary.decode_with_ends(perturbed_ids[bos_length:])
        is_only_split_otherwise = clean.text == perturbed.text and not np.array_equal(clean_ids, perturbed_ids)
        if self.protocol == "paper" or (len(clean_ids) == len(perturbed_ids) and not is_only_split_otherwise):
            is_editable = ~self.vocabulary.is_markup(clean_ids[: len(perturbed_ids)])
            inputs = self._decoded(clean_ids, bos_length), self._decoded(perturbed_ids, bos_length)
            self._add_by_index(sample, *inputs, n_editable=int(is_editable.sum()))
        else:
            edits = diff(clean.text, perturbed.text)
            alignment = align(clean.ends, perturbed.ends, edits, (bos_length, bos_length))
            inputs = _Input(clean.text, clean_ids), _Input(perturbed.text, perturbed_ids)
            self._add(sample, *inputs, alignment, edits, "character", edited_share(edits, clean.text))

    def _add_by_index(self, sample: int, clean: _Input, perturbed: _Input, n_editable: int) -> None:
        alignment = align_by_index(len(clean.ids), len(perturbed.ids))
        shorter = len(alignment)
        changed = np.flatnonzero(clean.ids[:shorter] != perturbed.ids[:shorter])
        edits = single_edits(changed)
        if len(clean.ids) != len(perturbed.ids):  # the longer side's remainder is one more edit
            edits = np.vstack([edits, [shorter, len(clean.ids), shorter, len(perturbed.ids)]])
        self._add(sample, clean, perturbed, alignment, edits, "token", len(changed) / max(1, n_editable))

    def _add(
        self,
        sample: int,
        clean: _Input,
        perturbed: _Input,
        alignment: Alignment,
        edits: Edits,
        unit: Literal["character", "token"],
        achieved_rate: float,
    ) -> None:
        pair = Pair(
            sample=sample,
            clean_text=clean.text,
            perturbed_text=perturbed.text,
            clean_tokens=torch.from_numpy(clean.ids),
            perturbed_tokens=torch.from_numpy(perturbed.ids),
            alignment=torch.from_numpy(alignment),
            spans=edits,
            unit=unit,
            achieved_rate=achieved_rate,
            protocol=self.protocol,
            vocabulary=self.vocabulary,
        )
        if prompt := self.prompts.get(sample):
            pair = replace(pair, prompt=prompt, correct=prompt.question.correct)
            if not self._answers_fit(pair, prompt):
                self.excluded[sample] = f"with its answer, outgrows the model's context of {self.tokenization.context}"
                return
        self.items.append(pair)

    def _answers_fit(self, pair: Pair, prompt: Prompt) -> bool:
        room = self.tokenization.context - pair.longest
        # A token holds at least one byte, so most answers are seen to fit without being tokenized.
        return all(
            len(prompt.joined(answer).encode()) <= room or len(pair.answer_ids(answer)) <= room
            for answer in pair.choices or [prompt.question.correct]
        )

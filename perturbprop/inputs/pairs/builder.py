"""Making pairs from texts or tokens: the BOS, the alignment, and the reasons for which a sample is left out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Bool, Int

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.alignment import Edits, align, by_index, cuts, diff, single_edits, to_word_ends
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.tasks.question import Prompt, Question, render
from perturbprop.inputs.vocabulary import Encoded, Tokenization

if TYPE_CHECKING:
    from perturbprop.engine.model import ModelLike

PROTOCOLS = ("aligned", "paper")


class PairBuilder:
    """Collects pairs under one protocol, and the reason for each sample that cannot make one."""

    def __init__(self, model: "ModelLike", protocol: str) -> None:
        check_choice("protocol", protocol, PROTOCOLS)
        self.protocol = protocol
        self.tokenization = Tokenization.of(model, protocol)
        self.vocabulary = self.tokenization.vocabulary
        self.items: list[Pair] = []
        self.excluded: dict[int, str] = {}
        self.prompts: dict[int, Prompt] = {}

    def ask(self, sample: int, question: Question) -> tuple[Prompt, str]:
        """Make a sample a question of a task. Gives its prompt, and the question's text as it stands there."""
        self.prompts[sample], text = render(question, self.vocabulary)
        return self.prompts[sample], text

    def with_bos(self, sample: int, ids: Int[np.ndarray, " pos"]) -> Int[np.ndarray, " more"]:
        """A passage gets a BOS as in TransformerLens, and a task's prompt as in Hugging Face."""
        prefix = self.tokenization.prefix_for(ids)
        if sample in self.prompts:
            question, bos = self.prompts[sample].question, self.vocabulary.bos
            wanted = not question.chat and (self.vocabulary.adds_bos if question.bos is None else question.bos)
            prefix = (bos,) if wanted and bos is not None else ()
        return np.concatenate([np.array(prefix, dtype=np.int64), ids])

    def usable(self, sample: int, *lengths: int) -> bool:
        """Whether sequences of these lengths can be run and scored. If not, the sample is excluded."""
        if min(lengths) < 2:
            self.excluded[sample] = "empty, or too short to predict a token"
        elif max(lengths) > self.tokenization.context:
            self.excluded[sample] = f"outgrows the model's context of {self.tokenization.context} tokens"
        return sample not in self.excluded

    def add_texts(
        self, sample: int, old: Encoded, new: Encoded, spans: Edits, rate: float, cut: int | None = None
    ) -> None:
        """Add a pair of texts with known edits, each side cut to `cut` tokens."""
        if breaks := cuts(spans):
            new = self.vocabulary.encode_parts(new.text, breaks)
        whole = old.ends, new.ends, to_word_ends(spans, old.text, new.text)
        if cut is not None:
            old, new = (side.cut(cut, self.protocol == "aligned") for side in (old, new))
            spans = spans[(spans[:, 1] <= len(old.text)) & (spans[:, 3] <= len(new.text))]
        clean, perturbed = self.with_bos(sample, old.ids), self.with_bos(sample, new.ids)
        if not self.usable(sample, len(clean), len(perturbed)):
            return
        bos = len(clean) - len(old.ids), len(perturbed) - len(new.ids)
        rows = by_index(len(clean), len(perturbed)) if self.protocol == "paper" else align(*whole, bos)
        if cut is not None:
            rows = rows[(rows[:, 0] < len(clean)) & (rows[:, 1] < len(perturbed))]
        self._add(sample, (old.text, new.text), (clean, perturbed, rows), spans, "character", rate)

    def add_own(self, clean: list[str], perturbed: list[str], max_tokens: int | None, first_sample: int = 0) -> None:
        """Add the user's own texts, whose edits are found by a diff."""
        check_counts(clean, perturbed)
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        sides = zip(self.vocabulary.encode(clean), self.vocabulary.encode(perturbed), strict=True)
        for sample, (old, new) in enumerate(sides, first_sample):
            longest = max(len(old.ids), len(new.ids))
            room = self.tokenization.context - max(len(self.tokenization.prefix_for(side.ids)) for side in (old, new))
            if min(longest, max_tokens or longest) > room:
                raise InputError(
                    f"Pair {sample} has {longest} tokens and the model has room for {room}: "
                    f"shorten it, or cut it with max_tokens={room}."
                )
            spans = diff(old.text, new.text)
            self.add_texts(sample, old, new, spans, edited_share(spans, old.text), max_tokens)

    def add_tokens(
        self,
        sample: int,
        clean: Encoded,
        perturbed: Int[np.ndarray, " pos"],
        editable: Bool[np.ndarray, " pos"],
        cut: int | None = None,
    ) -> None:
        """Add a text and a copy of its ids that was edited in place, each cut to `cut` tokens and given its BOS."""
        old, new = self.with_bos(sample, clean.ids[:cut]), self.with_bos(sample, perturbed[:cut])
        if self.usable(sample, len(old), len(new)):
            bos = len(old) - len(clean.ids[:cut])
            texts = (clean.text, self._respelt(clean, perturbed)) if sample in self.prompts else None
            self._add_by_index(sample, old, new, bos, int(editable[:cut].sum()), texts)

    def _respelt(self, clean: Encoded, perturbed: Int[np.ndarray, " pos"]) -> str:
        """The text of edited ids. Only the edited stretch is decoded, as decoding could normalize the template."""
        changed = np.flatnonzero(clean.ids != perturbed)
        if not len(changed):
            return clean.text
        first = np.searchsorted(clean.ends, clean.ends[changed[0]])
        stop = np.searchsorted(clean.ends, clean.ends[changed[-1]], side="right")
        ids, after = perturbed[first:stop].tolist(), clean.text[clean.ends[stop - 1] :]
        if first == 0:
            return self.vocabulary.decode(ids) + after
        middle = b"".join(map(self.vocabulary.token_bytes, ids)).decode(errors="replace")
        return clean.text[: clean.ends[first - 1]] + middle + after

    def add_own_tokens(
        self, sample: int, clean: Int[np.ndarray, " clean"], perturbed: Int[np.ndarray, " perturbed"]
    ) -> None:
        """Add the user's whole id sequences. Where the two tokenize differently, index i is not one place in both."""
        if not self.usable(sample, len(clean), len(perturbed)):
            return
        bos = int(clean[0] == perturbed[0] == self.vocabulary.bos)
        old, new = self.vocabulary.spell(clean[bos:]), self.vocabulary.spell(perturbed[bos:])
        resplit = old.text == new.text and not np.array_equal(clean, perturbed)
        if self.protocol == "paper" or (len(clean) == len(perturbed) and not resplit):
            editable = int((~self.vocabulary.is_markup(clean[: len(perturbed)])).sum())
            self._add_by_index(sample, clean, perturbed, bos, editable)
            return
        spans = diff(old.text, new.text)
        rows = align(old.ends, new.ends, spans, (bos, bos))
        self._add(
            sample, (old.text, new.text), (clean, perturbed, rows), spans, "character", edited_share(spans, old.text)
        )

    def _add_by_index(
        self,
        sample: int,
        clean: Int[np.ndarray, " clean"],
        perturbed: Int[np.ndarray, " perturbed"],
        bos: int,
        editable: int,
        texts: tuple[str, str] | None = None,
    ) -> None:
        rows = by_index(len(clean), len(perturbed))
        n = len(rows)
        changed = np.flatnonzero(clean[:n] != perturbed[:n])
        spans = single_edits(changed)
        if len(clean) != len(perturbed):
            spans = np.vstack([spans, [n, len(clean), n, len(perturbed)]])
        old, new = texts or (self.vocabulary.decode(ids[bos:].tolist()) for ids in (clean, perturbed))
        self._add(sample, (old, new), (clean, perturbed, rows), spans, "token", len(changed) / max(1, editable))

    def _add(
        self, sample: int, texts: tuple[str, str], arrays: Iterable[np.ndarray], spans: Edits, unit: str, rate: float
    ) -> None:
        old, new, rows = map(torch.from_numpy, arrays)
        pair = Pair(sample, *texts, old, new, rows, spans, unit, rate, self.protocol, self.vocabulary)
        if prompt := self.prompts.get(sample):
            pair = replace(pair, prompt=prompt, correct=prompt.question.correct)
            if not self._answers_fit(pair, prompt):
                self.excluded[sample] = f"with its answer, outgrows the model's context of {self.tokenization.context}"
                return
        self.items.append(pair)

    def _answers_fit(self, pair: Pair, prompt: Prompt) -> bool:
        room = self.tokenization.context - max(map(len, pair.tokens))
        # A token holds at least one byte, so most answers are seen to fit without being tokenized.
        return all(
            len(prompt.joined(answer).encode()) <= room or len(pair.answer_ids(answer)) <= room
            for answer in pair.choices or [prompt.question.correct]
        )


def edited_share(spans: Edits, clean: str) -> float:
    """Characters edited, counting the longer side of each edit, per clean character."""
    return float((spans[:, 1::2] - spans[:, ::2]).max(1).sum() / max(1, len(clean)))


def check_counts(clean: Sequence[Any], perturbed: Sequence[Any]) -> None:
    if len(clean) != len(perturbed):
        raise InputError(f"There are {len(clean)} clean and {len(perturbed)} perturbed items: give one of each.")

"""One clean and one perturbed token sequence, with the edits between them and their alignment."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from perturbprop.inputs.alignment import Edits
from perturbprop.inputs.display import diff_html
from perturbprop.inputs.pairs.regions import EditedWord, edited_words, roles
from perturbprop.inputs.tasks.question import Prompt, Question
from perturbprop.inputs.vocabulary import Vocabulary

Answer = str | int  # a text, or a token id


class Edit(NamedTuple):
    """`old`, from `start` to `end` of the clean side, became `new`. See `Pair.unit` for what is counted."""

    start: int
    end: int
    old: str
    new: str


@dataclass(frozen=True, eq=False, repr=False)
class Pair:
    """One passage, clean and perturbed. `sample` is its index in the texts that were given."""

    sample: int
    clean_text: str
    perturbed_text: str
    clean_tokens: Int[Tensor, " clean"]
    perturbed_tokens: Int[Tensor, " perturbed"]
    alignment: Int[Tensor, "n 2"]
    spans: Edits
    unit: str  # what `spans` and `edits` count: "character" or "token"
    achieved_rate: float
    protocol: str
    vocabulary: Vocabulary
    steps: tuple[dict[str, Any], ...] = ()  # the search that made a HotFlip pair
    correct: Answer | None = None
    incorrect: Answer | None = None
    marks: Mapping[str, int] = field(default_factory=dict)  # clean positions, by the names that `Pairs.mark` gave
    prompt: Prompt | None = None  # for a task's pair, its question and the text around that

    @property
    def choices(self) -> tuple[str, ...]:
        """The texts among which the model chooses, if any. `correct` is one of them."""
        return self.prompt.question.choices if self.prompt else ()

    @property
    def candidates(self) -> list[Answer]:
        """The answers that are scored: a task's choices, unless `with_answers` has replaced them by its own."""
        if self.incorrect is None and self.correct in self.choices:
            return list(self.choices)
        return [answer for answer in (self.correct, self.incorrect) if answer is not None]

    @property
    def wrong_answers(self) -> list[Answer]:
        """What `correct` is set against: `incorrect` if there is one, and otherwise the choices that differ from it."""
        if self.incorrect is not None:
            return [self.incorrect]
        return list(self.prompt.question.other_choices(str(self.correct))) if self.prompt else []

    def answer_ids(self, answer: Answer) -> list[int]:
        """The tokens of an answer that follows the prompt. They are the same for both sides.

        A task's answer is joined to its prompt by a space, unless that is a chat or ends in a line break. Your own
        pairs' answers are taken to the letter.
        """
        if not isinstance(answer, str):
            return [int(answer)]
        return self.vocabulary.encode_after(self.clean_text, self.prompt.joined(answer) if self.prompt else answer)

    def extended(self, ids: Sequence[int]) -> Pair:
        """This pair with some tokens appended to both sides. They are aligned, and so are the two prompts' ends."""
        added, text = torch.tensor(list(ids), dtype=torch.int64), self.vocabulary.label(ids)
        last = torch.tensor([len(side) - 1 for side in self.tokens])
        earlier = self.alignment[(self.alignment < last).all(1)]
        return replace(
            self,
            clean_text=self.clean_text + text,
            perturbed_text=self.perturbed_text + text,
            clean_tokens=torch.cat([self.clean_tokens, added]),
            perturbed_tokens=torch.cat([self.perturbed_tokens, added]),
            alignment=torch.cat([earlier, last + torch.arange(len(added) + 1)[:, None]]),
            prompt=self.prompt._replace(tail=self.prompt.tail + text) if self.prompt else None,
        )

    @cached_property
    def edited_words(self) -> list[EditedWord]:
        """Each edited word's positions, on the clean and on the perturbed side."""
        tokens, labels = [side.tolist() for side in self.tokens], [self.clean_labels, self.perturbed_labels]
        return edited_words(tokens, labels, self.alignment.tolist())

    def spelling(self, word: EditedWord) -> tuple[str, str]:
        """An edited word on each side, with a dot between its tokens, as `("France", "F·arn·ce")`."""
        pieces = (
            self.vocabulary.pieces(side[at.start : at.stop].tolist())
            for side, at in zip(self.tokens, word, strict=True)
        )
        clean, perturbed = ("·".join(filter(None, own)).removeprefix(" ") for own in pieces)
        return clean, perturbed

    def regions(self) -> dict[str, list[int]]:
        """Clean positions by name: the marks if there are any, and otherwise the roles, of which some may be empty.

        The roles are `edited` (each edited word's aligned tokens), `next` (the token after each), `later` (the other
        aligned tokens after the first edit) and `last`.
        """
        if self.marks:
            return {name: [position] for name, position in self.marks.items()}
        return roles(self.edited_words, self.alignment[:, 0].tolist(), len(self.clean_tokens) - 1)

    @property
    def tokens(self) -> tuple[Int[Tensor, " clean"], Int[Tensor, " perturbed"]]:
        """By side: 0 is clean and 1 is perturbed, as in the columns of `alignment`."""
        return self.clean_tokens, self.perturbed_tokens

    @property
    def edits(self) -> list[Edit]:
        if self.unit == "character":
            return [Edit(a, b, self.clean_text[a:b], self.perturbed_text[c:d]) for a, b, c, d in self.spans.tolist()]
        label, (old, new) = self.vocabulary.label, (side.tolist() for side in self.tokens)
        return [Edit(a, b, label(old[a:b]), label(new[c:d])) for a, b, c, d in self.spans.tolist()]

    @property
    def clean_labels(self) -> list[str]:
        return self.vocabulary.pieces(self.clean_tokens.tolist())

    @property
    def perturbed_labels(self) -> list[str]:
        return self.vocabulary.pieces(self.perturbed_tokens.tolist())

    def span_labels(self, side: int) -> list[str]:
        """For each row of `alignment`, the text that one side, 0 or 1, has read since the row before."""
        tokens = self.tokens[side].tolist()
        ends = (self.alignment[:, side] + 1).tolist()
        return [self.vocabulary.label(tokens[start:end]) for start, end in zip([0, *ends], ends, strict=False)]

    @cached_property
    def shared(self) -> int:
        """How many leading tokens the two sides have in common."""
        return common_prefix(self.clean_tokens, self.perturbed_tokens)

    @property
    def unchanged(self) -> bool:
        return self.shared == len(self.clean_tokens) == len(self.perturbed_tokens)

    @property
    def by_index(self) -> bool:
        """Whether both sides have one length, and position i aligns with position i throughout."""
        same_length = len(self.clean_tokens) == len(self.perturbed_tokens)
        return same_length and (self.unchanged or torch.equal(self.alignment[:, 0], self.alignment[:, 1]))

    @cached_property
    def compared_rows(self) -> slice:
        """The rows of `alignment` that the protocol compares."""
        if self.protocol == "paper":
            return slice(0, len(self.alignment) - 1)
        # A row counts once either side has read an edit: after "presidentt", only the perturbed side has a new token.
        first = 1 if self.unchanged else max(1, self.shared)
        return slice(int((self.alignment.amax(1) < first).sum()), len(self.alignment))

    @property
    def compared(self) -> Int[Tensor, "n 2"]:
        return self.alignment[self.compared_rows]

    @cached_property
    def untouched(self) -> Bool[Tensor, " n"]:
        """For each row of `alignment`, whether both sides hold the same token."""
        return self.clean_tokens[self.alignment[:, 0]] == self.perturbed_tokens[self.alignment[:, 1]]

    @property
    def edit_distance(self) -> Int[Tensor, " n"]:
        """For each row of `alignment`, how many rows back the last edit is; -1 before the first edit."""
        strides = self.alignment.diff(dim=0, prepend=torch.full((1, 2), -1))
        rows = torch.arange(len(strides))
        last = torch.where(~self.untouched | (strides[:, 0] != strides[:, 1]), rows, -1).cummax(0).values
        return torch.where(last < 0, -1, rows - last)

    @property
    def coverage(self) -> float:
        """The share of the clean tokens that are aligned."""
        return len(self.alignment) / len(self.clean_tokens)

    def record(self) -> dict[str, Any]:
        """This pair as one row of plain values."""
        return {
            "sample": self.sample,
            "clean_text": self.clean_text,
            "perturbed_text": self.perturbed_text,
            "achieved_rate": self.achieved_rate,
            "coverage": self.coverage,
            "compared": len(self.compared),
            "clean_tokens": self.clean_tokens.numpy(),
            "perturbed_tokens": self.perturbed_tokens.numpy(),
            "clean_labels": self.clean_labels,
            "perturbed_labels": self.perturbed_labels,
            "aligned_clean": self.alignment[:, 0].numpy(),
            "aligned_perturbed": self.alignment[:, 1].numpy(),
            "spans": self.spans.ravel(),
            "unit": self.unit,
            **self._annotations(),
        }

    def _annotations(self) -> dict[str, Any]:
        """The answers, marks and prompt, as far as there are any. Token ids get columns of their own."""
        answers = {"correct": self.correct, "incorrect": self.incorrect}
        row: dict[str, Any] = {
            name if isinstance(answer, str) else f"{name}_id": answer
            for name, answer in answers.items()
            if answer is not None
        }
        if self.marks:
            row["marks"] = json.dumps(dict(self.marks), ensure_ascii=False)
        if self.prompt:
            row["prompt"] = json.dumps([self.prompt.question.to_json(), *self.prompt[1:]], ensure_ascii=False)
        return row

    @classmethod
    def from_record(cls, row: Mapping[str, Any], protocol: str, vocabulary: Vocabulary) -> Pair:
        """The inverse of `record`. A table fills the columns that a pair lacks with missing values."""
        given = {name: value for name, value in row.items() if isinstance(value, str | int | float) and value == value}
        answers = {name: int(given[f"{name}_id"]) for name in ("correct", "incorrect") if f"{name}_id" in given}
        question, *around = json.loads(str(given.get("prompt", "[null]")))
        return cls(
            row["sample"],
            row["clean_text"],
            row["perturbed_text"],
            torch.tensor(row["clean_tokens"]),
            torch.tensor(row["perturbed_tokens"]),
            torch.tensor(np.stack([row["aligned_clean"], row["aligned_perturbed"]], axis=1)),
            np.reshape(row["spans"], (-1, 4)).astype(np.int64),
            row["unit"],
            row["achieved_rate"],
            protocol,
            vocabulary,
            correct=answers.get("correct", given.get("correct")),  # type: ignore[arg-type]
            incorrect=answers.get("incorrect", given.get("incorrect")),  # type: ignore[arg-type]
            marks=json.loads(str(given.get("marks", "{}"))),
            prompt=Prompt(Question.from_json(question), *around) if question else None,
        )

    def __repr__(self) -> str:
        return f"Pair(sample={self.sample}, clean={self.clean_text!r}, perturbed={self.perturbed_text!r})"

    def _repr_html_(self) -> str:
        return diff_html(self.record())


def common_prefix(first: Int[Tensor, " first"], second: Int[Tensor, " second"]) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())

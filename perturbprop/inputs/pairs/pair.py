"""`Pair`: one clean and one perturbed token sequence, with the edits between them and their alignment.

The two sides may have different tokens and lengths. Their *alignment* lists the positions, one on each side, at which
both have read up to the same place in the text. Only aligned positions are compared or patched.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from perturbprop.inputs.alignment import Edits
from perturbprop.inputs.display import diff_html
from perturbprop.inputs.pairs.regions import EditedWord, find_edited_words, role_positions
from perturbprop.inputs.tasks.question import Prompt, Question
from perturbprop.inputs.vocabulary import Vocabulary

type Answer = str | int  # a text, or a token id


class Side(IntEnum):
    """A side of a pair. It indexes `Pair.tokens`, and the columns of an alignment."""

    CLEAN = 0
    PERTURBED = 1

    @property
    def other(self) -> Side:
        return Side.PERTURBED if self is Side.CLEAN else Side.CLEAN

    @property
    def label(self) -> str:
        """The side's name in a column, such as `clean` in `nll_clean`."""
        return self.name.lower()


class Edit(NamedTuple):
    """`old`, from `start` to `end` of the clean side, became `new`. `Pair.unit` says what is counted."""

    start: int
    end: int
    old: str
    new: str


@dataclass(frozen=True, eq=False, repr=False)
class Pair:
    """One passage or question, clean and perturbed.

    Attributes:
        sample: Its index in the texts that were given.
        clean_text: The text before the edits.
        perturbed_text: The text after them.
        clean_tokens: The clean side's token ids, with any BOS.
        perturbed_tokens: The perturbed side's.
        alignment: One row for each aligned place, with its clean and its perturbed position.
        spans: One row for each edit, with its start and end on the clean and then on the perturbed side.
        unit: What `spans` and `edits` count.
        achieved_rate: The share of the letters, words or tokens that were really changed.
        protocol: `aligned` or `paper`.
        vocabulary: The tokenizer that read it.
        steps: The steps of the search that made it, if one did.
        correct: The answer that should follow.
        incorrect: The answer that `logit_diff` sets against it.
        marks: Clean positions, by the names that `Pairs.mark` gave them.
        prompt: For a task's pair, its question and the text around that.
    """

    sample: int
    clean_text: str
    perturbed_text: str
    clean_tokens: Int[Tensor, " clean"]
    perturbed_tokens: Int[Tensor, " perturbed"]
    alignment: Int[Tensor, "n 2"]
    spans: Edits
    unit: Literal["character", "token"]
    achieved_rate: float
    protocol: str
    vocabulary: Vocabulary
    steps: tuple[dict[str, Any], ...] = ()
    correct: Answer | None = None
    incorrect: Answer | None = None
    marks: Mapping[str, int] = field(default_factory=dict)
    prompt: Prompt | None = None

    # The two sides

    @property
    def tokens(self) -> tuple[Int[Tensor, " clean"], Int[Tensor, " perturbed"]]:
        """Both sides' token ids, to be indexed by `Side`."""
        return self.clean_tokens, self.perturbed_tokens

    @property
    def longest(self) -> int:
        """The number of tokens on the longer side."""
        return max(len(self.clean_tokens), len(self.perturbed_tokens))

    @property
    def clean_labels(self) -> list[str]:
        """The text of each clean token."""
        return self.vocabulary.labels_in_sequence(self.clean_tokens.tolist())

    @property
    def perturbed_labels(self) -> list[str]:
        """The text of each perturbed token."""
        return self.vocabulary.labels_in_sequence(self.perturbed_tokens.tolist())

    @cached_property
    def shared_prefix(self) -> int:
        """How many leading tokens the two sides have in common."""
        return common_prefix(self.clean_tokens, self.perturbed_tokens)

    @property
    def unchanged(self) -> bool:
        """Whether both sides have the same tokens."""
        return self.shared_prefix == self.longest

    # The edits

    @property
    def edits(self) -> list[Edit]:
        """What was changed, in the order of the text."""
        edits = []
        for start, end, new_start, new_end in self.spans.tolist():
            if self.unit == "character":
                old = self.clean_text[start:end]
                new = self.perturbed_text[new_start:new_end]
            else:
                old = self.vocabulary.label(self.clean_tokens[start:end].tolist())
                new = self.vocabulary.label(self.perturbed_tokens[new_start:new_end].tolist())
            edits.append(Edit(start, end, old, new))
        return edits

    @cached_property
    def edited_words(self) -> list[EditedWord]:
        """Each edited word's positions, on the clean and on the perturbed side."""
        tokens = [side.tolist() for side in self.tokens]
        return find_edited_words(tokens, [self.clean_labels, self.perturbed_labels], self.alignment.tolist())

    def spelling(self, word: EditedWord) -> tuple[str, str]:
        """Returns an edited word on each side, with a dot between its tokens, as `("France", "F·arn·ce")`."""

        def dotted(side: Side) -> str:
            positions = word[side]
            labels = self.vocabulary.labels_in_sequence(self.tokens[side][positions.start : positions.stop].tolist())
            return "·".join(label for label in labels if label).removeprefix(" ")

        return dotted(Side.CLEAN), dotted(Side.PERTURBED)

    def regions(self) -> dict[str, list[int]]:
        """Returns clean positions by name: the marks if there are any, and otherwise the roles, which may be empty.

        The roles are `edited_word` (each edited word's aligned tokens), `next` (the token after each), `later` (the
        other aligned tokens after the first edit) and `last`.
        """
        if self.marks:
            return {name: [position] for name, position in self.marks.items()}
        aligned = self.alignment[:, Side.CLEAN].tolist()
        return role_positions(self.edited_words, aligned, last=len(self.clean_tokens) - 1)

    # The alignment

    @property
    def by_index(self) -> bool:
        """Whether both sides have one length, and position i aligns with position i throughout."""
        if len(self.clean_tokens) != len(self.perturbed_tokens):
            return False
        return self.unchanged or torch.equal(self.alignment[:, Side.CLEAN], self.alignment[:, Side.PERTURBED])

    @property
    def coverage(self) -> float:
        """The share of the clean tokens that are aligned."""
        return len(self.alignment) / len(self.clean_tokens)

    @cached_property
    def compared_rows(self) -> slice:
        """The rows of `alignment` that the protocol compares."""
        if self.protocol == "paper":
            return slice(0, len(self.alignment) - 1)
        # A row counts once either side has read an edit: after "presidentt", only the perturbed side has a new token.
        first_position = 1 if self.unchanged else max(1, self.shared_prefix)
        rows_before = int((self.alignment.amax(1) < first_position).sum())
        return slice(rows_before, len(self.alignment))

    @property
    def compared(self) -> Int[Tensor, "n 2"]:
        """The clean and the perturbed position of each place that the protocol compares."""
        return self.alignment[self.compared_rows]

    @cached_property
    def untouched(self) -> Bool[Tensor, " n"]:
        """For each row of `alignment`, whether both sides hold the same token."""
        clean_positions, perturbed_positions = self.alignment.T
        return self.clean_tokens[clean_positions] == self.perturbed_tokens[perturbed_positions]

    @property
    def edit_distance(self) -> Int[Tensor, " n"]:
        """For each row of `alignment`, how many rows back the last edit is, or -1 before the first edit."""
        # An edit shows as another token, or as more tokens on one side than on the other since the row before.
        clean_strides, perturbed_strides = self.alignment.diff(dim=0, prepend=torch.full((1, 2), -1)).T
        is_edit = ~self.untouched | (clean_strides != perturbed_strides)
        rows = torch.arange(len(self.alignment))
        last_edit = torch.where(is_edit, rows, -1).cummax(0).values
        return torch.where(last_edit < 0, -1, rows - last_edit)

    def span_labels(self, side: Side) -> list[str]:
        """Returns, for each row of `alignment`, the text that one side has read since the row before."""
        tokens = self.tokens[side].tolist()
        ends = (self.alignment[:, side] + 1).tolist()
        return [self.vocabulary.label(tokens[start:end]) for start, end in zip([0, *ends], ends, strict=False)]

    # The answers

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
        """Returns the tokens of an answer that follows the prompt. They are the same for both sides.

        A task's answer is joined to its prompt by a space, unless that is a chat or ends in a line break. Your own
        pairs' answers are taken to the letter.
        """
        if not isinstance(answer, str):
            return [int(answer)]
        return self.vocabulary.encode_after(self.clean_text, self.prompt.joined(answer) if self.prompt else answer)

    def extended(self, ids: Sequence[int]) -> Pair:
        """Returns this pair with some tokens appended to both sides, as teacher forcing needs.

        The new tokens are aligned with each other, and so are the two prompts' last tokens, which predict the first.
        """
        added = torch.tensor(list(ids), dtype=torch.int64)
        text = self.vocabulary.label(ids)
        last_positions = torch.tensor([len(side) - 1 for side in self.tokens])
        earlier_rows = self.alignment[(self.alignment < last_positions).all(1)]
        later_rows = last_positions + torch.arange(len(added) + 1)[:, None]
        return replace(
            self,
            clean_text=self.clean_text + text,
            perturbed_text=self.perturbed_text + text,
            clean_tokens=torch.cat([self.clean_tokens, added]),
            perturbed_tokens=torch.cat([self.perturbed_tokens, added]),
            alignment=torch.cat([earlier_rows, later_rows]),
            prompt=self.prompt._replace(tail=self.prompt.tail + text) if self.prompt else None,
        )

    # As a row of a table

    def record(self) -> dict[str, Any]:
        """Returns this pair as one row of plain values. Answers, marks and prompt have columns only if it has them."""
        row = {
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
            "aligned_clean": self.alignment[:, Side.CLEAN].numpy(),
            "aligned_perturbed": self.alignment[:, Side.PERTURBED].numpy(),
            "spans": self.spans.ravel(),
            "unit": self.unit,
        }
        for name, answer in (("correct", self.correct), ("incorrect", self.incorrect)):
            if answer is not None:
                row[name if isinstance(answer, str) else f"{name}_id"] = answer
        if self.marks:
            row["marks"] = json.dumps(dict(self.marks), ensure_ascii=False)
        if self.prompt:
            question, head, tail, joiner = self.prompt
            row["prompt"] = json.dumps([question.to_json(), head, tail, joiner], ensure_ascii=False)
        return row

    @classmethod
    def from_record(cls, row: Mapping[str, Any], protocol: str, vocabulary: Vocabulary) -> Pair:
        """Returns the pair that `record` made this row of."""

        def has(column: str) -> bool:  # a table fills the columns that a pair lacks with missing values
            return pd.notna(row.get(column))

        def answer(name: str) -> Answer | None:
            if has(f"{name}_id"):
                return int(row[f"{name}_id"])
            return row[name] if has(name) else None

        prompt = None
        if has("prompt"):
            question, *around = json.loads(row["prompt"])
            prompt = Prompt(Question.from_json(question), *around)
        return cls(
            sample=row["sample"],
            clean_text=row["clean_text"],
            perturbed_text=row["perturbed_text"],
            clean_tokens=torch.tensor(row["clean_tokens"]),
            perturbed_tokens=torch.tensor(row["perturbed_tokens"]),
            alignment=torch.tensor(np.stack([row["aligned_clean"], row["aligned_perturbed"]], axis=1)),
            spans=np.reshape(row["spans"], (-1, 4)).astype(np.int64),
            unit=row["unit"],
            achieved_rate=row["achieved_rate"],
            protocol=protocol,
            vocabulary=vocabulary,
            correct=answer("correct"),
            incorrect=answer("incorrect"),
            marks=json.loads(row["marks"]) if has("marks") else {},
            prompt=prompt,
        )

    def __repr__(self) -> str:
        return f"Pair(sample={self.sample}, clean={self.clean_text!r}, perturbed={self.perturbed_text!r})"

    def _repr_html_(self) -> str:
        return diff_html(self.record())


def common_prefix(first: Int[Tensor, " first"], second: Int[Tensor, " second"]) -> int:
    """Returns how many leading tokens two sequences have in common."""
    length = min(len(first), len(second))
    agree_so_far = (first[:length] == second[:length]).cumprod(0)
    return int(agree_so_far.sum())

"""One clean and one perturbed token sequence, with the edits between them and their alignment."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from perturbprop.inputs.alignment import Edits
from perturbprop.inputs.display import diff_html
from perturbprop.inputs.vocabulary import Vocabulary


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
        }

    def __repr__(self) -> str:
        return f"Pair(sample={self.sample}, clean={self.clean_text!r}, perturbed={self.perturbed_text!r})"

    def _repr_html_(self) -> str:
        return diff_html(self.record())


def common_prefix(first: Int[Tensor, " first"], second: Int[Tensor, " second"]) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())

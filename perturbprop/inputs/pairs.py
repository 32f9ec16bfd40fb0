"""The pairs of one condition, and how they are made from texts or tokens."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.alignment import Edits, align, by_index, diff, single_edits
from perturbprop.inputs.display import as_html
from perturbprop.inputs.pair import Pair
from perturbprop.inputs.texts import as_passages
from perturbprop.inputs.vocabulary import Encoded, Tokenization, Vocabulary

PROTOCOLS = ("aligned", "paper")


@dataclass(frozen=True, eq=False, repr=False)
class Pairs(Sequence[Pair]):
    """Pairs of one condition. `excluded` gives the reason for each sample that has no pair."""

    items: tuple[Pair, ...]
    vocabulary: Vocabulary
    protocol: str
    perturbation: str = "custom"
    rate: float = float("nan")
    excluded: dict[int, str] = field(default_factory=dict)
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> "Pairs": ...
    def __getitem__(self, index: int | slice) -> "Pair | Pairs":
        if isinstance(index, slice):
            return replace(self, items=self.items[index], excluded={})
        return self.items[index]

    @property
    def samples(self) -> list[int]:
        """Every sample that was given, with a pair or not."""
        return sorted([*(pair.sample for pair in self), *self.excluded])

    @property
    def condition(self) -> dict[str, Any]:
        """The labels that this condition's rows carry. Your own pairs have neither rate nor seed."""
        return {
            "perturbation": self.perturbation,
            "rate": self.rate,
            "seed": np.nan if self.seed is None else self.seed,
        }

    @property
    def steps(self) -> pd.DataFrame:
        """For HotFlip pairs, one row per step of the search."""
        return pd.DataFrame([{"sample": pair.sample, **step} for pair in self for step in pair.steps])

    def describe_exclusions(self) -> str:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in Counter(self.excluded.values()).items())
        return f"{len(self.excluded)} of {len(self.samples)} passages excluded ({reasons})"

    def announced(self) -> "Pairs":
        """These pairs, after a warning about exclusions. No pair at all is an error."""
        if not self.samples:
            raise InputError("There are no passages: give at least one text.")
        if not self.items:
            raise InputError(f"No pair is left: {self.describe_exclusions()}. Use other texts or settings.")
        if self.excluded:
            warnings.warn(f"{self.describe_exclusions()}; see .excluded.", stacklevel=3)
        return self

    def to_frame(self) -> pd.DataFrame:
        """One row per pair."""
        return pd.DataFrame([pair.record() for pair in self])

    def __repr__(self) -> str:
        rate = "" if np.isnan(self.rate) else f" at rate {self.rate:g}"
        coverage = f", {np.mean([pair.coverage for pair in self]):.0%} of tokens aligned" if self else ""
        exclusions = f"; {self.describe_exclusions()}" if self.excluded else ""
        return f"<{len(self)} pairs: {self.perturbation}{rate}, {self.protocol}{coverage}{exclusions}>"

    def _repr_html_(self) -> str:
        return "<hr>".join([f"<p>{as_html(repr(self)[1:-1])}</p>", *(pair._repr_html_() for pair in self.items[:3])])

    @classmethod
    def from_texts(
        cls,
        model: Any,
        clean: Any,
        perturbed: Any,
        max_tokens: int | None = None,
        protocol: str = "aligned",
        *,
        name: str = "custom",
    ) -> "Pairs":
        """Your own pairs, aligned by a diff of their texts.

        Args:
            model: Its tokenizer reads the texts, special tokens included.
            clean: One text, or one for each pair.
            perturbed: As many texts, of any length.
            max_tokens: Cuts each side. Without it, a text that outgrows the context is refused.
            protocol: `aligned` or `paper`.
            name: What the `perturbation` column calls these pairs.
        """
        builder = PairBuilder(model, protocol)
        builder.add_own(as_passages(clean), as_passages(perturbed), max_tokens)
        return builder.build(name).announced()

    @classmethod
    def from_tokens(
        cls, model: Any, clean_ids: Any, perturbed_ids: Any, protocol: str = "aligned", *, name: str = "custom"
    ) -> "Pairs":
        """Pairs of token ids exactly as given, with no BOS added.

        Args:
            model: The model whose ids these are.
            clean_ids: One sequence, or one for each pair.
            perturbed_ids: As many sequences.
            protocol: Under `aligned`, sides that differ in length or spell the same text are aligned by their
                text. All others, and all under `paper`, are aligned by index.
            name: What the `perturbation` column calls these pairs.
        """
        builder = PairBuilder(model, protocol)
        clean, perturbed = _id_rows(clean_ids, builder), _id_rows(perturbed_ids, builder)
        _check_counts(clean, perturbed)
        for sample, (old, new) in enumerate(zip(clean, perturbed, strict=True)):
            builder.add_own_tokens(sample, old, new)
        return builder.build(name).announced()

    @classmethod
    def from_frame(cls, model: Any, frame: pd.DataFrame, protocol: str = "aligned", **labels: Any) -> "Pairs":
        """The inverse of `to_frame`, for a model with the tokenizer that made the rows."""
        vocabulary = Tokenization.of(model).vocabulary
        items = tuple(
            Pair(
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
            )
            for row in frame.to_dict("records")
        )
        for pair, stored in zip(items, frame.get("clean_labels", []), strict=True):
            if pair.clean_labels != list(stored):
                raise InputError("These pairs were made with another tokenizer: pass the model that made them.")
        seed = labels.pop("seed", None)
        return cls(items, vocabulary, protocol, **labels, seed=None if pd.isna(seed) else int(seed))

    def retokenize(self, model: Any) -> "Pairs":
        """The same texts under another model's tokenizer."""
        builder = PairBuilder(model, self.protocol)
        if builder.vocabulary.fingerprint == self.vocabulary.fingerprint:
            return self
        builder.excluded.update(self.excluded)
        for pair in self:
            old, new = builder.vocabulary.encode([pair.clean_text, pair.perturbed_text])
            known = pair.unit == "character" and pair.protocol == "aligned"
            spans = pair.spans if known else diff(old.text, new.text)
            builder.add_texts(pair.sample, old, new, spans, pair.achieved_rate)
        return builder.build(self.perturbation, self.rate, self.seed).announced()


class PairBuilder:
    """Collects pairs under one protocol, and the reason for each sample that cannot make one."""

    def __init__(self, model: Any, protocol: str) -> None:
        check_choice("protocol", protocol, PROTOCOLS)
        self.protocol = protocol
        self.tokenization = Tokenization.of(model, protocol)
        self.vocabulary = self.tokenization.vocabulary
        self.items: list[Pair] = []
        self.excluded: dict[int, str] = {}

    def with_bos(self, ids: Int[np.ndarray, " pos"]) -> Int[np.ndarray, " more"]:
        return np.concatenate([np.array(self.tokenization.prefix_for(ids), dtype=np.int64), ids])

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
        whole = old.ends, new.ends, spans
        if cut is not None:
            old, new = (side.cut(cut, self.protocol == "aligned") for side in (old, new))
            spans = spans[(spans[:, 1] <= len(old.text)) & (spans[:, 3] <= len(new.text))]
        clean, perturbed = self.with_bos(old.ids), self.with_bos(new.ids)
        if not self.usable(sample, len(clean), len(perturbed)):
            return
        bos = len(clean) - len(old.ids), len(perturbed) - len(new.ids)
        rows = by_index(len(clean), len(perturbed)) if self.protocol == "paper" else align(*whole, bos)
        if cut is not None:
            rows = rows[(rows[:, 0] < len(clean)) & (rows[:, 1] < len(perturbed))]
        self._add(sample, (old.text, new.text), (clean, perturbed, rows), spans, "character", rate)

    def add_own(self, clean: list[str], perturbed: list[str], max_tokens: int | None, first_sample: int = 0) -> None:
        """Add the user's own texts, whose edits are found by a diff."""
        _check_counts(clean, perturbed)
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
        self, sample: int, clean: Int[np.ndarray, " clean"], perturbed: Int[np.ndarray, " perturbed"]
    ) -> None:
        """Add a passage's ids and a copy that was edited in place. Both get the passage's BOS."""
        old, new = self.with_bos(clean), self.with_bos(perturbed)
        if self.usable(sample, len(old), len(new)):
            self._add_by_index(sample, old, new, bos=len(old) - len(clean))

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
            self._add_by_index(sample, clean, perturbed, bos)
            return
        spans = diff(old.text, new.text)
        rows = align(old.ends, new.ends, spans, (bos, bos))
        self._add(
            sample, (old.text, new.text), (clean, perturbed, rows), spans, "character", edited_share(spans, old.text)
        )

    def _add_by_index(
        self, sample: int, clean: Int[np.ndarray, " clean"], perturbed: Int[np.ndarray, " perturbed"], bos: int
    ) -> None:
        rows = by_index(len(clean), len(perturbed))
        n = len(rows)
        changed = np.flatnonzero(clean[:n] != perturbed[:n])
        spans = single_edits(changed)
        if len(clean) != len(perturbed):
            spans = np.vstack([spans, [n, len(clean), n, len(perturbed)]])
        old, new = (self.vocabulary.decode(ids[bos:].tolist()) for ids in (clean, perturbed))
        editable = max(1, int((~self.vocabulary.is_markup(clean[:n])).sum()))
        self._add(sample, (old, new), (clean, perturbed, rows), spans, "token", len(changed) / editable)

    def _add(
        self, sample: int, texts: tuple[str, str], arrays: Iterable[np.ndarray], spans: Edits, unit: str, rate: float
    ) -> None:
        old, new, rows = map(torch.from_numpy, arrays)
        self.items.append(Pair(sample, *texts, old, new, rows, spans, unit, rate, self.protocol, self.vocabulary))

    def build(self, perturbation: str = "custom", rate: float = float("nan"), seed: int | None = None) -> Pairs:
        excluded = dict(sorted(self.excluded.items()))
        return Pairs(tuple(self.items), self.vocabulary, self.protocol, perturbation, float(rate), excluded, seed)


def edited_share(spans: Edits, clean: str) -> float:
    """Characters edited, counting the longer side of each edit, per clean character."""
    return float((spans[:, 1::2] - spans[:, ::2]).max(1).sum() / max(1, len(clean)))


def _check_counts(clean: Sequence[Any], perturbed: Sequence[Any]) -> None:
    if len(clean) != len(perturbed):
        raise InputError(f"There are {len(clean)} clean and {len(perturbed)} perturbed items: give one of each.")


def _id_rows(ids: Any, builder: PairBuilder) -> list[Int[np.ndarray, " pos"]]:
    """One sequence of ids, or a batch of them, as checked arrays."""
    rows = [np.array(row.tolist() if isinstance(row, Tensor) else row) for row in ids]
    if rows and rows[0].ndim == 0:
        rows = [np.array(rows)]
    size, context = builder.vocabulary.size, builder.tokenization.context
    for sample, row in enumerate(rows):
        if row.ndim != 1 or (row.size and (row.dtype.kind not in "iu" or row.min() < 0 or row.max() >= size)):
            raise InputError(f"Sequence {sample} is not a list of token ids from 0 to {size - 1}.")
        if len(row) > context:
            raise InputError(f"Sequence {sample} has {len(row)} tokens: the model's context is {context}.")
    return [row.astype(np.int64) for row in rows]

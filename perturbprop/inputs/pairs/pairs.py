"""The pairs of one condition, and how they are made from texts or tokens."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from perturbprop.errors import InputError
from perturbprop.inputs.display import as_html
from perturbprop.inputs.files.texts import as_passages
from perturbprop.inputs.pairs.builder import PairBuilder, check_counts
from perturbprop.inputs.pairs.pair import Answer, Pair
from perturbprop.inputs.pairs.regions import locate
from perturbprop.inputs.pairs.retokenizing import add_retokenized
from perturbprop.inputs.vocabulary import Tokenization, Vocabulary

if TYPE_CHECKING:
    from perturbprop.engine.model import ModelLike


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
    edits: int | None = None  # the exact number of edits in each pair, if one was asked for

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.items)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> Pairs: ...
    def __getitem__(self, index: int | slice) -> Pair | Pairs:
        if isinstance(index, slice):
            return replace(self, items=self.items[index], excluded={})
        return self.items[index]

    def select(self, samples: Any) -> Pairs:
        """Some of the pairs, in their present order, with their answers and marks.

        Args:
            samples: Sample numbers, or a mask with one truth value for each pair.

        Returns:
            The pairs of those samples. A sample that was excluded stays so.

        Example:
            >>> broken = pairs.select(pp.evaluate(model, pairs).broken)
        """
        given = _as_list(samples)
        if given and all(isinstance(one, bool | np.bool_) for one in given):
            given = [sample for sample, kept in self.by_sample("The mask", given, spread=False).items() if kept]
        known = set(self.samples)
        for sample in given:
            if isinstance(sample, bool) or not isinstance(sample, Integral) or sample not in known:
                raise InputError(f"These pairs have no sample {repr(sample)[:80]}: give numbers from .samples.")
        wanted = set(given)
        excluded = {sample: reason for sample, reason in self.excluded.items() if sample in wanted}
        return replace(self, items=tuple(pair for pair in self if pair.sample in wanted), excluded=excluded)

    def mark(self, **places: Any) -> Pairs:
        """Name a position in each pair, so that results line up across prompts of different lengths.

        Args:
            **places: For each name, one place for all pairs or one for each. A place is a clean position, negative
                from the end, or a text, which stands for the last token of its last occurrence in the clean text.

        Returns:
            The pairs, with these marks added to those that they had.

        Example:
            >>> pairs = pairs.mark(S2=["John", "Tom"], END=-1)
        """
        if reserved := places.keys() & {"all", "edited", "untouched"}:
            raise InputError(f"positions={min(reserved)!r} already has a meaning: give the mark another name.")
        by_name = {name: self.by_sample(f"The mark {name}", given) for name, given in places.items()}

        def marked(pair: Pair) -> Pair:
            labels = pair.clean_labels
            new = {name: locate(name, given[pair.sample], labels, pair.sample) for name, given in by_name.items()}
            return replace(pair, marks={**pair.marks, **new})

        return replace(self, items=tuple(map(marked, self)))

    def with_answers(self, correct: Any = None, incorrect: Any = None) -> Pairs:
        """Give the pairs the answers that `evaluate`, `answer_logprob` and `logit_diff` read.

        Args:
            correct: Texts with their leading space, or token ids: one for all pairs, or one for each.
            incorrect: Likewise, what `logit_diff` sets against them.

        Returns:
            A copy of the pairs.

        Example:
            >>> pairs.with_answers(" Mary", " John")
        """
        items = self.items
        for name, given in (("correct", correct), ("incorrect", incorrect)):
            if given is not None:
                answers = self.by_sample(f"{name}=", given)
                items = tuple(replace(pair, **{name: _checked(answers[pair.sample], name, pair)}) for pair in items)  # type: ignore[arg-type]
        return replace(self, items=items)

    def by_sample(self, what: str, given: Any, spread: bool = True) -> dict[int, Any]:
        """Each sample's value. `what` names the values in an error.

        They are given for each pair in its present order, or for each sample (the excluded ones too), or with `spread`
        once for all.
        """
        values, paired = _as_list(given), [pair.sample for pair in self]
        for samples in (paired, self.samples):
            if len(values) == len(samples):
                return dict(zip(samples, values, strict=True))
        if spread and len(values) == 1:
            return dict.fromkeys(paired, values[0])
        raise InputError(f"{what} has {len(values)} values for {len(self)} pairs: give one for each.")

    @property
    def samples(self) -> list[int]:
        """Every sample that was given, with a pair or not."""
        return sorted([*(pair.sample for pair in self), *self.excluded])

    @property
    def condition(self) -> dict[str, Any]:
        """The labels that this condition's rows carry. Your own pairs have no rate, edits or seed."""
        return {
            "perturbation": self.perturbation,
            "rate": self.rate,
            "edits": np.nan if self.edits is None else self.edits,
            "seed": np.nan if self.seed is None else self.seed,
        }

    @property
    def steps(self) -> pd.DataFrame:
        """For HotFlip pairs, one row per step of the search."""
        return pd.DataFrame([{"sample": pair.sample, **step} for pair in self for step in pair.steps])

    def describe_exclusions(self) -> str:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in Counter(self.excluded.values()).items())
        return f"{len(self.excluded)} of {len(self.samples)} passages excluded ({reasons})"

    def announced(self) -> Pairs:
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
        rate = rate if self.edits is None else f" with {self.edits} edit(s)"
        coverage = f", {np.mean([pair.coverage for pair in self]):.0%} of tokens aligned" if self else ""
        exclusions = f"; {self.describe_exclusions()}" if self.excluded else ""
        return f"<{len(self)} pairs: {self.perturbation}{rate}, {self.protocol}{coverage}{exclusions}>"

    def _repr_html_(self) -> str:
        return "<hr>".join([f"<p>{as_html(repr(self)[1:-1])}</p>", *(pair._repr_html_() for pair in self.items[:3])])

    @classmethod
    def collected(
        cls,
        builder: PairBuilder,
        perturbation: str = "custom",
        rate: float = float("nan"),
        seed: int | None = None,
        edits: int | None = None,
    ) -> Pairs:
        """What a builder holds. An exact number of edits is labelled with the mean rate that it comes to."""
        if edits is not None and builder.items:
            rate = float(f"{np.mean([pair.achieved_rate for pair in builder.items]):.3g}")
        items, excluded = tuple(builder.items), dict(sorted(builder.excluded.items()))
        return cls(items, builder.vocabulary, builder.protocol, perturbation, float(rate), excluded, seed, edits)

    @classmethod
    def from_texts(
        cls,
        model: "ModelLike",
        clean: Any,
        perturbed: Any,
        max_tokens: int | None = None,
        protocol: str = "aligned",
        *,
        name: str = "custom",
        correct: Any = None,
        incorrect: Any = None,
    ) -> Pairs:
        """Your own pairs, aligned by a diff of their texts.

        Args:
            model: Its tokenizer reads the texts, special tokens included.
            clean: One text, or one for each pair.
            perturbed: As many texts, of any length.
            max_tokens: Cuts each side. Without it, a text that outgrows the context is refused.
            protocol: `aligned` or `paper`.
            name: What the `perturbation` column calls these pairs.
            correct: The answer that should follow, for each pair or for all: a token id, or a text of any length
                with its leading space.
            incorrect: The answer that `logit_diff` sets against it.

        Returns:
            The pairs. Any that cannot be used is left out, with a warning and its reason in `excluded`.

        Example:
            >>> pp.Pairs.from_texts(model, "The cat sat on the", "The big black cat sat on the")
        """
        builder = PairBuilder(model, protocol)
        builder.add_own(as_passages(clean), as_passages(perturbed), max_tokens)
        return cls.collected(builder, name).with_answers(correct, incorrect).announced()

    @classmethod
    def from_tokens(
        cls,
        model: "ModelLike",
        clean_ids: Any,
        perturbed_ids: Any,
        protocol: str = "aligned",
        *,
        name: str = "custom",
        correct: Any = None,
        incorrect: Any = None,
    ) -> Pairs:
        """Pairs of token ids exactly as given, with no BOS added.

        Args:
            model: The model whose ids these are.
            clean_ids: One sequence, or one for each pair.
            perturbed_ids: As many sequences.
            protocol: Under `aligned`, sides that differ in length or spell the same text are aligned by their
                text. All others, and all under `paper`, are aligned by index.
            name: What the `perturbation` column calls these pairs.
            correct: As for `from_texts`.
            incorrect: As for `from_texts`.

        Returns:
            The pairs.

        Example:
            >>> pp.Pairs.from_tokens(model, [464, 379, 332], [464, 329, 332])
        """
        builder = PairBuilder(model, protocol)
        clean, perturbed = _id_rows(clean_ids, builder), _id_rows(perturbed_ids, builder)
        check_counts(clean, perturbed)
        for sample, (old, new) in enumerate(zip(clean, perturbed, strict=True)):
            builder.add_own_tokens(sample, old, new)
        return cls.collected(builder, name).with_answers(correct, incorrect).announced()

    @classmethod
    def from_frame(cls, model: "ModelLike", frame: pd.DataFrame, protocol: str = "aligned", **labels: Any) -> Pairs:
        """The inverse of `to_frame`, for a model with the tokenizer that made the rows."""
        vocabulary = Tokenization.of(model).vocabulary
        items = tuple(Pair.from_record(row, protocol, vocabulary) for row in frame.to_dict("records"))
        for pair, stored in zip(items, frame.get("clean_labels", []), strict=True):
            # A table may have a run of spaces as SentencePiece names it.
            if [label.replace("▁", " ") for label in pair.clean_labels] != [one.replace("▁", " ") for one in stored]:
                raise InputError("These pairs were made with another tokenizer: pass the model that made them.")
        for name in labels.keys() & {"seed", "edits"}:
            labels[name] = None if pd.isna(labels[name]) else int(labels[name])
        return cls(items, vocabulary, protocol, **labels)

    def retokenize(self, model: "ModelLike") -> Pairs:
        """The same texts, answers and marks under another model's tokenizer, and a chat under its template.

        Args:
            model: The other model.

        Returns:
            Pairs that this model can read, aligned anew.

        Example:
            >>> pairs.retokenize(model)
        """
        builder = PairBuilder(model, self.protocol)
        if builder.vocabulary.fingerprint == self.vocabulary.fingerprint and not any(pair.prompt for pair in self):
            return self
        builder.excluded.update(self.excluded)
        for pair in self:
            add_retokenized(builder, pair)
        return replace(self.collected(builder, self.perturbation, self.rate, self.seed), edits=self.edits).announced()


def _as_list(given: Any) -> list[Any]:
    """One value, or any sequence, array or tensor of them."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _checked(answer: Any, name: str, pair: Pair) -> Answer:
    size = pair.vocabulary.size
    if isinstance(answer, str) and answer:
        return as_passages(answer)[0]
    if isinstance(answer, bool) or not isinstance(answer, Integral) or not 0 <= int(answer) < size:
        raise InputError(
            f"{name}= has {repr(answer)[:80]} for sample {pair.sample}: give a text, or a token id below {size}."
        )
    return int(answer)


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

"""`Pairs`: the pairs of one condition, and the ways to make them from a user's own texts or tokens."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, overload

import numpy as np
import pandas as pd

from perturbprop.errors import InputError, is_whole_number, to_builtin
from perturbprop.inputs.display import as_html
from perturbprop.inputs.files.passages import Texts, as_passages
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.pairs.checks import check_counts, checked_answer, checked_sequences
from perturbprop.inputs.pairs.pair import Answer, Pair
from perturbprop.inputs.pairs.regions import EDIT_SELECTIONS, mark_position
from perturbprop.inputs.pairs.retokenizing import add_retokenized
from perturbprop.inputs.vocabulary import Tokenization, TokenizerSource, Vocabulary

# One answer for all pairs, or one for each.
type GivenAnswers = Answer | Iterable[Answer]

_PAIRS_DISPLAYED = 3


def control_name(attack: str) -> str:
    """Returns the name of the condition that is a search's control, given that of its attack."""
    return f"{attack}_control"


@dataclass(frozen=True, eq=False, repr=False)
class Pairs(Sequence[Pair]):
    """The pairs of one condition.

    Attributes:
        items: The pairs.
        vocabulary: The tokenizer that read them.
        protocol: `aligned` or `paper`.
        perturbation: The condition's name.
        rate: The rate that was asked for, or under `edits` the mean rate that came of them.
        excluded: The reason for each sample that has no pair.
        seed: The seed of the edits.
        edits: The exact number of edits in each pair, if one was asked for.
        arm: For the pairs of a search, whether they are its attack or its control.
    """

    items: tuple[Pair, ...]
    vocabulary: Vocabulary
    protocol: str
    perturbation: str = "custom"
    rate: float = float("nan")
    excluded: dict[int, str] = field(default_factory=dict)
    seed: int | None = None
    edits: int | None = None
    arm: Literal["", "attack", "control"] = ""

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
            "arm": self.arm,
        }

    @property
    def steps(self) -> pd.DataFrame:
        """For a search's attack, one row for each step of the search."""
        return pd.DataFrame([{"sample": pair.sample, **step} for pair in self for step in pair.steps])

    def to_frame(self) -> pd.DataFrame:
        """Returns one row for each pair."""
        return pd.DataFrame([pair.record() for pair in self])

    # Changed copies

    def select(self, samples: int | Iterable[int] | Iterable[bool]) -> Pairs:
        """Returns some of the pairs, in their present order, with their answers and marks.

        Args:
            samples: Sample numbers, or a mask with one truth value for each pair.

        Returns:
            The pairs of those samples. A sample that was excluded stays so.

        Example:
            >>> broken = pairs.select(pp.evaluate(model, pairs).broken)
        """
        given = _one_or_many(samples)
        is_mask = bool(given) and all(isinstance(item, bool | np.bool_) for item in given)
        if is_mask:
            given = [sample for sample, kept in self.by_sample("The mask", given, one_for_all=False).items() if kept]
        known = set(self.samples)
        for sample in given:
            if not is_whole_number(sample) or sample not in known:
                raise InputError(f"These pairs have no sample {repr(sample)[:80]}: give numbers from .samples.")
        wanted = set(given)
        excluded = {sample: reason for sample, reason in self.excluded.items() if sample in wanted}
        return replace(self, items=tuple(pair for pair in self if pair.sample in wanted), excluded=excluded)

    def mark(self, **places: int | str | Iterable[int | str]) -> Pairs:
        """Names a position in each pair, so that results line up across prompts of different lengths.

        Args:
            **places: For each name, one place for all pairs or one for each. A place is a clean position, negative
                from the end, or a text, which stands for the last token of its last occurrence in the clean text.

        Returns:
            The pairs, with these marks added to those that they had.

        Example:
            >>> pairs = pairs.mark(S2=["John", "Tom"], END=-1)
        """
        if reserved := places.keys() & set(EDIT_SELECTIONS):
            raise InputError(f"positions={min(reserved)!r} already has a meaning: give the mark another name.")
        places_by_name = {name: self.by_sample(f"The mark {name}", given) for name, given in places.items()}

        def marked(pair: Pair) -> Pair:
            labels = pair.clean_labels
            marks = dict(pair.marks)
            for name, place_by_sample in places_by_name.items():
                marks[name] = mark_position(name, place_by_sample[pair.sample], labels, pair.sample)
            return replace(pair, marks=marks)

        return replace(self, items=tuple(map(marked, self)))

    def with_answers(self, correct: GivenAnswers | None = None, incorrect: GivenAnswers | None = None) -> Pairs:
        """Gives the pairs the answers that `evaluate`, `answer_logprob` and `logit_diff` read.

        Args:
            correct: Texts with their leading space, or token ids: one for all pairs, or one for each.
            incorrect: Likewise, what `logit_diff` sets against them.

        Returns:
            A copy of the pairs.

        Example:
            >>> pairs.with_answers(" Mary", " John")
        """
        given = {"correct": correct, "incorrect": incorrect}
        answers = {name: self.by_sample(f"{name}=", value) for name, value in given.items() if value is not None}

        def answered(pair: Pair) -> Pair:
            own: dict[str, Any] = {name: checked_answer(answers[name][pair.sample], name, pair) for name in answers}
            return replace(pair, **own)

        return replace(self, items=tuple(map(answered, self))) if answers else self

    def retokenize(self, model: TokenizerSource) -> Pairs:
        """Returns the same texts, answers and marks under another model's tokenizer, and a chat under its template.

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
        moved = self.from_builder(builder, self.perturbation, self.rate, self.seed)
        return replace(moved, edits=self.edits, arm=self.arm).report_exclusions()

    def by_sample(self, what: str, given: object, one_for_all: bool = True) -> dict[int, Any]:
        """Matches a user's values with the samples.

        Args:
            what: What an error calls the values.
            given: A value for each pair in its present order, or for each sample, the excluded ones too.
            one_for_all: Whether a single value may stand for all.
        """
        values = _one_or_many(given)
        paired = [pair.sample for pair in self]
        for samples in (paired, self.samples):
            if len(values) == len(samples):
                return dict(zip(samples, values, strict=True))
        if one_for_all and len(values) == 1:
            return dict.fromkeys(paired, values[0])
        raise InputError(f"{what} has {len(values)} values for {len(self)} pairs: give one for each.")

    # Exclusions and display

    def describe_exclusions(self) -> str:
        """Returns a clause that counts the excluded samples by their reason."""
        reasons = "; ".join(f"{count}: {reason}" for reason, count in Counter(self.excluded.values()).items())
        return f"{len(self.excluded)} of {len(self.samples)} passages excluded ({reasons})"

    def report_exclusions(self) -> Pairs:
        """Warns of any exclusions, and returns these pairs. No pair at all is an error."""
        if not self.samples:
            raise InputError("There are no passages: give at least one text.")
        if not self.items:
            raise InputError(f"No pair is left: {self.describe_exclusions()}. Use other texts or settings.")
        if self.excluded:
            warnings.warn(f"{self.describe_exclusions()}; see .excluded.", stacklevel=3)
        return self

    def _description(self) -> str:
        text = f"{len(self)} pairs: {self.perturbation}"
        if self.edits is not None:
            text += f" with {self.edits} edit(s)"
        elif not np.isnan(self.rate):
            text += f" at rate {self.rate:g}"
        text += f", {self.protocol}"
        if self.items:
            text += f", {np.mean([pair.coverage for pair in self]):.0%} of tokens aligned"
        if self.excluded:
            text += f"; {self.describe_exclusions()}"
        return text

    def __repr__(self) -> str:
        return f"<{self._description()}>"

    def _repr_html_(self) -> str:
        diffs = [pair._repr_html_() for pair in self.items[:_PAIRS_DISPLAYED]]
        return "<hr>".join([f"<p>{as_html(self._description())}</p>", *diffs])

    # Making pairs

    @classmethod
    def from_builder(
        cls,
        builder: PairBuilder,
        perturbation: str = "custom",
        rate: float = float("nan"),
        seed: int | None = None,
        edits: int | None = None,
    ) -> Pairs:
        """Returns what a builder holds. An exact number of edits is labelled with the mean rate that it comes to."""
        if edits is not None and builder.items:
            mean_rate = np.mean([pair.achieved_rate for pair in builder.items])
            rate = float(f"{mean_rate:.3g}")
        excluded = dict(sorted(builder.excluded.items()))
        return cls(
            tuple(builder.items), builder.vocabulary, builder.protocol, perturbation, float(rate), excluded, seed, edits
        )

    @classmethod
    def from_texts(
        cls,
        model: TokenizerSource,
        clean: Texts,
        perturbed: Texts,
        max_tokens: int | None = None,
        protocol: str = "aligned",
        *,
        name: str = "custom",
        correct: GivenAnswers | None = None,
        incorrect: GivenAnswers | None = None,
    ) -> Pairs:
        """Makes your own pairs, aligned by a diff of their texts.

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
        builder.add_own_texts(as_passages(clean), as_passages(perturbed), max_tokens)
        return cls.from_builder(builder, name).with_answers(correct, incorrect).report_exclusions()

    @classmethod
    def from_tokens(
        cls,
        model: TokenizerSource,
        clean_ids: Iterable[object],
        perturbed_ids: Iterable[object],
        protocol: str = "aligned",
        *,
        name: str = "custom",
        correct: GivenAnswers | None = None,
        incorrect: GivenAnswers | None = None,
    ) -> Pairs:
        """Makes pairs of token ids exactly as they are given, with no BOS added.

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
        clean_sequences = checked_sequences(clean_ids, builder.tokenization)
        perturbed_sequences = checked_sequences(perturbed_ids, builder.tokenization)
        check_counts(clean_sequences, perturbed_sequences)
        for sample, (clean, perturbed) in enumerate(zip(clean_sequences, perturbed_sequences, strict=True)):
            builder.add_own_tokens(sample, clean, perturbed)
        return cls.from_builder(builder, name).with_answers(correct, incorrect).report_exclusions()

    @classmethod
    def from_frame(cls, model: TokenizerSource, frame: pd.DataFrame, protocol: str = "aligned", **labels: Any) -> Pairs:
        """Returns the pairs that `to_frame` made these rows of, for a model with the same tokenizer."""
        vocabulary = Tokenization.of(model).vocabulary
        items = []
        for row in frame.to_dict("records"):
            pair = Pair.from_record(row, protocol, vocabulary)
            if _with_plain_spaces(pair.clean_labels) != _with_plain_spaces(row["clean_labels"]):
                raise InputError("These pairs were made with another tokenizer: pass the model that made them.")
            items.append(pair)
        for name in labels.keys() & {"seed", "edits"}:
            labels[name] = None if pd.isna(labels[name]) else int(labels[name])
        return cls(tuple(items), vocabulary, protocol, **labels)


def _with_plain_spaces(labels: Iterable[str]) -> list[str]:
    """A stored table may have a run of spaces as SentencePiece names it."""
    return [label.replace("▁", " ") for label in labels]


def _one_or_many(given: object) -> list[Any]:
    """Returns one value, or any iterable, array or tensor of values, as a list."""
    given = to_builtin(given)
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]

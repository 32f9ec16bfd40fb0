"""What a patched run is scored by."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.analyses.behavior import divergence
from perturbprop.engine.activations import Run
from perturbprop.engine.readout import Prediction
from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.pair import Pair
from perturbprop.inputs.pairs import Pairs

Scores = Float[Tensor, "*variant"]
# An answer is refused if a space before it makes it this many times as likely. On GPT-2, Pythia-70m and SmolLM2, the
# odds were 60 or more for words that lacked their space, and at most 27 for endings such as the "s" of "walks".
SPACED_ODDS = 50


class Subject(NamedTuple):
    """What is being scored: one side of a pair, 0 or 1, with the unpatched clean run to refer to."""

    pair: Pair
    side: int
    clean: Run


class Metric(ABC):
    name: str
    averaged = False  # a mean over positions of a smooth quantity, which bfloat16 differences can serve
    reads_end = False  # read at each side's own last position, which must then be patchable
    relative = False  # of unknown scale, so that rounding is judged against its own size

    def positions(self, pair: Pair, side: int) -> Int[Tensor, " read"]:
        return pair.compared[:, side]

    def bound(self, pairs: Pairs) -> "Metric":
        """This metric, checked against the pairs that it is about to score."""
        return self

    def check(self, pair: Pair, clean: Run) -> None:
        """Refuse what only the clean run shows to be a mistake."""
        return

    @abstractmethod
    def score(self, prediction: Prediction, subject: Subject) -> Scores:
        """The value of each of a batch of predictions at `positions`."""


class Kl(Metric):
    name, averaged = "kl", True

    def score(self, prediction: Prediction, subject: Subject) -> Scores:
        return prediction.kl_from(subject.clean.prediction.at(subject.pair.compared[:, 0])).mean(-1)


class Nll(Metric):
    name, averaged = "nll", True

    def positions(self, pair: Pair, side: int) -> Int[Tensor, " read"]:
        return torch.arange(len(pair.clean_tokens) - 1)

    def bound(self, pairs: Pairs) -> Metric:
        if shifted := [pair.sample for pair in pairs if not pair.by_index]:
            raise InputError(
                f"The metric 'nll' needs pairs aligned by index, and {len(shifted)} are not (sample {shifted[0]} "
                "tokenizes differently on its two sides): use 'kl' or 'clean_nll'."
            )
        return self

    def score(self, prediction: Prediction, subject: Subject) -> Scores:
        return prediction.surprisal(subject.pair.tokens[subject.side][1:]).mean(-1)


class CleanNll(Metric):
    name, averaged = "clean_nll", True

    def positions(self, pair: Pair, side: int) -> Int[Tensor, " read"]:
        return pair.compared[pair.compared[:, 0] < len(pair.clean_tokens) - 1, side]

    def score(self, prediction: Prediction, subject: Subject) -> Scores:
        return prediction.surprisal(subject.pair.clean_tokens[self.positions(subject.pair, 0) + 1]).mean(-1)


class Divergence(Metric):
    name = "divergence"

    def score(self, prediction: Prediction, subject: Subject) -> Scores:
        clean = subject.clean.prediction.at(subject.pair.compared[:, 0]).best.tolist()
        rows = prediction.best.reshape(-1, len(clean)).tolist()
        distances = [divergence(subject.pair.vocabulary, clean, row) for row in rows]
        return torch.tensor(distances, dtype=torch.float64).reshape(prediction.best.shape[:-1])


class GenerationDivergence:
    """Scored on continuations of the patched prompt, not on its predictions."""

    name, averaged, reads_end, relative = "generation_divergence", False, True, False

    def bound(self, pairs: Pairs) -> "GenerationDivergence":
        return self


class LogitDiff(Metric):
    """The correct answer's logit minus the incorrect one's, at each side's own last position.

    Give one answer of each kind per sample, or one for all. An answer is a token id, or a string that is one
    token after its prompt.
    """

    name, reads_end = "logit_diff", True

    def __init__(self, correct: Any, incorrect: Any) -> None:
        self.correct, self.incorrect = as_list(correct), as_list(incorrect)
        self._given: dict[int, tuple[Any, Any]] = {}
        self._ids: dict[int, list[int]] = {}

    def positions(self, pair: Pair, side: int) -> Int[Tensor, " read"]:
        return torch.tensor([len(pair.tokens[side]) - 1])

    def bound(self, pairs: Pairs) -> Metric:
        samples, columns = pairs.samples, []
        for answers in (self.correct, self.incorrect):
            if len(answers) not in (1, len(samples)):
                raise InputError(f"LogitDiff has {len(answers)} answers for {len(samples)} samples: give one each.")
            columns.append(dict(zip(samples, answers * (len(samples) // len(answers)), strict=True)))
        bound = LogitDiff(self.correct, self.incorrect)
        for pair in pairs:
            bound._given[pair.sample] = columns[0][pair.sample], columns[1][pair.sample]
            bound._ids[pair.sample] = [_token_id(answer, pair) for answer in bound._given[pair.sample]]
        return bound

    def check(self, pair: Pair, clean: Run) -> None:
        last = clean.prediction.at(slice(-1, None))
        for answer, token in zip(self._given[pair.sample], self._ids[pair.sample], strict=True):
            if isinstance(answer, str) and answer[:1].isalnum() and not pair.clean_text[-1:].isspace():
                spaced = pair.vocabulary.encode_after(pair.clean_text, f" {answer}")[:1]
                odds = float((last.logit(torch.tensor(spaced)) - last.logit(torch.tensor([token]))).exp())
                if odds > SPACED_ODDS:
                    raise InputError(
                        f"The answer {answer!r} lacks its space: after {pair.clean_text[-30:]!r}, the model finds "
                        f"{' ' + answer!r} {odds:,.0f} times as likely. Add the space, or give the token id {token}."
                    )

    def score(self, prediction: Prediction, subject: Subject) -> Scores:
        correct, incorrect = (prediction.logit(torch.tensor([token])) for token in self._ids[subject.pair.sample])
        return (correct - incorrect)[..., 0]


def as_list(given: Any) -> list[Any]:
    """One name or number, or any sequence, array or tensor of them."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return [given] if isinstance(given, str | Integral) else list(given)


def _token_id(answer: Any, pair: Pair) -> int:
    vocabulary = pair.vocabulary
    if isinstance(answer, str):
        ids = vocabulary.encode_after(pair.clean_text, answer)
        if len(ids) != 1:
            raise InputError(
                f"The answer {answer!r} is {len(ids)} tokens, {vocabulary.labels(ids)}: LogitDiff needs one. "
                "Most words take a leading space."
            )
        return int(ids[0])
    if not isinstance(answer, Integral) or not 0 <= int(answer) < vocabulary.size:
        raise InputError(f"The answer {answer!r} is neither a string nor a token id below {vocabulary.size}.")
    return int(answer)


class OfLogits(Metric):
    """A user's function from logits [1, pos, vocab] to one number. It gets `pair` if it has that parameter."""

    reads_end = relative = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "custom").strip("<>")
        self.takes_pair = "pair" in inspect.signature(function).parameters

    def positions(self, pair: Pair, side: int) -> Int[Tensor, " read"]:
        return torch.arange(len(pair.tokens[side]))

    def score(self, prediction: Prediction, subject: Subject) -> Scores:
        extra, values = {"pair": subject.pair} if self.takes_pair else {}, []
        for output in prediction.output.reshape(-1, 1, *prediction.output.shape[-2:]):
            # A copy, as the function may write to its argument.
            value = torch.as_tensor(self.function(prediction.readout.logits(output.clone()), **extra))
            if value.numel() != 1:
                raise InputError(f"The metric {self.name!r} returned shape {list(value.shape)}: return one number.")
            values.append(value.reshape(()))
        return torch.stack(values).reshape(prediction.output.shape[:-2])


AnyMetric = Metric | GenerationDivergence
_NAMED: Sequence[AnyMetric] = (Kl(), Nll(), CleanNll(), Divergence(), GenerationDivergence())
METRICS = {metric.name: metric for metric in _NAMED}


def resolve_metrics(given: Any, pairs: Pairs) -> list[AnyMetric]:
    """Names, `LogitDiff`s and functions, alone or in a list, as metrics that fit these pairs."""
    metrics: list[AnyMetric] = []
    for one in given if isinstance(given, list | tuple) and given else [given]:
        if not isinstance(one, Metric) and not callable(one):
            check_choice("metric", one, METRICS)
        metric = one if isinstance(one, Metric) else OfLogits(one) if callable(one) else METRICS[one]
        if any(metric.name == other.name for other in metrics):
            raise InputError(f"Two metrics are named {metric.name!r}: give each once, and name functions with def.")
        metrics.append(metric.bound(pairs))
    return metrics

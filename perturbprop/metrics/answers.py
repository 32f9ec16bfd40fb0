"""Metrics of an answer: its log-probability, and its logit difference from a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Row
from perturbprop.engine.readout import Prediction
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.record import Metric, Scores, Subject, Term, last

# An answer is refused if a space before it makes it this many times as likely. On GPT-2, Pythia-70m and SmolLM2, the
# odds were 60 or more for words that lacked their space, and at most 27 for endings such as the "s" of "walks".
SPACED_ODDS = 50


@dataclass(frozen=True)
class LogitDiff:
    """The correct answer's logit minus the incorrect one's, at each side's own last position.

    If either is several tokens, it is the difference of their summed log-probabilities.

    Args:
        correct: One answer for each pair, in their order, or one for all: a token id, or the text after the prompt.
        incorrect: Likewise.

    Example:
        >>> pp.patch(model, pairs, pp.LogitDiff(" Mary", " John"))
    """

    correct: Any
    incorrect: Any

    def metric(self, pairs: Pairs) -> Metric:
        correct = pairs.by_sample("LogitDiff's correct=", self.correct)
        incorrect = pairs.by_sample("LogitDiff's incorrect=", self.incorrect)
        terms = {pair.sample: _difference(pair, correct[pair.sample], incorrect[pair.sample]) for pair in pairs}
        return Metric("logit_diff", "Logit difference (logits)", terms=lambda pair, _: terms[pair.sample])


def answer_logprob_terms(pair: Pair, engine: Engine) -> list[Term]:
    return [_logprob(1, pair, pair.correct)]


def own_logit_diff_terms(pair: Pair, engine: Engine) -> list[Term]:
    """From the pair's own answers. With choices, the rival is the wrong one that both runs together find likeliest.

    A rival that was chosen on one side alone would be stronger there by that very choice, and so would open a gap
    between the sides where there is none.
    """
    wrong = pair.wrong_answers
    if not wrong:
        raise InputError(f"Pair {pair.sample} has no wrong answer for 'logit_diff': use 'answer_logprob'.")
    if len(wrong) == 1:
        return _difference(pair, pair.correct, wrong[0])
    answers = [torch.tensor(_ids(pair, choice)) for choice in wrong]
    clean, perturbed = (_surprisals(engine, prompt, answers) for prompt in pair.tokens)
    return _difference(pair, pair.correct, wrong[int((clean + perturbed).argmin())])


def _surprisals(engine: Engine, prompt: Tokens, answers: Sequence[Tokens]) -> Float[Tensor, " answer"]:
    """Each answer's summed surprisal after the prompt."""
    rows = [Row(torch.cat([prompt, ids[:-1]]), read=len(prompt) - 1 + np.arange(len(ids))) for ids in answers]
    outputs = zip(engine.read(rows), answers, strict=True)
    return torch.stack([engine.readout.predict(output).surprisal(ids).sum() for output, ids in outputs])


def _ids(pair: Pair, answer: Any) -> list[int]:
    size = pair.vocabulary.size
    if not isinstance(answer, str) and not (isinstance(answer, Integral) and 0 <= int(answer) < size):
        raise InputError(f"The answer {answer!r} is neither a string nor a token id below {size}.")
    if not (ids := pair.answer_ids(answer if isinstance(answer, str) else int(answer))):
        raise InputError(f"An answer of pair {pair.sample} is empty: give the text that follows the prompt.")
    return ids


def _difference(pair: Pair, correct: Any, incorrect: Any) -> list[Term]:
    ids = _ids(pair, correct) + _ids(pair, incorrect)
    if len(ids) > 2:
        return [_logprob(1, pair, correct), _logprob(-1, pair, incorrect)]

    def score(prediction: Prediction, _: Subject) -> Scores:
        # The logsumexp cancels, so that no pass over the vocabulary is needed.
        return (prediction.logit(torch.tensor(ids[:1])) - prediction.logit(torch.tensor(ids[1:])))[..., 0]

    check = partial(_check_spaces, pair, [correct, incorrect])
    return [Term(1, Metric("logit_diff", "", score, last(1), check=check, reads_end=True))]


def _logprob(weight: float, pair: Pair, answer: Any) -> Term:
    """Nothing is predicted from an answer's last token, so that one is not appended."""
    ids = _ids(pair, answer)

    def score(prediction: Prediction, _: Subject) -> Scores:
        return -prediction.surprisal(torch.tensor(ids)).sum(-1)

    check = partial(_check_spaces, pair, [answer])
    return Term(weight, Metric("answer_logprob", "", score, last(len(ids)), check=check, reads_end=True), (*ids[:-1],))


def _check_spaces(prompt: Pair, answers: Sequence[Any], subject: Subject) -> None:
    if prompt.prompt is not None:  # a task joins its answers to its prompts by rule
        return
    text, end = prompt.clean_text, len(prompt.clean_tokens)
    for answer in answers:
        first = prompt.answer_ids(answer)[0] if isinstance(answer, str) and not text[-1:].isspace() else None
        if first is not None and answer[0].isalnum() and prompt.vocabulary.token_bytes(first)[:1] != b" ":
            tokens = torch.tensor([prompt.vocabulary.encode_after(text, f" {answer}")[0], first])
            spaced, bare = subject.clean.at(torch.tensor([end - 1] * 2)).logit(tokens)
            if (odds := float((spaced - bare).exp())) > SPACED_ODDS:
                raise InputError(
                    f"The answer {answer!r} lacks its space: after {text[-30:]!r}, the model finds {' ' + answer!r} "
                    f"{odds:,.0f} times as likely. Add the space, or give the token id {first}."
                )

"""Metrics of an answer: its log-probability, and its logit difference from a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

lazy import torch

from perturbprop.errors import InputError, is_whole_number
from perturbprop.metrics.record import Metric, Scores, Term, last_positions
lazy from perturbprop.engine.base import Engine
lazy from perturbprop.engine.readout import Prediction
lazy from perturbprop.inputs.pairs.pair import Answer, Pair
lazy from perturbprop.inputs.pairs.pairs import GivenAnswers, Pairs
lazy from perturbprop.metrics.scored_run import ScoredRun
lazy from perturbprop.metrics.teacher_forcing import ForcedAnswers, answer_log_probabilities

# An answer is refused if a space before it makes it this many times as likely. On GPT-2, Pythia-70m and SmolLM2, the
# odds were 60 or more for words that lacked their space, and at most 27 for endings such as the "s" of "walks".
SPACED_ODDS = 50

type _Answers = GivenAnswers  # an alias is evaluated late, so that this module loads without PyTorch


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

    correct: _Answers
    incorrect: _Answers

    def metric(self, pairs: Pairs) -> Metric:
        """Returns the record of this metric for some pairs."""
        correct = pairs.by_sample("LogitDiff's correct=", self.correct)
        incorrect = pairs.by_sample("LogitDiff's incorrect=", self.incorrect)
        terms = {pair.sample: _difference_terms(pair, correct[pair.sample], incorrect[pair.sample]) for pair in pairs}
        return Metric(name="logit_diff", terms=lambda pair, engine: terms[pair.sample])


def answer_logprob_terms(pair: Pair, engine: Engine) -> list[Term]:
    """Returns the one term of the correct answer's log-probability."""
    return [_log_probability_term(pair, pair.correct, weight=1)]


def logit_diff_terms(pair: Pair, engine: Engine) -> list[Term]:
    """Returns the terms of the difference between the pair's own correct answer and its rival."""
    wrong = pair.wrong_answers
    if not wrong:
        raise InputError(f"Pair {pair.sample} has no wrong answer for 'logit_diff': use 'answer_logprob'.")
    rival = wrong[0] if len(wrong) == 1 else _likeliest_on_both_sides(engine, pair, wrong)
    return _difference_terms(pair, pair.correct, rival)


def _likeliest_on_both_sides(engine: Engine, pair: Pair, answers: Sequence[Answer]) -> Answer:
    """Returns the answer with the highest log-probability, summed over the clean and the perturbed run.

    A rival that was chosen on one side alone would be stronger there by that very choice, and so would open a gap
    between the sides where there is none.
    """
    forced = ForcedAnswers([_token_ids(pair, answer) for answer in answers], share_stem=True)
    prefills = engine.run([forced.prefill(prompt) for prompt in pair.tokens], engine.prefix_names)
    clean, perturbed = answer_log_probabilities(engine, prefills, [forced, forced])
    return answers[int((clean + perturbed).argmax())]


def _token_ids(pair: Pair, answer: object) -> list[int]:
    size = pair.vocabulary.size
    if isinstance(answer, str):
        ids = pair.answer_ids(answer)
    elif is_whole_number(answer) and 0 <= answer < size:
        ids = [int(answer)]
    else:
        raise InputError(f"The answer {answer!r} is neither a string nor a token id below {size}.")
    if not ids:
        raise InputError(f"An answer of pair {pair.sample} is empty: give the text that follows the prompt.")
    return ids


def _difference_terms(pair: Pair, correct: object, incorrect: object) -> list[Term]:
    correct_ids = _token_ids(pair, correct)
    incorrect_ids = _token_ids(pair, incorrect)
    if len(correct_ids) > 1 or len(incorrect_ids) > 1:
        return [_log_probability_term(pair, correct, weight=1), _log_probability_term(pair, incorrect, weight=-1)]

    def score(prediction: Prediction, run: ScoredRun) -> Scores:
        # The logsumexp cancels, so that no pass over the vocabulary is needed.
        difference = prediction.logit(torch.tensor(correct_ids)) - prediction.logit(torch.tensor(incorrect_ids))
        return difference[..., 0]

    check = partial(_check_spaces, pair, [correct, incorrect])
    metric = Metric(name="logit_diff", score=score, reads=last_positions(1), check=check, reads_last_position=True)
    return [Term(1, metric)]


def _log_probability_term(pair: Pair, answer: object, weight: float) -> Term:
    ids = _token_ids(pair, answer)

    def score(prediction: Prediction, run: ScoredRun) -> Scores:
        return -prediction.surprisal(torch.tensor(ids)).sum(-1)

    check = partial(_check_spaces, pair, [answer])
    metric = Metric(
        name="answer_logprob", score=score, reads=last_positions(len(ids)), check=check, reads_last_position=True
    )
    # Nothing is predicted from an answer's last token, so that one is not appended.
    return Term(weight, metric, appended=tuple(ids[:-1]))


def _check_spaces(pair: Pair, answers: Sequence[object], run: ScoredRun) -> None:
    """Refuses an answer such as "Mary" where the model shows that " Mary" was meant. `pair` is the bare prompt."""
    text = pair.clean_text
    if pair.prompt is not None or text[-1:].isspace():  # a task joins its answers to its prompts by rule
        return
    for answer in answers:
        if not isinstance(answer, str) or not answer[0].isalnum():
            continue
        bare_token = pair.answer_ids(answer)[0]
        if pair.vocabulary.token_bytes(bare_token).startswith(b" "):
            continue
        spaced_token = pair.vocabulary.encode_after(text, f" {answer}")[0]
        last = len(pair.clean_tokens) - 1
        spaced, bare = run.clean.at(torch.tensor([last, last])).logit(torch.tensor([spaced_token, bare_token]))
        if (odds := float((spaced - bare).exp())) > SPACED_ODDS:
            raise InputError(
                f"The answer {answer!r} lacks its space: after {text[-30:]!r}, the model finds {' ' + answer!r} "
                f"{odds:,.0f} times as likely. Add the space, or give the token id {bare_token}."
            )

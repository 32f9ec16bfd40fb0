"""The named metrics. `compare`, `patch`, studies, the command line, the figures and the report all read this table.

To add a metric, write its function here and give it a record in `_ALL`.
"""

import math
from collections.abc import Set
from itertools import takewhile

lazy import torch

from perturbprop.maths.ranges import FRACTION, NEGATIVE, POSITIVE, SHARE
from perturbprop.metrics.answers import answer_logprob_terms, logit_diff_terms
from perturbprop.metrics.record import Metric, Positions, Scores
lazy from perturbprop.engine.readout import Prediction
lazy from perturbprop.engine.transfers import upload
lazy from perturbprop.inputs.pairs.pair import Pair, Side
lazy from perturbprop.maths.metrics import text_distance
lazy from perturbprop.metrics.scored_run import ScoredRun


def _all_but_last(pair: Pair, side: Side) -> Positions:
    return torch.arange(len(pair.tokens[side]) - 1)


def _nll(prediction: Prediction, run: ScoredRun) -> Scores:
    next_tokens = run.pair.tokens[run.side][1:]
    return prediction.surprisal(next_tokens).mean(-1)


def _bits_per_byte(prediction: Prediction, run: ScoredRun) -> Scores:
    next_tokens = run.pair.tokens[run.side][1:]
    byte_count = sum(len(run.pair.vocabulary.token_bytes(token)) for token in next_tokens.tolist())
    bits = prediction.surprisal(next_tokens).sum(-1) / math.log(2)
    return bits / (byte_count or math.nan)


def _before_untouched_tokens(pair: Pair, side: Side) -> Positions:
    """Returns the positions that predict a compared token which is the same on both sides."""
    is_untouched = pair.untouched[pair.compared_rows]
    is_predicted = pair.compared[:, Side.CLEAN] > 0
    return pair.compared[is_untouched & is_predicted, side] - 1


def _untouched_nll(prediction: Prediction, run: ScoredRun) -> Scores:
    untouched_tokens = run.pair.clean_tokens[_before_untouched_tokens(run.pair, Side.CLEAN) + 1]
    return prediction.surprisal(untouched_tokens).mean(-1)


def _before_clean_tokens(pair: Pair, side: Side) -> Positions:
    """Returns the compared positions after which the clean text goes on."""
    has_next_token = pair.compared[:, Side.CLEAN] < len(pair.clean_tokens) - 1
    return pair.compared[has_next_token, side]


def _clean_nll(prediction: Prediction, run: ScoredRun) -> Scores:
    next_clean_tokens = run.pair.clean_tokens[_before_clean_tokens(run.pair, Side.CLEAN) + 1]
    return prediction.surprisal(next_clean_tokens).mean(-1)


def _kl(prediction: Prediction, run: ScoredRun) -> Scores:
    kl = prediction.kl_from(run.reference).mean(-1)
    # Rounding can take the KL below zero. Clamping it there would also cut off its gradient.
    return kl if kl.requires_grad else kl.clamp_min(0)


def _divergence(prediction: Prediction, run: ScoredRun) -> Scores:
    decode = run.pair.vocabulary.decode
    clean_text = decode(run.reference.argmax.tolist())
    likeliest = prediction.argmax
    rows = likeliest.reshape(-1, likeliest.shape[-1]).tolist()
    distances = [text_distance(clean_text, decode(row)) for row in rows]
    return upload(torch.tensor(distances).reshape(likeliest.shape[:-1]), prediction.output.device)


def _generation_divergence(pair: Pair, clean: list[int], other: list[int], stop_tokens: Set[int]) -> float:
    """Compares two continuations over the steps that both had room for, each up to its first stop token."""
    steps = min(len(clean), len(other))

    def text_of(continuation: list[int]) -> str:
        return pair.vocabulary.decode(list(takewhile(lambda token: token not in stop_tokens, continuation[:steps])))

    return text_distance(text_of(clean), text_of(other))


_ALL = (
    Metric(
        name="nll",
        title="NLL (nats per token)",
        meaning="Negative log-likelihood: how surprised the model is by the next token, in nats.",
        range=POSITIVE,
        score=_nll,
        reads=_all_but_last,
        behavior="sides",
        needs_index_alignment=True,
        is_smooth_mean=True,
    ),
    Metric(
        name="bits_per_byte",
        title="Code length (bits per byte)",
        meaning="The text's total surprise in bits per byte, whatever its tokens.",
        version=2,
        range=POSITIVE,
        score=_bits_per_byte,
        reads=_all_but_last,
        behavior="sides",
        patchable=False,
    ),
    Metric(
        name="untouched_nll",
        title="Untouched NLL (nats)",
        range=POSITIVE,
        score=_untouched_nll,
        reads=_before_untouched_tokens,
        behavior="delta",
        patchable=False,
    ),
    Metric(
        name="divergence",
        title="Divergence (0 to 1)",
        meaning="The edit distance between the two runs' most likely tokens, or for generation, their continuations.",
        range=FRACTION,
        score=_divergence,
        behavior="value",
        has_gradient=False,
        needs_argmax=True,
    ),
    Metric(
        name="generation_divergence",
        title="Generation divergence (0 to 1)",
        range=SHARE,  # two continuations are the same, or they part ways and then have little in common
        of_continuations=_generation_divergence,
        behavior="value",
        has_gradient=False,
        reads_last_position=True,
    ),
    Metric(
        name="kl",
        title="KL from clean (nats)",
        words="KL",
        meaning="How far the predicted next-token distribution moved, in nats. 0 is no change.",
        range=POSITIVE,
        score=_kl,
        behavior="value",
        is_flat_at_clean_run=True,
        is_smooth_mean=True,
    ),
    Metric(
        name="clean_nll",
        title="NLL of the clean text (nats per token)",
        range=POSITIVE,
        score=_clean_nll,
        reads=_before_clean_tokens,
        is_smooth_mean=True,
    ),
    Metric(
        name="answer_logprob",
        title="Answer's log-probability (nats)",
        meaning="That of the whole correct answer, in nats.",
        version=2,
        range=NEGATIVE,
        terms=answer_logprob_terms,
        needs_answers=True,
    ),
    Metric(
        name="logit_diff",
        title="Logit difference (logits)",
        meaning="The correct answer's logit less the incorrect one's.",
        version=2,
        terms=logit_diff_terms,
        needs_answers=True,
    ),
)
METRICS = frozendict({metric.name: metric for metric in _ALL})
PATCHING_METRICS = frozendict({metric.name: metric for metric in _ALL if metric.patchable})
BEHAVIOR = tuple(metric for metric in _ALL if metric.behavior)

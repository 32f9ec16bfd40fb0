"""The named metrics. `compare`, `patch`, studies, the command line and the figures all read this table."""

import math
from collections.abc import Set
from itertools import takewhile

import torch
from jaxtyping import Int
from torch import Tensor

from perturbprop.engine.readout import Prediction
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.maths.metrics import text_distance
from perturbprop.maths.ranges import FRACTION, NEGATIVE, POSITIVE, SHARE
from perturbprop.metrics.answers import answer_logprob_terms, own_logit_diff_terms
from perturbprop.metrics.record import Metric, Scores, Subject


def _all_but_last(pair: Pair, side: int) -> Int[Tensor, " read"]:
    return torch.arange(len(pair.tokens[side]) - 1)


def _nll(prediction: Prediction, subject: Subject) -> Scores:
    return prediction.surprisal(subject.pair.tokens[subject.side][1:]).mean(-1)


def _bits_per_byte(prediction: Prediction, subject: Subject) -> Scores:
    tokens = subject.pair.tokens[subject.side][1:]
    size = sum(map(len, map(subject.pair.vocabulary.token_bytes, tokens.tolist())))
    return prediction.surprisal(tokens).sum(-1) / math.log(2) / (size or math.nan)


def _before_untouched(pair: Pair, side: int) -> Int[Tensor, " read"]:
    return pair.compared[pair.untouched[pair.compared_rows] & (pair.compared[:, 0] > 0), side] - 1


def _untouched_nll(prediction: Prediction, subject: Subject) -> Scores:
    return prediction.surprisal(subject.pair.clean_tokens[_before_untouched(subject.pair, 0) + 1]).mean(-1)


def _before_clean_tokens(pair: Pair, side: int) -> Int[Tensor, " read"]:
    return pair.compared[pair.compared[:, 0] < len(pair.clean_tokens) - 1, side]


def _clean_nll(prediction: Prediction, subject: Subject) -> Scores:
    return prediction.surprisal(subject.pair.clean_tokens[_before_clean_tokens(subject.pair, 0) + 1]).mean(-1)


def _kl(prediction: Prediction, subject: Subject) -> Scores:
    kl = prediction.kl_from(subject.reference).mean(-1)
    return kl if kl.requires_grad else kl.clamp_min(0)  # rounding can take it below zero


def _divergence(prediction: Prediction, subject: Subject) -> Scores:
    decode, argmax = subject.pair.vocabulary.decode, prediction.argmax
    clean = decode(subject.reference.argmax.tolist())
    distances = [text_distance(clean, decode(row)) for row in argmax.reshape(-1, argmax.shape[-1]).tolist()]
    return torch.tensor(distances, device=argmax.device).reshape(argmax.shape[:-1])


def _generation_divergence(pair: Pair, clean: list[int], other: list[int], stops: Set[int]) -> float:
    """Over the steps that both had room for, each up to a stop token."""
    steps = min(len(clean), len(other))
    sides = (list(takewhile(lambda token: token not in stops, side[:steps])) for side in (clean, other))
    return text_distance(*map(pair.vocabulary.decode, sides))


METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "nll",
            "NLL (nats per token)",
            _nll,
            _all_but_last,
            range=POSITIVE,
            behavior="sides",
            by_index=True,
            averaged=True,
        ),
        Metric(
            "bits_per_byte",
            "Code length (bits per byte)",
            _bits_per_byte,
            _all_but_last,
            range=POSITIVE,
            version=2,
            behavior="sides",
            patchable=False,
        ),
        Metric(
            "untouched_nll",
            "Untouched NLL (nats)",
            _untouched_nll,
            _before_untouched,
            range=POSITIVE,
            behavior="delta",
            patchable=False,
        ),
        Metric(
            "divergence",
            "Divergence (0 to 1)",
            _divergence,
            range=FRACTION,
            behavior="value",
            gradient="nowhere",
            argmax=True,
        ),
        Metric(
            "generation_divergence",
            "Generation divergence (0 to 1)",
            of_continuations=_generation_divergence,
            range=SHARE,  # two continuations are the same, or part ways and then have little in common
            behavior="value",
            gradient="nowhere",
            reads_end=True,
        ),
        Metric(
            "kl",
            "KL from clean (nats)",
            _kl,
            range=POSITIVE,
            behavior="value",
            gradient="not at the clean run",
            averaged=True,
        ),
        Metric(
            "clean_nll",
            "NLL of the clean text (nats per token)",
            _clean_nll,
            _before_clean_tokens,
            range=POSITIVE,
            averaged=True,
        ),
        Metric(
            "answer_logprob",
            "Answer's log-probability (nats)",
            terms=answer_logprob_terms,
            range=NEGATIVE,
            version=2,
            answers=True,
        ),
        Metric("logit_diff", "Logit difference (logits)", terms=own_logit_diff_terms, version=2, answers=True),
    )
}
PATCHING_METRICS = {name: metric for name, metric in METRICS.items() if metric.patchable}
BEHAVIOR = [metric for metric in METRICS.values() if metric.behavior]

"""From what a user passes as `metric` to records that fit the pairs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from perturbprop.engine.readout import Prediction
from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.answers import LogitDiff
from perturbprop.metrics.record import Metric, Scores, Subject
from perturbprop.metrics.table import PATCHING_METRICS

type MetricLike = (
    Literal["kl", "nll", "clean_nll", "divergence", "generation_divergence", "answer_logprob", "logit_diff"]
    | LogitDiff
    | Callable[..., Any]
)


def of_logits(function: Callable[..., Any]) -> Metric:
    """A user's function from logits [1, pos, vocab] to one number. It gets `pair` if it has that parameter."""
    name = getattr(function, "__name__", "custom").strip("<>")
    takes_pair = "pair" in inspect.signature(function).parameters

    def score(prediction: Prediction, subject: Subject) -> Scores:
        extra, values = {"pair": subject.pair} if takes_pair else {}, []
        for output in prediction.output.reshape(-1, 1, *prediction.output.shape[-2:]):
            # A copy, as the function may write to its argument.
            value = torch.as_tensor(function(prediction.readout.logits(output.clone()), **extra))
            if value.numel() != 1:
                raise InputError(f"The metric {name!r} returned shape {list(value.shape)}: return one number.")
            values.append(value.reshape(()).float().to(output.device))
        return torch.stack(values).reshape(prediction.output.shape[:-2])

    return Metric(
        name, name, score, lambda pair, side: torch.arange(len(pair.tokens[side])), reads_end=True, relative=True
    )


def resolve_metrics(given: MetricLike | Sequence[MetricLike], pairs: Pairs) -> list[Metric]:
    """Names, `LogitDiff`s and functions, alone or in a list."""
    metrics: list[Metric] = []
    for one in given if isinstance(given, list | tuple) and given else [given]:
        if isinstance(one, LogitDiff):
            metric = one.metric(pairs)
        elif callable(one):
            metric = of_logits(one)
        else:
            check_choice("metric", one, PATCHING_METRICS)
            metric = PATCHING_METRICS[str(one)]
        if any(metric.name == other.name for other in metrics):
            raise InputError(f"Two metrics are named {metric.name!r}: give each once, and name functions with def.")
        _check_pairs(metric, pairs)
        metrics.append(metric)
    return metrics


def _check_pairs(metric: Metric, pairs: Pairs) -> None:
    if metric.by_index and (shifted := [pair.sample for pair in pairs if not pair.by_index]):
        raise InputError(
            f"The metric {metric.name!r} needs pairs aligned by index, and {len(shifted)} are not (sample "
            f"{shifted[0]} tokenizes differently on its two sides): use 'kl' or 'clean_nll'."
        )
    if metric.answers and any(pair.correct is None for pair in pairs):
        raise InputError(
            f"The metric {metric.name!r} needs pairs with answers: perturb a task, or give Pairs.from_texts "
            "correct= and incorrect=."
        )
    if metric.score and not any(len(metric.reads(pair, 0)) for pair in pairs):
        works = "'kl'" if any(len(pair.compared) for pair in pairs) else "LogitDiff"
        raise InputError(f"The metric {metric.name!r} has no position to read in these pairs: use {works}.")

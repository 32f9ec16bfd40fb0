"""Turns what a user passes as `metric` into records that fit the pairs."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from perturbprop.engine.readout import Prediction
from perturbprop.errors import InputError, check_choice
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.metrics.answers import LogitDiff
from perturbprop.metrics.record import Metric, Positions, Scores
from perturbprop.metrics.scored_run import ScoredRun
from perturbprop.metrics.table import PATCHING_METRICS

type LogitsFunction = Callable[..., Tensor | float]
type MetricLike = str | LogitDiff | LogitsFunction


def resolve_metrics(given: MetricLike | Sequence[MetricLike], pairs: Pairs) -> list[Metric]:
    """Returns the records of names, `LogitDiff`s and functions, alone or in a list, once the pairs can serve them."""
    entries = given if isinstance(given, list | tuple) and given else [given]
    metrics: dict[str, Metric] = {}
    for entry in entries:
        metric = _resolve(entry, pairs)
        if metric.name in metrics:
            raise InputError(f"Two metrics are named {metric.name!r}: give each once, and name functions with def.")
        _check_pairs(metric, pairs)
        metrics[metric.name] = metric
    return list(metrics.values())


def _resolve(entry: object, pairs: Pairs) -> Metric:
    if isinstance(entry, LogitDiff):
        return entry.metric(pairs)
    if callable(entry):
        return _from_function(entry)
    check_choice("metric", entry, PATCHING_METRICS)
    return PATCHING_METRICS[str(entry)]


def _from_function(function: LogitsFunction) -> Metric:
    """Wraps a user's function from logits [1, pos, vocab] to one number. It gets `pair` if it has that parameter."""
    name = getattr(function, "__name__", "custom").strip("<>")
    takes_pair = "pair" in inspect.signature(function).parameters

    def score(prediction: Prediction, run: ScoredRun) -> Scores:
        arguments = {"pair": run.pair} if takes_pair else {}
        *batch_shape, length, width = prediction.output.shape
        values = []
        for output in prediction.output.reshape(-1, 1, length, width):
            logits = prediction.readout.logits(output.clone())  # a copy, as the function may write to its argument
            value = torch.as_tensor(function(logits, **arguments))
            if value.numel() != 1:
                raise InputError(f"The metric {name!r} returned shape {list(value.shape)}: return one number.")
            values.append(value.reshape(()).float().to(output.device))
        return torch.stack(values).reshape(batch_shape)

    return Metric(
        name=name, title=name, score=score, reads=_all_positions, reads_last_position=True, has_unknown_scale=True
    )


def _all_positions(pair: Pair, side: Side) -> Positions:
    return torch.arange(len(pair.tokens[side]))


def _check_pairs(metric: Metric, pairs: Pairs) -> None:
    if metric.needs_index_alignment and (shifted := [pair.sample for pair in pairs if not pair.by_index]):
        raise InputError(
            f"The metric {metric.name!r} needs pairs aligned by index, and {len(shifted)} are not (sample "
            f"{shifted[0]} tokenizes differently on its two sides): use 'kl' or 'clean_nll'."
        )
    if metric.needs_answers and any(pair.correct is None for pair in pairs):
        raise InputError(
            f"The metric {metric.name!r} needs pairs with answers: perturb a task, or give Pairs.from_texts "
            "correct= and incorrect=."
        )
    if metric.score and not any(len(metric.reads(pair, Side.CLEAN)) for pair in pairs):
        alternative = "'kl'" if any(len(pair.compared) for pair in pairs) else "LogitDiff"
        raise InputError(f"The metric {metric.name!r} has no position to read in these pairs: use {alternative}.")

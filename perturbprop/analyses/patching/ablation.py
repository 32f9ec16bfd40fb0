"""Computes the values that an ablation patches in: zero, the mean over all positions, or the mean at each."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from perturbprop.analyses.patching.options import PatchOptions
from perturbprop.analyses.patching.trial import Trial
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.memory import in_batches
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pair import Side
from perturbprop.inputs.pairs.pairs import Pairs

# Each site's values by position. A position past the last of them takes the last.
type SiteValues = Mapping[str, Tensor]

_MEANS_KEPT = 64  # there is one for each length of prompt and each answer


def ablation_values(
    engine: Engine, pairs: Pairs, mean_over: Pairs, options: PatchOptions, names: Sequence[str]
) -> Callable[[Trial], SiteValues]:
    """Returns a function from a trial of one of the pairs to the values that it is ablated with, if any."""
    prompts = [pair.tokens[options.patched_side] for pair in mean_over]
    values: SiteValues = {}
    match options.ablation:
        case "position_mean":
            return _position_means(engine, pairs, prompts, options.patched_side, names)
        case "mean":
            values = _pooled_mean(engine, prompts, names)
        case "zero":
            (run,) = _runs(engine, prompts[:1], names)  # only for the activations' shapes
            values = {name: torch.zeros_like(own[:1], dtype=torch.float32) for name, own in run.activations.items()}
    return lambda trial: values


def _runs(engine: Engine, sequences: Sequence[Tokens], names: Sequence[str]) -> Iterator[Run]:
    """Yields the run of each sequence, holding only one batch of them at a time."""
    longest = max(map(len, sequences))
    batch_size = min(engine.batch_size(longest), engine.fitting(engine.kept_floats(longest, names)))
    for runs in in_batches(sequences, batch_size, lambda batch: engine.run(batch, names)):
        yield from runs


def _pooled_mean(engine: Engine, prompts: Sequence[Tokens], names: Sequence[str]) -> SiteValues:
    """Returns the mean at position 0, which has a scale of its own, and the mean over all later positions."""
    n_later_positions = sum(len(prompt) - 1 for prompt in prompts)
    means: dict[str, Tensor] = {}
    for run in _runs(engine, prompts, names):
        for name, values in run.activations.items():
            first = values[0].float() / len(prompts)
            later = values[1:].float().sum(0) / n_later_positions
            means[name] = means.get(name, 0) + torch.stack([first, later])
    return means


def _position_means(
    engine: Engine, pairs: Pairs, prompts: Sequence[Tokens], side: Side, names: Sequence[str]
) -> Callable[[Trial], SiteValues]:
    """The mean at each position is over the prompts that are as long as the trial's, each followed by its answer."""
    prompts_by_length = defaultdict(list)
    for prompt in prompts:
        prompts_by_length[len(prompt)].append(prompt)
    _check_lengths(pairs, prompts_by_length, side)

    @lru_cache(maxsize=_MEANS_KEPT)
    def means_for(length: int, answer: tuple[int, ...]) -> SiteValues:
        appended = torch.tensor(answer, dtype=torch.int64)
        sequences = [torch.cat([prompt, appended]) for prompt in prompts_by_length[length]]
        means: dict[str, Tensor] = {}
        for run in _runs(engine, sequences, names):
            for name, values in run.activations.items():
                means[name] = means.get(name, 0) + values.float() / len(sequences)
        return means

    def of_trial(trial: Trial) -> SiteValues:
        length = len(trial.prompt.tokens[side])
        return means_for(length, tuple(trial.pair.tokens[side][length:].tolist()))

    return of_trial


def _check_lengths(pairs: Pairs, prompts_by_length: Mapping[int, Sequence[Tokens]], side: Side) -> None:
    alone = []
    for pair in pairs:
        tokens = pair.tokens[side]
        if len(tokens) not in prompts_by_length:
            raise InputError(
                f"Sample {pair.sample} has {len(tokens)} tokens, and the prompts of mean_over have "
                f"{', '.join(map(str, sorted(prompts_by_length)))}: "
                "a mean at each position needs prompts of that length."
            )
        if all(torch.equal(tokens, other) for other in prompts_by_length[len(tokens)]):
            alone.append(pair.sample)
    if alone:
        warnings.warn(
            f"{len(alone)} of {len(pairs)} prompts, such as sample {alone[0]}, have no other of their length. Their "
            "mean at each position is their own value, so ablating them changes nothing: give mean_over more prompts.",
            stacklevel=2,
        )

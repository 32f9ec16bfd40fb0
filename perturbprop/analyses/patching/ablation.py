"""The values that an ablation patches in."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from perturbprop.analyses.patching.specification import Specification
from perturbprop.analyses.patching.trial import Trial
from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.memory import in_batches
from perturbprop.errors import InputError
from perturbprop.inputs.pairs.pairs import Pairs

# Each site's values by position. A position past the last of them takes the last.
type SiteValues = Mapping[str, Tensor]
_MEANS_KEPT = 64  # one for each length of prompt and each answer


def ablation_values(
    engine: Engine, pairs: Pairs, over: Pairs, spec: Specification, names: Sequence[str]
) -> Callable[[Trial], SiteValues]:
    """A function from a trial of one of the `pairs` to its values. Means are taken `over` the other pairs given."""
    prompts = [pair.tokens[spec.into] for pair in over]
    if spec.ablation == "position_mean":
        return _position_means(engine, pairs, prompts, spec.into, names)
    values: SiteValues = {}
    if spec.ablation == "mean":
        values = _pooled_mean(engine, prompts, names)
    elif spec.ablation == "zero":
        (run,) = _runs(engine, prompts[:1], names)
        values = {name: torch.zeros_like(value[:1], dtype=torch.float32) for name, value in run.activations.items()}
    return lambda _: values


def _runs(engine: Engine, sequences: Sequence[Tokens], names: Sequence[str]) -> Iterator[Run]:
    longest = max(map(len, sequences))
    size = min(engine.batch_size(longest), engine.fitting(engine.kept_floats(longest, names)))
    for runs in in_batches(sequences, size, lambda batch: engine.run(batch, names)):
        yield from runs


def _pooled_mean(engine: Engine, prompts: Sequence[Tokens], names: Sequence[str]) -> SiteValues:
    """The mean at position 0, which has a scale of its own, and the mean over all later positions."""
    later_positions = sum(len(prompt) - 1 for prompt in prompts)
    means: dict[str, Tensor] = {}
    for run in _runs(engine, prompts, names):
        for name, value in run.activations.items():
            share = torch.stack([value[0].float() / len(prompts), value[1:].float().sum(0) / later_positions])
            means[name] = means.get(name, 0) + share
    return means


def _position_means(
    engine: Engine, pairs: Pairs, prompts: Sequence[Tokens], side: int, names: Sequence[str]
) -> Callable[[Trial], SiteValues]:
    """The mean at each position, over the prompts that are as long as the trial's, each followed by its answer."""
    by_length = defaultdict(list)
    for prompt in prompts:
        by_length[len(prompt)].append(prompt)
    _check_lengths(pairs, by_length, side)

    @lru_cache(maxsize=_MEANS_KEPT)
    def mean(length: int, answer: tuple[int, ...]) -> SiteValues:
        sequences = [torch.cat([prompt, torch.tensor(answer, dtype=prompt.dtype)]) for prompt in by_length[length]]
        means: dict[str, Tensor] = {}
        for run in _runs(engine, sequences, names):
            for name, value in run.activations.items():
                means[name] = means.get(name, 0) + value.float() / len(sequences)
        return means

    def of_trial(trial: Trial) -> SiteValues:
        length = len(trial.prompt.tokens[side])
        return mean(length, tuple(trial.pair.tokens[side][length:].tolist()))

    return of_trial


def _check_lengths(pairs: Pairs, by_length: Mapping[int, Sequence[Tokens]], side: int) -> None:
    alone = []
    for pair in pairs:
        own = pair.tokens[side]
        if len(own) not in by_length:
            raise InputError(
                f"Sample {pair.sample} has {len(own)} tokens, and the prompts of mean_over have "
                f"{', '.join(map(str, sorted(by_length)))}: a mean at each position needs prompts of that length."
            )
        if all(torch.equal(own, other) for other in by_length[len(own)]):
            alone.append(pair.sample)
    if alone:
        warnings.warn(
            f"{len(alone)} of {len(pairs)} prompts, such as sample {alone[0]}, have no other of their length. Their "
            "mean at each position is their own value, so ablating them changes nothing: give mean_over more prompts.",
            stacklevel=2,
        )

"""The values that an ablation patches in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from perturbprop.analyses.patching.specification import Specification
from perturbprop.analyses.patching.trial import Trial
from perturbprop.engine.base import Engine
from perturbprop.engine.memory import in_batches
from perturbprop.errors import InputError
from perturbprop.inputs.pairs import Pairs


def ablation_values(
    engine: Engine, over: Pairs, spec: Specification, names: Sequence[str]
) -> Callable[[Trial], Mapping[str, Tensor]]:
    """For a trial, each site's values by position. A position past the last of them takes the last."""
    if spec.ablation is None:
        return lambda _: {}
    sequences = [pair.tokens[spec.into] for pair in (over[:1] if spec.ablation == "zero" else over)]
    by_length = spec.ablation == "position_mean"
    sums: dict[int, dict[str, Any]] = defaultdict(lambda: dict.fromkeys(names, 0))
    longest = max(map(len, sequences))
    size = min(engine.batch_size(longest), engine.fitting(engine.kept_floats(longest, names)))
    for runs in in_batches(sequences, size, lambda batch: engine.run(batch, names)):
        for run in runs:
            for name, value in run.activations.items():
                # Position 0 has a scale of its own, and so a mean of its own.
                pooled = value.float() if by_length else torch.stack([value[0].float(), value[1:].float().sum(0)])
                sums[len(run.tokens) * by_length][name] += pooled
    lengths = Counter(map(len, sequences))
    if not by_length:
        later = sum(map(len, sequences)) - len(sequences)
        means = {name: torch.stack([first / len(sequences), rest / later]) for name, (first, rest) in sums[0].items()}
        values = (
            {name: torch.zeros_like(mean[:1]) for name, mean in means.items()} if spec.ablation == "zero" else means
        )
        return lambda _: values
    found = {length: {name: total / lengths[length] for name, total in own.items()} for length, own in sums.items()}

    def of_its_length(trial: Trial) -> Mapping[str, Tensor]:
        if (length := len(trial.pair.tokens[spec.into])) not in found:
            answer = " with its answer" * (trial.pair is not trial.prompt)
            raise InputError(
                f"Sample {trial.pair.sample} has {length} tokens{answer}, and the prompts of mean_over have "
                f"{', '.join(map(str, sorted(found)))}: a mean at each position needs prompts of that length."
            )
        return found[length]

    return of_its_length

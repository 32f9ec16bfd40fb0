"""Runs sequences that begin alike, such as a template's prompts, without running their beginning again."""

from collections.abc import Sequence

from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Row
from perturbprop.engine.memory import KEPT_SHARE
from perturbprop.inputs.pairs.pair import common_prefix

# Kept runs are read again at once, so holding more than this many floats of them only spends memory.
_MOST_KEPT_FLOATS = 2**28
# With several batches' worth of rows at hand, the engine finds rows of like length and pads little.
_BATCHES_AT_HAND = 4


def run_common_prefix(engine: Engine, sequences: Sequence[Tokens], names: Sequence[str]) -> Run | None:
    """Runs the tokens that all the sequences begin with, if there are any and the engine can resume after them."""
    length = min(common_prefix(sequences[0], other) for other in sequences)
    if len(sequences) < 2 or not 0 < length <= engine.longest_resumed:
        return None
    return engine.run([sequences[0][:length]], names)[0]


def resuming(tokens: Tokens, base: Run | None) -> Row:
    """Returns a row that reuses as much of another run as it has in common with it, but runs its own last token."""
    start = 0 if base is None else min(common_prefix(tokens, base.tokens), len(tokens) - 1)
    return Row(tokens, base, start) if start else Row(tokens)


def samples_at_once(
    engine: Engine,
    lengths: Sequence[int],
    prefix: Run | None,
    names: Sequence[str],
    runs_per_sample: int = 2,
    budget_share: float = KEPT_SHARE,
) -> int:
    """Returns how many samples to hold at a time.

    Args:
        engine: Runs the model.
        lengths: The lengths of the sequences.
        prefix: The run of what they all begin with.
        names: The activations that each run keeps.
        runs_per_sample: How many runs of each sample are held together.
        budget_share: The share of the memory budget that they may take.
    """
    floats_per_sample = runs_per_sample * engine.kept_floats(max(lengths), names)
    mean_length = sum(lengths) // len(lengths)
    positions_to_run = max(1, mean_length - (0 if prefix is None else len(prefix.tokens)))
    for_speed = _BATCHES_AT_HAND * engine.batch_positions // positions_to_run
    for_memory = min(_MOST_KEPT_FLOATS // floats_per_sample, engine.fitting(floats_per_sample, budget_share))
    return max(1, min(for_speed, for_memory))

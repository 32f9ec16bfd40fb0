"""Running sequences that begin alike, such as a template's prompts, without running their beginning again."""

from collections.abc import Sequence

from perturbprop.engine.activations import Run
from perturbprop.engine.base import Engine, Tokens
from perturbprop.engine.batch import Row
from perturbprop.inputs.pairs.pair import common_prefix

# Kept runs are read again at once, so holding more of them than this many numbers only spends memory.
_MOST_KEPT = 2**27
# With several batches' worth of rows at hand, the engine finds rows of like length and pads little.
_BATCHES_AT_HAND = 4


def common_start(engine: Engine, sequences: Sequence[Tokens], names: Sequence[str]) -> Run | None:
    """The run of the tokens that all the sequences begin with, if there are any and the engine can resume it."""
    length = min(common_prefix(sequences[0], other) for other in sequences)
    if len(sequences) < 2 or not 0 < length <= engine.longest_resumed:
        return None
    return engine.run([sequences[0][:length]], names)[0]


def resuming(tokens: Tokens, base: Run | None) -> Row:
    """A row that reuses as much of another run as it has in common with it, and runs at least its last token."""
    start = 0 if base is None else min(common_prefix(tokens, base.tokens), len(tokens) - 1)
    return Row(tokens, base, start) if start else Row(tokens)


def samples_at_once(engine: Engine, lengths: Sequence[int], start: Run | None, names: Sequence[str]) -> int:
    """How many samples to hold, each with a clean and a perturbed run that keep `names`."""
    kept = engine.kept_floats(max(lengths), names)
    new = max(1, sum(lengths) // len(lengths) - (0 if start is None else len(start.tokens)))
    wanted = min(_BATCHES_AT_HAND * engine.batch_positions // new, _MOST_KEPT // kept)
    return max(1, min(wanted, engine.fitting(2 * kept)))

"""Measures how far rounding alone moves a metric, in a model that computes in its own low precision.

Any change to a run, however small, makes every later step round differently. A patch that should do nothing therefore
shows an effect. To see how large, the embeddings are nudged by their last digit, and the run is scored again.
"""

from collections.abc import Sequence

import numpy as np
import torch

from perturbprop.analyses.patching.trial import Trial
from perturbprop.engine.architecture import HALF_DTYPES
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Row
from perturbprop.engine.patches import Patch
from perturbprop.engine.transfers import upload
from perturbprop.graph.edges import INPUT

NUDGED_RUNS = 8
KEPT_NAMES = (INPUT.hook,)  # what the unpatched runs must have kept


def measure_noise(engine: Engine, trials: Sequence[Trial]) -> None:
    """Sets each trial's `noise` to the largest change of each metric over `NUDGED_RUNS` runs."""
    measured = [trial for trial in trials if trial.scored]
    rows = [row for trial in measured for row in _nudged_rows(engine, trial)]
    scorings = [trial.scoring(trial.side, trial.runs[trial.side]) for trial in measured]
    scores = iter(engine.score(rows, [scoring for scoring in scorings for _ in range(NUDGED_RUNS)]))
    for trial in measured:
        nudged = np.stack([next(scores)[: len(trial.scored)] for _ in range(NUDGED_RUNS)])
        baselines = trial.baselines[trial.side, trial.scored_columns]
        trial.noise[trial.scored_columns] = np.abs(nudged - baselines).max(0)


def _nudged_rows(engine: Engine, trial: Trial) -> list[Row]:
    """Returns runs whose embeddings are nudged from the first position that a patch reaches."""
    run = trial.runs[trial.side]
    start = int(trial.patched_positions[:, trial.side].min(initial=len(run.tokens) - 1))
    positions = np.arange(start, len(run.tokens))
    embeddings = run.activations[INPUT.hook][start:]
    # A quantized model may have float32 embeddings, and then rounds its activations to about 8 bits later on.
    last_digit = torch.finfo(engine.dtype if engine.dtype in HALF_DTYPES else torch.bfloat16).eps
    directions = np.random.default_rng(0).integers(-1, 2, (NUDGED_RUNS, *embeddings.shape), dtype=np.int8)
    nudged = embeddings.float() * (1 + last_digit * upload(directions, embeddings.device))
    patches = [Patch(INPUT, positions, values, positions - start) for values in nudged]
    return [Row(run.tokens, run, start, patch.stage, [patch]) for patch in patches]

"""What a perturbation does to each head's attention."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.rows import Block, block
from perturbprop.engine.activations import Run
from perturbprop.inputs.pair import Pair
from perturbprop.maths.metrics import span_entropy


def mean_entropy(pair: Pair, side: int, run: Run, n_layers: int) -> Float[Tensor, "layer head"]:
    """Normalized entropy of one side, 0 or 1, over the compared positions that have more than one span."""
    rows = pair.compared_rows
    ends, first = pair.alignment[: rows.stop, side].to(run.tokens.device), max(1, rows.start)
    if first >= len(ends):
        return torch.full((n_layers, len(run["pattern", 0])), math.nan)
    return torch.stack([span_entropy(run["pattern", layer], ends, first).mean(-1) for layer in range(n_layers)])


def measure_attention(pair: Pair, clean: Run, perturbed: Run, n_layers: int) -> Block:
    before, after = mean_entropy(pair, 0, clean, n_layers), mean_entropy(pair, 1, perturbed, n_layers)
    return block(
        sample=pair.sample,
        layer=np.arange(n_layers)[:, None],
        head=np.arange(before.shape[1]),
        entropy_clean=before,
        entropy_perturbed=after,
        entropy_delta=after - before,
    )

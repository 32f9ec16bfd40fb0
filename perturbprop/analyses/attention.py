"""What a perturbation does to each head's attention."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.rows import Columns, broadcast
from perturbprop.engine.activations import Run
from perturbprop.engine.architecture import NO_ATTENTION
from perturbprop.engine.base import Engine
from perturbprop.inputs.pairs.pair import Pair
from perturbprop.maths.metrics import span_entropy
from perturbprop.metrics.record import NOTHING_COMPARED


def mean_entropy(pair: Pair, side: int, run: Run, engine: Engine) -> Float[Tensor, "layer head"]:
    """Normalized entropy of one side, 0 or 1, over the compared positions that have more than one span."""
    rows = pair.compared_rows
    ends, first = pair.alignment[: rows.stop, side].to(engine.device), max(1, rows.start)
    entropy = torch.full((engine.n_layers, engine.n_heads), math.nan, device=engine.device)
    for layer in engine.attention_layers if first < len(ends) else ():
        entropy[layer] = span_entropy(run["pattern", layer], ends, first).mean(-1)
    return entropy.cpu()


def measure_attention(pair: Pair, clean: Run, perturbed: Run, engine: Engine) -> Columns:
    before, after = mean_entropy(pair, 0, clean, engine), mean_entropy(pair, 1, perturbed, engine)
    layers = np.arange(engine.n_layers)[:, None]
    return broadcast(
        sample=pair.sample,
        layer=layers,
        head=np.arange(engine.n_heads),
        entropy_clean=before,
        entropy_perturbed=after,
        entropy_delta=after - before,
        reason=np.select(
            [~np.isin(layers, engine.attention_layers), before.isnan().numpy()], [NO_ATTENTION, NOTHING_COMPARED], ""
        ),
    )

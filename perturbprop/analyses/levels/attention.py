"""Measures what a perturbation does to each head's attention."""

import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.row_blocks import RowBlock, broadcast
from perturbprop.engine.activations import Run
from perturbprop.engine.architecture import NO_ATTENTION
from perturbprop.engine.base import Engine
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.maths.metrics import span_entropy
from perturbprop.metrics.record import NOTHING_COMPARED


def mean_entropy(pair: Pair, side: Side, run: Run, engine: Engine) -> Float[Tensor, "layer head"]:
    """Returns each head's normalized entropy on one side, averaged over the compared positions.

    Attention is first summed over each aligned span, so that a word which is split into more tokens does not raise the
    entropy by that alone. The first span is left out, since it can attend only to itself.
    """
    rows = pair.compared_rows
    span_ends = pair.alignment[: rows.stop, side].to(engine.device)
    first_row = max(1, rows.start)
    entropy = torch.full((engine.n_layers, engine.n_heads), math.nan, device=engine.device)
    if first_row < len(span_ends):
        for layer in engine.attention_layers:
            entropy[layer] = span_entropy(run["pattern", layer], span_ends, first_row).mean(-1)
    return entropy.cpu()


def measure_attention(pair: Pair, clean: Run, perturbed: Run, engine: Engine) -> RowBlock:
    """Returns a pair's row for each head."""
    before = mean_entropy(pair, Side.CLEAN, clean, engine)
    after = mean_entropy(pair, Side.PERTURBED, perturbed, engine)
    layers = np.arange(engine.n_layers)[:, None]
    lacks_attention = ~np.isin(layers, engine.attention_layers)
    return broadcast(
        sample=pair.sample,
        layer=layers,
        head=np.arange(engine.n_heads),
        entropy_clean=before,
        entropy_perturbed=after,
        entropy_delta=after - before,
        reason=np.select([lacks_attention, before.isnan().numpy()], [NO_ATTENTION, NOTHING_COMPARED], ""),
    )

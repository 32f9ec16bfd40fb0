"""Measures what a perturbation does to each head's attention."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.row_blocks import RowBlock, broadcast
from perturbprop.engine.activations import Run
from perturbprop.engine.architecture import NO_ATTENTION
from perturbprop.engine.base import Engine
from perturbprop.engine.transfers import constant
from perturbprop.inputs.pairs.pair import Pair, Side
from perturbprop.maths.metrics import span_entropy
from perturbprop.metrics.record import NOTHING_COMPARED


def mean_entropy(pair: Pair, side: Side, run: Run, engine: Engine) -> Float[Tensor, "layer head"]:
    """Returns each head's normalized entropy on one side, averaged over the compared positions.

    Attention is first summed over each aligned span, so that a word which is split into more tokens does not raise the
    entropy by that alone. The first span is left out, since it can attend only to itself.
    """
    rows = pair.compared_rows
    span_ends = pair.alignment[: rows.stop, side]
    first_row = max(1, rows.start)
    entropy = torch.full((engine.n_layers, engine.n_heads), math.nan, device=engine.device)
    if first_row < len(span_ends):
        n_tokens = int(span_ends[-1]) + 1
        span_ends = constant(span_ends, engine.device)
        for layer in engine.attention_layers:
            pattern = run["pattern", layer][:, :n_tokens, :n_tokens]
            entropy[layer] = span_entropy(pattern, span_ends, first_row).mean(-1)
    return entropy


def attention_rows(pair: Pair, entropies: Sequence[Float[Tensor, "layer head"]], engine: Engine) -> RowBlock:
    """Returns a pair's row for each head, from each side's `mean_entropy`."""
    before, after = entropies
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

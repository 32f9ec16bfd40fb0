"""What a perturbation does to the model's predictions."""

import math
from collections.abc import Sequence, Set
from itertools import takewhile

from jaxtyping import Float
from torch import Tensor

from perturbprop.analyses.rows import Block, block
from perturbprop.engine.activations import Run
from perturbprop.inputs.pair import Pair
from perturbprop.inputs.vocabulary import Vocabulary
from perturbprop.maths.metrics import text_distance

NOTHING_COMPARED = "no aligned position to compare"


def token_losses(run: Run) -> Float[Tensor, " scored"]:
    """Entry t is the surprisal of token t + 1."""
    return run.prediction.at(slice(0, -1)).surprisal(run.tokens[1:])


def divergence(vocabulary: Vocabulary, clean: Sequence[int], perturbed: Sequence[int]) -> float:
    return text_distance(vocabulary.decode(clean), vocabulary.decode(perturbed))


def generation_divergence(vocabulary: Vocabulary, clean: list[int], perturbed: list[int], stops: Set[int]) -> float:
    """The divergence of two continuations, over the steps that both had room for, each up to a stop token."""
    steps = min(len(clean), len(perturbed))
    texts = (list(takewhile(lambda token: token not in stops, side[:steps])) for side in (clean, perturbed))
    return divergence(vocabulary, *texts)


def measure_behavior(
    pair: Pair, clean: Run, perturbed: Run, continuations: tuple[list[int], list[int]] | None, stops: Set[int]
) -> Block:
    vocabulary, compared = pair.vocabulary, pair.compared
    losses = [token_losses(run).cpu().double() for run in (clean, perturbed)]
    nll = [float(side.mean()) for side in losses]
    sizes = [sum(map(len, map(vocabulary.token_bytes, run.tokens[1:].tolist()))) for run in (clean, perturbed)]
    bits = [
        float(side.sum()) / math.log(2) / size if size else math.nan for side, size in zip(losses, sizes, strict=True)
    ]
    untouched = compared[pair.untouched[pair.compared_rows] & (compared[:, 0] > 0)] - 1
    before, after = clean.prediction.at(compared[:, 0]), perturbed.prediction.at(compared[:, 1])
    reason = None if len(untouched) else "no untouched token to score"
    return block(
        sample=pair.sample,
        nll_clean=nll[0],
        nll_perturbed=nll[1],
        nll_delta=nll[1] - nll[0],
        bits_per_byte_clean=bits[0],
        bits_per_byte_perturbed=bits[1],
        bits_per_byte_delta=bits[1] - bits[0],
        untouched_nll_delta=float((losses[1][untouched[:, 1]] - losses[0][untouched[:, 0]]).mean()),
        divergence=divergence(vocabulary, before.best.tolist(), after.best.tolist()) if len(compared) else math.nan,
        generation_divergence=generation_divergence(vocabulary, *continuations, stops) if continuations else math.nan,
        kl=float(after.kl_from(before).mean().clamp_min(0)),
        generated=min(map(len, continuations)) if continuations else 0,
        compared=len(compared),
        coverage=pair.coverage,
        achieved_rate=pair.achieved_rate,
        reason=(reason if len(compared) else NOTHING_COMPARED) or "",
    )

"""Screening: chooses which estimates to verify, and puts the exact values in their place."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.trial import Place
from perturbprop.inputs.pairs.pair import Side

SPOT_CHECKS = 4  # this many other cells are verified at random, to show how good the remaining estimates are

type WhyVerified = Literal["top", "random", "layer"]


class Cell(NamedTuple):
    target: int  # its index
    place: Place


def _cell_of_each_row(frame: pd.DataFrame) -> list[Cell]:
    return list(map(Cell, frame["target"], frame["mark" if "mark" in frame else "position"], strict=True))


def cells_to_verify(
    estimates: pd.DataFrame, cannot_be_estimated: Sequence[bool], top: int, patched_side: Side
) -> dict[Cell, WhyVerified]:
    """Returns each metric's `top` cells by their absolute mean effect, a few at random, and all of whole layers.

    Patching a whole layer moves the run too far for a gradient to predict: on indirect-object prompts, GPT-2's first
    MLP is estimated to recover 0.02, and recovers 0.89.

    Args:
        estimates: The rows of the estimated sweep.
        cannot_be_estimated: Whether each target is such a whole layer.
        top: How many cells of each metric to verify.
        patched_side: The side that was patched.
    """
    cell_of_row, cells = pd.factorize(pd.Series(_cell_of_each_row(estimates)))
    effects = estimates["patched"] - estimates[patched_side.label]
    sizes = effects.groupby([estimates["metric"], cell_of_row]).mean().abs().dropna()
    sizes = sizes[[not cannot_be_estimated[cells[cell].target] for _, cell in sizes.index]]
    largest = sizes.sort_values(ascending=False, kind="stable").groupby(level="metric").head(top)

    chosen: dict[Cell, WhyVerified] = {cells[cell]: "top" for _, cell in largest.index}
    others = list(dict.fromkeys(cells[cell] for _, cell in sizes.index if cells[cell] not in chosen))
    for index in np.random.default_rng(0).permutation(len(others))[:SPOT_CHECKS]:
        chosen[others[index]] = "random"
    for cell in cells:
        if cannot_be_estimated[cell.target]:
            chosen[cell] = "layer"
    return chosen


def with_exact_values(estimates: pd.DataFrame, exact: pd.DataFrame, chosen: Mapping[Cell, WhyVerified]) -> pd.DataFrame:
    """Returns the estimated rows with the chosen cells' exact values. Both tables have every cell, in one order."""
    screened = np.array([chosen.get(cell, "") for cell in _cell_of_each_row(estimates)], dtype=object)
    frame = estimates.assign(estimate=estimates["patched"], screened=screened, exact=screened != "")
    for column in ("clean", "perturbed", "patched"):
        frame[column] = frame[column].mask(frame["exact"], exact[column])
    return frame

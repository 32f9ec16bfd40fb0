"""Choosing which estimates to verify, and putting the exact values in their place."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.trial import Place

SPOT_CHECKS = 4
Cell = tuple[int, Place]  # a target's index, and where it is patched


def cells_of(frame: pd.DataFrame) -> pd.Series:
    return pd.Series(list(zip(frame["target"], frame["mark" if "mark" in frame else "position"], strict=True)))


def screen(estimates: pd.DataFrame, always: Sequence[bool], top: int, into: int) -> dict[Cell, str]:
    """The cells to verify: each metric's `top` by absolute mean effect, a few at random, and the targets `always`.

    Those are whole layers. Patching one moves the run too far for a gradient to predict: on indirect-object prompts,
    GPT-2's first MLP is estimated to recover 0.02, and recovers 0.89.
    """
    codes, cells = pd.factorize(cells_of(estimates))
    effect = estimates["patched"] - estimates["perturbed" if into else "clean"]
    means = effect.groupby([estimates["metric"], codes]).mean().abs().dropna()
    means = means[[not always[cells[code][0]] for _, code in means.index]]
    best = means.sort_values(ascending=False, kind="stable").groupby(level=0).head(top)
    roles = {cells[code]: "top" for _, code in best.index}
    others = [cell for cell in dict.fromkeys(cells[code] for _, code in means.index) if cell not in roles]
    roles |= {others[i]: "random" for i in np.random.default_rng(0).permutation(len(others))[:SPOT_CHECKS]}
    return roles | {cell: "layer" for cell in cells if always[cell[0]]}


def merge_verified(estimates: pd.DataFrame, verified: pd.DataFrame, roles: dict[Cell, str]) -> pd.DataFrame:
    """Both tables have a row for every cell, in one order."""
    screened = np.array([roles.get(cell, "") for cell in cells_of(estimates)], dtype=object)
    frame = estimates.assign(estimate=estimates["patched"], screened=screened, exact=screened != "")
    for column in ("clean", "perturbed", "patched"):
        frame[column] = frame[column].mask(frame["exact"], verified[column])
    return frame

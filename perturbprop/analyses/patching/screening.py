"""Choosing which estimates to verify, and putting the exact values in their place."""

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.trial import Cell

SPOT_CHECKS = 4


def _cells(frame: pd.DataFrame) -> list[Cell]:
    columns = frame[list(Cell._fields)].astype(object)
    return [Cell(*row) for row in columns.where(columns.notna(), None).to_numpy().tolist()]


def screen(estimates: pd.DataFrame, top: int, direction: str) -> dict[Cell, str]:
    """The cells to verify: each metric's `top` heads by absolute mean effect, a few at random, and all whole layers.

    Patching a whole layer moves the run too far for one gradient to predict: on indirect-object prompts, GPT-2's
    first MLP is estimated to recover 0.02, and recovers 0.89. So only heads are ever left as estimates.
    """
    estimates = estimates.dropna(subset="patched")
    heads = estimates[estimates["component"] == "head"]
    unpatched = heads["perturbed" if direction == "clean_to_perturbed" else "clean"]
    effects = heads.assign(effect=heads["patched"] - unpatched)
    means = effects.groupby(["metric", *Cell._fields], dropna=False)["effect"].mean().abs().reset_index()
    best = means.sort_values("effect", ascending=False, kind="stable").groupby("metric").head(top)
    roles = dict.fromkeys(_cells(best), "top")
    others = [cell for cell in dict.fromkeys(_cells(means)) if cell not in roles]
    roles |= {others[i]: "random" for i in np.random.default_rng(0).permutation(len(others))[:SPOT_CHECKS]}
    return roles | dict.fromkeys(_cells(estimates[estimates["component"] != "head"]), "layer")


def merge_verified(estimates: pd.DataFrame, verified: pd.DataFrame, roles: dict[Cell, str]) -> pd.DataFrame:
    """Both tables list their cells in one order, so the verified rows drop into place."""
    frame = estimates.assign(estimate=estimates["patched"], screened=[roles.get(c, "") for c in _cells(estimates)])
    frame["exact"] = frame["screened"] != ""
    for column in ("clean", "perturbed", "patched"):
        frame.loc[frame["exact"], column] = verified[column].to_numpy()
    return frame

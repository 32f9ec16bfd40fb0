"""Whether a passage's measures tell which perturbation it got."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.maths import bounded
from perturbprop.maths.classifier import held_out_hits
from perturbprop.results.amounts import AMOUNT, as_asked
from perturbprop.results.table import GROUP_SIZE, condition_keys, split, stacked

_MOST_FOLDS = 10
# Each passage is tested on a fit to the others and helps to fit theirs, so any chance likeness between two passages
# counts twice. That doubles the variance where there is nothing to learn, as having half as many passages would.
_PASSAGE_WEIGHT = 0.5


def separability(frames: Mapping[str, pd.DataFrame], behavior_metrics: Sequence[str]) -> pd.DataFrame:
    """For each model and amount, the share of held-out pairs whose perturbation a linear classifier names."""
    tables = _feature_tables(frames, behavior_metrics)
    if not tables:
        return pd.DataFrame()
    pairs = reduce(lambda left, right: left.merge(right, how="left"), tables)
    features = [name for name in pairs if name not in _pair_keys(pairs)]
    behavior = [name for name in features if name in behavior_metrics]

    parts = []
    for labels, rows in split(as_asked(pairs), ["model", *AMOUNT]):
        kinds = rows["perturbation"].nunique()
        if kinds < 2 or rows["sample"].nunique() < 2 * GROUP_SIZE or _folds(rows).nunique() < 2:
            continue
        together = _hits(rows, features)
        found = [_estimate("all levels", together, least=0, null=1 / kinds)]
        if behavior:
            alone = _hits(rows, behavior)
            found.insert(0, _estimate("behavior", alone, least=0, null=1 / kinds))
            found.append(_estimate("gain", together - alone, least=-1, null=0))
        parts.append(pd.DataFrame(found).assign(**labels, chance=1 / kinds))
    return stacked(parts)


def _pair_keys(rows: pd.DataFrame) -> list[str]:
    return [*condition_keys(rows, {}), "sample"]


def _feature_tables(frames: Mapping[str, pd.DataFrame], behavior_metrics: Sequence[str]) -> list[pd.DataFrame]:
    """For each level, one row per pair: the behavior metrics, or one measure's mean in each layer."""
    tables = []
    if (rows := frames.get("behavior")) is not None:
        tables.append(rows[[*_pair_keys(rows), *(name for name in behavior_metrics if name in rows)]])
    for name, metric in (("geometry", "cka"), ("attention", "entropy_delta")):
        if (rows := frames.get(name)) is not None:
            means = rows.groupby([*_pair_keys(rows), "layer"], dropna=False)[metric].mean()
            tables.append(means.unstack().add_prefix(metric).reset_index())
    return tables


def _folds(rows: pd.DataFrame) -> pd.Series:
    return rows["sample"] // GROUP_SIZE % _MOST_FOLDS


def _hits(rows: pd.DataFrame, features: Sequence[str]) -> Float[np.ndarray, " passage"]:
    """The share of each passage's pairs that are classified rightly."""
    classes = pd.factorize(rows["perturbation"])[0]
    hits = held_out_hits(rows[list(features)].to_numpy(float), classes, _folds(rows).to_numpy())
    return pd.Series(hits).groupby(rows["sample"].to_numpy()).mean().to_numpy()


def _estimate(name: str, values: Float[np.ndarray, " passage"], least: float, null: float) -> dict[str, Any]:
    low, high = bounded.interval(values, least, 1, _PASSAGE_WEIGHT)
    p_value = bounded.p_value(values, least, 1, null, _PASSAGE_WEIGHT)
    estimate = {"mean": values.mean(), "ci_low": low, "ci_high": high, "n": len(values), "p_value": p_value}
    return {"features": name, **estimate}

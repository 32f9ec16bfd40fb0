"""Tests whether a passage's measures tell which perturbation it got."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from perturbprop.maths import bounded
from perturbprop.maths.classifier import held_out_hits
from perturbprop.results.conditions import AMOUNT, GROUP_SIZE, as_asked, condition_keys
from perturbprop.results.frames import grouped, stacked

_MOST_FOLDS = 10
# Each passage is tested on a fit to the others and helps to fit theirs, so any chance likeness between two passages
# counts twice. That doubles the variance where there is nothing to learn, as having half as many passages would.
_PASSAGE_WEIGHT = 0.5
_FEATURE_BY_LAYER = frozendict(geometry="cka", attention="entropy_delta")


def separability(frames: Mapping[str, pd.DataFrame], behavior_metrics: Sequence[str]) -> pd.DataFrame:
    """Returns, for each model and amount, the share of held-out pairs whose perturbation a linear classifier names."""
    tables = _feature_tables(frames, behavior_metrics)
    if not tables:
        return pd.DataFrame()
    pairs = tables[0]
    for table in tables[1:]:
        pairs = pairs.merge(table, how="left")
    all_features = [name for name in pairs if name not in _pair_keys(pairs)]
    behavior_features = [name for name in all_features if name in behavior_metrics]

    parts = []
    for labels, rows in grouped(as_asked(pairs), ["model", *AMOUNT]):
        n_kinds = rows["perturbation"].nunique()
        if n_kinds < 2 or rows["sample"].nunique() < 2 * GROUP_SIZE or _folds(rows).nunique() < 2:
            continue
        chance = 1 / n_kinds
        together = _hit_rates(rows, all_features)
        estimates = [_estimate("all levels", together, least=0, null=chance)]
        if behavior_features:
            alone = _hit_rates(rows, behavior_features)
            estimates.insert(0, _estimate("behavior", alone, least=0, null=chance))
            estimates.append(_estimate("gain", together - alone, least=-1, null=0))
        parts.append(pd.DataFrame(estimates).assign(**labels, chance=chance))
    return stacked(parts)


def _pair_keys(rows: pd.DataFrame) -> list[str]:
    return [*condition_keys(rows, {}), "sample"]


def _feature_tables(frames: Mapping[str, pd.DataFrame], behavior_metrics: Sequence[str]) -> list[pd.DataFrame]:
    """Returns, for each level, one row per pair: the behavior metrics, or one measure's mean in each layer."""
    tables = []
    if "behavior" in frames:
        rows = frames["behavior"]
        tables.append(rows[[*_pair_keys(rows), *(name for name in behavior_metrics if name in rows)]])
    for table, metric in _FEATURE_BY_LAYER.items():
        if table in frames:
            rows = frames[table]
            means = rows.groupby([*_pair_keys(rows), "layer"], dropna=False)[metric].mean()
            tables.append(means.unstack().add_prefix(metric).reset_index())
    return tables


def _folds(rows: pd.DataFrame) -> pd.Series:
    """All pairs of a passage, and all passages of a group, are held out together."""
    return rows["sample"] // GROUP_SIZE % _MOST_FOLDS


def _hit_rates(rows: pd.DataFrame, features: Sequence[str]) -> Float[np.ndarray, " passage"]:
    """Returns the share of each passage's pairs that are classified rightly."""
    classes, _ = pd.factorize(rows["perturbation"])
    hits = held_out_hits(rows[list(features)].to_numpy(float), classes, _folds(rows).to_numpy())
    return pd.Series(hits).groupby(rows["sample"].to_numpy()).mean().to_numpy()


def _estimate(features: str, values: Float[np.ndarray, " passage"], least: float, null: float) -> dict[str, object]:
    """Returns one row of the result, for values from `least` to 1 whose mean is tested against `null`."""
    low, high = bounded.interval(values, least, 1, _PASSAGE_WEIGHT)
    return {
        "features": features,
        "mean": values.mean(),
        "ci_low": low,
        "ci_high": high,
        "n": len(values),
        "p_value": bounded.p_value(values, least, 1, null, _PASSAGE_WEIGHT),
    }

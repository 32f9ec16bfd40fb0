"""The finding on word recovery."""

from collections.abc import Iterator

import pandas as pd

from perturbprop.analyses.word_recovery.result import WordRecovery
from perturbprop.framework.claims import WITHIN_MODEL, Claim, Finding, bonferroni, condition_name, with_interval
from perturbprop.maths import stats
from perturbprop.results.frames import grouped, rows_where


def findings(recovery: WordRecovery) -> Iterator[Finding]:
    """Yields each model's highest recovery, and whether it is clearly above the control's zero."""
    for labels, summary in grouped(recovery.summary().dropna(subset="recovery"), ["model"]):
        # One layer serves all conditions, so that they are compared like with like.
        layer = summary.groupby("layer")["recovery"].mean().idxmax()
        at_layer = summary[summary["layer"] == layer].sort_values("recovery")
        top = at_layer.iloc[-1]
        words = rows_where(recovery.frame, {**labels, "layer": layer, **top[WITHIN_MODEL]})
        p_value = bonferroni(_p_value(words), len(summary)) if top["recovery"] > 0 else 1

        measured = f"{with_interval(top, 'recovery', '.2f')} after layer {layer}, under {condition_name(top)}"
        parts: list[str | Claim] = [
            Claim(
                p_value,
                f"The model partly rebuilds edited words: word recovery reaches {measured}.",
                "There is no clear sign that edited words are rebuilt. "
                f"The highest measured word recovery is {measured}.",
            )
        ]
        if len(at_layer) > 1:
            parts.append(f"The other conditions measure down to {at_layer['recovery'].iloc[0]:.2f} there.")
        yield Finding(labels["model"], parts)


def _p_value(words: pd.DataFrame) -> float:
    """Tests whether edited words are as far from the clean ones as their controls are, pair by pair."""
    nearer_by = (words["control_distance"] - words["distance"]).groupby(words["sample"]).sum()
    return stats.t_test(nearer_by.to_numpy()[:, None])[0]

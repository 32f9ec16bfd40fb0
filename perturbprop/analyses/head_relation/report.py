"""The finding on whether any head score tracks a response."""

from collections.abc import Iterator

import pandas as pd

from perturbprop.framework.claims import WITHIN_MODEL, Claim, Finding, bonferroni, condition_name, with_interval
from perturbprop.results.figures.labels import words_for
from perturbprop.results.frames import grouped, largest_first, rows_where


def findings(correlations: pd.DataFrame, only_broken_were_patched: bool) -> Iterator[Finding]:
    """Yields the strongest correlation of each model and response."""
    for labels, rows in grouped(correlations.dropna(subset="spearman"), ["model", "response"]):
        overall = rows[rows["scope"] == "overall"]
        if overall.empty:
            continue
        top = largest_first(overall, "spearman").iloc[0]
        score = words_for(top["score"])
        response = words_for(labels["response"])
        if only_broken_were_patched and labels["response"].endswith("_recovery"):
            response += " on the broken questions"
        same_within_layers = rows_where(rows, {**top[[*WITHIN_MODEL, "score"]], "scope": "within_layer"})
        within_layers = "".join(f", and {value:.2f} within layers" for value in same_within_layers["spearman"])
        claim = Claim(
            bonferroni(top["p_value"], len(overall)),
            f"Heads with a higher {score} score have a {'higher' if top['spearman'] > 0 else 'lower'} {response} under "
            f"{condition_name(top)}: Spearman's correlation is {with_interval(top, 'spearman', '.2f')}{within_layers}.",
            f"No head score clearly tracks the {response}. The strongest of {len(overall)} correlations is "
            f"{top['spearman']:.2f}, for the {score} score under {condition_name(top)}.",
        )
        yield Finding(labels["model"], [claim])

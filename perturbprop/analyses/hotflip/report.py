"""The finding on HotFlip, and its section of the report."""

from collections.abc import Iterator

import numpy as np

from perturbprop.analyses.hotflip.result import AttackComparison, ShortlistAblation
from perturbprop.framework.claims import Claim, Finding, with_interval
from perturbprop.framework.report_items import Item, figure_item, table_item
from perturbprop.results.figures.labels import name_of
from perturbprop.results.frames import grouped


def findings(comparison: AttackComparison) -> Iterator[Finding]:
    """Yields whether the attack is worse than its control: in NLL, and then on every measure."""
    for labels, rows in grouped(comparison.summary(), ["model", "rate"]):
        nll = rows[rows["metric"] == "nll_delta"].iloc[0]
        at_rate = f"At {name_of({'rate': labels['rate']}) or 'these edits'}"
        sign = np.sign(nll["mean"])
        in_nll = Claim(
            nll["p_value"],
            f"{at_rate}, HotFlip leaves a {'higher' if sign > 0 else 'lower'} NLL than random edits in the same "
            f"places, by {with_interval(nll, unit=' nats', sign=sign)}.",
            f"{at_rate}, there is no clear difference in NLL between HotFlip and random edits in the same places: "
            f"{with_interval(nll, number_format='+.3g', unit=' nats')}.",
        )
        # A claim about all measures is as weak as its weakest.
        weakest = rows["p_value"].fillna(1).max() if (rows["mean"] > 0).all() else 1
        on_all = Claim(weakest, f"It is clearly worse on all {len(rows)} measures compared.")
        yield Finding(labels["model"], [in_nll, on_all])


def attack_section(comparison: AttackComparison) -> Iterator[Item]:
    caption = "Each point is a passage, or for dimension a group. Boxes show medians; dashed lines show means."
    yield figure_item(caption, comparison.plot())
    summary = comparison.summary().drop(columns=["attack_wins", "all_agree"])
    yield table_item("Paired differences, attack minus control.", summary)


def shortlist_section(ablation: ShortlistAblation) -> Iterator[Item]:
    n_lengths = ablation.frame.groupby("rate")["candidates"].nunique()
    if rates := list(n_lengths.index[n_lengths > 1]):
        caption = "What a longer shortlist of candidate tokens buys, and costs."
        yield figure_item(caption, ablation.select(rate=rates).plot())

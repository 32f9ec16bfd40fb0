"""The findings on where a perturbation acts: the largest cell of each sweep, and whether it stands out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from perturbprop.analyses.patching.effect_figures import reason_of
from perturbprop.analyses.patching.figures import cell_name
from perturbprop.analyses.patching.recovery import Recoveries
from perturbprop.analyses.patching.result import Patching
from perturbprop.framework.claims import Claim, Finding, bonferroni, closest_rival, condition_name, with_interval
from perturbprop.results.conditions import CONDITION
from perturbprop.results.figures.labels import words_for
from perturbprop.results.frames import grouped, largest_first

CHOSEN_BY_OUTCOME = (
    "These questions were chosen because their answers changed, and that choice alone makes a gap. So this shows "
    "where their two runs differ, and not that the perturbation does harm in general, or acts there on other questions."
)
_BEYOND_DOUBT = 0.001  # if the largest cell has a p-value below this, no smaller but clearer one needs mentioning


def evidence(row: pd.Series, n_searched: int) -> float:
    """Returns the p-value of the best of so many cells. A share of the gap also needs a clear gap: an interval."""
    return bonferroni(row["p_value"], n_searched) if pd.notna(row["ci_low"]) else 1


def of_sweeps(patching: Patching, options: Mapping[str, Any]) -> Iterator[Finding]:
    """Yields the findings of each model and metric. `options` are those that the study recorded."""
    value = patching.usual_value
    for labels, rows in grouped(patching.summary(), ["model", "metric"]):
        model = labels["model"]
        if rows[value].isna().all():
            yield Finding(model, [f"No recovery of the {words_for(labels['metric'])} can be given: {reason_of(rows)}."])
            continue
        if value == "change":
            rows = rows.assign(ci_low=rows["change_low"], ci_high=rows["change_high"])
        writer = _SweepWriter(patching, options, n_cells=int(rows[value].notna().sum()))
        # A condition with only a pair or two has no interval, and its values are mostly noise.
        rows = rows.dropna(subset="ci_low" if rows["ci_low"].notna().any() else value)
        largest = largest_first(rows, value).iloc[0]
        if options["broken"]:
            yield Finding(model, [writer.on_broken_questions(largest), CHOSEN_BY_OUTCOME])
            continue

        claim = writer.largest_has_an_effect(largest)
        yield Finding(model, [claim, *writer.largest_stands_out(largest)])
        clearest = rows.sort_values("p_value", kind="stable").iloc[0]
        if clearest.name != largest.name and claim.p_value > _BEYOND_DOUBT:
            yield Finding(model, [writer.clearest_has_an_effect(clearest)])


@dataclass(frozen=True)
class _SweepWriter:
    """Writes sentences about single cells, each of which was picked from among `n_cells`."""

    patching: Patching
    options: Mapping[str, Any]
    n_cells: int

    @property
    def value(self) -> str:
        return self.patching.usual_value

    @property
    def number_format(self) -> str:
        return "+.3g" if self.value == "change" else ".1%"

    def on_broken_questions(self, row: pd.Series) -> str:
        """This only describes, since a test would take the gap that the choice of questions made for an effect."""
        text = (
            f"On {row['n']} broken questions under {condition_name(row)}, the largest measured {self.value} of the "
            f"{words_for(row['metric'])} is {with_interval(row, self.value, self.number_format)}, "
            f"{'exact' if row['exact'] else 'estimated'}, for {self._name(row)}."
        )
        if self.n_cells > 1:
            text += f" The largest of {self.n_cells:,} cells tends to be overstated."
        return text

    def largest_has_an_effect(self, row: pd.Series) -> Claim:
        doubt = f": chance cannot be ruled out for the largest of {self.n_cells:,} cells" if self.n_cells > 1 else ""
        return Claim(
            evidence(row, self.n_cells),
            f"{self._what_it_does(row)}, {self._basis(row)}.",
            f"The largest measured {self.value} of the {words_for(row['metric'])} is "
            f"{row[self.value]:{self.number_format}}, for {cell_name(row)}, {self._basis(row)}. "
            f"That is no clear effect{doubt}.",
        )

    def clearest_has_an_effect(self, row: pd.Series) -> Claim:
        text = f"{self._what_it_does(row)}, {self._basis(row)}. That is smaller, but the clearest."
        return Claim(evidence(row, self.n_cells), text)

    def largest_stands_out(self, row: pd.Series) -> list[Claim]:
        """Returns the claim that no other cell of the row's sweep does as much, if that has any other."""
        sweep = self.patching.select(**row[[*CONDITION, "metric"]])
        recoveries = Recoveries(sweep.frame, sweep.cell_keys)
        if (recoveries.n > 0).sum() < 2:
            return []
        scale = 1 if self.value == "change" else recoveries.divisor
        largest = int(np.nanargmax(np.abs(recoveries.effect / scale)))
        index, p_value = closest_rival(recoveries.effects / scale, largest)
        rival = cell_name(recoveries.cells.iloc[index])
        if_clear = f"No other cell of that sweep does as much; the closest is {rival}."
        return [Claim(p_value, if_clear, f"There is no clear difference from {rival}.")]

    def _name(self, row: pd.Series) -> str:
        if receivers := self.options["receivers"]:
            return f"{cell_name(row)}'s paths into {', '.join(receivers)}"
        return cell_name(row)

    def _basis(self, row: pd.Series) -> str:
        counted = "passages" if self.patching.frame["seed"].nunique() > 1 else "pairs"
        return f"under {condition_name(row)}, {'exact' if row['exact'] else 'estimated'}, from {row['n']} {counted}"

    def _what_it_does(self, row: pd.Series) -> str:
        """Returns a clause on one cell's patch, with a verb that follows its sign."""
        sign = np.sign(row[self.value])
        cell = self._name(row)
        metric = words_for(row["metric"])
        if self.value == "change":
            verb = "raises" if sign > 0 else "lowers"
            return f"Ablating {cell} {verb} the {metric} by {with_interval(row, 'change', sign=sign)}"
        share = with_interval(row, "recovery", ".1%", sign=sign)
        if self.options["direction"] == "clean_to_perturbed":
            verb = "closes" if sign > 0 else "widens"
            return f"Patching {cell} {verb} the gap in {metric} by {share}"
        way = "towards" if sign > 0 else "away from"
        return f"Patching {cell} moves the clean run {way} the perturbed one by {share} of the gap in {metric}"

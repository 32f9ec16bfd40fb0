"""Every table of a study, with the conclusions drawn from them."""

from dataclasses import dataclass

import pandas as pd

from perturbprop.results.attacks import AttackComparison, ShortlistAblation
from perturbprop.results.comparison import Comparison, PropagationMap
from perturbprop.results.conclusions import AcrossModels
from perturbprop.results.heads import HeadRelation, HeadScores, relate_heads
from perturbprop.results.patching import Patching


@dataclass(frozen=True, eq=False, repr=False)
class StudyTables(Comparison):
    """`manifest` is the folder's manifest; `missing` lists the planned work that is not there."""

    manifest: dict
    missing: pd.DataFrame

    @property
    def complete(self) -> bool:
        return self.missing.empty

    @property
    def failures(self) -> dict[str, str]:
        """Why each model that failed did so."""
        return self.manifest["failures"]

    @property
    def head_scores(self) -> HeadScores:
        return self._table(HeadScores, "head_scores")

    @property
    def patching(self) -> Patching:
        return self._table(Patching, "patching")

    @property
    def propagation_map(self) -> PropagationMap:
        """The first pair of each condition. Choose one with `.select` before plotting."""
        return self._table(PropagationMap, "propagation_map")

    @property
    def shortlist(self) -> ShortlistAblation:
        return self._table(ShortlistAblation, "shortlist")

    @property
    def attack(self) -> AttackComparison:
        return AttackComparison.of(self)

    @property
    def head_relation(self) -> HeadRelation:
        scores = self.head_scores
        responses = [getattr(self, name) for name in ("attention", "patching") if self.has(name)]
        scored = [type(r)(r.frame[r.frame["model"].isin(scores.frame["model"])], r.info) for r in responses]
        return relate_heads(scores, *scored)

    @property
    def across_models(self) -> AcrossModels:
        families = {name: model["architecture"] for name, model in self.manifest["models"].items()}
        return AcrossModels(self.disruption.frame, self.info, self.frames, families)

    def highlights(self) -> pd.DataFrame:
        if self.disruption.frame.empty:
            return pd.DataFrame(
                {"table": list(self.frames), "rows": [len(frame) for frame in self.frames.values()]}
            )
        return self.summary()

"""Every table of a study, with the conclusions drawn from them."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from perturbprop.results.answers import Answers
from perturbprop.results.attacks import AttackComparison, ShortlistAblation
from perturbprop.results.circuits import Circuit, Faithfulness
from perturbprop.results.comparison import Comparison, PropagationMap
from perturbprop.results.conclusions import ATTACK, CONTROL, AcrossModels
from perturbprop.results.heads import HeadRelation, HeadScores, relate_heads
from perturbprop.results.patching import Patching
from perturbprop.results.table import CONDITION, Table
from perturbprop.results.word_recovery import WordRecovery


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

    def describe_missing(self) -> str:
        counts = self.missing.groupby(["model", "analysis"]).size()
        return (
            f"{len(self.missing)} units are missing ("
            + ", ".join(f"{n} {kind} of {model}" for (model, kind), n in counts.items())
            + ")"
        )

    def describe_exclusions(self) -> str:
        counts = self.frames["excluded"]["reason"].value_counts()
        return f"{counts.sum()} pairs excluded (" + "; ".join(f"{n}: {reason}" for reason, n in counts.items()) + ")"

    @property
    def answers(self) -> Answers:
        return self._table(Answers, "answers")

    @property
    def word_recovery(self) -> WordRecovery:
        return self._table(WordRecovery, "word_recovery")

    @property
    def head_scores(self) -> HeadScores:
        return self._table(HeadScores, "head_scores")

    @property
    def patching(self) -> Patching:
        sweep = self.manifest["settings"].get("patching", {})
        table = self._table(Patching, "patching")
        return Patching(
            table.frame, {**table.info, **{key: sweep.get(key) for key in ("ablation", "receivers", "direction")}}
        )

    @property
    def circuit(self) -> Circuit:
        """One circuit for each condition, seed and metric. Choose one with `.select` before plotting."""
        return self._table(Circuit, "circuit")

    @property
    def faithfulness(self) -> Faithfulness:
        return self._table(Faithfulness, "faithfulness")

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

    def _head_responses(self) -> list[Table]:
        """Per-head tables, for the models whose heads are scored."""
        if not self.has("head_scores"):
            return []
        tables = [self.attention] if self.has("attention") else []
        patching = self.manifest["settings"].get("patching", {})
        if (
            self.has("patching")
            and "head" in patching["component"]
            and not any(map(patching.get, ("by_position", "together")))
        ):
            tables.append(self.patching)  # type: ignore[arg-type]
        scored = set(self.frames["head_scores"]["model"])
        return [table.select(model=list(scored)) for table in tables if scored & set(table.frame["model"].unique())]

    @property
    def relates_heads(self) -> bool:
        return bool(self._head_responses())

    @cached_property
    def head_relation(self) -> HeadRelation:
        return relate_heads(self.head_scores, *self._head_responses())

    @property
    def across_models(self) -> AcrossModels:
        families = {name: model["architecture"] for name, model in self.manifest["models"].items()}
        return AcrossModels(self.disruption.frame, self.info, self.frames, families)

    @cached_property
    def conclusions(self) -> dict[str, pd.DataFrame]:
        """Every table of conclusions that this study has the data for."""
        rows, tables = self.disruption.frame, dict[str, pd.DataFrame]()
        if self.has("answers"):
            tables["accuracy"] = self.answers.summary()
        if self.has("word_recovery"):
            tables["recovery_by_layer"] = self.word_recovery.summary()
        if self.has("faithfulness"):
            tables["faithfulness_by_size"] = self.faithfulness.summary()
        if not rows.empty:
            tables |= {"signatures": self.signatures.summary(), "separability": self.signatures.separability()}
        if rows.drop_duplicates(CONDITION).duplicated("model").any():
            convergence = self.convergence
            tables["convergence"], tables["misleading"] = convergence.summary(), convergence.misleading()
            tables["rank_agreement"] = convergence.rank_agreement()
        if rows["model"].nunique() > 1:
            tables |= {"by_depth": self.across_models.by_depth(), "consistency": self.across_models.consistency()}
        if {ATTACK, CONTROL} <= set(rows["perturbation"]):
            tables["attack_against_control"] = self.attack.summary()
        if self.relates_heads:
            tables["head_correlations"] = self.head_relation.summary()
        return {name: table for name, table in tables.items() if not table.empty}

    def highlights(self) -> pd.DataFrame:
        if self.has("answers"):
            return self.conclusions["accuracy"]
        if self.disruption.frame.empty:
            return pd.DataFrame({"table": list(self.frames), "rows": [len(frame) for frame in self.frames.values()]})
        return self.summary()

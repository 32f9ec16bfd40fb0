"""Declares the analyses `behavior`, `geometry` and `attention`, and the conclusions that are drawn across them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import cast

lazy import pandas as pd

from perturbprop.analyses.levels.options import LEVELS, CompareOptions, Level
from perturbprop.framework.analysis import Analysis, GlossaryEntry
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Condition, Frames, Shard, WorkItem
from perturbprop.metrics.record import Metric
from perturbprop.metrics.table import BEHAVIOR
from perturbprop.results.conditions import GROUP_SIZE
lazy from perturbprop.analyses.levels import findings, report
lazy from perturbprop.analyses.levels.across_models import AcrossModels
lazy from perturbprop.analyses.levels.compare import compare
lazy from perturbprop.analyses.levels.propagation import propagation
lazy from perturbprop.analyses.levels.result import Comparison, PropagationMap
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.pairs import labelled, pairs_for
lazy from perturbprop.framework.report_items import Damage, Item
lazy from perturbprop.framework.study_tables import StudyTables
lazy from perturbprop.inputs.pairs.pairs import Pairs
lazy from perturbprop.results.base import Result
lazy from perturbprop.results.frames import rows_where


class LevelAnalysis(Analysis):
    """One level. All levels and conditions of some passages are computed together, and share the clean pass."""

    version = 2
    default_for = ("texts",)
    options = (CompareOptions,)
    passes_per_sample = 0.5
    measures_searched_pairs = True

    @property
    def work_name(self) -> str:
        return "compare"

    def batch_key(self, study: StudyDesign, shard: Shard) -> Hashable:
        return self.work_name, shard.series.reads

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        shards_by_condition: dict[Condition, list[Shard]] = defaultdict(list)
        for shard in work.shards:
            shards_by_condition[shard.series.condition].append(shard)
        # After a kill, conditions may lack different levels. Those that lack the same ones are measured in one call.
        by_levels = defaultdict(list)
        for shards in shards_by_condition.values():
            if pairs := pairs_for(model, study, work, shards[0]):
                levels = tuple(cast(Level, shard.series.analysis) for shard in shards)
                by_levels[levels].append((pairs, shards))

        options = study.options(CompareOptions)
        tables: dict[Shard, Frames] = {shard: {} for shard in work.shards}
        for levels, members in by_levels.items():
            conditions = [pairs for pairs, _ in members]
            comparison = compare(model, conditions, levels=levels, progress=False, **options.model_dump())
            for pairs, shards in members:
                for shard in shards:
                    tables[shard] = _tables_of(shard, pairs, comparison, model, options)
        return tables


def _tables_of(shard: Shard, pairs: Pairs, comparison: Comparison, model: Model, options: CompareOptions) -> Frames:
    names = [name for name in shard.series.tables if name in comparison.frames]
    tables = {name: rows_where(comparison.frames[name], pairs.condition) for name in names}
    if shard.start == 0 and "propagation_map" in shard.series.tables:
        first_pair = propagation(model, pairs[0], drop_dimensions=options.drop_dimensions)
        tables["propagation_map"] = labelled(first_pair.frame, model, pairs)
    if shard.start > 0 and shard.size < GROUP_SIZE:
        # As in `compare`, a last, smaller group has no dimension, since the estimate depends on the pool's size.
        tables.pop("dimension", None)
    return tables


class BehaviorAnalysis(LevelAnalysis):
    name = "behavior"
    tables = ("behavior",)
    rests_on = ("generate",)
    passes_per_sample = 1

    order = 20
    section = "Behavior"
    results = frozendict(behavior=lambda study: study.levels.behavior)
    glossary = (
        GlossaryEntry(
            "Untouched tokens", "(?i)untouched", "Those that are the same in both texts, and come after an edit."
        ),
    )

    def metrics(self, variant: str | int | None) -> Sequence[Metric]:
        return BEHAVIOR

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return findings.of_behavior(study.levels)

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.behavior_section(study.levels)

    def damage(self, study: StudyTables) -> Damage:
        rows = study.frames["behavior"]
        return Damage(rows.assign(damage=rows["kl"]), "KL")


class GeometryAnalysis(LevelAnalysis):
    name = "geometry"
    tables = ("geometry", "dimension", "propagation", "propagation_map")
    rests_on = ("drop_dimensions",)

    order = 70
    section = "Geometry"
    results = frozendict(
        geometry=lambda study: study.levels.geometry,
        dimension=lambda study: study.levels.dimension,
        propagation=lambda study: study.levels.propagation,
        propagation_map=lambda study: study.table(PropagationMap, "propagation_map"),
    )
    glossary = (
        GlossaryEntry(
            "CKA", r"\bCKA\b", "How alike two runs' hidden states are over a whole text, at one layer. 1 is the same."
        ),
        GlossaryEntry(
            "Cosine", "(?i)cosine", "How alike one token's two hidden states are in direction. 1 is the same."
        ),
        GlossaryEntry("Floor", r"\bfloor\b", "The value with an unrelated text in place of the perturbed one."),
        GlossaryEntry(
            "Dimension",
            "(?i)dimension",
            "How many directions the hidden states vary in locally, by the TwoNN estimator.",
        ),
    )

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return findings.of_geometry(study.levels)

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.geometry_section(study.levels)


class AttentionAnalysis(LevelAnalysis):
    name = "attention"
    tables = ("attention",)

    order = 80
    section = "Attention"
    results = frozendict(attention=lambda study: study.levels.attention)
    glossary = (
        GlossaryEntry(
            "Entropy", "(?i)entropy", "How widely a head spreads its attention: 0 on one token, and 1 evenly on all."
        ),
    )

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return findings.of_attention(study.levels)

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.attention_section(study.levels)


def _across_models(study: StudyTables) -> AcrossModels:
    architectures = {name: model["architecture"] for name, model in study.manifest["models"].items()}
    return AcrossModels(study.disruption.frame, study.info, study.frames, architectures)


class AcrossLevels(Analysis):
    """Computes nothing, and reports what the levels say together."""

    name = "levels"
    order = 900
    section = "Across the levels"
    results = frozendict(
        levels=lambda study: Comparison(study.frames, study.info),
        disruption=lambda study: study.levels.disruption,
        signatures=lambda study: study.levels.signatures,
        convergence=lambda study: study.levels.convergence,
        across_models=_across_models,
    )

    def is_in(self, study: StudyTables) -> bool:
        return any(map(study.has, LEVELS)) and not study.disruption.frame.empty

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        return report.conclusions(study)

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return findings.across_levels(study.conclusions)

    def report(self, study: StudyTables) -> Iterable[Item]:
        return report.across_levels_section(study)

    def overview(self, study: StudyTables) -> Item | None:
        return report.overview(study.conclusions["signatures"])

    def main_result(self, study: StudyTables) -> Result:
        return study.disruption


ANALYSES = [BehaviorAnalysis(), GeometryAnalysis(), AttentionAnalysis(), AcrossLevels()]

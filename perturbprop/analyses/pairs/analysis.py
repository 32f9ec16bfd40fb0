"""Declares the analysis that stores the pairs. No study chooses it: every other analysis asks for it."""

from collections.abc import Hashable

from perturbprop.framework.analysis import PAIR_TABLES, PAIRS, Analysis
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, Shard, WorkItem
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.pairs import pair_tables, pairs_for
lazy from perturbprop.framework.report_items import Damage
lazy from perturbprop.framework.study_tables import StudyTables


class PairsAnalysis(Analysis):
    name = PAIRS
    version = 2  # every other analysis builds on the pairs, so raising this computes every shard again
    tables = PAIR_TABLES
    passes_per_sample = 0.02
    order = 1000  # last, so that any real measure of damage is preferred

    @property
    def chosen_by(self) -> tuple[str, ...]:
        return ()

    def batch_key(self, study: StudyDesign, shard: Shard) -> Hashable:
        return self.name

    def compute(self, model: Model, study: StudyDesign, work: WorkItem) -> dict[Shard, Frames]:
        return {shard: pair_tables(model, pairs_for(model, study, work, shard)) for shard in work.shards}

    def damage(self, study: StudyTables) -> Damage | None:
        if not study.has("pairs"):
            return None
        rows = study.frames["pairs"]
        return Damage(rows.assign(damage=rows["achieved_rate"]), "achieved rate")


ANALYSES = [PairsAnalysis()]

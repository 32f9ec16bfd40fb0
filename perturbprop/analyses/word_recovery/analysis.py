"""Declares the analysis `word_recovery`."""

from collections.abc import Iterable, Mapping

lazy import pandas as pd

from perturbprop.framework.analysis import Analysis, GlossaryEntry
from perturbprop.framework.design import StudyDesign
from perturbprop.framework.shards import Frames, Shard
lazy from perturbprop.analyses.word_recovery import report
lazy from perturbprop.analyses.word_recovery.compute import word_recovery
lazy from perturbprop.analyses.word_recovery.controls import words_with_controls
lazy from perturbprop.analyses.word_recovery.result import WordRecovery
lazy from perturbprop.engine.model import Model
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.report_items import Item, figure_item
lazy from perturbprop.framework.study_tables import StudyTables
lazy from perturbprop.inputs.pairs.pairs import Pairs


class WordRecoveryAnalysis(Analysis):
    name = "word_recovery"
    tables = ("word_recovery",)
    default_for = ("task",)
    shard_size = 64  # a word's control comes from its own shard

    order = 50
    section = "Word recovery"
    results = frozendict(word_recovery=lambda study: study.table(WordRecovery, "word_recovery"))
    glossary = (
        GlossaryEntry(
            "Word recovery",
            "(?i)word recovery",
            "How near an edited word's hidden state is to the clean word's: 1 is the same, and 0 as far as "
            "another word.",
        ),
    )

    def cost(self, study: StudyDesign, shard: Shard) -> float:
        passes = 2 if study.settings.task is None else 0.3  # a question is much shorter than a passage
        return passes * shard.size

    def measure(self, model: Model, study: StudyDesign, pairs: Pairs) -> Frames:
        seed = pairs.seed or 0
        if not words_with_controls(pairs, seed):
            return {}
        return {"word_recovery": word_recovery(model, pairs, seed=seed, progress=False).frame}

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        return {"recovery_by_layer": study.word_recovery.summary()}

    def findings(self, study: StudyTables) -> Iterable[Finding]:
        return report.findings(study.word_recovery)

    def report(self, study: StudyTables) -> Iterable[Item]:
        return [figure_item("Word recovery after each layer.", study.word_recovery.plot())]


ANALYSES = [WordRecoveryAnalysis()]

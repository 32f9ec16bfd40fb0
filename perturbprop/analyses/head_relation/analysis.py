"""Declares the relation of head scores to responses. It computes nothing new, and reads other analyses' tables."""

from collections.abc import Iterator, Mapping

lazy import pandas as pd

from perturbprop.framework.analysis import Analysis
lazy from perturbprop.analyses.head_relation import report
lazy from perturbprop.analyses.head_relation.relate import relate_heads
lazy from perturbprop.analyses.levels.result import Attention
lazy from perturbprop.analyses.patching.result import Patching
lazy from perturbprop.framework.claims import Finding
lazy from perturbprop.framework.report_items import Item, figures_by_model
lazy from perturbprop.framework.study_tables import StudyTables


def _responses(study: StudyTables) -> list[Attention | Patching]:
    """Returns the study's per-head results, for the models whose heads are scored."""
    if not study.has("head_scores"):
        return []
    results = []
    if study.has("attention"):
        results.append(study.attention)
    if study.has("patching"):
        sweep = study.recorded_options("patching")
        if "head" in sweep["component"] and not sweep["by_position"] and not sweep["together"]:
            results.append(study.patching)
    scored = set(study.frames["head_scores"]["model"])
    return [result.select(model=list(scored)) for result in results if scored & set(result.frame["model"].unique())]


class HeadRelationAnalysis(Analysis):
    name = "head_relation"
    order = 100
    section = "Attention"
    results = frozendict(head_relation=lambda study: relate_heads(study.head_scores, *_responses(study)))

    def is_in(self, study: StudyTables) -> bool:
        return bool(_responses(study))

    def conclusions(self, study: StudyTables) -> Mapping[str, pd.DataFrame]:
        return {"head_correlations": study.head_relation.summary()}

    def findings(self, study: StudyTables) -> Iterator[Finding]:
        only_broken = bool(study.recorded_options("patching").get("broken"))
        return report.findings(study.conclusions["head_correlations"], only_broken)

    def report(self, study: StudyTables) -> Iterator[Item]:
        caption = (
            "Each head's scores against its response. ρ is Spearman's correlation over heads. Depth affects both, "
            "so it is also given within layers."
        )
        return figures_by_model(caption, study.head_relation, at_middle_rate=True)


ANALYSES = [HeadRelationAnalysis()]

"""The levels' sections of the report. A caption says only what its figure draws."""

from collections.abc import Iterator

import pandas as pd

from perturbprop.analyses.levels.result import Comparison, PropagationMap
from perturbprop.framework.report_items import Item, figure_item, figures_by_model, table_item
from perturbprop.framework.study_tables import StudyTables
from perturbprop.results.conditions import CONDITION
from perturbprop.results.figures import curves
from perturbprop.results.frames import Labels, grouped, rows_where

_OVERVIEW_METRICS = ["kl", "cka_drop", "entropy_shift"]  # one for each level
_DIMENSION_ROUNDING = 1e-3
_TABLE_CAPTIONS = frozendict(
    separability="The share of held-out passages whose perturbation is recognised from its measures.",
    misleading="Where one measure says the opposite of most others. No correction is made for the search.",
    consistency="The lowest Spearman's correlation between two models' orders of the perturbations.",
)


def behavior_section(levels: Comparison) -> Iterator[Item]:
    caption = "Change from the clean run. NLL per token cannot be compared between tokenizations; code length can."
    return figures_by_model(caption, levels.behavior)


def geometry_section(levels: Comparison) -> Iterator[Item]:
    if levels.has("geometry"):
        figure = levels.geometry.plot()
        caption = "How alike the clean and perturbed hidden states are after each layer."
        if not levels.geometry.has_values("cka"):
            caption += " The texts are too short for CKA."
        if any(str(trace.name).startswith("floor") for trace in figure.data):
            caption += " Dotted lines are the floor."
        yield figure_item(caption, figure)
    if levels.has("dimension") and (levels.frames["dimension"]["id_delta"].abs() > _DIMENSION_ROUNDING).any():
        yield figure_item("Dimension, perturbed minus clean, over groups of 8 passages.", levels.dimension.plot())
    if levels.has("propagation"):
        caption = "How far an edit reaches: the mean change of a token's state, by its distance from the last edit."
        yield from figures_by_model(caption, levels.propagation, at_middle_rate=True)
    if levels.has("propagation_map"):
        maps = levels.table(PropagationMap, "propagation_map")
        yield figure_item("The same for one pair, token by token.", maps.select(**_mildest_condition(maps)).plot())


def _mildest_condition(maps: PropagationMap) -> Labels:
    """Returns the condition in which single edits are best told apart: a typo if there is one, at the lowest rate."""

    def preference(labels: Labels) -> tuple[bool, bool, float]:
        return labels["rate"] == 0, labels["perturbation"] != "typo", labels["rate"]

    return min((labels for labels, _ in grouped(maps.frame, [*CONDITION, "seed"])), key=preference)


def attention_section(levels: Comparison) -> Iterator[Item]:
    caption = "Entropy, perturbed minus clean: red heads spread their attention, and blue heads narrow it."
    return figures_by_model(caption, levels.attention)


def conclusions(study: StudyTables) -> dict[str, pd.DataFrame]:
    """Returns the conclusions across levels, conditions and models, as far as the study has the data for them."""
    rows = study.disruption.frame
    tables = {"signatures": study.signatures.summary(), "separability": study.signatures.separability()}
    has_several_conditions = rows.drop_duplicates(CONDITION).duplicated("model").any()
    if has_several_conditions:
        tables["convergence"] = study.convergence.summary()
        tables["misleading"] = study.convergence.misleading()
        tables["rank_agreement"] = study.convergence.rank_agreement()
    if rows["model"].nunique() > 1:
        tables["by_depth"] = study.across_models.by_depth()
        tables["consistency"] = study.across_models.consistency()
    return tables


def across_levels_section(study: StudyTables) -> Iterator[Item]:
    tables = study.conclusions
    if "convergence" in tables:
        caption = "Signatures: each measure's mean, as a share of its largest among the perturbations."
        yield figure_item(caption, study.signatures.plot())
        if tables["rank_agreement"]["conditions"].max() > 2:
            yield figure_item("Whether two measures put the conditions in the same order.", study.convergence.plot())
    if "by_depth" in tables and rows_where(tables["by_depth"], {"metric": ["cka", "cosine"]})["mean"].notna().any():
        yield figure_item("The models side by side, on relative depth.", study.across_models.plot())
    for name, caption in _TABLE_CAPTIONS.items():
        if name in tables:
            yield table_item(caption, tables[name])


def overview(signatures: pd.DataFrame) -> Item | None:
    """Returns a figure with one measure of each level."""
    shown = rows_where(signatures, {"metric": _OVERVIEW_METRICS})
    return None if shown.empty else figure_item("How much each level changes.", curves.dose_response(shown))

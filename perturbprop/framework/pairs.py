"""Makes the pairs that a shard measures, and the rows that record them."""

from dataclasses import replace

import pandas as pd

from perturbprop.engine.model import Model
from perturbprop.errors import InputError
from perturbprop.framework.design import OWN_PAIRS, StudyDesign
from perturbprop.framework.samples import only_of, texts_of, with_marks
from perturbprop.framework.shards import Condition, Frames, SampleColumns, Shard, WorkItem
from perturbprop.inputs.pairs.builder import PairBuilder
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.inputs.perturbations.perturb import OwnFunction, perturb_windows
from perturbprop.inputs.perturbations.windows import find_windows
from perturbprop.results.frames import rows_where


def pairs_for(model: Model, study: StudyDesign, work: WorkItem, shard: Shard) -> Pairs:
    """Returns a shard's pairs. A search's are costly, and so are read from its stored rows. Others are made afresh."""
    if shard.series.reads is None:
        return make_study_pairs(model, study, shard.series.condition, work.columns, shard.start)
    labels = shard.series.condition.labels
    rows = rows_where(work.stored["pairs"], labels) if "pairs" in work.stored else pd.DataFrame()
    absent = set(range(shard.start, shard.stop)) - set(rows.get("sample", ()))
    if not rows.empty:
        labels["arm"] = rows["arm"].iloc[0]
    excluded = dict.fromkeys(absent, "no stored pair")
    return Pairs.from_frame(model, rows, study.settings.protocol, **labels, excluded=excluded)


def make_study_pairs(
    model: Model, study: StudyDesign, condition: Condition, columns: SampleColumns, first_sample: int
) -> Pairs:
    """Makes a condition's pairs. Without a perturbation, both sides are the clean text.

    Args:
        model: The model whose tokenizer reads them.
        study: The study that they belong to.
        condition: What is done to the texts.
        columns: The samples.
        first_sample: The number that the first of these samples has in the whole study.
    """
    settings = study.settings

    def perturbed_by(perturbation: str | OwnFunction) -> Pairs:
        builder = PairBuilder(model, settings.protocol)
        only = only_of(columns) if condition.perturbation else None
        windows = find_windows(builder, texts_of(columns), settings.max_tokens, first_sample, only)
        seed = condition.seed or 0
        if condition.perturbation and condition.rate is None:
            # The mean rate that the edits come to differs from shard to shard, so it cannot label the condition.
            counted = perturb_windows(builder, windows, perturbation, None, seed, edits=settings.edits)
            return replace(counted, rate=float("nan"))
        return perturb_windows(builder, windows, perturbation, condition.rate or 0, seed)

    if "perturbed" in columns:
        builder = PairBuilder(model, settings.protocol)
        builder.add_own_texts(list(columns["clean"]), list(columns["perturbed"]), settings.max_tokens, first_sample)
        pairs = Pairs.from_builder(builder, OWN_PAIRS)
    elif function := study.functions.get(f"perturbation {condition.perturbation}"):
        pairs = perturbed_by(function)
        _check_repeatable(pairs, perturbed_by(function))
    else:
        # Clean text has no perturbation. Any kind leaves it as it is at a rate of 0.
        pairs = perturbed_by(condition.perturbation or "token")
    return with_marks(pairs, columns, first_sample)


def _check_repeatable(pairs: Pairs, again: Pairs) -> None:
    """Each analysis makes its pairs again, so a function with randomness of its own would give each other pairs."""
    if [pair.perturbed_text for pair in pairs] != [pair.perturbed_text for pair in again]:
        raise InputError(
            f"The perturbation {pairs.perturbation} gave two results for one text and seed: draw all of its "
            "randomness from its rng argument, or make the pairs first and pass them as pairs."
        )


def labelled(frame: pd.DataFrame, model: Model, pairs: Pairs) -> pd.DataFrame:
    """Returns the rows, after columns that name their model and condition."""
    labels = pd.DataFrame({"model": model.name, **pairs.condition}, index=frame.index)
    return labels.join(frame.drop(columns=labels.columns, errors="ignore"))


def pair_tables(model: Model, *conditions: Pairs) -> Frames:
    """Returns the tables `pairs` and `excluded` of some conditions."""
    kept = []
    excluded = []
    for pairs in conditions:
        kept.append(labelled(pairs.to_frame(), model, pairs))
        reasons = pd.DataFrame(pairs.excluded.items(), columns=["sample", "reason"])
        excluded.append(labelled(reasons, model, pairs))
    return {"pairs": pd.concat(kept, ignore_index=True), "excluded": pd.concat(excluded, ignore_index=True)}

"""Measures an attack against its control, and what the length of the shortlist buys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from perturbprop.analyses.hotflip.attack import hotflip
from perturbprop.analyses.hotflip.result import AttackComparison, ShortlistAblation
from perturbprop.analyses.levels.compare import compare
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError, check_count
from perturbprop.inputs.files.passages import Texts
from perturbprop.inputs.pairs.pairs import Pairs, control_name
from perturbprop.inputs.tasks.task import Task
from perturbprop.results.conditions import CONDITION


def compare_attack(model: ModelLike, attack: Pairs, control: Pairs, *, progress: bool = True) -> AttackComparison:
    """Takes paired differences, attack minus control, in NLL, divergence, CKA and dimension.

    Args:
        model: The attacked model. To measure transfer, give another, and both sets after `.retokenize(model)`.
        attack: The first result of `hotflip`.
        control: Its second.
        progress: Whether to show a progress bar.

    Returns:
        One row per metric and passage. `all_agree` says whether the attack is clearly worse on all four.

    Example:
        >>> pp.compare_attack(model, *pp.hotflip(model, texts, 0.1, max_tokens=16)).summary()
    """
    model = as_model(model)
    model.check(attack)
    model.check(control)
    control_texts = {pair.sample: pair.clean_text for pair in control}
    if any(control_texts.get(pair.sample, pair.clean_text) != pair.clean_text for pair in attack):
        raise InputError("The attack and the control have different clean texts: pass both results of one hotflip.")
    # Any two sets of pairs can be given, so they are labelled as one search's two arms here.
    attack = replace(attack, arm="attack")
    control = replace(
        control, perturbation=control_name(attack.perturbation), arm="control", rate=attack.rate, edits=attack.edits
    )
    levels = compare(model, [attack, control], levels=["behavior", "geometry"], generate=0, progress=progress)
    return AttackComparison.of(levels)


def shortlist_ablation(
    model: ModelLike, texts: Texts | Task, sizes: Sequence[int] = (1, 5, 10, 20, 50, 100), **options: Any
) -> ShortlistAblation:
    """Attacks the same positions with each length of shortlist.

    Args:
        model: A `Model` or a `TransformerBridge`.
        texts: As for `hotflip`.
        sizes: The numbers of candidates to try.
        **options: Further arguments of `hotflip`.

    Returns:
        One row per passage and size. Its `summary()` has the NLL, the gain per candidate and the cost.

    Example:
        >>> pp.shortlist_ablation(model, texts, sizes=[1, 5], rate=0.1, max_tokens=16).plot()
    """
    model = as_model(model)
    if not len(sizes):
        raise InputError("sizes is empty: give at least one length of shortlist.")
    for size in sizes:
        check_count("A shortlist size", size)
    parts = []
    for size in sorted(set(sizes)):
        attack, _ = hotflip(model, texts, candidates=size, **options)
        parts.append(shortlist_rows(model, attack, size))
    info = {"model": model.name, "search": options.get("search", "exact")}
    return ShortlistAblation(pd.concat(parts, ignore_index=True), info)


def shortlist_rows(model: Model, attack: Pairs, candidates: int) -> pd.DataFrame:
    """Returns each passage's loss under an attack with so many candidates, and what that attack cost."""
    behavior = compare(model, attack, levels="behavior", generate=0, progress=False).behavior.frame
    rows = behavior[[*CONDITION, "sample", "nll_clean", "nll_perturbed", "untouched_nll_delta"]]
    costs = {name: [sum(step[name] for step in pair.steps) for pair in attack] for name in ("evaluated", "seconds")}
    return rows.assign(candidates=candidates, **costs)

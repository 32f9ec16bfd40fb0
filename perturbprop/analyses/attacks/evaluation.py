"""An attack against its control, and what the length of the shortlist buys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from perturbprop.analyses.attacks.attack import hotflip
from perturbprop.analyses.comparison import compare
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.errors import InputError, check_count
from perturbprop.inputs.pairs.pairs import Pairs
from perturbprop.results.attacks import AttackComparison, ShortlistAblation
from perturbprop.results.conclusions import ATTACK, CONTROL
from perturbprop.results.table import CONDITION


def compare_attack(model: ModelLike, attack: Pairs, control: Pairs, *, progress: bool = True) -> AttackComparison:
    """Paired differences, attack minus control, on NLL, divergence, CKA and dimension.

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
    controls = {pair.sample: pair.clean_text for pair in control}
    if any(controls.get(pair.sample, pair.clean_text) != pair.clean_text for pair in attack):
        raise InputError("The attack and the control have different clean texts: pass both results of one hotflip.")
    control = replace(control, perturbation=CONTROL, rate=attack.rate, edits=attack.edits)
    conditions = [replace(attack, perturbation=ATTACK), control]
    result = compare(model, conditions, levels=["behavior", "geometry"], generate=0, progress=progress)
    return AttackComparison.of(result)


def shortlist_ablation(
    model: ModelLike, texts: Any, sizes: Sequence[int] = (1, 5, 10, 20, 50, 100), **options: Any
) -> ShortlistAblation:
    """Attack the same positions with each length of shortlist.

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
    for size in sizes or [None]:  # type: ignore[list-item]
        check_count("A shortlist size", size)
    attacks = {size: hotflip(model, texts, candidates=size, **options)[0] for size in sorted(set(sizes))}
    frame = pd.concat([shortlist_rows(model, attack, size) for size, attack in attacks.items()], ignore_index=True)
    return ShortlistAblation(frame, {"model": model.name, "search": options.get("search", "exact")})


def shortlist_rows(model: Model, attack: Pairs, candidates: int) -> pd.DataFrame:
    behavior = compare(model, attack, levels="behavior", generate=0, progress=False).behavior.to_frame()
    columns = [*CONDITION, "sample", "nll_clean", "nll_perturbed", "untouched_nll_delta"]
    costs = {name: [sum(step[name] for step in pair.steps) for pair in attack] for name in ("evaluated", "seconds")}
    return behavior[columns].assign(candidates=candidates, **costs)

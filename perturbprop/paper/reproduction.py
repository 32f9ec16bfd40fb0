"""The paper's study, as studies that share one folder."""

from collections.abc import Iterator, Sequence
from typing import Any

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.files.texts import load_texts, select_as_paper
from perturbprop.paper.design import ATTACK_RATES, RATES, SHORTLISTS, short_name
from perturbprop.study.api import Study

ANALYSES = ("behavior", "geometry", "attention", "patching", "hotflip", "shortlist")


def paper_studies(
    models: Sequence[str],
    source: str,
    n: int | None = None,
    analyses: Sequence[str] = ANALYSES,
    shortlists: Sequence[int] = SHORTLISTS,
    rates: Sequence[float] = RATES,
    **options: Any,
) -> list[Study]:
    """Returns the studies as published: behavior, geometry and HotFlip on every model, and the rest on GPT-2 small.

    Args:
        models: Hub names or folders.
        source: `wikitext2`, or texts from which the paper's selection is drawn.
        n: Only the first of the paper's passages. A later run with more of them adds to the folder.
        analyses: Only these of the paper's analyses.
        shortlists: The lengths of shortlist in the ablation.
        rates: Only these of the paper's rates. An analysis that it ran at none of them is left out.
        **options: Other settings of every study.
    """
    for analysis in analyses:
        check_choice("analysis", analysis, ANALYSES)
    for rate in rates:
        if rate not in RATES:
            raise InputError(f"The paper has no rate {rate:g}: choose from {', '.join(map(str, RATES))}.")
    texts = _paper_passages(source, n)
    common = {"texts": texts, "passages": n, "protocol": "paper", "generate": 0, "rates": rates, **options}
    studies = [
        Study(models=model, **common, **settings)
        for model in models
        for settings in _settings_for(model, analyses, rates, shortlists)
    ]
    if not studies:
        raise InputError(
            "The paper does not run those analyses on these models and rates: attention needs --model gpt2, patching "
            "and shortlist also --rate 0.3, and hotflip --rate 0.05 or 0.3."
        )
    return studies


def _paper_passages(source: str, n: int | None) -> Sequence[str]:
    texts = load_texts(source)
    if source != "wikitext2":  # which is the paper's selection already
        texts = select_as_paper(texts)
    if not texts:
        raise InputError(f"The paper uses passages of over 128 words, and {source} has none: give longer ones.")
    if n is not None:
        check_count("n", n)
        if n > len(texts):
            raise InputError(f"The paper's selection from {source} has {len(texts)} passages: lower n.")
    return texts


def _settings_for(
    model: str, analyses: Sequence[str], rates: Sequence[float], shortlists: Sequence[int]
) -> Iterator[dict[str, Any]]:
    """Yields the settings that are particular to each of one model's studies."""
    is_gpt2_small = short_name(model) == "gpt2"
    levels = ("behavior", "geometry", "attention") if is_gpt2_small else ("behavior", "geometry")
    if wanted_levels := [analysis for analysis in analyses if analysis in levels]:
        yield {"analyses": wanted_levels}
    if is_gpt2_small and "patching" in analyses and 0.3 in rates:
        sweep = {"perturbations": ["token", "shuffle"], "rates": 0.3, "metrics": ["nll", "divergence"]}
        yield {"analyses": ["patching", "heads"], "patching": sweep}
    attack_rates = [rate for rate in ATTACK_RATES if rate in rates]
    if "hotflip" in analyses and attack_rates:
        yield {"analyses": "hotflip", "hotflip": {"rates": attack_rates}}
    if is_gpt2_small and "shortlist" in analyses and 0.3 in rates:
        yield {"analyses": "hotflip", "hotflip": {"rates": 0.3, "shortlists": list(shortlists)}}

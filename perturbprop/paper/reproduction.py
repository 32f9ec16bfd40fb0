"""The paper's study, as studies that share one folder."""

from collections.abc import Sequence
from typing import Any

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.files.texts import load_texts, select_as_paper
from perturbprop.paper.claims import ATTACK_RATES, RATES, SHORTLISTS, short_name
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
    """Behavior, geometry and HotFlip on every model; heads and the shortlist on GPT-2 small, as published.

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
    texts = load_texts(source) if source == "wikitext2" else select_as_paper(load_texts(source))
    if not texts:
        raise InputError(f"The paper uses passages of over 128 words, and {source} has none: give longer ones.")
    if n is not None:
        check_count("n", n)
        if n > len(texts):
            raise InputError(f"The paper's selection from {source} has {len(texts)} passages: lower n.")
    common = {"texts": texts, "passages": n, "protocol": "paper", "generate": 0, "rates": rates, **options}
    attack_rates = [rate for rate in ATTACK_RATES if rate in rates]
    studies = []
    for model in models:
        small, settings = short_name(model) == "gpt2", {**common, "models": model}
        cheap = [a for a in analyses if a in ("behavior", "geometry") or (small and a == "attention")]
        if cheap:
            studies.append(Study(**settings, analyses=cheap))
        if small and "patching" in analyses and 0.3 in rates:
            sweep = {"perturbations": ["token", "shuffle"], "rates": 0.3, "metrics": ["nll", "divergence"]}
            studies.append(Study(**settings, analyses=["patching", "heads"], patching=sweep))
        if "hotflip" in analyses and attack_rates:
            studies.append(Study(**settings, analyses="hotflip", hotflip={"rates": attack_rates}))
        if small and "shortlist" in analyses and 0.3 in rates:
            studies.append(
                Study(**settings, analyses="hotflip", hotflip={"rates": 0.3, "shortlists": list(shortlists)})
            )
    if not studies:
        raise InputError(
            "The paper does not run those analyses on these models and rates: attention needs --model gpt2, patching "
            "and shortlist also --rate 0.3, and hotflip --rate 0.05 or 0.3."
        )
    return studies

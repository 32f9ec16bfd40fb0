"""The paper's study, as studies that share one folder."""

from collections.abc import Sequence
from typing import Any

from perturbprop.errors import InputError, check_choice, check_count
from perturbprop.inputs.texts import load_texts, select_as_paper
from perturbprop.study.claims import ATTACK_RATES, RATES, SHORTLISTS, short_name
from perturbprop.study.settings import Study

ANALYSES = ("behavior", "geometry", "attention", "patching", "hotflip", "shortlist")


def paper_studies(
    models: Sequence[str],
    source: str,
    n: int | None = None,
    analyses: Sequence[str] = ANALYSES,
    shortlists: Sequence[int] = SHORTLISTS,
    **options: Any,
) -> list[Study]:
    """Behavior, geometry and HotFlip on every model; heads and the shortlist on GPT-2 small, as published.

    `n` takes the first of the paper's passages, so that a later run with more of them adds to the folder.
    """
    for analysis in analyses:
        check_choice("analysis", analysis, ANALYSES)
    texts = load_texts(source) if source == "wikitext2" else select_as_paper(load_texts(source))
    if not texts:
        raise InputError(f"The paper uses passages of over 128 words, and {source} has none: give longer ones.")
    if n is not None:
        check_count("n", n)
        if n > len(texts):
            raise InputError(f"The paper's selection from {source} has {len(texts)} passages: lower n.")
    common = {"texts": texts, "passages": n, "protocol": "paper", "generate": 0, "rates": RATES, **options}
    studies = []
    for model in models:
        small, settings = short_name(model) == "gpt2", {**common, "models": model}
        cheap = [a for a in analyses if a in ("behavior", "geometry") or (small and a == "attention")]
        if cheap:
            studies.append(Study(**settings, analyses=cheap))
        if small and "patching" in analyses:
            sweep = {"perturbations": ["token", "shuffle"], "rates": 0.3, "metrics": ["nll", "divergence"]}
            studies.append(Study(**settings, analyses=["patching", "heads"], patching=sweep))
        if "hotflip" in analyses:
            studies.append(Study(**settings, analyses="hotflip", hotflip={"rates": ATTACK_RATES}))
        if small and "shortlist" in analyses:
            studies.append(
                Study(**settings, analyses="hotflip", hotflip={"rates": 0.3, "shortlists": list(shortlists)})
            )
    if not studies:
        raise InputError("The paper runs those analyses on GPT-2 small only: add --model gpt2.")
    return studies

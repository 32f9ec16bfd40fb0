"""The ways to patch, and what each can score. Nothing heavy is imported, so that settings are checked at once."""

from collections.abc import Iterable

from perturbprop.errors import InputError, check_choice

METHODS = ("exact", "attribution", "screened")


def check_method(method: str, named_metrics: Iterable[str], direction: str) -> None:
    """Every method but `exact` needs each metric's gradient."""
    check_choice("method", method, METHODS)
    reasons = dict.fromkeys(("divergence", "generation_divergence"), "has no gradient")
    if direction == "perturbed_to_clean":
        reasons["kl"] = "is at its minimum on the clean run, so its gradient there is zero"
    for name in named_metrics:
        if method != "exact" and name in reasons:
            raise InputError(f"The metric {name!r} {reasons[name]}: use the method 'exact', or the metric 'clean_nll'.")

"""The range of each quantity in a result, within which its intervals stay."""

from perturbprop.maths.ranges import ANY, FRACTION, NEGATIVE, POSITIVE, SHARE, Range
from perturbprop.metrics.table import METRICS

_SIMILARITY = Range(-1, 1)
_ONE_LESS_SIMILARITY = Range(0, 2)
_RANGES = {name: metric.range for name, metric in METRICS.items()} | {
    "accuracy": SHARE,
    "accuracy_normalized": SHARE,
    "cut_off": SHARE,
    "logprob": NEGATIVE,
    "cka": _SIMILARITY,  # the debiased form can be negative
    "cka_drop": _ONE_LESS_SIMILARITY,
    "cosine": _SIMILARITY,
    "change": _ONE_LESS_SIMILARITY,
    "id": POSITIVE,
    "dimension_shift": POSITIVE,
    "entropy": FRACTION,
    "entropy_shift": FRACTION,
    "coverage": FRACTION,
    **dict.fromkeys(["achieved_rate", "compared", "generated", "points", "repeated"], POSITIVE),
}


def range_of(column: str) -> Range:
    """Of a column such as `kl`, `entropy_clean`, `cka_floor` or `entropy_delta`."""
    quantity, _, suffix = column.rpartition("_")
    if suffix == "delta":
        return range_of(quantity).of_differences
    return _RANGES.get(quantity if suffix in ("clean", "perturbed", "floor") else column, ANY)


def _is_distance(metric: str) -> bool:
    """Whether a metric measures from the clean run, so that it is 0 there and no run can score lower."""
    return metric in METRICS and METRICS[metric].behavior == "value"


def recovery_range(metric: str, direction: str) -> Range:
    """Of an exact patch. Most metrics let a patch overshoot either way."""
    if not _is_distance(metric):
        return ANY
    return Range(high=1) if direction == "clean_to_perturbed" else POSITIVE


def effect_range(metric: str, direction: str) -> Range:
    """Of an exact patch."""
    own = METRICS[metric].range if metric in METRICS else ANY
    return own if _is_distance(metric) and direction == "perturbed_to_clean" else own.of_differences

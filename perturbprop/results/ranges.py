"""The range of each quantity in a result, within which its intervals stay."""

from perturbprop.maths.ranges import ANY, FRACTION, NEGATIVE, POSITIVE, SHARE, Range
from perturbprop.metrics.table import METRICS

_SIMILARITY = Range(-1, 1)
_ONE_MINUS_SIMILARITY = Range(0, 2)
_RANGES = frozendict(
    {name: metric.range for name, metric in METRICS.items()},
    accuracy=SHARE,
    accuracy_normalized=SHARE,
    cut_off=SHARE,
    logprob=NEGATIVE,
    cka=_SIMILARITY,  # the debiased form can be negative
    cka_drop=_ONE_MINUS_SIMILARITY,
    cosine=_SIMILARITY,
    change=_ONE_MINUS_SIMILARITY,
    id=POSITIVE,
    dimension_shift=POSITIVE,
    entropy=FRACTION,
    entropy_shift=FRACTION,
    coverage=FRACTION,
    achieved_rate=POSITIVE,
    compared=POSITIVE,
    generated=POSITIVE,
    points=POSITIVE,
    repeated=POSITIVE,
)


def range_of(column: str) -> Range:
    """Returns the range of a column such as `kl`, `entropy_clean`, `cka_floor` or `entropy_delta`."""
    quantity, _, suffix = column.rpartition("_")
    if suffix == "delta":
        return range_of(quantity).of_differences
    if suffix in ("clean", "perturbed", "floor"):
        return _RANGES.get(quantity, ANY)
    return _RANGES.get(column, ANY)

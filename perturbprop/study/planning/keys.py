"""The cache keys of shards. A key changes whenever anything that a shard's numbers rest on does."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from perturbprop.framework.shards import Series, Shard
from perturbprop.study.planning.design import DEFAULTS
from perturbprop.study.provenance.digests import digest


def shard_key(series: Series, start: int, stop: int, shards_read: Sequence[Shard]) -> str:
    """Returns a hash of a shard's labels, its samples, its basis, and the keys of the shards that it reads.

    Args:
        series: The series that the shard belongs to.
        start: Its first sample.
        stop: The sample after its last.
        shards_read: All shards of the series that this one reads, in order.
    """
    first = bisect_right(shards_read, start, key=lambda shard: shard.stop)
    last = bisect_left(shards_read, stop, key=lambda shard: shard.start)
    keys_read = [shard.key for shard in shards_read[first:last]]
    return digest([*series.labels, start, stop, dict(series.basis), keys_read])


def setting_digest(key: str, value: object) -> str:
    """Returns the digest of a setting, or of a table of options.

    Options at their default are left out, so that a release with a new option keeps every shard's key.
    """
    if isinstance(value, dict):
        defaults = DEFAULTS.recorded_value(key)
        value = {name: option for name, option in value.items() if (name, option) not in defaults.items()}
    return digest(value)

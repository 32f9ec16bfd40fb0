"""Checks that a manifest still describes its shards.

A shard's key is a hash of its series' labels and basis, and the basis has a digest of each setting. So a manifest that
was damaged or edited contradicts itself, where it would otherwise put rows under a wrong label, or count them twice.
"""

from collections.abc import Iterator, Mapping, Sequence

from perturbprop.analyses.registry import ANALYSES
from perturbprop.framework.design import study_keys
from perturbprop.framework.shards import Series, Shard
from perturbprop.study.planning.keys import setting_digest, shard_key
from perturbprop.study.storage import migrations
from perturbprop.study.storage.manifest import Manifest


def contradictions(manifest: Manifest, shards: Mapping[Series, Sequence[Shard]]) -> Iterator[str]:
    """Yields in words each part of the manifest that is not as a run wrote it."""
    for series in shards:
        if migrations.checkable(dict(series.basis)) and not (series.sealed and _keys_fit(series, shards)):
            labels = " ".join(str(label) for label in series.labels if label is not None)
            yield f"the series {labels} does not fit its shards' keys"

    digests = migrations.checkable(manifest.basis)
    known_keys = study_keys(ANALYSES.values())
    for key, value in manifest.settings.items():
        recorded = digests.get(f"setting {key}")
        if recorded is not None and (key not in known_keys or recorded != setting_digest(key, value)):
            yield f"the setting {key} is not the one that its shards were computed with"

    for name in manifest.models.keys() - {series.model for series in shards}:
        yield f"the model {name} has no series"


def _keys_fit(series: Series, shards: Mapping[Series, Sequence[Shard]]) -> bool:
    def fit(shards_read: Sequence[Shard]) -> bool:
        return all(shard.key == shard_key(series, shard.start, shard.stop, shards_read) for shard in shards[series])

    if series.reads is None:
        return fit([])
    # A folder keeps outdated series too, so several may be the one that this series read.
    return any(fit(shards[other]) for other in shards if other.is_read_by(series))

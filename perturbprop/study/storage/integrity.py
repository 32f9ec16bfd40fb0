"""Whether a manifest still describes its units.

A unit's key is a hash of its series' labels and basis, and the basis has a digest of each setting. So a manifest that
was damaged or edited contradicts itself, where it would otherwise put rows under a wrong label, or count them twice.
"""

from collections.abc import Iterator, Mapping, Sequence

from perturbprop.study.plan import setting_digest
from perturbprop.study.settings import StudySettings
from perturbprop.study.storage.manifest import Manifest
from perturbprop.study.storage.migrations import format_1
from perturbprop.study.units import Series, Unit, unit_key


def contradictions(manifest: Manifest, units: Mapping[Series, Sequence[Unit]]) -> Iterator[str]:
    """In words, each part of the manifest that is not as a run wrote it."""
    for series in units:
        # Format 1 made its keys otherwise. There a changed label names files that do not exist, and shows as missing.
        from_format_1 = all(version == format_1.VERSION for _, version in series.basis)
        if not from_format_1 and not (series.sealed and _keys_fit(series, units)):
            labels = (series.kind, series.model, *series.condition, series.variant)
            yield f"the series {' '.join(str(one) for one in labels if one is not None)} does not fit its units' keys"
    for key, value in manifest.settings.items():
        recorded = manifest.basis.get(f"setting {key}", format_1.VERSION)
        if recorded != format_1.VERSION and (
            key not in StudySettings.model_fields or recorded != setting_digest(key, value)
        ):
            yield f"the setting {key} is not the one that its units were computed with"
    for name in manifest.models.keys() - {series.model for series in units}:
        if "format" not in manifest.models[name]:
            yield f"the model {name} has no series"


def _keys_fit(series: Series, units: Mapping[Series, Sequence[Unit]]) -> bool:
    # A folder keeps outdated series too, so several may be the one that this series read.
    candidates = [units[other] for other in units if other.is_read_by(series)] if series.reads else [[]]
    return any(
        all(unit.key == unit_key(series, unit.start, unit.stop, read) for unit in units[series]) for read in candidates
    )

"""`Writer`: changes a study's folder. It takes on new plans and models, unless they conflict with its results."""

import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from perturbprop.analyses.registry import ANALYSES
from perturbprop.errors import InputError
from perturbprop.framework.shards import Series, Shard
from perturbprop.results.files import atomic_write
from perturbprop.study.planning.design import DEFAULTS
from perturbprop.study.planning.plan import Plan
from perturbprop.study.provenance.model_identity import Identity, differences
from perturbprop.study.storage.exports import check_not_an_input
from perturbprop.study.storage.manifest import Manifest, SeriesRecord
from perturbprop.study.storage.store import MANIFEST, Store

REPORT = "report.html"
_LIBRARIES = ("perturbprop", "transformer-lens", "transformers", "tokenizers", "torch", "numpy", "scipy", "pandas")
_ANOTHER_FOLDER = "another folder (--out on the command line)"


class Conflict(InputError):
    """The folder holds results of other settings, or of another model under the same name."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other writers out of a folder. The lock ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing to {folder}: wait for it, or choose {_ANOTHER_FOLDER}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose {_ANOTHER_FOLDER}.") from error
    with lock:
        yield


class Writer(Store):
    """A folder with new plans added to it in memory. Nothing on disk changes until `save` is called."""

    def __init__(self, folder: Path, plans: Sequence[Plan]) -> None:
        path = folder / MANIFEST
        super().__init__(path, Manifest.read(path) if path.exists() else Manifest.empty())
        self.has_saved = False
        self._check_outputs(plans)

        keys_on_disk = self.files.keys()
        stored = {series for series, shards in self.shards.items() if any(s.key in keys_on_disk for s in shards)}
        counted_so_far = list(filter(self.is_current, stored))
        self._forget_what_was_never_computed(stored, plans)
        self._shards_before_plans = dict(self.shards)
        self._adopt_settings(stored, plans)
        for plan in plans:
            self._adopt_shards(plan)
        # The plans have given these parts of the basis a new version, which outdates stored results.
        self._changed_definitions = {
            name for series in counted_so_far for name, old in series.basis if self.manifest.basis[name] != old
        }

    @property
    def outputs(self) -> list[Path]:
        """The files that are built from the shards when a run ends."""
        return [self.folder / REPORT, *self._table_files(self.shards)]

    def _table_files(self, all_series: Iterable[Series]) -> list[Path]:
        tables = dict.fromkeys(table for series in all_series for table in series.tables)
        return [self.folder / f"{table}.parquet" for table in tables]

    def _check_outputs(self, plans: Sequence[Plan]) -> None:
        """A run replaces its outputs, so none of them may be its input, or a file that no earlier run wrote."""
        planned = set(self._table_files(series for plan in plans for series in plan.shards))
        check_not_an_input([*planned, *self.outputs, self.path], [path for plan in plans for path in plan.inputs])
        if self.path.exists():
            not_ours = planned - set(self.outputs)
            cause = "that the study did not write"
        else:
            not_ours = planned | {self.files.folder, self.folder / REPORT}
            cause = f"but no {MANIFEST}, so it is not a study"
        for path in sorted(not_ours):
            if path.exists():
                raise InputError(f"{self.folder} has {path.name} {cause}: move that away, or choose {_ANOTHER_FOLDER}.")

    def _forget_what_was_never_computed(self, stored: set[Series], plans: Sequence[Plan]) -> None:
        """Drops what earlier runs planned in vain, so that a rerun with a corrected name or option is not refused."""
        manifest = self.manifest
        asked_again = {name for plan in plans for name in plan.sources}
        with_results = {series.model for series in stored}
        forgotten = {name for name in manifest.failures if name in asked_again or name not in with_results}
        manifest.failures = {name: cause for name, cause in manifest.failures.items() if name not in forgotten}
        manifest.models = {name: model for name, model in manifest.models.items() if name in with_results}
        if stored:
            self.shards = {
                series: shards
                for series, shards in self.shards.items()
                if series in stored or series.model not in forgotten
            }
        else:
            self.shards = {}
            manifest.settings = {}
            manifest.basis = {}
            manifest.requests = []

    def _adopt_settings(self, stored: set[Series], plans: Sequence[Plan]) -> None:
        """A setting is fixed once a stored shard rests on it. One that the folder lacks was at its default."""
        fixed: set[str] = set()
        for series in stored:
            fixed |= series.settings
            if series.analysis in ANALYSES:  # the analysis may have gained a setting since the series was stored
                fixed.update(ANALYSES[series.analysis].rests_on)

        settings = self.manifest.settings
        for plan in plans:
            there = {key: settings.get(key, DEFAULTS.recorded_value(key)) for key in plan.settings}
            differing = {key for key, here in plan.settings.items() if here != there[key]}
            conflicts: list[str] = []
            for key in sorted(differing & fixed):
                conflicts += _describe_difference(key, there[key], plan.settings[key])
            if conflicts:
                raise Conflict(
                    f"{self.folder} holds a study with other settings ({'; '.join(conflicts)}): "
                    f"use those, or {_ANOTHER_FOLDER}."
                )
            # What was planned under the other values has no stored shard, and is dropped.
            self.shards = {series: shards for series, shards in self.shards.items() if not series.settings & differing}
            settings |= plan.settings
            fixed |= plan.settings.keys()

    def _adopt_shards(self, plan: Plan) -> None:
        manifest = self.manifest
        for series, shards in plan.shards.items():
            manifest.basis.update(series.basis)
            by_samples = {(shard.start, shard.stop): shard for shard in [*self.shards.get(series, ()), *shards]}
            self.shards[series] = list(by_samples.values())
        if plan.request not in manifest.requests:
            manifest.requests.append(plan.request)
        libraries = {name: version(name) for name in _LIBRARIES}
        if libraries not in manifest.versions:
            manifest.versions.append(libraries)

    def admit(self, name: str, identity: Identity) -> None:
        """Records which model a name stands for, and refuses any other."""
        known = self.manifest.models.get(name, {})
        for difference in differences(known, identity):
            raise Conflict(
                f"{name} is not the model of its results in {self.folder}, as it has {difference}: "
                f"use that one, or {_ANOTHER_FOLDER}."
            )
        record = identity | known
        record.pop("unrecorded", None)  # the identity has supplied those parts
        record["ran"] = list(dict.fromkeys([*record["ran"], *identity["ran"]]))
        if identity["commit"]:
            record["revision"] = identity["revision"]
            record["commit"] = identity["commit"]
            record["loaded_as"] = identity["loaded_as"]
        self.manifest.models[name] = record
        if record != known or not self.has_saved:
            self.save()

    def record_failure(self, name: str, error: Exception) -> None:
        """Notes why a model stopped. One that was refused takes its new shards with it, as they are not missing."""
        if isinstance(error, Conflict):
            for series in [series for series in self.shards if series.model == name]:
                if series in self._shards_before_plans:
                    self.shards[series] = self._shards_before_plans[series]
                else:
                    del self.shards[series]
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        self.manifest.failures[name] = " ".join(cause.split())

    def discard_readers_of(self, pending: Sequence[Shard]) -> bool:
        """Removes the shards that read any of the pending ones, and returns whether there were such.

        A shard that is computed again may come out otherwise, as on another device, so what read it must go too.
        """
        pending_by_series = defaultdict(list)
        for shard in pending:
            pending_by_series[shard.series].append(shard)
        stale = []
        for reader, shards in self.shards.items():
            if reader.reads and self.is_current(reader):
                read = [one for series, own in pending_by_series.items() if series.is_read_by(reader) for one in own]
                stale += [shard for shard in shards if any(map(shard.overlaps, read))]
        for shard in stale:
            self.files.remove(shard)
        return bool(stale)

    def save(self) -> None:
        """Writes the manifest. The first call also clears away what would be stale if the run were killed."""
        if not self.has_saved:
            if self._changed_definitions:
                self._keep_earlier_manifest()
            self._remove_outputs()
        records = [SeriesRecord.of(series, shards) for series, shards in self.shards.items()]
        self.manifest.model_copy(update={"series": records}).write(self.path)
        self.has_saved = True

    def _remove_outputs(self) -> None:
        """Removes the whole tables and the report, and any temporary file that a killed run left."""
        paths = [*self.outputs, *self.files.folder.glob("*/.*.tmp")]
        for output in (*self.outputs, self.path):
            paths += self.folder.glob(f".{output.name}.*.tmp")
        for path in paths:
            path.unlink(missing_ok=True)

    def _keep_earlier_manifest(self) -> None:
        """Outdated shards stay on disk, and open through a copy of the manifest that they counted under."""
        numbered = (self.path.with_suffix(f".{number}.json") for number in count(1))
        copy = next(path for path in numbered if not path.exists())
        with atomic_write(copy) as temporary:
            shutil.copyfile(self.path, temporary)
        definitions = [name for name in self._changed_definitions if not name.startswith("setting ")]
        changed = ", ".join(sorted(definitions or self._changed_definitions))
        warnings.warn(
            f"Definitions have changed since {self.folder} was last run ({changed}), so what rests on them is computed "
            f"again. load_study({str(copy)!r}) opens the earlier results.",
            stacklevel=2,
        )


def _describe_difference(key: str, there: object, here: object) -> Iterator[str]:
    """Yields in words how a setting, or each option in a table, differs between the folder and the plan."""
    if isinstance(there, dict) and isinstance(here, dict):
        for option in sorted({*there, *here}):
            yield from _describe_difference(f"{key}.{option}", there.get(option), here.get(option))
    elif key == "texts":  # only their digests are known
        yield "the texts differ, or their prompts, marks or only"
    elif there != here:
        yield f"{key} is {there!r} there and {here!r} here"

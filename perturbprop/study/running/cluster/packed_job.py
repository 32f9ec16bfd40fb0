"""Packs a job for a worker, with the user's functions whole.

Pickle sends an importable function by name. It would then run as the worker has it: missing, or in an older form.
"""

import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import LazyImportType, ModuleType
from typing import Any, TypeAliasType

import cloudpickle

from perturbprop.errors import InputError
from perturbprop.study.provenance.digests import file_digest
from perturbprop.study.provenance.fingerprint import Fingerprint
from perturbprop.study.provenance.user_code import SCRIPT_MODULES
from perturbprop.study.running.worker import Job


@dataclass(frozen=True)
class PackedJob:
    """A job as bytes, with the digest of each file that its functions name."""

    pickled: bytes
    files: Mapping[str, str]

    @classmethod
    def of(cls, job: Job) -> PackedJob:
        users_modules: set[ModuleType] = set()
        files: dict[str, str] = {}
        # A module that a function imports only when it runs is not in its pickle, and so is sent beside it.
        imported_late: dict[str, ModuleType] = {}
        for label, function in job.study.functions.items():
            fingerprint = Fingerprint(function, label)
            users_modules |= fingerprint.modules
            files |= fingerprint.files
            for module in fingerprint.modules:
                if fingerprint.imports_late and module.__name__ not in SCRIPT_MODULES:
                    imported_late[module.__name__] = module

        buffer = io.BytesIO()
        with _pickled_by_value(users_modules):
            try:
                _Pickler(buffer).dump((job, imported_late))
            except (TypeError, ImportError, pickle.PicklingError) as error:
                raise InputError(f"Your functions cannot be sent to workers ({error}): run in one process.") from None
        return cls(buffer.getvalue(), files)

    def unpack(self) -> Job:
        """Returns the job on a worker, once the files that it names are known to be the same there."""
        for path, digest in self.files.items():
            if file_digest(path) != digest:
                raise InputError(f"Your function names the file {path}, which a worker lacks or has in another form.")
        job, imported_late = cloudpickle.loads(self.pickled)
        sys.modules.update(imported_late)
        return job


@contextmanager
def _pickled_by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    """Makes cloudpickle send these modules' code, and not their names, for the time being."""
    with ExitStack() as stack:
        for module in modules:
            if module.__name__ in sys.modules and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _Pickler(cloudpickle.Pickler):
    """Also sends by value what cloudpickle cannot send, or always sends by name."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "cache_info"):  # a function under `functools.cache`
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, LazyImportType):  # this recipe just gives back the imported object
            return operator.getitem, ([value.resolve()], 0)
        if isinstance(value, TypeAliasType) and value.__module__ in cloudpickle.list_registry_pickle_by_value():
            return TypeAliasType, (value.__name__, value.__value__)
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)

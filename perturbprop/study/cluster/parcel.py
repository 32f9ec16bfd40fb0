"""Sending a job to a worker with the user's functions packed whole.

Pickle sends an importable function by name. It would then run as the worker has it: missing, or in an older form.
"""

import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import LazyImportType
from typing import Any, TypeAliasType

import cloudpickle

from perturbprop.errors import InputError
from perturbprop.study.fingerprint import Fingerprint, file_digest
from perturbprop.study.worker import Job


@dataclass(frozen=True)
class Parcel:
    pickled: bytes
    files: Mapping[str, str]  # the digest of each file that the functions name

    @classmethod
    def of(cls, job: Job) -> Parcel:
        prints = [Fingerprint(function, label) for label, function in job.study.functions.items()]
        modules = {module.__name__: module for one in prints for module in one.modules}
        scripts = ("__main__", "__mp_main__")
        late = {m.__name__: m for one in prints if one.imports_late for m in one.modules if m.__name__ not in scripts}
        with ExitStack() as stack:
            for name in (modules.keys() & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
            try:
                _Pickler(buffer := io.BytesIO()).dump((job, late))
            except (TypeError, ImportError, pickle.PicklingError) as error:
                raise InputError(f"Your functions cannot be sent to workers ({error}): run in one process.") from None
        return cls(buffer.getvalue(), {path: digest for one in prints for path, digest in one.files.items()})

    def open(self) -> Job:
        for path, digest in self.files.items():
            if file_digest(path) != digest:
                raise InputError(f"Your function names the file {path}, which a worker lacks or has in another form.")
        job, late = cloudpickle.loads(self.pickled)
        sys.modules.update(late)
        return job


class _Pickler(cloudpickle.Pickler):
    """Sends what cloudpickle cannot send, or sends by name whatever it is told about the module."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "cache_info"):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, LazyImportType):
            return operator.getitem, ([value.resolve()], 0)
        if isinstance(value, TypeAliasType) and value.__module__ in cloudpickle.list_registry_pickle_by_value():
            return TypeAliasType, (value.__name__, value.__value__)
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)

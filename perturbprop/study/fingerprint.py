"""Digests of plain values, and of users' functions together with all that they refer to.

A pickle would not do. It names an importable function without its code, and its bytes change with line numbers,
file names and the order of sets, so that an unchanged function would be computed again in every process.
"""

import copyreg
import dis
import hashlib
import json
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from types import CodeType, FunctionType, LazyImportType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch

from perturbprop.errors import InputError

_OWN_FOLDERS = sysconfig.get_path("stdlib"), Path(__file__).parents[1]


def digest(value: Any) -> str:
    """Twenty hex digits that stand for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class Fingerprint:
    """A digest of what a function computes: its code, defaults and closure, and the globals and files that it names.

    The user's own functions, classes and modules are followed to any depth. An installed library counts by its
    version. For a worker's sake, `modules` and `files` list the user's modules and files that were met, and
    `imports_late` says whether any of those modules is imported only when the function runs.
    """

    def __init__(self, function: Any, label: str) -> None:
        self.modules: set[ModuleType] = set()
        self.files: dict[str, str] = {}
        self.imports_late = False
        self._seen: dict[int, tuple[int, Any]] = {}  # holding each object keeps its id from being used again
        try:
            self.digest = self._of(function)[:20]
        except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise InputError(
                f"Cannot tell whether the {label} has changed between runs, as it refers to something that cannot "
                f"be read ({error}): make that object inside the function."
            ) from None

    def _of(self, value: Any) -> str:
        total = hashlib.sha256(type(value).__qualname__.encode())
        if value is None or value is ... or type(value) in (bool, int, float, complex, bytes):
            total.update(value if isinstance(value, bytes) else repr(value).encode())
        elif type(value) is str or isinstance(value, PurePath):
            # A string that names a file stands for its content too, as a list of misspellings may be read from it.
            if content := file_digest(str(value)):
                self.files[str(value)] = content
            total.update(ascii((str(value), content)).encode())
        elif id(value) in self._seen:  # a function that calls itself, or anything else that is reached twice
            return f"seen {self._seen[id(value)][0]}"
        else:
            # Whether two equal constants are one object is the compiler's choice, so those are read each time.
            if type(value) not in (tuple, frozenset, CodeType):
                self._seen[id(value)] = len(self._seen), value
            for part in self._parts(value):
                total.update(self._of(part).encode())
        return total.hexdigest()

    def _of_member(self, member: Any) -> str:
        """A set's order changes from process to process, so no member may depend on which were read before it."""
        before = len(self._seen)
        found = self._of(member)
        while len(self._seen) > before:
            self._seen.popitem()
        return found

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self._of_member, value))
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), hashlib.sha256(data.data).digest()
        if isinstance(value, np.ndarray):
            return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
        if isinstance(value, torch.nn.Module) and not _is_users(sys.modules.get(type(value).__module__)):
            return _network_parts(value)
        if isinstance(value, CodeType):
            signature = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, *signature
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType):
            return [value.__name__ if _is_users(value) else _release(value.__name__)]
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return [value.func]
        if hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        # Any other object is what pickle would rebuild it from: a class or function, arguments, state and items.
        reduce = copyreg.dispatch_table.get(type(value))
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return recipe, _release(getattr(value, "__module__", None) or "")
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        code, cells = function.__code__, []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that is not assigned yet
                cells.append(cell.cell_contents)
        parts = [code, function.__defaults__, function.__kwdefaults__, cells]
        self._note_module(function.__module__)
        if _is_library_file(code.co_filename):
            return [*parts, _release(function.__module__ or "")]
        steps = list(_instructions(code))
        read = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        used = {name: _global(function.__globals__, name) for name in read if name in function.__globals__}
        # `helpers.swap(text)` reads an attribute of a module. Each name in the code might be such an attribute.
        names = sorted({step.argval for step in steps if step.opcode in dis.hasname})
        imported = list(_imported(steps, function.__globals__))
        self.imports_late |= any(map(_is_users, imported))
        modules = [*cells, *used.values(), *imported]
        for module in modules:
            if _is_users(module):
                self.modules.add(module)
                found = {name: _global(vars(module), name) for name in names if name in vars(module)}
                parts.append(found)
                modules += [one for one in found.values() if _is_users(one) and not any(one is m for m in modules)]
        return [*parts, used, vars(function)]

    def _class_parts(self, kind: type) -> list[Any]:
        if not self._note_module(kind.__module__):
            return [kind.__qualname__, _release(kind.__module__)]
        members = [(name, member) for name, member in sorted(vars(kind).items()) if _shapes_behavior(name, member)]
        return [kind.__name__, kind.__bases__, members]

    def _note_module(self, name: str | None) -> bool:
        """Whether the named module is the user's own, as one that was never imported must be."""
        module = sys.modules.get(name or "")
        if module is not None and _is_users(module):
            self.modules.add(module)
        return module is None or _is_users(module)


def _global(namespace: dict[str, Any], name: str) -> Any:
    """A module's variable. A `lazy import` is carried out first, just as running the function would do."""
    if isinstance(namespace[name], LazyImportType):
        try:
            namespace[name] = namespace[name].resolve()
        except ImportError:
            return f"{name} is not installed"
    return namespace[name]


def _shapes_behavior(name: str, member: Any) -> bool:
    """Whether a member of a class is the user's code or data, and not Python's bookkeeping."""
    if name in ("__annotate__", "__annotate_func__"):
        return False  # Python writes this function to evaluate annotations, and it holds the class's whole namespace
    if name == "__pydantic_fields__":
        return True  # pydantic moves the fields' defaults there
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _network_parts(network: torch.nn.Module) -> list[Any]:
    """A library's network by its layers, weights and plain options. Its caches and locks do not count."""

    def options(owner: Any) -> dict[str, Any]:
        own = getattr(owner, "__dict__", {}).items()
        return {name: one for name, one in own if isinstance(one, int | float | str) and not name.startswith("_")}

    layers = [(type(layer), options(layer)) for layer in network.modules()]
    configs = [options(getattr(network, name, None)) for name in ("cfg", "config")]
    return [layers, configs, list(network.parameters()), list(network.buffers())]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Of the function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imported(steps: list[dis.Instruction], scope: dict[str, Any]) -> Iterator[ModuleType]:
    """The modules that a function imports when it runs. The two steps before an import load its dots and names."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for dots, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield __import__(step.argval, scope, None, names.argval, dots.argval)


def _is_library_file(path: str) -> bool:
    installed = bool({"site-packages", "dist-packages"} & set(Path(path).parts))
    return installed or path.startswith("<frozen") or any(Path(path).is_relative_to(own) for own in _OWN_FOLDERS)


def _is_users(module: Any) -> bool:
    """Whether this is a module that the user edits: a script, a notebook, or a file outside the installed packages."""
    if not isinstance(module, ModuleType):
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return module.__name__ in ("__main__", "__mp_main__") or (file is not None and not _is_library_file(file))


def _release(module: str) -> str:
    """A library's name and version. The standard library's version is Python's own, which the bytecode shows."""
    package = module.split(".")[0]
    version = "" if package in sys.stdlib_module_names else getattr(sys.modules.get(package), "__version__", "")
    return f"{module} {version}"


def file_digest(path: str | Path) -> str | None:
    """The digest of a file's content, or None if this is not a readable file with a suffix."""
    if os.path.splitext(path)[1] and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None

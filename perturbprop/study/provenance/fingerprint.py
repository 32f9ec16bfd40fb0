"""`Fingerprint`: a digest of a user's function, together with all that it refers to.

Nothing simpler is safe. The function's source text leaves out its closure, its globals and its helpers, and a notebook
may not have it at all. A pickle names an importable function without its code, so that an edit would go unseen. Its
bytes also change with line numbers, file names and the order of sets, so that an unchanged function would be computed
again in every process.

So the function is taken apart: each value is broken into parts, and its digest is that of its type and of its parts'.
"""

import copyreg
import hashlib
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch

from perturbprop.errors import InputError
from perturbprop.study.provenance import user_code
from perturbprop.study.provenance.digests import file_digest
from perturbprop.study.provenance.user_code import is_users_module, library_release


class Fingerprint:
    """A digest of what a function computes: its code, defaults and closure, and the globals and files that it names.

    The user's own functions, classes and modules are followed to any depth. An installed library counts by its version.

    Args:
        function: The function, or anything that holds some.
        label: What an error calls it, such as `metric my_loss`.

    Attributes:
        digest: Twenty hex digits.
        modules: The user's modules that were met, which a worker must be sent.
        files: The digest of each file that was named, which a worker must have too.
        imports_late: Whether any of the user's modules is imported only when the function runs.
    """

    def __init__(self, function: object, label: str) -> None:
        self.modules: set[ModuleType] = set()
        self.files: dict[str, str] = {}
        self.imports_late = False
        # By each object's id, this holds the order in which it was met, and the object, so that the id stays its own.
        self._seen: dict[int, tuple[int, object]] = {}
        try:
            self.digest = self._digest_of(function)[:20]
        except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise InputError(
                f"Cannot tell whether the {label} has changed between runs, as it refers to something that cannot "
                f"be read ({error}): make that object inside the function."
            ) from None

    def _digest_of(self, value: object) -> str:
        total = hashlib.sha256(type(value).__qualname__.encode())
        if value is None or value is ... or type(value) in (bool, int, float, complex, bytes):
            total.update(value if isinstance(value, bytes) else repr(value).encode())
        elif type(value) is str or isinstance(value, PurePath):
            # A string that names a file stands for its content too, as a list of misspellings may be read from it.
            if content := file_digest(str(value)):
                self.files[str(value)] = content
            total.update(ascii((str(value), content)).encode())
        elif id(value) in self._seen:  # a function that calls itself, or anything else that is reached twice
            order, _ = self._seen[id(value)]
            return f"seen {order}"
        else:
            # Whether two equal constants are one object is the compiler's choice, so those are read each time.
            if type(value) not in (tuple, frozenset, CodeType):
                self._seen[id(value)] = len(self._seen), value
            for part in self._parts(value):
                total.update(self._digest_of(part).encode())
        return total.hexdigest()

    def _digest_of_set_member(self, member: object) -> str:
        """A set's order changes from process to process, so no member may depend on which were read before it."""
        seen_before = len(self._seen)
        member_digest = self._digest_of(member)
        while len(self._seen) > seen_before:
            self._seen.popitem()
        return member_digest

    def _parts(self, value: Any) -> Sequence[object]:
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self._digest_of_set_member, value))
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), hashlib.sha256(data.data).digest()
        if isinstance(value, np.ndarray):
            return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
        if isinstance(value, torch.nn.Module) and not is_users_module(sys.modules.get(type(value).__module__)):
            return _library_network_parts(value)
        if isinstance(value, CodeType):
            signature = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, *signature
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType):
            return [value.__name__ if is_users_module(value) else library_release(value.__name__)]
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return [value.func]
        if hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        return _pickle_parts(value)

    def _function_parts(self, function: FunctionType) -> list[object]:
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that is not assigned yet
                closure.append(cell.cell_contents)
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, closure]
        self._note_if_users(function.__module__)
        if user_code.is_library_file(function.__code__.co_filename):
            return [*parts, library_release(function.__module__ or "")]

        instructions = list(user_code.instructions_of(function.__code__))
        used_globals = _variables(function.__globals__, user_code.globals_read(instructions))
        imported = list(user_code.modules_imported(instructions, function.__globals__))
        self.imports_late |= any(map(is_users_module, imported))
        reachable = [*closure, *used_globals.values(), *imported]
        attributes = self._module_attributes(reachable, user_code.names_mentioned(instructions))
        return [*parts, *attributes, used_globals, vars(function)]

    def _module_attributes(self, reachable: Sequence[object], names: Sequence[str]) -> list[dict[str, object]]:
        """Returns what a function may read from the user's modules, as `helpers.swap(text)` reads `swap`.

        The bytecode does not say which object an attribute is read from, so every name in the function counts for every
        module that it can reach. A module that is found in this way is searched in its turn.
        """
        modules = list(filter(is_users_module, reachable))
        attributes = []
        for module in modules:
            self.modules.add(module)
            variables = _variables(vars(module), names)
            attributes.append(variables)
            modules += [value for value in variables.values() if is_users_module(value) and value not in modules]
        return attributes

    def _class_parts(self, cls: type) -> list[object]:
        if not self._note_if_users(cls.__module__):
            return [cls.__qualname__, library_release(cls.__module__)]
        members = [(name, member) for name, member in sorted(vars(cls).items()) if _shapes_behavior(name, member)]
        return [cls.__name__, cls.__bases__, members]

    def _note_if_users(self, module_name: str | None) -> bool:
        """Returns whether the named module is the user's own, as one that was never imported must be."""
        module = sys.modules.get(module_name or "")
        if is_users_module(module):
            self.modules.add(module)
            return True
        return module is None


def _variables(namespace: dict[str, Any], names: Sequence[str]) -> dict[str, object]:
    return {name: user_code.global_value(namespace, name) for name in names if name in namespace}


def _shapes_behavior(name: str, member: object) -> bool:
    """Returns whether a member of a class is the user's code or data, and not Python's bookkeeping."""
    if name in ("__annotate__", "__annotate_func__"):
        return False  # Python writes this function to evaluate annotations, and it holds the class's whole namespace
    if name == "__pydantic_fields__":
        return True  # pydantic moves the fields' defaults there
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _library_network_parts(network: torch.nn.Module) -> list[object]:
    """A library's network counts by its layers, weights and plain options, and not by its caches and locks."""

    def plain_options(owner: object) -> dict[str, object]:
        attributes = getattr(owner, "__dict__", {}).items()
        return {
            name: value
            for name, value in attributes
            if isinstance(value, int | float | str) and not name.startswith("_")
        }

    layers = [(type(layer), plain_options(layer)) for layer in network.modules()]
    configs = [plain_options(getattr(network, name, None)) for name in ("cfg", "config")]
    return [layers, configs, list(network.parameters()), list(network.buffers())]


def _pickle_parts(value: object) -> Sequence[object]:
    """Returns what pickle would rebuild an object from: a class or function, its arguments, its state and its items."""
    reduce = copyreg.dispatch_table.get(type(value))
    recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(recipe, str):  # the object is a global of its module
        return recipe, library_release(getattr(value, "__module__", None) or "")
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]

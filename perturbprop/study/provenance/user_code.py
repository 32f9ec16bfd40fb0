"""Tells a user's code from an installed library's, and reads what a function's bytecode refers to."""

import dis
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, LazyImportType, ModuleType
from typing import Any, TypeGuard

SCRIPT_MODULES = ("__main__", "__mp_main__")
_PACKAGE_FOLDER = Path(__file__).parents[2]
_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), _PACKAGE_FOLDER)


def is_library_file(path: str) -> bool:
    """Returns whether a source file belongs to Python, to an installed package, or to this one."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return is_installed or path.startswith("<frozen") or any(map(Path(path).is_relative_to, _LIBRARY_FOLDERS))


def is_users_module(value: object) -> TypeGuard[ModuleType]:
    """Returns whether this is a module that the user edits: a script, a notebook, or a file that is not installed."""
    if not isinstance(value, ModuleType):
        return False
    if value.__name__ in SCRIPT_MODULES:
        return True
    # A namespace package has no file, only folders.
    location = vars(value).get("__file__") or next(iter(vars(value).get("__path__", ())), None)
    return location is not None and not is_library_file(location)


def library_release(module: str) -> str:
    """Returns a library module's name and version. That of the standard library shows in the bytecode instead."""
    package, _, _ = module.partition(".")
    version = "" if package in sys.stdlib_module_names else getattr(sys.modules.get(package), "__version__", "")
    return f"{module} {version}"


def global_value(namespace: dict[str, Any], name: str) -> object:
    """Returns a module's variable. A `lazy import` is carried out first, just as running the function would do."""
    if isinstance(namespace[name], LazyImportType):
        try:
            namespace[name] = namespace[name].resolve()
        except ImportError:
            return f"{name} is not installed"
    return namespace[name]


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of a function, and of the functions and classes that are defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_of(constant)


def globals_read(instructions: Sequence[dis.Instruction]) -> list[str]:
    """Returns the names of the global variables that the instructions read, sorted."""
    return sorted({step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def names_mentioned(instructions: Sequence[dis.Instruction]) -> list[str]:
    """Returns every name of a global or an attribute in the instructions, sorted."""
    return sorted({step.argval for step in instructions if step.opcode in dis.hasname})


def modules_imported(instructions: Sequence[dis.Instruction], scope: dict[str, Any]) -> Iterator[ModuleType]:
    """Yields the modules that a function imports when it runs, given its instructions and its globals."""
    steps = [step for step in instructions if step.opname != "EXTENDED_ARG"]
    # The two instructions before an import load its number of leading dots, and the names that it takes.
    for dots, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                yield __import__(step.argval, scope, None, names.argval, dots.argval)

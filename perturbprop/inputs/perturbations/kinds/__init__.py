"""The table of perturbations: whatever each module of this package lists as `KINDS`.

To add a kind, write its function and its record in one of them, or in a new one. They are read even for
`perturbprop --help`, so NumPy and the tokenizer are a `lazy import` there.
"""

from importlib import import_module
from pkgutil import iter_modules

from perturbprop.inputs.perturbations.record import Perturbation

# These are the six of Chan et al. (2026), in their order. A study runs them unless it is given others.
PAPER_PERTURBATIONS = ("char", "typo", "token", "shuffle", "word", "synonym")


def _discover() -> dict[str, Perturbation]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    found = {kind.name: kind for module in modules for kind in module.KINDS}
    return {name: found[name] for name in (*PAPER_PERTURBATIONS, *found)}


# The paper's come first.
PERTURBATIONS = frozendict(_discover())

"""How input perturbations propagate through a language model: behavior, geometry and attention heads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perturbprop.analyses.attacks.attack import hotflip
    from perturbprop.analyses.attacks.evaluation import compare_attack, shortlist_ablation
    from perturbprop.analyses.caching import cache
    from perturbprop.analyses.comparison import compare
    from perturbprop.analyses.geometry import propagation
    from perturbprop.analyses.heads import head_scores
    from perturbprop.analyses.patching.causal import causal_test
    from perturbprop.analyses.patching.faithfulness import faithfulness
    from perturbprop.analyses.patching.find_circuit import find_circuit
    from perturbprop.analyses.patching.patch import patch
    from perturbprop.analyses.tasks.evaluation import evaluate
    from perturbprop.analyses.tasks.word_recovery import word_recovery
    from perturbprop.engine.loading import load_model
    from perturbprop.engine.model import Model
    from perturbprop.errors import InputError
    from perturbprop.inputs.files.texts import load_pairs, load_texts
    from perturbprop.inputs.pairs.pair import Pair
    from perturbprop.inputs.pairs.pairs import Pairs
    from perturbprop.inputs.perturbations.perturb import perturb
    from perturbprop.inputs.tasks.task import Task, load_task
    from perturbprop.metrics.answers import LogitDiff
    from perturbprop.notebook.explorer import explore
    from perturbprop.notebook.inspector import inspect_head
    from perturbprop.results.figures.heatmaps import plot_heads
    from perturbprop.results.files import save_figure
    from perturbprop.results.heads import relate_heads
    from perturbprop.study.api import Study
    from perturbprop.study.folder import load_study

__version__ = "0.1.0"

# Each name is imported on first use: PyTorch takes seconds to import, and `perturbprop --help` needs none of it.
_HOMES = {
    "InputError": "errors",
    "LogitDiff": "metrics.answers",
    "Model": "engine.model",
    "Pair": "inputs.pair",
    "Pairs": "inputs.pairs",
    "Study": "study.api",
    "Task": "inputs.tasks",
    "cache": "analyses.caching",
    "causal_test": "analyses.patching.causal",
    "compare": "analyses.comparison",
    "compare_attack": "analyses.attacks.evaluation",
    "evaluate": "analyses.tasks.evaluation",
    "explore": "notebook.explorer",
    "faithfulness": "analyses.circuits.faithfulness",
    "find_circuit": "analyses.circuits.search",
    "head_scores": "analyses.heads",
    "hotflip": "analyses.attacks.attack",
    "inspect_head": "notebook.inspector",
    "load_model": "engine.loading",
    "load_pairs": "inputs.texts",
    "load_study": "study.folder",
    "load_task": "inputs.tasks",
    "load_texts": "inputs.texts",
    "patch": "analyses.patching.patch",
    "perturb": "inputs.perturbations",
    "plot_heads": "results.figures.heatmaps",
    "propagation": "analyses.geometry",
    "relate_heads": "results.heads",
    "save_figure": "results.files",
    "shortlist_ablation": "analyses.attacks.evaluation",
    "word_recovery": "analyses.tasks.word_recovery",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'perturbprop' has no attribute {name!r}")
    return getattr(import_module(f"perturbprop.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""How input perturbations propagate through a language model: behavior, geometry and attention heads."""

# Each name is imported on first use: PyTorch takes seconds to import, and `perturbprop --help` needs none of it.
# `name as name` tells type checkers that the name is exported.
lazy from perturbprop.analyses.answers.evaluate import evaluate as evaluate
lazy from perturbprop.analyses.caching import cache as cache
lazy from perturbprop.analyses.causal_test.compute import causal_test as causal_test
lazy from perturbprop.analyses.circuits.faithfulness import faithfulness as faithfulness
lazy from perturbprop.analyses.circuits.find_circuit import find_circuit as find_circuit
lazy from perturbprop.analyses.head_relation.relate import relate_heads as relate_heads
lazy from perturbprop.analyses.heads.scores import head_scores as head_scores
lazy from perturbprop.analyses.hotflip.attack import hotflip as hotflip
lazy from perturbprop.analyses.hotflip.evaluation import compare_attack as compare_attack
lazy from perturbprop.analyses.hotflip.evaluation import shortlist_ablation as shortlist_ablation
lazy from perturbprop.analyses.levels.compare import compare as compare
lazy from perturbprop.analyses.levels.propagation import propagation as propagation
lazy from perturbprop.analyses.own.declaration import analysis as analysis
lazy from perturbprop.analyses.patching.patch import patch as patch
lazy from perturbprop.analyses.word_recovery.compute import word_recovery as word_recovery
lazy from perturbprop.engine.loading import load_model as load_model
lazy from perturbprop.engine.model import Model as Model
lazy from perturbprop.errors import InputError as InputError
lazy from perturbprop.inputs.files.texts import load_pairs as load_pairs
lazy from perturbprop.inputs.files.texts import load_texts as load_texts
lazy from perturbprop.inputs.pairs.pair import Pair as Pair
lazy from perturbprop.inputs.pairs.pairs import Pairs as Pairs
lazy from perturbprop.inputs.perturbations.perturb import perturb as perturb
lazy from perturbprop.inputs.tasks.loading import load_task as load_task
lazy from perturbprop.inputs.tasks.task import Task as Task
lazy from perturbprop.metrics.answers import LogitDiff as LogitDiff
lazy from perturbprop.notebook.explorer import explore as explore
lazy from perturbprop.notebook.inspector import inspect_head as inspect_head
lazy from perturbprop.results.figures.heatmaps import plot_heads as plot_heads
lazy from perturbprop.results.files import save_figure as save_figure
lazy from perturbprop.study.api import Study as Study
lazy from perturbprop.study.results import load_study as load_study

__version__ = "0.1.0"
__all__ = [name for name in globals() if not name.startswith("_")]


def __dir__() -> list[str]:
    return __all__

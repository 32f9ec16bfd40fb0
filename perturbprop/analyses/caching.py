"""`cache`: a pair's activations, as TransformerLens caches."""

from collections.abc import Sequence
from functools import partial

lazy from transformer_lens import ActivationCache
lazy from transformer_lens.utilities import get_act_name

from perturbprop.engine.architecture import hf_config
from perturbprop.engine.borrowing import AttachedHooks, then_undo
from perturbprop.engine.model import Model, ModelLike, as_model
from perturbprop.engine.transfers import upload
from perturbprop.errors import InputError, as_list
from perturbprop.graph.sites import hook_name
from perturbprop.inputs.pairs.pair import Pair


def cache(
    model: ModelLike, pair: Pair, names: str | Sequence[str] | None = None
) -> tuple[ActivationCache, ActivationCache]:
    """Runs both sides of a pair with `run_with_cache`, each as a batch of one.

    Args:
        model: A `Model` or a `TransformerBridge`.
        pair: One pair, such as `pairs[0]`.
        names: What to keep, by default everything. A name is a site, such as `pattern`, `z` or `resid_post`,
            meaning that site in every block, or a whole hook name.

    Returns:
        The clean run's cache and the perturbed run's. `pair.alignment` says which of their positions correspond.

    Example:
        >>> clean, perturbed = pp.cache(model, pairs[0], names=["pattern"])
        >>> clean["pattern", 0]
    """
    model = as_model(model)
    model.check(pair, single=True)
    wanted = [hook for name in as_list(names or []) for hook in _hooks_called(name, model)]
    if not wanted and not getattr(hf_config(model.bridge), "do_layer_norm_before", True):
        raise InputError(
            f"TransformerLens cannot cache all of {model.name}, whose norms follow its residual additions: "
            "choose activations, as in names=['pattern', 'z', 'resid_post']."
        )
    caches = []
    with model.session() as engine:
        earlier_hooks = AttachedHooks(model.bridge.hook_dict.values())
        for tokens in pair.tokens:
            batch = upload(tokens[None], engine.device)
            run = partial(engine.call, model.bridge.run_with_cache, batch, names_filter=wanted or None)
            logits, activations = then_undo(run, earlier_hooks.remove_newer)
            engine.finite(logits)
            caches.append(activations)
    clean, perturbed = caches
    return clean, perturbed


def _hooks_called(name: str, model: Model) -> list[str]:
    """Returns the model's hooks that a name stands for."""
    spellings = [name, f"hook_{name}", *(get_act_name(name, layer) for layer in range(model.n_layers))]
    known = model.bridge.hook_dict
    matches = [spelling for spelling in dict.fromkeys(spellings) if spelling in known]
    if not matches:
        raise InputError(
            f"{model.name} has no activation {name!r}: give a site such as 'pattern', 'z' or 'resid_post', "
            f"or a hook name such as {hook_name('z', 0)!r}."
        )
    return matches

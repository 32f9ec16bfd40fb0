"""`cache`: a pair's activations, as TransformerLens caches."""

from collections.abc import Sequence
from typing import Any

from perturbprop.engine.activations import EMBEDDING, hook_name, hook_names
from perturbprop.engine.fused import SITES
from perturbprop.engine.model import as_model
from perturbprop.errors import InputError
from perturbprop.inputs.pair import Pair


def cache(model: Any, pair: Pair, names: str | Sequence[str] | None = None) -> tuple[Any, Any]:
    """The clean and the perturbed `ActivationCache`, each with a batch axis of one.

    A name is a site, such as `pattern`, `z` or `resid_post`, meaning that site in every block, or a whole
    hook name. By default: the embedding, the residual stream, and each block's attention and MLP activations.
    """
    from transformer_lens import ActivationCache
    from transformer_lens.utilities import get_act_name

    model = as_model(model)
    model.check(pair, single=True)
    known, layers = model.bridge.hook_dict, range(model.n_layers)
    common = [name for name in (EMBEDDING, *hook_names(SITES, layers)) if name in known]
    wanted = [] if names is not None else common
    for name in [names] if isinstance(names, str) else names or ():
        spellings = [name, f"hook_{name}", *(get_act_name(name, layer) for layer in layers)]
        matches = [spelling for spelling in dict.fromkeys(spellings) if spelling in known]
        if not matches:
            raise InputError(
                f"{model.name} has no activation {name!r}: give a site such as 'pattern', 'z' or 'resid_post', "
                f"or a hook name such as {hook_name('z', 0)!r}."
            )
        wanted += matches
    with model.session(through_hooks=not set(wanted) <= set(common)) as engine:
        runs = [engine.run([tokens], wanted)[0] for tokens in (pair.clean_tokens, pair.perturbed_tokens)]
    clean, perturbed = (
        ActivationCache({name: value[None].clone() for name, value in run.activations.items()}, model.bridge)
        for run in runs
    )
    return clean, perturbed

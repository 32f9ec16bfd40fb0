"""A Hugging Face cache that serves a batch's past, and stores nothing."""

from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from perturbprop.engine.activations import Hooks
from perturbprop.engine.batch import Past
from perturbprop.graph.sites import hook_name

States = Float[Tensor, "batch head pos d_head"]


class _Layer(DynamicLayer):
    """It shows the model every earlier position, even under a sliding window, which the model's mask then applies."""

    def __init__(self, layer: int, past: Past | None, hooks: Hooks) -> None:
        super().__init__()
        self.layer, self.past, self.hooks = layer, past, hooks

    def get_seq_length(self) -> int:
        return 0 if self.past is None else self.past.width

    def update(self, keys: States, values: States, *_: Any, **__: Any) -> tuple[States, States]:
        return self._extended("keys", keys), self._extended("values", values)

    def _extended(self, name: str, states: States) -> States:
        new = states.transpose(1, 2)
        if (hook := self.hooks.get(hook_name(name, self.layer))) is not None:
            new = hook(new)
        return (new if self.past is None else self.past.extended(name, self.layer, new)).transpose(1, 2)


def cache_of(past: Past | None, hooks: Hooks, n_layers: int) -> DynamicCache:
    cache = DynamicCache()
    cache.layers = [_Layer(layer, past, hooks) for layer in range(n_layers)]
    return cache

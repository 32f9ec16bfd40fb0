"""Presents a batch's KV cache to a Hugging Face model, and applies the hooks on the new keys and values."""

from jaxtyping import Float
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from perturbprop.engine.activations import Hooks
from perturbprop.engine.kv_cache import KeysOrValues, KVCache
from perturbprop.graph.sites import hook_name

# Hugging Face puts heads before positions, and the engines put them after.
type States = Float[Tensor, "batch head pos d_head"]


class _CacheLayer(DynamicLayer):
    """One layer of a Hugging Face cache, which stores nothing itself.

    It shows the model every earlier position even under a sliding window, since the model's mask applies the window.
    """

    def __init__(self, layer: int, kv_cache: KVCache | None, hooks: Hooks) -> None:
        super().__init__()
        self.layer = layer
        self.kv_cache = kv_cache
        self.hooks = hooks

    def get_seq_length(self) -> int:
        return 0 if self.kv_cache is None else self.kv_cache.width

    def update(self, keys: States, values: States, *_: object, **__: object) -> tuple[States, States]:
        """Returns the keys and values of all positions, given those of the new ones."""
        return self._extended("keys", keys), self._extended("values", values)

    def _extended(self, name: KeysOrValues, new_states: States) -> States:
        states = new_states.transpose(1, 2)
        hook = self.hooks.get(hook_name(name, self.layer))
        if hook is not None:
            states = hook(states)
        if self.kv_cache is not None:
            states = self.kv_cache.extended(name, self.layer, states)
        return states.transpose(1, 2)


def as_hf_cache(kv_cache: KVCache | None, hooks: Hooks, n_layers: int) -> DynamicCache:
    """Returns the `past_key_values` for one forward pass."""
    cache = DynamicCache()
    cache.layers = [_CacheLayer(layer, kv_cache, hooks) for layer in range(n_layers)]
    return cache

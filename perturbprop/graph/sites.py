"""The table of sites: every kind of activation that can be patched."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

Component = Literal["embedding", "q", "k", "v", "pattern", "head", "attention", "neuron", "mlp", "residual"]
Method = Literal["exact", "attribution", "integrated", "screened"]


@dataclass(frozen=True)
class Site:
    """One kind of activation, and what a sweep needs to know about it."""

    name: Component
    activation: str  # what `hook_name` calls it
    title: str
    # What tells its nodes in one layer apart. Under grouped-query attention, keys and values have fewer heads.
    unit: Literal["head", "kv_head", "neuron"] | None = None
    # How screening judges it. One gradient misleads where a softmax or an activation function saturates, and even
    # several can miss a whole layer.
    screening: Method = "exact"
    before_attention: bool = False  # a patch here changes its own layer's attention, which must be run again
    spans_keys: bool = False  # it is [head, query, key], so a run must hold all positions and both sides be as long
    first_layer_only: bool = False


SITES: dict[str, Site] = {
    site.name: site
    for site in (
        Site("embedding", "resid_pre", "the embedding", before_attention=True, first_layer_only=True),
        Site("q", "q", "queries", "head", "integrated", before_attention=True),
        Site("k", "k", "keys", "kv_head", "integrated", before_attention=True),
        Site("v", "v", "values", "kv_head", "integrated", before_attention=True),
        Site("pattern", "pattern", "attention patterns", "head", "integrated", before_attention=True, spans_keys=True),
        Site("head", "z", "heads", "head", "attribution"),
        Site("attention", "attn_out", "attention layers"),
        Site("neuron", "post", "neurons", "neuron", "integrated"),
        Site("mlp", "mlp_out", "MLPs"),
        Site("residual", "resid_post", "the residual stream"),
    )
}

EMBEDDING = "embed.hook_out"  # not its alias hook_embed, which on BLOOM follows a norm
FINAL_NORM = "ln_final.hook_out"
_PATHS = {name: f"attn.hook_{name}" for name in ("q", "k", "v", "pattern", "z")} | {
    "post": "mlp.hook_post",
    "mlp_in": "mlp.hook_in",
    # These two are not TransformerLens's: they are the keys and values as later positions read them.
    "keys": "cache.keys",
    "values": "cache.values",
}


@cache
def hook_name(activation: str, layer: int) -> str:
    """TransformerLens's name for an activation of a block, such as `z` or `resid_post`."""
    return f"blocks.{layer}.{_PATHS.get(activation, f'hook_{activation}')}"


def hook_names(activations: Iterable[str], layers: Iterable[int]) -> list[str]:
    return [hook_name(activation, layer) for layer in layers for activation in activations]


class Node(NamedTuple):
    """One site of one layer, or with `unit` one head or neuron of it."""

    component: str
    layer: int
    unit: int | None = None

    @property
    def site(self) -> Site:
        return SITES[self.component]

    @property
    def hook(self) -> str:
        return hook_name(self.site.activation, self.layer)

    @property
    def stage(self) -> int:
        """Where a run must resume for a patch here to act: 2 L at block L's input, 2 L + 1 after its attention."""
        return 2 * self.layer + (not self.site.before_attention)

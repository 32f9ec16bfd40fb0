"""Lists the sites, which are the kinds of activation that can be patched, and names their nodes and hooks.

A *stage* is a point of the forward pass at which a run can be resumed. Block L has two: stage 2 L is at its input,
and stage 2 L + 1 is after its attention, at the heads' outputs z.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

# These are not `type` aliases, since pydantic and `get_args` read their members.
Component = Literal["embedding", "q", "k", "v", "pattern", "head", "attention", "neuron", "mlp", "residual"]
Method = Literal["exact", "attribution", "integrated", "screened"]


@dataclass(frozen=True)
class Site:
    """One kind of activation, with what a sweep needs to know about it.

    Attributes:
        name: What users call it in `component=`.
        activation: What `hook_name` calls it.
        title: What figures call it.
        divided_into: What its nodes in one layer are, or None if a layer has only one. Under grouped-query attention,
            keys and values have fewer heads than queries, which `kv_head` counts.
        screening: The method by which screening judges it. One gradient misleads where a softmax or an activation
            function saturates, and even several can miss a whole layer.
        before_attention: Whether a patch here changes its own layer's attention, which must then be run again.
        spans_keys: Whether its axes are [head, query, key]. A run must then hold all positions, and both sides of a
            pair must be equally long.
        first_layer_only: Whether it exists in layer 0 alone.
    """

    name: Component
    activation: str
    title: str
    divided_into: Literal["head", "kv_head", "neuron"] | None = None
    screening: Method = "exact"
    before_attention: bool = False
    spans_keys: bool = False
    first_layer_only: bool = False


_ALL_SITES = (
    Site("embedding", "resid_pre", "the embedding", before_attention=True, first_layer_only=True),
    Site("q", "q", "queries", "head", screening="integrated", before_attention=True),
    Site("k", "k", "keys", "kv_head", screening="integrated", before_attention=True),
    Site("v", "v", "values", "kv_head", screening="integrated", before_attention=True),
    Site(
        "pattern",
        "pattern",
        "attention patterns",
        "head",
        screening="integrated",
        before_attention=True,
        spans_keys=True,
    ),
    Site("head", "z", "heads", "head", screening="attribution"),
    Site("attention", "attn_out", "attention layers"),
    Site("neuron", "post", "neurons", "neuron", screening="integrated"),
    Site("mlp", "mlp_out", "MLPs"),
    Site("residual", "resid_post", "the residual stream"),
)
SITES: frozendict[str, Site] = frozendict({site.name: site for site in _ALL_SITES})

# The embedding's alias, hook_embed, would not do, since on BLOOM it follows a norm.
EMBEDDING = "embed.hook_out"
FINAL_NORM = "ln_final.hook_out"

# The paths within a block of the activations that are not simply at `hook_<activation>`.
_HOOK_PATHS = frozendict(
    q="attn.hook_q",
    k="attn.hook_k",
    v="attn.hook_v",
    pattern="attn.hook_pattern",
    z="attn.hook_z",
    post="mlp.hook_post",
    mlp_in="mlp.hook_in",
    # These two are not TransformerLens's. They are what the KV cache holds, after any rotary embedding.
    keys="cache.keys",
    values="cache.values",
)


@cache
def hook_name(activation: str, layer: int) -> str:
    """Returns TransformerLens's name for an activation of a block, such as `z` or `resid_post`."""
    path = _HOOK_PATHS.get(activation, f"hook_{activation}")
    return f"blocks.{layer}.{path}"


def hook_names(activations: Iterable[str], layers: Iterable[int]) -> list[str]:
    """Returns the names of these activations in each of these layers, layer by layer."""
    return [hook_name(activation, layer) for layer in layers for activation in activations]


def stage_at_input(layer: int) -> int:
    return 2 * layer


def stage_after_attention(layer: int) -> int:
    return 2 * layer + 1


def layer_of_stage(stage: int) -> int:
    return stage // 2


class Node(NamedTuple):
    """One site of one layer, or one head or neuron of it.

    Attributes:
        component: The site's name.
        layer: The layer, counted from 0.
        number: The index of the head or neuron, or None if the site has neither.
    """

    component: str
    layer: int
    number: int | None = None

    @property
    def site(self) -> Site:
        return SITES[self.component]

    @property
    def hook(self) -> str:
        """The name of the hook that holds this node's activation."""
        return hook_name(self.site.activation, self.layer)

    @property
    def stage(self) -> int:
        """The latest stage at which a run can resume if a patch of this node is to act."""
        if self.site.before_attention:
            return stage_at_input(self.layer)
        return stage_after_attention(self.layer)

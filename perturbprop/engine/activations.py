"""The activation cache that both engines fill, and patches to it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.readout import Prediction

Hooks = Mapping[str, Callable[[Tensor], Tensor]]

EMBEDDING = "embed.hook_out"  # not its alias hook_embed, which on BLOOM follows a norm
FINAL_NORM = "ln_final.hook_out"
_ATTENTION_SITES = {"q", "k", "v", "rot_k", "pattern", "z"}


@cache
def hook_name(site: str, layer: int) -> str:
    """TransformerLens's name for a site, such as `z` or `resid_post`, in a block."""
    return f"blocks.{layer}.{'attn.' if site in _ATTENTION_SITES else ''}hook_{site}"


def hook_names(sites: Iterable[str], layers: Iterable[int]) -> list[str]:
    return [hook_name(site, layer) for layer in layers for site in sites]


class Patch(NamedTuple):
    """Set one site of one block, or one head of its `z`, to `values` at increasing `positions`."""

    site: str
    layer: int
    head: int | None
    positions: Int[Tensor, " chosen"]
    values: Float[Tensor, "chosen width"]


Variant = Sequence[Patch]


@dataclass(frozen=True, eq=False)
class Run:
    """One sequence's pass through the model. Activations are keyed by hook name and have no batch axis."""

    tokens: Int[Tensor, " pos"]
    activations: dict[str, Tensor]
    prediction: Prediction
    patches: Variant = ()

    def __getitem__(self, key: tuple[str, int]) -> Tensor:
        return self.activations[hook_name(*key)]


@dataclass(frozen=True)
class Scoring:
    """What is wanted of patched runs: `count` scores each, from their predictions at the positions `read`."""

    read: Int[Tensor, " read"]  # increasing
    best: bool  # whether the scores need each position's likeliest token
    count: int
    score: Callable[[Prediction], Float[Tensor, "variant score"]]  # in float64, on the CPU

    def start(self, variant: Variant) -> int:
        """The first position to run. At least one that is read is run, which keeps every tensor from being empty."""
        return min(int(self.read[-1]), *(int(patch.positions[0]) for patch in variant))

    def later(self, start: int) -> Int[Tensor, " later"]:
        return self.read[self.read >= start]

    def __call__(self, base: Run, later: Prediction) -> Float[Tensor, "variant score"]:
        """The scores, given predictions at the last positions. The earlier ones are `base`'s."""
        return self.score(later.after(base.prediction.at(self.read[: -later.output.shape[-2]])))


def patch_hooks(variants: Sequence[Variant], start: int = 0) -> Hooks:
    """Hooks that apply variant i to row i of a batch whose first position is `start`."""

    def apply(patches: list[tuple[int, Patch]], activation: Tensor) -> Tensor:
        activation = activation.clone()
        for row, patch in patches:
            target = activation[row] if patch.head is None else activation[row, :, patch.head]
            target[patch.positions - start] = patch.values.to(target.dtype)
        return activation

    by_name = defaultdict(list)
    for row, variant in enumerate(variants):
        for patch in variant:
            by_name[hook_name(patch.site, patch.layer)].append((row, patch))
    return {name: partial(apply, patches) for name, patches in by_name.items()}


def keeping(names: Iterable[str], kept: dict[str, Tensor], first: Hooks | None = None) -> Hooks:
    """The hooks `first`, and after them hooks that put the named activations into `kept`."""
    earlier = first or {}

    def keep(name: str, activation: Tensor) -> Tensor:
        kept[name] = earlier[name](activation) if name in earlier else activation
        return kept[name]

    return {**earlier, **{name: partial(keep, name) for name in names}}

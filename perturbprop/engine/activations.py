"""Holds the activations of a finished run, and builds the hooks that capture them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from jaxtyping import Int
from torch import Tensor

from perturbprop.engine.readout import Prediction
from perturbprop.graph.sites import hook_name

if TYPE_CHECKING:
    from perturbprop.engine.batch import Intervention

# A hook is given a batch's activation, and returns the one that the pass goes on with.
type Hook = Callable[[Tensor], Tensor]
type Hooks = Mapping[str, Hook]


@dataclass(frozen=True, eq=False)
class Run:
    """The record of one sequence's forward pass. `run["z", 3]` is the activation `z` of layer 3.

    Attributes:
        tokens: The sequence, on the CPU.
        activations: The activations that were kept, by hook name and without a batch axis.
        prediction: The next-token predictions at every position.
        patches: The changes that were made during the pass.
    """

    tokens: Int[Tensor, " pos"]
    activations: dict[str, Tensor]
    prediction: Prediction
    patches: Sequence[Intervention] = ()

    def __getitem__(self, key: tuple[str, int]) -> Tensor:
        activation, layer = key
        return self.activations[hook_name(activation, layer)]


def spans_keys(name: str) -> bool:
    """Returns whether the named activation has the axes [head, query, key]. All others have their positions first."""
    return name.endswith(("pattern", "scores"))


def chained(*hook_sets: Hooks) -> Hooks:
    """Merges several sets of hooks. Where two sets hook the same activation, the earlier set's hook acts first."""

    def apply_in_turn(hooks: Sequence[Hook], activation: Tensor) -> Tensor:
        for hook in hooks:
            activation = hook(activation)
        return activation

    by_name = defaultdict(list)
    for hook_set in hook_sets:
        for name, hook in hook_set.items():
            by_name[name].append(hook)
    return {name: partial(apply_in_turn, hooks) for name, hooks in by_name.items()}


def keeping(names: Iterable[str], kept: dict[str, Tensor]) -> Hooks:
    """Returns hooks that store the named activations in `kept`, and change nothing."""

    def keep(name: str, activation: Tensor) -> Tensor:
        # A view of some heads would keep all the others alive.
        kept[name] = activation.contiguous()
        return activation

    return {name: partial(keep, name) for name in names}

"""A run's kept activations, and the hooks that keep them."""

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

Hooks = Mapping[str, Callable[[Tensor], Tensor]]


@dataclass(frozen=True, eq=False)
class Run:
    """One sequence's pass through the model. Activations are keyed by hook name and have no batch axis."""

    tokens: Int[Tensor, " pos"]  # on the CPU
    activations: dict[str, Tensor]
    prediction: Prediction
    patches: "Sequence[Intervention]" = ()

    def __getitem__(self, key: tuple[str, int]) -> Tensor:
        return self.activations[hook_name(*key)]


def spans_keys(name: str) -> bool:
    """Whether an activation is [head, query, key]. All others have their positions first."""
    return name.endswith(("pattern", "scores"))


def chained(*stages: Hooks) -> Hooks:
    """Hooks that apply, at each activation, every stage's hook for it in turn."""

    def through(hooks: list[Callable[[Tensor], Tensor]], activation: Tensor) -> Tensor:
        for hook in hooks:
            activation = hook(activation)
        return activation

    names = dict.fromkeys(name for stage in stages for name in stage)
    return {name: partial(through, [stage[name] for stage in stages if name in stage]) for name in names}


def keeping(names: Iterable[str], kept: dict[str, Tensor]) -> Hooks:
    """Hooks that put the named activations into `kept`."""

    def keep(name: str, activation: Tensor) -> Tensor:
        kept[name] = activation
        return activation

    return {name: partial(keep, name) for name in names}

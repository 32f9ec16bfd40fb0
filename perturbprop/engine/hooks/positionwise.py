"""Finds out whether a user's hooks act on each position alone, and alike at all of them, as a steering vector does.

Only such hooks can be shown a part of a sequence, which every shortcut of the hooks engine does. Comparing outputs on
a short input cannot tell, since `x[:, 50:] += v` does nothing to it. So each hook is called once while its operations
are watched, and it passes only if every one of them is of a kind that cannot depend on a position.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
lazy from transformer_lens.hook_points import HookPoint

from perturbprop.engine.architecture import UserHook, all_modules, node_counts, user_hooks
from perturbprop.engine.base import Engine
from perturbprop.engine.borrowing import AttachedHooks, BorrowedMode, then_undo

# An activation's first two axes are its batch and its positions.
_LEADING_AXES = 2

# These act on each entry alone, although PyTorch does not tag them as pointwise.
_ENTRYWISE = frozenset(
    {"to", "type_as", "float", "clone", "detach", "contiguous", "copy_", "fill_", "zero_", "zeros_like", "ones_like"}
    | {"__rsub__", "__rdiv__", "__rpow__"}
)
_PRODUCTS = frozenset({"matmul", "linear"})
# These act along the axis that their argument `dim` names.
_ALONG_AN_AXIS = frozenset({"sum", "mean", "amax", "amin", "std", "var", "softmax", "unsqueeze"})
_NORMS = frozenset({"norm", "linalg_vector_norm", "normalize"})  # their second argument is not `dim`
# These attributes say nothing about the positions. The shape is not among them.
_ATTRIBUTES = frozenset({"dtype", "device", "ndim", "requires_grad"})


def hooks_are_positionwise(engine: Engine) -> bool:
    """Returns whether every hook of the user's is seen to change its activation, and at each position alone."""
    hooks = list(user_hooks(engine.bridge))
    if any("backward" in hook.when for hook in hooks):
        return False
    # With as many positions as heads, an attention pattern would pass for an activation with positions first.
    n_positions = min({3, 5, 7} - set(node_counts(engine.bridge).values()), default=11)
    try:
        calls = _example_calls(engine, hooks, n_positions)
        return all(hook.key in calls and _passes(calls[hook.key], n_positions, engine) for hook in hooks)
    except Exception:  # a hook that was written for the user's own prompts can fail in any way on these few tokens
        return False


type _Call = tuple[Callable[[Any], Any], Any]  # a hook as a function of what it may change, and an example of that


def _example_calls(engine: Engine, hooks: Sequence[UserHook], n_positions: int) -> dict[int, _Call]:
    """Runs a few tokens, and returns by each hook's key a way to call it as the model does."""
    modules = all_modules(engine.bridge)
    calls: dict[int, _Call] = {}

    def at_hook_point(own: UserHook, activation: Tensor, hook: HookPoint) -> None:
        calls[own.key] = partial(own.function, hook=hook), activation

    def before_module(own: UserHook, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        calls[own.key] = partial(own.function, module), inputs

    def after_module(own: UserHook, module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls[own.key] = partial(own.function, module, inputs), output

    def attach_and_run() -> None:
        for hook in hooks:
            module = modules[hook.module]
            if hook.when == "_forward_pre_hooks":
                module.register_forward_pre_hook(partial(before_module, hook))
            elif isinstance(module, HookPoint) and any(handle.hook.id == hook.key for handle in module.fwd_hooks):
                module.add_hook(partial(at_hook_point, hook))
            else:
                module.register_forward_hook(partial(after_module, hook))
        engine.call(engine.bridge, torch.arange(1, n_positions + 1, device=engine.device)[None])

    then_undo(attach_and_run, AttachedHooks(modules[hook.module] for hook in hooks).remove_newer)
    return calls


def _passes(call: _Call, n_positions: int, engine: Engine) -> bool:
    hook, example = call
    given = tree_map_only(Tensor, Tensor.clone, example)
    activation = tree_leaves(given)[0]
    if activation.ndim <= _LEADING_AXES or activation.shape[:_LEADING_AXES] != (1, n_positions):
        return False
    watcher = _Watcher(activation)
    returned = engine.call(watcher.run, partial(hook, given))
    result = activation if returned is None else tree_leaves(returned)[0]
    # A hook that changes nothing is there to look, or waits for something, and either way must see whole sequences.
    has_changed = result is not activation or watcher.has_written
    return watcher.is_positionwise and watcher.derives(result) and has_changed


class _Watcher(BorrowedMode):
    """Follows every tensor that is derived from an activation, and judges each operation on those.

    Attributes:
        is_positionwise: Whether all operations so far have treated each position alone, and alike.
        has_written: Whether any has changed such a tensor in place.
    """

    def __init__(self, activation: Tensor) -> None:
        super().__init__()
        self.leading_shape = activation.shape[:_LEADING_AXES]
        self.derived = {id(activation): activation}
        self.is_positionwise = True
        self.has_written = False

    def derives(self, value: object) -> bool:
        return id(value) in self.derived

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not any(map(self.derives, tree_leaves((args, kwargs)))):
            return result
        name = getattr(function, "__name__", "")
        if name == "__get__":
            self.is_positionwise &= function.__self__.__name__ in _ATTRIBUTES  # type: ignore[attr-defined]
            return result
        if name in ("to", "type_as") and not self.derives(args[0]):
            return result  # as in `vector.to(activation)`, which reads only the dtype and the device

        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        self.has_written |= is_in_place
        changed = args[0] if is_in_place else result
        keeps_positions = isinstance(changed, Tensor) and changed.shape[:_LEADING_AXES] == self.leading_shape
        writes_elsewhere = is_in_place and not self.derives(changed)
        self.is_positionwise &= keeps_positions and not writes_elsewhere and self._allows(name, args, kwargs, changed)
        self.derived[id(changed)] = changed
        return result

    def _allows(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> bool:
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in _ENTRYWISE or _is_pointwise(name):
            return all(self._broadcasts_alike(operand, result.ndim) for operand in operands)

        first, *others = operands
        if not self.derives(first):
            return False
        if name == "__setitem__":
            _, index, value = args
            is_alike = not isinstance(value, Tensor) or self._broadcasts_alike(value, first[index].ndim)
            return self._spares_positions(index, first.ndim) and is_alike
        if any(map(self.derives, others)):
            return False
        if name == "__getitem__":
            return self._spares_positions(args[1], first.ndim)
        if name in _PRODUCTS:
            return first.ndim > _LEADING_AXES and all(other.ndim <= 2 for other in others)
        if name in _ALONG_AN_AXIS | _NORMS:
            axis = kwargs.get("dim", args[1] if name in _ALONG_AN_AXIS and len(args) > 1 else None)
            return isinstance(axis, int) and axis % max(first.ndim, result.ndim) >= _LEADING_AXES
        return False

    def _broadcasts_alike(self, operand: Tensor, n_axes: int) -> bool:
        """Returns whether an operand lines up with the positions, if it is derived, or is the same for all of them."""
        if self.derives(operand):
            return operand.ndim == n_axes
        padded_shape = (1,) * (n_axes - operand.ndim) + tuple(operand.shape)
        return all(size == 1 for size in padded_shape[:_LEADING_AXES])

    def _spares_positions(self, index: object, n_axes: int) -> bool:
        """Returns whether an index takes the whole batch and all positions, as `[:, :, 3]` and `[..., 3]` do."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(map(self.derives, parts)):
            return False
        if parts and parts[0] is Ellipsis:
            n_indexed = sum(max(1, getattr(part, "ndim", 1)) for part in parts[1:] if part is not None)
            return n_indexed <= n_axes - _LEADING_AXES
        return all(isinstance(part, slice) and part == slice(None) for part in parts[:_LEADING_AXES])


def _is_pointwise(name: str) -> bool:
    """Returns whether PyTorch tags an operation as pointwise, and no form of it as a reduction, as it does `max`."""
    if not name or name.startswith("__") or not hasattr(torch.ops.aten, name):
        return False
    operator = getattr(torch.ops.aten, name)
    tags = {tag for overload in operator.overloads() for tag in getattr(operator, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.reduction not in tags

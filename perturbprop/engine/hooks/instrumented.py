"""The changes that the hooks engine makes to a user's model for the length of one pass."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from perturbprop.engine.borrowing import AttachedHooks, then_undo


class Unembedded(Exception):
    """Ends a pass at the unembedding, and carries its input."""


class InstrumentedPass:
    """One pass under our hooks. The model is left as it was found.

    The changes act only in the thread that made them, so a pass that the user runs in another thread neither meets
    our patches nor overwrites the activations that we keep.

    Args:
        hooks: For some of TransformerLens's hook points, a function from the activation to its replacement.
        products: The faster matrix products to use.
        skipped: The first blocks, which return `skipped_output` at once.
        skipped_output: The input of the first block that runs, in the form in which a block returns it.
        unembedding: If given, the pass ends before this module, by raising `Unembedded`.
    """

    def __init__(
        self,
        hooks: Mapping[Any, Callable[[Tensor], Tensor]],
        products: TorchFunctionMode,
        skipped: Sequence[torch.nn.Module] = (),
        skipped_output: Any = None,
        unembedding: torch.nn.Module | None = None,
    ) -> None:
        self.hooks = hooks
        self.products = products
        self.skipped_output = skipped_output
        self.unembedding = unembedding
        self.thread = threading.get_ident()
        self.earlier_hooks = AttachedHooks(hooks if unembedding is None else [*hooks, unembedding])
        # The bridge hands `block.forward = ...` on to the module that it wraps, and `vars` does not.
        self.earlier_forwards = {block: vars(block).get("forward") for block in skipped}

    def run[Output](self, forward: Callable[[], Output]) -> Output:
        return then_undo(partial(self._attach_and_call, forward), self._detach)

    def _attach_and_call[Output](self, forward: Callable[[], Output]) -> Output:
        for point, hook in self.hooks.items():
            point.add_hook(partial(self._apply, hook))
        for block in self.earlier_forwards:
            vars(block)["forward"] = partial(self._skip, block.forward)
        if self.unembedding is not None:
            self.unembedding.register_forward_pre_hook(self._stop)
        self.products.__enter__()
        return forward()

    def _detach(self) -> None:
        if _get_current_function_mode() is self.products:
            self.products.__exit__(None, None, None)
        self.earlier_hooks.remove_newer()
        for block, forward in self.earlier_forwards.items():
            if forward is None:
                vars(block).pop("forward", None)
            else:
                vars(block)["forward"] = forward

    @property
    def _in_own_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def _apply(self, function: Callable[[Tensor], Tensor], activation: Tensor, **_: Any) -> Tensor | None:
        return function(activation) if self._in_own_thread else None

    def _skip(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self.skipped_output if self._in_own_thread else forward(*arguments, **options)

    def _stop(self, _: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._in_own_thread:
            raise Unembedded(inputs[0])

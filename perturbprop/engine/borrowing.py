"""Lends a user's model to one thread at a time, and gives it back as it was, even after Ctrl-C."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode
lazy from transformer_lens.model_bridge import TransformerBridge

_LOCKS: WeakKeyDictionary[torch.nn.Module, threading.RLock] = WeakKeyDictionary()
_NEW_LOCK = threading.Lock()


def lock_of(bridge: TransformerBridge) -> threading.RLock:
    """Returns the lock that a thread holds while it runs or examines a model. All `Model`s of one bridge share it."""
    with _NEW_LOCK:
        return _LOCKS.setdefault(bridge.original_model, threading.RLock())


def then_undo[Value](work: Callable[[], Value], undo: Callable[[], None]) -> Value:
    """Calls `work`, and then `undo`, wherever an interrupt falls. `undo` must be safe to repeat.

    A `with` block is not enough. Ctrl-C can arrive between any two instructions, and so also inside the clean-up or
    just before it starts. The outer `finally` is for that case.
    """
    try:
        try:
            return work()
        finally:
            undo()
    finally:
        undo()


class BorrowedMode(TorchFunctionMode):
    """A mode that intercepts PyTorch's functions in this thread, and is left again wherever an interrupt falls."""

    def run[Value](self, work: Callable[[], Value]) -> Value:
        """Calls `work` in this mode. Inside another such call, it only calls it."""
        if _get_current_function_mode() is self:
            return work()
        return then_undo(partial(self._enter_and_call, work), self._leave)

    def _enter_and_call[Value](self, work: Callable[[], Value]) -> Value:
        self.__enter__()
        return work()

    def _leave(self) -> None:
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)


class AttachedHooks:
    """The forward hooks that some modules have now, so that any which are added later can be removed."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self.known = {module: {*module._forward_hooks, *module._forward_pre_hooks} for module in modules}

    def remove_newer(self) -> None:
        """Removes the hooks that were attached since.

        It uses no handles, as an interrupt can come after a hook is attached and before its handle is stored.
        """
        for module, known in self.known.items():
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                for key in hooks.keys() - known:
                    del hooks[key]
            # TransformerLens's hook points also list their hooks.
            if handles := vars(module).get("fwd_hooks"):
                handles[:] = [handle for handle in handles if handle.hook.id in known]

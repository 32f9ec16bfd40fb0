"""Makes the changes that the hooks engine needs in a user's model, and undoes them after one pass."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
lazy from transformer_lens.hook_points import HookPoint

from perturbprop.engine.activations import Hook
from perturbprop.engine.borrowing import AttachedHooks, BorrowedMode, then_undo


class ReachedUnembedding(Exception):
    """Ends a pass just before the unembedding, and carries that module's input."""

    def __init__(self, unembedding_input: Tensor) -> None:
        super().__init__()
        self.unembedding_input = unembedding_input


class SkippedBlocks(NamedTuple):
    """The first blocks of a model, which return `output` at once in place of running.

    `output` is the input of the first block that does run, in the form in which a block returns it.
    """

    blocks: Sequence[torch.nn.Module]
    output: Tensor | tuple[Tensor, None]


class InstrumentedPass:
    """Runs one forward pass under our hooks, and leaves the model as it was found.

    The changes act only in the thread that made them, so a pass that the user runs in another thread neither meets
    our patches nor overwrites the activations that we keep.

    Args:
        hooks: The hook for each of some of TransformerLens's hook points.
        mode: Decides how the model's operations are computed.
        skipped: The blocks that are not run, if any.
        unembedding: If given, the pass ends before this module, by raising `ReachedUnembedding`.
    """

    def __init__(
        self,
        hooks: Mapping[HookPoint, Hook],
        mode: BorrowedMode,
        skipped: SkippedBlocks | None = None,
        unembedding: torch.nn.Module | None = None,
    ) -> None:
        self.hooks = hooks
        self.mode = mode
        self.skipped = skipped
        self.unembedding = unembedding
        self.thread = threading.get_ident()

        hooked_modules = list(hooks)
        if unembedding is not None:
            hooked_modules.append(unembedding)
        self.earlier_hooks = AttachedHooks(hooked_modules)
        # A block's `forward` is read and set through `vars`, since the bridge would hand `block.forward = ...` on to
        # the module that it wraps.
        self.earlier_forwards = {}
        if skipped is not None:
            self.earlier_forwards = {block: vars(block).get("forward") for block in skipped.blocks}

    def run[Result](self, forward: Callable[[], Result]) -> Result:
        """Calls `forward` with the changes in place."""
        return then_undo(partial(self._attach_and_call, forward), self._detach)

    def _attach_and_call[Result](self, forward: Callable[[], Result]) -> Result:
        for point, hook in self.hooks.items():
            point.add_hook(partial(self._apply_hook, hook))
        if self.skipped is not None:
            for block in self.skipped.blocks:
                vars(block)["forward"] = partial(self._skip_block, block.forward, self.skipped.output)
        if self.unembedding is not None:
            self.unembedding.register_forward_pre_hook(self._stop_pass)
        return self.mode.run(forward)

    def _detach(self) -> None:
        """Undoes whichever changes have been made. It is safe to call again."""
        self.earlier_hooks.remove_newer()
        for block, forward in self.earlier_forwards.items():
            if forward is None:
                vars(block).pop("forward", None)
            else:
                vars(block)["forward"] = forward

    @property
    def _in_own_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def _apply_hook(self, function: Hook, activation: Tensor, **_: object) -> Tensor | None:
        return function(activation) if self._in_own_thread else None

    def _skip_block(self, forward: Callable[..., object], output: object, /, *args: object, **kwargs: object) -> object:
        return output if self._in_own_thread else forward(*args, **kwargs)

    def _stop_pass(self, _: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._in_own_thread:
            raise ReachedUnembedding(inputs[0])

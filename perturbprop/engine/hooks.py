"""The reference engine: the TransformerLens bridge, with ordinary hooks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import Hooks, Run, patch_hooks
from perturbprop.engine.base import Engine
from perturbprop.engine.readout import Logits
from perturbprop.errors import InputError


def all_modules(bridge: Any) -> list[torch.nn.Module]:
    """The bridge's own `modules()` leaves out the Hugging Face model's outer ones, such as its embedding dropout."""
    return list(dict.fromkeys([*bridge.modules(), *bridge.original_model.modules()]))


def has_user_hooks(bridge: Any) -> bool:
    """Whether any TransformerLens or PyTorch hook is attached, apart from the libraries' own."""
    for module in all_modules(bridge):
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            library = getattr(hook, "__module__", None) or ""
            if hasattr(module, "fwd_hooks") or not library.startswith(("transformers.", "transformer_lens.")):
                return True
        if module._backward_hooks or module._backward_pre_hooks:
            return True
    return False


class HooksEngine(Engine):
    name = "hooks"
    readout = Logits()
    pads = False  # a user's hook may address the last position

    def __init__(self, bridge: Any, context: int, budget: int) -> None:
        super().__init__(bridge, context, budget)
        self.output_width = 2 * self.d_vocab  # the logits, and their softmax
        self.user_hooks = has_user_hooks(bridge)

    def working_floats(self, length: int, start: int) -> int:
        return length * (4 * self.d_vocab + 32 * self.d_model + 4 * self.n_heads * length)

    def _call(self, tokens: Int[Tensor, "batch pos"], hooks: Hooks, start: int = 0, **options: Any) -> Any:
        def from_start(hook: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
            def call(activation: Tensor, **_: Any) -> Tensor:
                # The model goes on with a copy, so that a later in-place hook cannot alter what was kept.
                changed = hook(activation[:, start:].to(self.device)).to(activation.device)
                return torch.cat([activation[:, :start], changed], 1) if start else changed.clone()

            return call

        known = self.bridge.hook_dict if hooks else {}
        if missing := [name for name in hooks if name not in known]:
            raise InputError(f"This model has no activation {missing[0]}: see model.bridge.hook_dict.")
        with self.bridge.hooks(fwd_hooks=[(name, from_start(hook)) for name, hook in hooks.items()]):
            return self.bridge(tokens, **options)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], hooks: Hooks, base: Run | None = None, start: int = 0
    ) -> Float[Tensor, "batch rest vocab"]:
        return self._call(tokens, hooks, start)[:, start:].to(self.device)

    def generate(self, runs: Sequence[Run], steps: int) -> list[list[int]]:
        continuations: dict[int, list[int]] = {}
        for length in {len(run.tokens) for run in runs}:
            rows = [i for i, run in enumerate(runs) if len(run.tokens) == length]
            tokens, past = torch.stack([runs[i].tokens for i in rows]), None
            hooks = patch_hooks([runs[i].patches for i in rows])
            for _ in range(min(steps, self.context - length + 1)):
                if past is None or self.user_hooks:
                    logits, past = self._call(tokens, hooks, return_type="logits_and_cache", use_cache=True)
                else:
                    logits = self.bridge(tokens[:, -1:], past_key_values=past)
                tokens = torch.cat([tokens, self.finite(logits[:, -1:]).argmax(-1).to(self.device)], 1)
            continuations.update(zip(rows, tokens[:, length:].tolist(), strict=True))
        return [continuations[i] for i in range(len(runs))]

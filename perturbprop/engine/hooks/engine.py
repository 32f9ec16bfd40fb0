"""Runs the bridge with ordinary hooks, and where it can, resumes it at a layer and a position."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import Hooks, Run, spans_keys
from perturbprop.engine.architecture import affine, all_modules, hf_config
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.hooks.instrumented import InstrumentedPass, Unembedded
from perturbprop.engine.kernels import FastProducts, pack_if_fitting
from perturbprop.engine.readout import CappedUnembedding, Logits, Unembedding
from perturbprop.errors import InputError
from perturbprop.graph.sites import hook_names
lazy from perturbprop.engine.hooks.cache import cache_of


class Shortcuts(NamedTuple):
    """What may be skipped in a model. `probe.py` finds out; the defaults are right for any."""

    unembeds: bool = False  # its logits follow from the unembedding's input, by a scale and a cap that we know
    resumes: bool = False  # it gives the same outputs from a padded past and from a later block's input
    tuples: bool = False  # its blocks return tuples


class HooksEngine(Engine):
    name = "hooks"

    def __init__(self, bridge: Any, context: int, budget: int, shortcuts: Shortcuts, user_hooks: bool = False) -> None:
        super().__init__(bridge, context, budget)
        self.shortcuts, self.user_hooks, self._points = shortcuts, user_hooks, bridge.hook_dict
        self.products = FastProducts(all_modules(bridge))
        config = hf_config(bridge) and hf_config(bridge).get_text_config()
        self.readout = Logits(self.d_vocab)
        if shortcuts.unembeds:
            self.scale, parts = bridge.adapter.output_logits_scale(), affine(bridge.unembed)
            cap = max(0, getattr(bridge.cfg, "output_logits_soft_cap", None) or 0)
            self.readout = CappedUnembedding(*parts, cap) if cap else Unembedding(*parts)
        self.longest_resumed = 0
        if shortcuts.resumes:
            self.prefix_names = hook_names(("keys", "values"), range(self.n_layers))
            self.resume_names = hook_names(("keys", "values", "resid_pre"), range(self.n_layers))
            self.longest_resumed = min(context, _stable_length(config) or context)

    def supports(self, name: str) -> bool:
        return name in self._points or name in self.prefix_names

    def check_writable(self, name: str) -> None:
        # NaN spreads from any activation that the model goes on with, however little that matters otherwise.
        batch = Batch.of([Row(torch.tensor([1, 2]))], self.device)
        if not self._forward(batch, {name: lambda activation: activation * torch.nan}).isnan().any():
            raise InputError(f"TransformerLens can read this model's {name} but not change it: choose another site.")

    def expect_heavy_use(self) -> None:
        unembedding = getattr(self.readout, "chunks", [])
        inside = [linear for linear in self.products.linears.values() if linear.d_out != self.d_vocab]
        pack_if_fitting(inside + unembedding, self.budget)

    def working_floats(self, length: int, start: int) -> int:
        per_position = 32 * self.d_model + 4 * self.n_heads * length + self.readout.working_floats
        return (length - start) * per_position + 4 * length * self.d_model

    def _hooked[Output](self, forward: Callable[[], Output], batch: Batch, hooks: Hooks, **shortcuts: Any) -> Output:
        """Call `forward` with the hooks attached, and with the `shortcuts` of an `InstrumentedPass`."""
        names = [name for name in hooks if name not in self.prefix_names]  # the KV cache applies the others
        called: set[str] = set()

        def through(point: Any, activation: Tensor) -> Tensor:
            for name in names_at[point]:
                if not spans_keys(name) and activation.shape[:2] != batch.tokens.shape:
                    raise InputError(f"This model's {name} does not hold one value a position: choose another site.")
                called.add(name)
                # The model goes on with a copy, so that a later in-place step cannot alter what was kept.
                activation = hooks[name](activation.to(self.device)).to(activation.device, copy=True)
            return activation

        # One hook point can have several names.
        names_at = defaultdict(list)
        for name in names:
            names_at[self._points[name]].append(name)
        by_point = {point: partial(through, point) for point in names_at}
        output = InstrumentedPass(by_point, self.products, **shortcuts).run(forward)
        if missed := set(names) - called:
            raise InputError(f"TransformerLens never calls this model's {min(missed)}: choose another site.")
        return output

    def _call(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch pos vocab"]:
        if not self.shortcuts.resumes:
            return self.bridge(batch.tokens)
        past, width = batch.past, batch.tokens.shape[1]
        options = {"position_ids": batch.positions.expand_as(batch.tokens), "use_cache": True}
        if past is not None and past.real is not None:
            options["attention_mask"] = F.pad(past.real, (0, width), value=True).long()
        # Hugging Face makes the masks, the rotary angles and the final norm itself.
        cache = cache_of(past, hooks, self.n_layers)
        return self.bridge.original_model(
            batch.tokens, past_key_values=cache, output_attentions=False, **options
        ).logits

    def _forward(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch read width"]:
        shortcuts: dict[str, Any] = {}
        if layer := (batch.rows[0].stage or 0) // 2:
            residual = batch.resumed("resid_pre", layer, slice(0, len(batch.rows)))
            shortcuts["skipped"] = list(self.bridge.blocks)[:layer]
            shortcuts["skipped_output"] = (residual, None) if self.shortcuts.tuples else residual
        if self.shortcuts.unembeds:
            shortcuts["unembedding"] = self.bridge.unembed.original_component

        def forward() -> Tensor:
            try:
                return batch.at_read(self._call(batch, hooks).to(self.device))
            except Unembedded as early:
                return batch.at_read(early.args[0].to(self.device)) * self.scale

        return self._hooked(forward, batch, hooks, **shortcuts)

    def _continued_whole(self, runs: Sequence[Run]) -> Iterator[Int[Tensor, "batch 1"]]:
        """A model that we cannot resume, such as one with recurrent layers, may still have a cache of its own."""
        if self.user_hooks or self.shortcuts.resumes or hf_config(self.bridge) is None:
            yield from super()._continued_whole(runs)
            return
        batch = Batch.of([Row(run.tokens, patches=run.patches) for run in runs], self.device)
        prefill = partial(self.bridge, batch.tokens, return_type="logits_and_cache", use_cache=True)
        logits, cache = self._hooked(prefill, batch, batch.patch_hooks())
        if cache is None:
            yield from super()._continued_whole(runs)
        while True:
            yield (tokens := self.finite(logits[:, -1:]).argmax(-1).to(self.device))
            logits = self.bridge(tokens, past_key_values=cache)


def _stable_length(config: Any) -> int | None:
    """Past this length, LongRoPE turns every position by other angles, so that a prefix's keys no longer hold."""
    rotary = getattr(config, "rope_parameters", None) or {}
    if rotary.get("rope_type") != "longrope":
        return None
    return rotary.get("original_max_position_embeddings") or config.original_max_position_embeddings

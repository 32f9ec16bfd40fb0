"""Runs the bridge with ordinary hooks, and resumes a run at a layer and a position where the model allows that."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
lazy from transformer_lens.model_bridge import TransformerBridge

from perturbprop.engine.activations import Hooks, chained, spans_keys
from perturbprop.engine.architecture import affine, all_modules, hf_config
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.hooks.fast_products import FastProducts
from perturbprop.engine.hooks.instrumented import InstrumentedPass, ReachedUnembedding, SkippedBlocks
from perturbprop.engine.kernels.linear import pack_if_affordable
from perturbprop.engine.readout import LogitsReadout
from perturbprop.engine.unembedding import CappedUnembedding, Unembedding
from perturbprop.errors import InputError
from perturbprop.graph.sites import hook_name, hook_names
lazy from perturbprop.engine.hooks.cache import as_hf_cache


class Shortcuts(NamedTuple):
    """The work that may be skipped in a model. `Probe` finds this out, and the defaults are right for any model.

    Attributes:
        stops_at_unembedding: Whether the logits follow from the unembedding's input by a scale and a soft cap that we
            know, so that a pass can stop there.
        resumes: Whether the model gives the same outputs from a padded KV cache, and from a later block's input.
        blocks_return_tuples: Whether a skipped block must return a tuple in place of a tensor.
        narrows_last_mlp: Whether the last MLP can be given only the positions that are read.
    """

    stops_at_unembedding: bool = False
    resumes: bool = False
    blocks_return_tuples: bool = False
    narrows_last_mlp: bool = False


class HooksEngine(Engine):
    """An engine that calls the model's own forward pass, and reaches its activations through hook points.

    Args:
        shortcuts: The work that may be skipped.
        needs_whole_sequences: Whether the user has hooks that may address any position. There are no shortcuts then.
    """

    name = "hooks"

    def __init__(
        self,
        bridge: TransformerBridge,
        context: int,
        budget: int,
        is_native: bool,
        shortcuts: Shortcuts,
        needs_whole_sequences: bool = False,
    ) -> None:
        super().__init__(bridge, context, budget, is_native)
        self.shortcuts = shortcuts
        self.needs_whole_sequences = needs_whole_sequences
        self.products = FastProducts(all_modules(bridge))
        self._hook_points = bridge.hook_dict
        # This is the MLP's own output. `hook_mlp_out` follows a norm in some models.
        self._last_mlp_output = f"blocks.{self.n_layers - 1}.mlp.hook_out"

        if shortcuts.stops_at_unembedding:
            self.logit_scale = bridge.adapter.output_logits_scale()
            self.readout = _read_unembedding(bridge, self.device)
        else:
            self.readout = LogitsReadout(self.d_vocab)

        if shortcuts.resumes:
            layers = range(self.n_layers)
            self.prefix_names = hook_names(("keys", "values"), layers)
            self.resume_names = hook_names(("keys", "values", "resid_pre"), layers)
            self.longest_resumed = min(context, _longrope_switch(bridge) or context)
        else:
            self.longest_resumed = 0

    def supports(self, name: str) -> bool:
        return name in self._hook_points or name in self.prefix_names

    def check_writable(self, name: str) -> None:
        # NaN reaches the output from any activation that the model goes on with, however little it matters otherwise.
        batch = Batch.of([Row(torch.tensor([1, 2]))], self.device)
        output = self._forward(batch, {name: lambda activation: activation * torch.nan})
        if not output.isnan().any():
            raise InputError(f"TransformerLens can read this model's {name} but not change it: choose another site.")

    def expect_heavy_use(self) -> None:
        linears = [linear for linear in self.products.linears.values() if linear.d_out != self.d_vocab]
        if isinstance(self.readout, Unembedding):
            linears += self.readout.chunks
        pack_if_affordable(linears, self.budget)

    def working_floats(self, length: int, start: int) -> int:
        per_position = 32 * self.d_model + 4 * self.n_heads * length + self.readout.working_floats
        keys_and_values = 4 * length * self.d_model
        return (length - start) * per_position + keys_and_values

    def _forward(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch read width"]:
        def forward() -> Float[Tensor, "batch read width"]:
            try:
                logits = self._call_model(batch, hooks)
            except ReachedUnembedding as reached:
                return batch.at_read(reached.unembedding_input.to(self.device)).float() * self.logit_scale
            return batch.at_read(logits.to(self.device))

        skipped = None
        if first_layer := batch.rows[0].first_layer:
            residual = batch.base_activation("resid_pre", first_layer, slice(0, len(batch.rows)))
            # The bases' residuals already hold what a user's hook adds between these blocks. Such a hook acts again,
            # on the skipped blocks' output, so the residuals are set once more after it.
            stand_in = residual.clone()
            output = (stand_in, None) if self.shortcuts.blocks_return_tuples else stand_in
            skipped = SkippedBlocks(list(self.bridge.blocks)[:first_layer], output)
            hooks = chained({hook_name("resid_pre", first_layer): lambda _: residual}, hooks)
        if self.shortcuts.narrows_last_mlp and not any(map(self._is_after_last_attention, hooks)):
            hooks = chained(hooks, self._narrowing_hooks(batch))
        unembedding = self.bridge.unembed.original_component if self.shortcuts.stops_at_unembedding else None
        return self._with_hooks(forward, batch, hooks, skipped, unembedding)

    def _is_after_last_attention(self, name: str) -> bool:
        last_block = f"blocks.{self.n_layers - 1}."
        if name.startswith(last_block):
            return not name.removeprefix(last_block).startswith(("attn.", "cache.", "hook_resid_pre"))
        return not name.startswith(("blocks.", "embed."))

    def _narrowing_hooks(self, batch: Batch) -> Hooks:
        """Returns hooks with which the last MLP runs only where a row reads. No later step mixes positions."""
        if batch.reads_everything:
            return {}
        layer = self.n_layers - 1
        return {hook_name("mlp_in", layer): batch.at_read, self._last_mlp_output: batch.spread_from_read}

    def _call_model(self, batch: Batch, hooks: Hooks) -> Float[Tensor, "batch pos vocab"]:
        if not self.shortcuts.resumes:
            return self.bridge(batch.tokens)

        padding_options = {}
        if batch.kv_cache is not None and batch.kv_cache.mask is not None:
            n_new = batch.tokens.shape[1]
            padding_options["attention_mask"] = F.pad(batch.kv_cache.mask, (0, n_new), value=True).long()
        # Hugging Face makes the causal masks, the rotary angles and the final norm itself.
        result = self.bridge.original_model(
            batch.tokens,
            past_key_values=as_hf_cache(batch.kv_cache, hooks, self.n_layers),
            position_ids=batch.positions.expand_as(batch.tokens),
            use_cache=True,
            output_attentions=False,
            **padding_options,
        )
        return result.logits

    def _with_hooks[Result](
        self,
        forward: Callable[[], Result],
        batch: Batch,
        hooks: Hooks,
        skipped: SkippedBlocks | None = None,
        unembedding: torch.nn.Module | None = None,
    ) -> Result:
        """Calls `forward` in an `InstrumentedPass`, and refuses a hook that the model does not serve properly."""
        # Keys and values have no hook point. The KV cache applies their hooks.
        names = [name for name in hooks if name not in self.prefix_names]
        never_called = set(names)

        def apply_hooks(point_names: Sequence[str], activation: Tensor) -> Tensor:
            for name in point_names:
                has_positions = not spans_keys(name) and name != self._last_mlp_output
                if has_positions and activation.shape[:2] != batch.tokens.shape:
                    raise InputError(f"This model's {name} does not hold one value a position: choose another site.")
                never_called.discard(name)
                hooked = hooks[name](activation.to(self.device))
                # The model goes on with a copy, so that a later in-place step cannot alter what was kept.
                activation = hooked.to(activation.device, copy=True)
            return activation

        # One hook point can have several names.
        names_by_point = defaultdict(list)
        for name in names:
            names_by_point[self._hook_points[name]].append(name)
        point_hooks = {point: partial(apply_hooks, point_names) for point, point_names in names_by_point.items()}

        result = InstrumentedPass(point_hooks, self.widening or self.products, skipped, unembedding).run(forward)
        if never_called:
            raise InputError(f"TransformerLens never calls this model's {min(never_called)}: choose another site.")
        return result

    def decode_unresumable(self, rows: Sequence[Row]) -> Iterator[Int[Tensor, " batch"]]:
        """Decodes with the model's own cache where it has one, as a model with recurrent layers may."""
        may_use_own_cache = not self.needs_whole_sequences and not self.shortcuts.resumes
        if may_use_own_cache and hf_config(self.bridge) is not None:
            batch = Batch.of(rows, self.device)
            prefill = partial(self.bridge, batch.tokens, return_type="logits_and_cache", use_cache=True)
            logits, cache = self._with_hooks(prefill, batch, batch.patch_hooks())
            if cache is not None:
                while True:
                    tokens = self.finite(logits[:, -1:]).argmax(-1).to(self.device)
                    yield tokens[:, 0]
                    logits = self._with_hooks(partial(self.bridge, tokens, past_key_values=cache), batch, {})
        yield from super().decode_unresumable(rows)


def _read_unembedding(bridge: TransformerBridge, device: torch.device) -> Unembedding:
    weight, bias = affine(bridge.unembed)
    # In a model that is spread over several devices, the outputs are gathered on the first.
    weight = weight.to(device)
    bias = None if bias is None else bias.to(device)
    cap = getattr(bridge.cfg, "output_logits_soft_cap", None)
    if cap is not None and cap > 0:
        return CappedUnembedding(weight, bias, cap)
    return Unembedding(weight, bias)


def _longrope_switch(bridge: TransformerBridge) -> int | None:
    """Returns the length past which LongRoPE changes its angles, or None if the model does not use LongRoPE.

    A longer sequence rotates every position differently, so the cached keys of its prefix do not hold for it.
    """
    config = hf_config(bridge)
    if config is None:
        return None
    text_config = config.get_text_config()
    rope_parameters = getattr(text_config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") != "longrope":
        return None
    return rope_parameters.get("original_max_position_embeddings") or text_config.original_max_position_embeddings

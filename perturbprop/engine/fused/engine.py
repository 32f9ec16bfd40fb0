"""Runs GPT-2, GPT-NeoX, Llama and Qwen2 in one layer loop, which each row can join at its own stage and position."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
lazy from transformer_lens.model_bridge import TransformerBridge

from perturbprop.engine.activations import Hooks
from perturbprop.engine.architecture import affine
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Batch
from perturbprop.engine.fused.attention import attend, attend_with_cache, rotate
from perturbprop.engine.fused.weights import Block, read_norm
from perturbprop.engine.kernels.linear import Linear, pack_if_affordable
from perturbprop.engine.kv_cache import Heads
from perturbprop.engine.unembedding import Unembedding
from perturbprop.graph.sites import (
    EMBEDDING,
    FINAL_NORM,
    hook_name,
    hook_names,
    stage_after_attention,
    stage_at_input,
)

type Residual = Float[Tensor, "batch pos d_model"]
# Applies a linear map to an input. `low_precision` supplies its own, to record or to approximate the products.
type Multiply = Callable[[Linear, Tensor], Tensor]

# The activations of a block that can be hooked.
_UP_TO_HEADS = ("resid_pre", "q", "k", "v", "keys", "values", "pattern", "z")
_AFTER_HEADS = ("attn_out", "mlp_in", "post", "mlp_out", "resid_post")


@dataclass(frozen=True)
class _PassContext:
    """What all the layers of one forward pass share."""

    batch: Batch
    hooks: Hooks
    rotary: tuple[Tensor, Tensor] | None  # the cosines and sines of each position's angles
    multiply: Multiply

    def hooked(self, name: str, activation: Tensor) -> Tensor:
        """Returns the activation after its hook, if it has one."""
        return self.hooks[name](activation) if name in self.hooks else activation


class FusedEngine(Engine):
    """An engine that computes the forward pass itself from the bridge's weights, and so can skip any part of it.

    It always computes in float32.
    """

    name = "fused"
    mixes_stages = True
    readout: Unembedding

    def __init__(self, bridge: TransformerBridge, context: int, budget: int) -> None:
        super().__init__(bridge, context, budget)
        config = bridge.original_model.config
        self.blocks = [Block.read(block, config) for block in bridge.blocks]
        self.final_norm = read_norm(bridge.ln_final)
        self.readout = Unembedding(*affine(bridge.unembed))
        self.embedding, _ = affine(bridge.embed)

        self.position_embedding: Float[Tensor, "pos d_model"] | None = None
        self.rotary_embedding: torch.nn.Module | None = None
        if config.model_type == "gpt2":
            self.position_embedding, _ = affine(bridge.pos_embed)
        else:
            self.rotary_embedding = bridge.rotary_emb.original_component

        attention = bridge.blocks[0].attn
        q_weight, _ = affine(attention.q)
        k_weight, _ = affine(attention.k)
        self.d_head = len(q_weight) // self.n_heads
        self.n_kv_heads = len(k_weight) // self.d_head
        self.d_mlp = self.blocks[0].mlp_in.d_out

        layers = range(self.n_layers)
        self.prefix_names = hook_names(("keys", "values"), layers)
        self.resume_names = hook_names(("keys", "values", "resid_pre", "z"), layers)
        self._supported_names = {EMBEDDING, FINAL_NORM, *hook_names(_UP_TO_HEADS + _AFTER_HEADS, layers)}
        self._names_after_last_attention = {FINAL_NORM, *hook_names(_AFTER_HEADS, layers[-1:])}

    def supports(self, name: str) -> bool:
        return name in self._supported_names

    @property
    def block_linears(self) -> list[Linear]:
        """The linear maps of all the blocks."""
        return [linear for block in self.blocks for linear in block.linears]

    def expect_heavy_use(self) -> None:
        pack_if_affordable(self.block_linears + self.readout.chunks, self.budget)

    def working_floats(self, length: int, start: int) -> int:
        per_position = 12 * self.d_model + 4 * self.d_mlp + 2 * self.n_heads * length + self.readout.working_floats
        keys_and_values = 2 * length * self.d_model
        return (length - start) * per_position + keys_and_values

    def _forward(self, batch: Batch, hooks: Hooks) -> Residual:
        return self.forward_with(batch, hooks, Linear.__call__)

    def forward_with(self, batch: Batch, hooks: Hooks, multiply: Multiply) -> Residual:
        """Runs the layer loop, with `multiply` applying the blocks' linear maps, and returns the output that is read.

        The rows must be in order of stage. The residual stream holds only the rows that have joined so far: when the
        loop reaches a row's stage, the row's activations there are taken from its base and appended.
        """
        rotary = None
        if self.rotary_embedding is not None:
            # The module reads only the dtype and the device of its first argument.
            like = torch.empty(0, device=self.device)
            rotary = self.call(self.rotary_embedding, like, batch.positions)
        context = _PassContext(batch, hooks, rotary, multiply)
        rows_by_stage = Counter(row.stage for row in batch.rows)
        # After the last attention, no position affects another, so those that no row and no hook reads can be dropped.
        drops_unread = self._names_after_last_attention.isdisjoint(hooks)

        residual = self._embed(context) if None in rows_by_stage else None
        for layer in range(batch.rows[0].first_layer, self.n_layers):
            if n_joining := rows_by_stage[stage_at_input(layer)]:
                residual = _append_from_bases(residual, batch, "resid_pre", layer, n_joining)

            z = None
            if residual is not None:
                residual = context.hooked(hook_name("resid_pre", layer), residual)
                z = self._attention(layer, residual, context)

            if n_joining := rows_by_stage[stage_after_attention(layer)]:
                residual = _append_from_bases(residual, batch, "resid_pre", layer, n_joining)
                z = _append_from_bases(z, batch, "z", layer, n_joining)
            assert residual is not None and z is not None, "the first row joins in the loop's first layer"

            z = context.hooked(hook_name("z", layer), z)
            if drops_unread and layer == self.n_layers - 1:
                residual = batch.at_read(residual)
                z = batch.at_read(z)
            residual = self._rest_of_block(layer, residual, z, context)

        assert residual is not None
        output = context.hooked(FINAL_NORM, self.final_norm(residual))
        return output if drops_unread else batch.at_read(output)

    def _embed(self, context: _PassContext) -> Residual:
        embedded = context.hooked(EMBEDDING, F.embedding(context.batch.tokens, self.embedding).float())
        if self.position_embedding is None:
            return embedded
        return embedded + self.position_embedding[context.batch.positions]

    def _attention(self, layer: int, residual: Residual, context: _PassContext) -> Heads:
        """Runs a block from its input up to its heads' outputs, z."""
        block = self.blocks[layer]
        qkv = context.multiply(block.qkv, block.attention_norm(residual))
        qkv = rearrange(qkv, "batch pos (head d) -> batch pos head d", d=self.d_head)
        q, k, v = qkv.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], 2)
        q = context.hooked(hook_name("q", layer), q)
        k = context.hooked(hook_name("k", layer), k)
        v = context.hooked(hook_name("v", layer), v)

        if context.rotary is not None:
            n_joined = len(residual)
            cos, sin = context.rotary
            q = rotate(q, cos[:n_joined], sin[:n_joined])
            k = rotate(k, cos[:n_joined], sin[:n_joined])
        k = context.hooked(hook_name("keys", layer), k)
        v = context.hooked(hook_name("values", layer), v)

        if context.batch.kv_cache is not None:
            return attend_with_cache(context.batch.kv_cache, layer, q, k, v, block.attention_scale)
        pattern_hook = context.hooks.get(hook_name("pattern", layer))
        return attend(q, k, v, block.attention_scale, pattern_hook)

    def _rest_of_block(self, layer: int, resid_pre: Residual, z: Heads, context: _PassContext) -> Residual:
        """Runs a block from its heads' outputs to its own: the attention's output projection, and the MLP."""
        block = self.blocks[layer]
        attention_out = context.multiply(block.attention_out, z.flatten(2))
        resid_mid = resid_pre + context.hooked(hook_name("attn_out", layer), attention_out)

        mlp_in = block.mlp_norm(resid_pre if block.parallel else resid_mid)
        mlp_in = context.hooked(hook_name("mlp_in", layer), mlp_in)
        if block.gate is None:
            neurons = block.activation(context.multiply(block.mlp_in, mlp_in))
        else:
            neurons = block.activation(context.multiply(block.gate, mlp_in))
            neurons = neurons * context.multiply(block.mlp_in, mlp_in)
        neurons = context.hooked(hook_name("post", layer), neurons)
        mlp_out = context.hooked(hook_name("mlp_out", layer), context.multiply(block.mlp_out, neurons))
        return context.hooked(hook_name("resid_post", layer), resid_mid + mlp_out)


def _append_from_bases(values: Tensor | None, batch: Batch, activation: str, layer: int, n_rows: int) -> Tensor:
    """Extends an activation of the rows so far by that of the next `n_rows` rows, which is taken from their bases."""
    n_joined = 0 if values is None else len(values)
    joining = batch.base_activation(activation, layer, slice(n_joined, n_joined + n_rows))
    return joining if values is None else torch.cat([values, joining])

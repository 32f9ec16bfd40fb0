"""One layer loop for GPT-2, GPT-NeoX, Llama and Qwen2, which rows can join at any stage and position."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.activations import Hooks
from perturbprop.engine.architecture import affine
from perturbprop.engine.base import Engine
from perturbprop.engine.batch import Batch, Heads
from perturbprop.engine.fused.attention import attend, attend_after, rotate
from perturbprop.engine.fused.weights import Block, norm
from perturbprop.engine.kernels import Linear, pack_if_fitting
from perturbprop.engine.readout import Unembedding
from perturbprop.graph.sites import EMBEDDING, FINAL_NORM, hook_name, hook_names

_UP_TO_HEADS = ("resid_pre", "q", "k", "v", "keys", "values", "pattern", "z")
_AFTER_HEADS = ("attn_out", "mlp_in", "post", "mlp_out", "resid_post")
Residual = Float[Tensor, "batch pos d_model"]
Multiply = Callable[[Linear, Tensor], Tensor]


@dataclass(frozen=True)
class Pass:
    """What the layers of one pass have in common."""

    batch: Batch
    hooks: Hooks
    rotary: tuple[Tensor, Tensor] | None
    multiply: Multiply

    def tap(self, name: str, activation: Tensor) -> Tensor:
        return self.hooks[name](activation) if name in self.hooks else activation


class FusedEngine(Engine):
    name = "fused"
    staggers = True
    readout: Unembedding

    def __init__(self, bridge: Any, context: int, budget: int) -> None:
        super().__init__(bridge, context, budget)
        config, layers = bridge.original_model.config, range(self.n_layers)
        self.blocks = [Block.read(block, config) for block in bridge.blocks]
        self.final_norm = norm(bridge.ln_final)
        self.readout = Unembedding(*affine(bridge.unembed))
        self.embedding = affine(bridge.embed)[0]
        learned = config.model_type == "gpt2"
        self.position_embedding = affine(bridge.pos_embed)[0] if learned else None
        self.rotary = None if learned else bridge.rotary_emb.original_component
        widths = [len(affine(getattr(bridge.blocks[0].attn, name))[0]) for name in "qkv"]
        self.d_head = widths[0] // self.n_heads
        self.qkv_heads = [width // self.d_head for width in widths]
        self.d_mlp = self.blocks[0].mlp_in.d_out
        self.prefix_names = hook_names(("keys", "values"), layers)
        self.resume_names = hook_names(("keys", "values", "resid_pre", "z"), layers)
        self._names = {EMBEDDING, FINAL_NORM, *hook_names(_UP_TO_HEADS + _AFTER_HEADS, layers)}
        self._after_last_heads = {FINAL_NORM, *hook_names(_AFTER_HEADS, layers[-1:])}

    def supports(self, name: str) -> bool:
        return name in self._names

    def expect_heavy_use(self) -> None:
        pack_if_fitting(
            [linear for block in self.blocks for linear in block.linears] + self.readout.chunks, self.budget
        )

    def working_floats(self, length: int, start: int) -> int:
        per_position = 12 * self.d_model + 4 * self.d_mlp + 2 * self.n_heads * length + self.readout.working_floats
        return (length - start) * per_position + 2 * length * self.d_model

    def _attend(self, layer: int, x: Residual, step: Pass) -> Heads:
        block = self.blocks[layer]
        joint = step.multiply(block.qkv, block.attention_norm(x))
        parts = rearrange(joint, "b p (head d) -> b p head d", d=self.d_head).split(self.qkv_heads, 2)
        q, k, v = (step.tap(hook_name(name, layer), part) for name, part in zip("qkv", parts, strict=True))
        if step.rotary is not None:
            cos, sin = (part[: len(x)] for part in step.rotary)
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        k, v = step.tap(hook_name("keys", layer), k), step.tap(hook_name("values", layer), v)
        if step.batch.past is not None:
            return attend_after(step.batch.past, layer, q, k, v, block.scale)
        return attend(q, k, v, block.scale, step.hooks.get(hook_name("pattern", layer)))

    def _mix(self, layer: int, x: Residual, z: Heads, step: Pass) -> Residual:
        block = self.blocks[layer]
        middle = x + step.tap(hook_name("attn_out", layer), step.multiply(block.attention_out, z.flatten(2)))
        normed = step.tap(hook_name("mlp_in", layer), block.mlp_norm(x if block.parallel else middle))
        hidden = block.activation(step.multiply(block.gate or block.mlp_in, normed))
        if block.gate is not None:
            hidden = hidden * step.multiply(block.mlp_in, normed)
        hidden = step.tap(hook_name("post", layer), hidden)
        mlp = step.tap(hook_name("mlp_out", layer), step.multiply(block.mlp_out, hidden))
        return step.tap(hook_name("resid_post", layer), middle + mlp)

    def _forward(self, batch: Batch, hooks: Hooks) -> Residual:
        return self.through(batch, hooks, Linear.__call__)

    def through(self, batch: Batch, hooks: Hooks, multiply: Multiply) -> Residual:
        """The loop, with `multiply` applying the linear maps. Rows are in order of stage, and join at their own."""
        rotary = None if self.rotary is None else self.rotary(self.embedding, batch.positions)
        step, joining = Pass(batch, hooks, rotary, multiply), Counter(row.stage for row in batch.rows)
        x: Any = None
        if None in joining:
            x = step.tap(EMBEDDING, F.embedding(batch.tokens, self.embedding))
            x = x if self.position_embedding is None else x + self.position_embedding[batch.positions]
        # Nothing reads the last block's other positions once its attention is done.
        narrows = self._after_last_heads.isdisjoint(hooks)
        for layer in range((batch.rows[0].stage or 0) // 2, self.n_layers):
            x, z = _joined(x, batch, "resid_pre", layer, joining[2 * layer]), None
            if x is not None:
                x = step.tap(hook_name("resid_pre", layer), x)
                z = self._attend(layer, x, step)
            x = _joined(x, batch, "resid_pre", layer, joining[2 * layer + 1])
            z = step.tap(hook_name("z", layer), _joined(z, batch, "z", layer, joining[2 * layer + 1]))
            if narrows and layer == self.n_layers - 1:
                x, z = batch.at_read(x), batch.at_read(z)
            x = self._mix(layer, x, z, step)
        x = step.tap(FINAL_NORM, self.final_norm(x))
        return x if narrows else batch.at_read(x)


def _joined(values: Tensor | None, batch: Batch, activation: str, layer: int, count: int) -> Any:
    """The values of the rows so far, followed by the next `count` rows' values in their bases."""
    if not count:
        return values
    first = 0 if values is None else len(values)
    later = batch.resumed(activation, layer, slice(first, first + count))
    return later if values is None else torch.cat([values, later])

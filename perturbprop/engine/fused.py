"""One layer loop for GPT-2, GPT-NeoX, Llama and Qwen2 that can resume at any layer and position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from perturbprop.engine.activations import (
    EMBEDDING,
    FINAL_NORM,
    Hooks,
    Run,
    Variant,
    hook_name,
    hook_names,
    patch_hooks,
)
from perturbprop.engine.attention import Heads, Past, SharedPrefix, Transcripts, attend, rotate
from perturbprop.engine.base import Engine
from perturbprop.engine.kernels import Linear
from perturbprop.engine.readout import Unembedding
from perturbprop.engine.weights import Block, affine, norm

SITES = ("resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "resid_mid", "mlp_out", "resid_post")
Residual = Float[Tensor, "batch pos d_model"]


@dataclass(frozen=True)
class Pass:
    """What the layers of one pass have in common."""

    hooks: Hooks
    rotary: tuple[Tensor, Tensor] | None
    past: Past | None
    multiply: Callable[[Linear, Tensor], Tensor]

    def tap(self, name: str, activation: Tensor) -> Tensor:
        return self.hooks[name](activation) if name in self.hooks else activation


class FusedEngine(Engine):
    name = "fused"
    pads = True
    readout: Unembedding

    def __init__(self, bridge: Any, context: int, budget: int) -> None:
        super().__init__(bridge, context, budget)
        config = bridge.original_model.config
        self.output_width = self.d_model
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
        self.generate_names = hook_names(("rot_k", "v"), range(self.n_layers))
        self.resume_names = hook_names(("rot_k", "v", "resid_pre", "z"), range(self.n_layers))

    def expect_heavy_use(self) -> None:
        linears = [linear for block in self.blocks for linear in block.linears] + self.readout.chunks
        if sum(weight.nbytes for linear in linears for weight, _ in linear.parts) <= self.budget // 2:
            for linear in linears:
                linear.pack_after(2048)

    def working_floats(self, length: int, start: int) -> int:
        per_row = 12 * self.d_model + 4 * self.d_mlp + 2 * self.n_heads * length + 2 * self.readout.width
        return (length - start) * per_row + 2 * length * self.d_model

    def multiplier(self, start: int) -> Callable[[Linear, Tensor], Tensor]:
        """How a pass that begins at position `start` applies its linear maps."""
        return Linear.__call__

    def _pass(self, positions: Int[Tensor, "#batch pos"], hooks: Hooks, past: Past | None, start: int) -> Pass:
        rotary = None if self.rotary is None else self.rotary(self.embedding, positions)
        return Pass(hooks, rotary, past, self.multiplier(start))

    def _attend(self, layer: int, x: Residual, step: Pass) -> Heads:
        block = self.blocks[layer]
        joint = step.multiply(block.qkv, block.attention_norm(x))
        parts = rearrange(joint, "b p (head d) -> b p head d", d=self.d_head).split(self.qkv_heads, 2)
        q, k, v = (step.tap(hook_name(site, layer), part) for site, part in zip("qkv", parts, strict=True))
        if step.rotary is not None:
            q, k = rotate(q, *step.rotary), rotate(k, *step.rotary)
        k = step.tap(hook_name("rot_k", layer), k)
        if step.past is not None:
            return step.past.attend(layer, q, k, v, block.scale)
        return attend(q, k, v, block.scale, step.hooks.get(hook_name("pattern", layer)))

    def _mix(self, layer: int, x: Residual, z: Heads, step: Pass) -> Residual:
        block = self.blocks[layer]
        z = step.tap(hook_name("z", layer), z)
        attention = step.tap(hook_name("attn_out", layer), step.multiply(block.attention_out, z.flatten(2)))
        middle = step.tap(hook_name("resid_mid", layer), x + attention)
        normed = block.mlp_norm(x if block.parallel else middle)
        hidden = block.activation(step.multiply(block.gate or block.mlp_in, normed))
        if block.gate is not None:
            hidden = hidden * step.multiply(block.mlp_in, normed)
        mlp = step.tap(hook_name("mlp_out", layer), step.multiply(block.mlp_out, hidden))
        return step.tap(hook_name("resid_post", layer), middle + mlp)

    def _through(self, tokens: Int[Tensor, "batch pos"], positions: Tensor, step: Pass) -> Residual:
        x = step.tap(EMBEDDING, F.embedding(tokens, self.embedding))
        if self.position_embedding is not None:
            x = x + self.position_embedding[positions]
        for layer in range(self.n_layers):
            x = step.tap(hook_name("resid_pre", layer), x)
            x = self._mix(layer, x, self._attend(layer, x, step), step)
        return step.tap(FINAL_NORM, self.final_norm(x))

    def _resumed(self, base: Run | None, start: int, length: int, hooks: Hooks) -> tuple[Tensor, Pass]:
        positions = torch.arange(start, length, device=self.device)[None]
        past = SharedPrefix(base, start) if base is not None and start else None
        return positions, self._pass(positions, hooks, past, start)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], hooks: Hooks, base: Run | None = None, start: int = 0
    ) -> Residual:
        return self._through(tokens[:, start:], *self._resumed(base, start, tokens.shape[1], hooks))

    def forward_patched(self, base: Run, variants: Sequence[Variant], start: int) -> Residual:
        """Each variant joins the batch at its first patched block, after that block's attention."""
        layers, order = entries(variants)
        _, step = self._resumed(base, start, len(base.tokens), {})
        step = replace(step, hooks=patch_hooks([variants[i] for i in order.tolist()], start))
        x = z = None
        for layer in range(int(layers[0]), self.n_layers):
            z = None if x is None else self._attend(layer, x, step)
            if joining := int((layers == layer).sum()):
                x = _extended(x, base["resid_pre", layer][start:], joining)
                z = _extended(z, base["z", layer][start:], joining)
            assert x is not None and z is not None
            x = self._mix(layer, x, z, step)
        assert x is not None
        return self.final_norm(x)[order.argsort()]

    def generate(self, runs: Sequence[Run], steps: int) -> list[list[int]]:
        lengths = torch.tensor([len(run.tokens) for run in runs], device=self.device)
        past = Transcripts(runs, self.n_layers, steps)
        output, chosen = torch.stack([run.prediction.output[-1:] for run in runs]), list[Tensor]()
        for done in range(steps):
            if done:
                # Rows that have filled the context go on at its last position; that part is cut below.
                positions = (lengths[:, None] + done - 1).clamp_max(self.context - 1)
                output = self._through(chosen[-1], positions, self._pass(positions, {}, past.advance(), 0))
            chosen.append(self.readout.predict(self.finite(output), best=True).best)
        rows = zip(torch.cat(chosen, 1).tolist(), lengths.tolist(), strict=True)
        return [row[: self.context - length + 1] for row, length in rows]


def entries(variants: Sequence[Variant]) -> torch.return_types.sort:
    """The variants' first patched blocks in increasing order, and which variant each belongs to."""
    return torch.tensor([min(patch.layer for patch in variant) for variant in variants]).sort(stable=True)


def _extended(batch: Tensor | None, row: Tensor, count: int) -> Tensor:
    rows = row.expand(count, *row.shape)
    return rows if batch is None else torch.cat([batch, rows])

"""Causal attention for the fused loop: from the start, after a shared prefix, and while generating."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Protocol

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.activations import Run

# Keys and values may have fewer heads than queries. Query head h then reads head h // (heads // kv_heads).
Heads = Float[Tensor, "batch pos head d_head"]


def rotate(x: Heads, cos: Float[Tensor, "#batch pos rotary"], sin: Float[Tensor, "#batch pos rotary"]) -> Heads:
    """Rotary embedding of the leading dimensions of each head."""
    width = cos.shape[-1]
    first, second = x[..., : width // 2], x[..., width // 2 : width]
    turned = torch.addcmul(x[..., :width] * cos[:, :, None], torch.cat([-second, first], -1), sin[:, :, None])
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def _causal_mask(queries: int, keys: int, like: Tensor) -> Float[Tensor, "query key"]:
    return like.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)


def _attend_fused(q: Heads, k: Heads, v: Heads, scale: float) -> Heads:
    queries, keys, grouped = q.shape[1], k.shape[1], q.shape[2] > k.shape[2]
    mask = None if queries == keys else _causal_mask(queries, keys, q)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped)
    return z.transpose(1, 2)


def attend(q: Heads, k: Heads, v: Heads, scale: float, on_pattern: Callable[[Tensor], Tensor] | None = None) -> Heads:
    """Attention of the last positions to all. The pattern is built only if a hook wants it."""
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    if on_pattern is None:
        if q.device.type != "cpu" or not 48 <= queries <= 1024 or q.requires_grad:
            return _attend_fused(q, k, v, scale)
        # At these sizes PyTorch computes the masked half as well. Bands of queries skip most of it.
        width, first = 32 * max(1, keys // 128), keys - queries
        edges = [first, *(edge for edge in range(width, keys - 8, width) if edge > first + 8), keys]
        bands = [_attend_fused(q[:, a - first : b - first], k[:, :b], v[:, :b], scale) for a, b in pairwise(edges)]
        return torch.cat(bands, 1)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = ((q.float() * scale) @ k.float().mT).add_(_causal_mask(queries, keys, q))
    return (on_pattern(scores.softmax(-1)).to(v.dtype) @ v).transpose(1, 2)


class Past(Protocol):
    """Keys and values of earlier positions."""

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scale: float) -> Heads: ...


class SharedPrefix:
    """The first `length` positions of one run, which every row of the batch continues."""

    def __init__(self, base: Run, length: int) -> None:
        self.base, self.length = base, length

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scale: float) -> Heads:
        keys, values = self.base["rot_k", layer][: self.length], self.base["v", layer][: self.length]
        batch, n = q.shape[:2]
        if self.length <= 2 * n:
            k, v = (torch.cat([old.expand(batch, -1, -1, -1), new], 1) for old, new in ((keys, k), (values, v)))
            return attend(q, k, v, scale)
        # Copying a long prefix for every row would cost more than the attention, so all rows read one copy.
        q = rearrange(q * scale, "b n (kv group) d -> kv b (group n) d", kv=k.shape[2]).contiguous()
        own = q @ rearrange(k, "b n kv d -> kv b d n") + _causal_mask(n, n, q).repeat(q.shape[2] // n, 1)
        shared = q.flatten(1, 2) @ rearrange(keys, "p kv d -> kv d p")
        pattern = torch.cat([shared, own.flatten(1, 2)], -1).softmax(-1)
        z = pattern[..., : self.length] @ rearrange(values, "p kv d -> kv p d")
        z = z.view_as(q) + pattern[..., self.length :].reshape(own.shape) @ rearrange(v, "b n kv d -> kv b n d")
        return rearrange(z, "kv b (group n) d -> b n (kv group) d", n=n)


class Transcripts:
    """Each row's own prompt, padded on the right, and after the padding the tokens generated so far."""

    def __init__(self, runs: Sequence[Run], n_layers: int, steps: int) -> None:
        lengths = [len(run.tokens) for run in runs]
        self.used = max(lengths)
        example = runs[0]["v", 0]
        shape = (len(runs), example.shape[1], self.used + steps, example.shape[2])
        self.stored = [(example.new_zeros(shape), example.new_zeros(shape)) for _ in range(n_layers)]
        self.mask = example.new_zeros(len(runs), 1, 1, shape[2])
        for row, (run, length) in enumerate(zip(runs, lengths, strict=True)):
            self.mask[row, ..., length : self.used] = -torch.inf
            for layer, buffers in enumerate(self.stored):
                for buffer, site in zip(buffers, ("rot_k", "v"), strict=True):
                    buffer[row, :, :length] = run[site, layer].transpose(0, 1)

    def advance(self) -> "Transcripts":
        """Make room for one more token."""
        self.used += 1
        return self

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, scale: float) -> Heads:
        keys, values = (buffer[:, :, : self.used] for buffer in self.stored[layer])
        keys[:, :, -1], values[:, :, -1] = k[:, 0], v[:, 0]
        # With one position, the query heads that share a key head can stand as its rows.
        q = rearrange(q, "b 1 (kv group) d -> b kv group d", kv=k.shape[2])
        z = F.scaled_dot_product_attention(q, keys, values, self.mask[..., : self.used], scale=scale)
        return rearrange(z, "b kv group d -> b 1 (kv group) d")

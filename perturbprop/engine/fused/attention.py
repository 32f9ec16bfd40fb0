"""Causal attention for the fused loop: from the start, or after each row's past.

Keys and values may have fewer heads than queries. Query head h then reads head h // (heads // kv_heads).
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from perturbprop.engine.batch import Heads, Past, Transcript


def rotate(x: Heads, cos: Float[Tensor, "#batch pos rotary"], sin: Float[Tensor, "#batch pos rotary"]) -> Heads:
    """Rotary embedding of the leading dimensions of each head."""
    width = cos.shape[-1]
    first, second = x[..., : width // 2], x[..., width // 2 : width]
    turned = torch.addcmul(x[..., :width] * cos[:, :, None], torch.cat([-second, first], -1), sin[:, :, None])
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def _causal_mask(queries: int, keys: int, like: Tensor) -> Float[Tensor, "query key"]:
    return like.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)


def _attend_fused(q: Heads, k: Heads, v: Heads, scale: float, mask: Tensor | None = None) -> Heads:
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    if mask is None and queries != keys:
        mask = _causal_mask(queries, keys, q)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if group > 1 and q.device.type != "cpu":
        # CUDA's fast kernels take grouped heads only in half precision and without a mask.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=group > 1)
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


def attend_after(past: Past, layer: int, q: Heads, k: Heads, v: Heads, scale: float) -> Heads:
    """Attention of new positions to themselves and to each row's past."""
    batch, n = q.shape[:2]
    if len(past.groups) == 1 and past.real is None and past.width > 2 * n and not isinstance(past, Transcript):
        base = past.groups[0].base
        return _attend_shared(base["keys", layer][: past.width], base["values", layer][: past.width], q, k, v, scale)
    k, v = past.extended("keys", layer, k), past.extended("values", layer, v)
    if past.real is None:
        return attend(q, k, v, scale)
    padding = ~F.pad(past.real[:batch], (0, n), value=True)[:, None, None]
    return _attend_fused(q, k, v, scale, _causal_mask(n, k.shape[1], q).masked_fill(padding, -torch.inf))


def _attend_shared(
    keys: Float[Tensor, "past kv d_head"],
    values: Float[Tensor, "past kv d_head"],
    q: Heads,
    k: Heads,
    v: Heads,
    scale: float,
) -> Heads:
    """Copying one long past for every row would cost more than the attention, so all rows read one copy."""
    n = q.shape[1]
    q = rearrange(q * scale, "b n (kv group) d -> kv b (group n) d", kv=k.shape[2]).contiguous()
    own = q @ rearrange(k, "b n kv d -> kv b d n") + _causal_mask(n, n, q).repeat(q.shape[2] // n, 1)
    shared = q.flatten(1, 2) @ rearrange(keys, "p kv d -> kv d p")
    pattern = torch.cat([shared, own.flatten(1, 2)], -1).softmax(-1)
    z = pattern[..., : len(keys)] @ rearrange(values, "p kv d -> kv p d")
    z = z.view_as(q) + pattern[..., len(keys) :].reshape(own.shape) @ rearrange(v, "b n kv d -> kv b n d")
    return rearrange(z, "kv b (group n) d -> b n (kv group) d", n=n)

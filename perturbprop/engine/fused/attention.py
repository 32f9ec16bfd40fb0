"""Computes causal attention for the fused engine, with or without a KV cache.

Under grouped-query attention, keys and values have fewer heads than queries. Query head h then reads key/value head
h // (heads // kv_heads).
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from perturbprop.engine.activations import Hook
from perturbprop.engine.kv_cache import Heads, KVCache

# For these numbers of queries, PyTorch's CPU kernel computes the masked half of the scores as well.
_BANDED_QUERY_COUNTS = range(48, 1025)
# A first or last band of at most this many queries is merged into its neighbour.
_THIN_BAND = 8


def rotate(x: Heads, cos: Float[Tensor, "#batch pos rotary"], sin: Float[Tensor, "#batch pos rotary"]) -> Heads:
    """Applies the rotary embedding to the leading dimensions of each head, and leaves any others as they are."""
    d_rotary = cos.shape[-1]
    first_half = x[..., : d_rotary // 2]
    second_half = x[..., d_rotary // 2 : d_rotary]
    quarter_turned = torch.cat([-second_half, first_half], -1)
    rotated = torch.addcmul(x[..., :d_rotary] * cos[:, :, None], quarter_turned, sin[:, :, None])
    if d_rotary == x.shape[-1]:
        return rotated
    return torch.cat([rotated, x[..., d_rotary:]], -1)


def attend(q: Heads, k: Heads, v: Heads, scale: float, pattern_hook: Hook | None = None) -> Heads:
    """Returns each head's output, z. If there are fewer queries than keys, they belong to the last positions.

    The attention pattern is built only if there is a hook for it.
    """
    if pattern_hook is not None:
        return _attend_with_pattern(q, k, v, scale, pattern_hook)
    if q.device.type == "cpu" and q.shape[1] in _BANDED_QUERY_COUNTS and not q.requires_grad:
        return _attend_in_bands(q, k, v, scale)
    return _attend_with_sdpa(q, k, v, scale)


def attend_with_cache(kv_cache: KVCache, layer: int, q: Heads, k: Heads, v: Heads, scale: float) -> Heads:
    """Returns each head's output, z, at new positions that also attend to the cached ones."""
    n_rows, n_new = q.shape[:2]
    has_one_prefix = len(kv_cache.prefixes) == 1 and kv_cache.mask is None
    if has_one_prefix and kv_cache.width > 2 * n_new:
        base = kv_cache.prefixes[0].base
        prefix_keys = base["keys", layer][: kv_cache.width]
        prefix_values = base["values", layer][: kv_cache.width]
        return _attend_to_shared_prefix(prefix_keys, prefix_values, q, k, v, scale)

    k = kv_cache.extended("keys", layer, k)
    v = kv_cache.extended("values", layer, v)
    if n_new == 1:
        return _attend_from_one_position(q, k, v, scale, kv_cache.mask)
    if kv_cache.mask is None:
        return attend(q, k, v, scale)
    is_padding = ~F.pad(kv_cache.mask[:n_rows], (0, n_new), value=True)
    mask = _causal_mask(n_new, k.shape[1], like=q).masked_fill(is_padding[:, None, None], -torch.inf)
    return _attend_with_sdpa(q, k, v, scale, mask)


def _attend_from_one_position(
    q: Heads, k: Heads, v: Heads, scale: float, is_real: Bool[Tensor, "batch cached"] | None
) -> Heads:
    """Attends as in a generation step. A group's heads count as the queries of its one key/value head.

    That way the cache is read once and never repeated, and it is reading the cache that such a step waits for.
    """
    mask = None if is_real is None else F.pad(is_real[: len(q)], (0, 1), value=True)[:, None, None]
    by_group = rearrange(q, "batch 1 (kv group) d -> batch kv group d", kv=k.shape[2])
    z = F.scaled_dot_product_attention(by_group, k.transpose(1, 2), v.transpose(1, 2), mask, scale=scale)
    return rearrange(z, "batch kv group d -> batch 1 (kv group) d")


def _causal_mask(n_queries: int, n_keys: int, like: Tensor) -> Float[Tensor, "query key"]:
    """Returns the mask to add to the scores of the last `n_queries` positions: -inf at later keys, and otherwise 0."""
    return like.new_full((n_queries, n_keys), -torch.inf).triu_(n_keys - n_queries + 1)


def _attend_with_sdpa(
    q: Heads, k: Heads, v: Heads, scale: float, mask: Float[Tensor, "*batch query key"] | None = None
) -> Heads:
    """Attends with PyTorch's own kernel. The mask is causal unless one is given."""
    n_queries = q.shape[1]
    n_keys = k.shape[1]
    group_size = q.shape[2] // k.shape[2]
    if mask is None and n_queries != n_keys:
        # `is_causal` would take the queries for the first positions, and not the last.
        mask = _causal_mask(n_queries, n_keys, like=q)

    q = q.transpose(1, 2)
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    is_grouped = group_size > 1
    if is_grouped and q.device.type != "cpu":
        # CUDA's fast kernels take grouped heads only in half precision and without a mask.
        k = k.repeat_interleave(group_size, 1)
        v = v.repeat_interleave(group_size, 1)
        is_grouped = False
    z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped)
    return z.transpose(1, 2)


def _attend_in_bands(q: Heads, k: Heads, v: Heads, scale: float) -> Heads:
    """Attends one band of queries at a time, to the keys up to the band's end, which skips most masked scores."""
    n_keys = k.shape[1]
    first_query = n_keys - q.shape[1]
    band_size = 32 * max(1, n_keys // 128)
    cuts = [cut for cut in range(band_size, n_keys - _THIN_BAND, band_size) if cut > first_query + _THIN_BAND]

    bands = []
    for start, stop in pairwise([first_query, *cuts, n_keys]):
        queries = q[:, start - first_query : stop - first_query]
        bands.append(_attend_with_sdpa(queries, k[:, :stop], v[:, :stop], scale))
    return torch.cat(bands, 1)


def _attend_with_pattern(q: Heads, k: Heads, v: Heads, scale: float, pattern_hook: Hook) -> Heads:
    """Attends through an explicit pattern, which the hook may read or replace."""
    n_queries = q.shape[1]
    n_keys = k.shape[1]
    group_size = q.shape[2] // k.shape[2]

    q = q.transpose(1, 2)
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if group_size > 1:
        k = k.repeat_interleave(group_size, 1)
        v = v.repeat_interleave(group_size, 1)
    scores = (q * scale) @ k.mT
    scores.add_(_causal_mask(n_queries, n_keys, like=q))
    pattern = pattern_hook(scores.softmax(-1))
    return (pattern @ v).transpose(1, 2)


def _attend_to_shared_prefix(
    prefix_keys: Float[Tensor, "prefix kv d_head"],
    prefix_values: Float[Tensor, "prefix kv d_head"],
    q: Heads,
    k: Heads,
    v: Heads,
    scale: float,
) -> Heads:
    """Attends to one copy of a prefix that all rows share, since a copy for each would cost more than the attention.

    The prefix and the rows' new positions are scored separately, and share one softmax.
    """
    n_new = q.shape[1]
    n_prefix = len(prefix_keys)
    n_kv_heads = k.shape[2]
    group_size = q.shape[2] // n_kv_heads

    q = rearrange(q * scale, "batch new (kv group) d -> kv batch (group new) d", kv=n_kv_heads).contiguous()
    causal_mask = _causal_mask(n_new, n_new, like=q).repeat(group_size, 1)
    new_scores = q @ rearrange(k, "batch new kv d -> kv batch d new") + causal_mask
    prefix_scores = q.flatten(1, 2) @ rearrange(prefix_keys, "prefix kv d -> kv d prefix")

    pattern = torch.cat([prefix_scores, new_scores.flatten(1, 2)], -1).softmax(-1)
    prefix_pattern = pattern[..., :n_prefix]
    new_pattern = pattern[..., n_prefix:].reshape(new_scores.shape)

    from_prefix = prefix_pattern @ rearrange(prefix_values, "prefix kv d -> kv prefix d")
    from_new = new_pattern @ rearrange(v, "batch new kv d -> kv batch new d")
    z = from_prefix.view_as(q) + from_new
    return rearrange(z, "kv batch (group new) d -> batch new (kv group) d", new=n_new)

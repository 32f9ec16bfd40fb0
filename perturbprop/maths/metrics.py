"""Measures of geometry, attention and text distance."""

import math

import torch
from jaxtyping import Float, Int
from rapidfuzz.distance import Levenshtein
from torch import Tensor


def text_distance(first: str, second: str) -> float:
    """Returns the Levenshtein distance in characters, divided by the longer length. It lies in [0, 1]."""
    return Levenshtein.normalized_distance(first, second)


def kept_dimensions(clean: Float[Tensor, "*batch pos d"], drop: int) -> Float[Tensor, "*batch 1 d"]:
    """Returns a 0/1 mask without the `drop` dimensions of most variance, which would otherwise be all that is seen."""
    spread = (clean - clean.mean(-2, keepdim=True)).square().sum(-2, keepdim=True)
    return torch.ones_like(spread).scatter_(-1, spread.topk(drop, dim=-1).indices, 0.0)


def gram_matrix(points: Float[Tensor, "*batch pos d"]) -> Float[Tensor, "*batch pos pos"]:
    """Returns the inner products of the points, about their mean."""
    points = points - points.mean(-2, keepdim=True)
    return points @ points.mT


def centred_gram(gram: Float[Tensor, "*batch pos pos"], debiased: bool) -> Float[Tensor, "*batch pos pos"]:
    """Returns a `gram_matrix`, centred so that the inner product of two of them is proportional to their HSIC.

    With `debiased` this is the U-centring of Székely and Rizzo (2014), which gives the unbiased HSIC of Song
    et al. (2012). The sums cancel, and so are taken in float64.
    """
    gram = gram.to(torch.float64, copy=True)
    if not debiased:
        return gram
    n = gram.shape[-1]
    gram.diagonal(dim1=-2, dim2=-1).zero_()
    means = gram.sum(-1, keepdim=True) / (n - 2)
    means -= means.sum(-2, keepdim=True) / (2 * (n - 1))
    gram -= means
    gram -= means.mT
    gram.diagonal(dim1=-2, dim2=-1).zero_()
    return gram


def gram_alignment(
    first: Float[Tensor, "*batch pos pos"], second: Float[Tensor, "*batch pos pos"]
) -> Float[Tensor, "*batch"]:
    """Returns linear CKA, HSIC(x, y) / sqrt(HSIC(x, x) HSIC(y, y)), from centred Gram matrices (Kornblith et al. 2019).

    The biased form is in [0, 1]. The debiased form is near 0 on independent data, and can be negative.
    It is missing where one side has no variance.
    """
    first = first.flatten(-2)
    second = second.flatten(-2)
    return torch.linalg.vecdot(first, second) / (first.norm(dim=-1) * second.norm(dim=-1))


def cosine(x: Float[Tensor, "*batch d"], y: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch"]:
    """Returns the cosine of each pair of rows, in [-1, 1]."""
    return (torch.linalg.vecdot(x, y) / (x.norm(dim=-1) * y.norm(dim=-1))).clamp(-1, 1)


def twonn(points: Float[Tensor, "n d"]) -> float:
    """Returns the intrinsic dimension N / sum(ln(r2 / r1)) from the two nearest neighbours (Facco et al. 2017).

    Repeats of a point are dropped, since r1 = 0 has no logarithm. With under three distinct points it is missing.
    """
    cloud = points.double()
    if len(cloud) < 3:
        return math.nan
    cloud = cloud - cloud.mean(0)
    squared_norms = cloud.square().sum(1)
    norm_sums = squared_norms[:, None] + squared_norms
    squared_distances = torch.addmm(norm_sums, cloud, cloud.T, alpha=-2).fill_diagonal_(math.inf)
    nearest, second_nearest = squared_distances.topk(2, largest=False).values.T
    # Squared distances this small are rounding: float32 holds seven digits of a coordinate.
    if (nearest <= 2e-12 * squared_norms).any():
        repeats = (squared_distances <= 1e-12 * norm_sums).tril().any(1)
        if repeats.any():
            return twonn(cloud[~repeats])
    sum_of_logs = float((second_nearest / nearest).log().sum()) / 2  # halved, since the distances are squared
    return len(cloud) / sum_of_logs if sum_of_logs > 0 else math.nan


def span_entropy(
    pattern: Float[Tensor, "*batch query key"], ends: Int[Tensor, " span"], first: int
) -> Float[Tensor, "*batch row"]:
    """Returns the normalized entropy, in [0, 1], of the attention rows at `ends[first:]`.

    Keys are first summed into the spans that end at `ends`. Row t of the spans is divided by ln(t + 1), so
    `first` is at least 1.
    """
    if pattern.shape[-1] == len(ends):  # every span is one token
        rows = pattern[..., first:, :].float()
    else:
        rows = merge_keys(pattern.index_select(-2, ends[first:]).float(), ends)
    # The floor makes 0 ln 0 come out as 0.
    entropy = -rows.clamp_min(1e-30).log_().mul_(rows).sum(-1)
    return entropy / torch.arange(first + 1, len(ends) + 1, device=rows.device).log()


def merge_keys(rows: Float[Tensor, "*batch key"], ends: Int[Tensor, " span"]) -> Float[Tensor, "*batch span"]:
    """Sums attention into the spans that end at `ends`. Keys after the last end are left out."""
    keys = torch.arange(rows.shape[-1], device=rows.device)
    span_of_key = torch.searchsorted(ends.contiguous(), keys)
    membership = span_of_key[:, None] == torch.arange(len(ends), device=rows.device)
    return rows @ membership.to(rows.dtype)

"""Sends indices and tokens to the model's device, and fetches results from it.

A plain `.to(device)` makes the host wait until a GPU has done all the work that is queued for it. So does indexing a
GPU's tensor with a NumPy array or a CPU tensor. The uploads here do not wait. A download has to, so many share one.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

_REMEMBERED_UPLOADS = 1024


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Returns the values on a device. CUDA takes its own copy of them before this returns, and MPS might not."""
    tensor = torch.as_tensor(values)
    is_safe = tensor.device.type == "cpu" and device.type != "mps"
    return tensor.to(device, non_blocking=is_safe)


def upload_together(tree: Any, device: torch.device) -> Any:
    """Returns nested lists and tuples of flat NumPy arrays of indices as tensors on a device, from one transfer."""
    arrays, structure = tree_flatten(tree)
    joined = upload(np.concatenate(arrays), device)
    return tree_unflatten(joined.split([len(array) for array in arrays]), structure)


def constant(integers: ArrayLike | Tensor, device: torch.device) -> Int[Tensor, "*shape"]:
    """Returns integers on a device, to which equal ones are sent only once. The result must not be changed."""
    if isinstance(integers, Tensor) and integers.device.type != "cpu":
        return integers.to(device)
    array = np.asarray(integers, dtype=np.int64)
    if device.type == "cpu":
        return torch.from_numpy(array)
    return _uploaded_once(array.tobytes(), array.shape, device)


@lru_cache(maxsize=_REMEMBERED_UPLOADS)
def _uploaded_once(content: bytes, shape: tuple[int, ...], device: torch.device) -> Int[Tensor, "*shape"]:
    return upload(np.frombuffer(content, np.int64).reshape(shape).copy(), device)


def as_index(positions: ArrayLike | Tensor, device: torch.device) -> slice | Int[Tensor, " chosen"]:
    """Returns an index that selects these positions. If they are consecutive it is a slice, which gives a view."""
    array = np.asarray(positions)
    if len(array) > 0 and array[0] >= 0 and (np.diff(array) == 1).all():
        return slice(int(array[0]), int(array[-1]) + 1)
    return constant(array, device)


def select(values: Tensor, positions: ArrayLike | Tensor) -> Tensor:
    """Returns `values[positions]`, for positions that are on the host. The result may be a view."""
    return values[as_index(positions, values.device)]


def download[Tree](tree: Tree) -> Tree:
    """Returns nested lists, tuples and dicts with all their float32 tensors on the host, from one transfer."""
    leaves, structure = tree_flatten(tree)
    remote = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.device.type != "cpu"}
    if not remote:
        return tree
    joined = torch.cat([tensor.flatten() for tensor in remote.values()]).cpu()
    pieces = joined.split([tensor.numel() for tensor in remote.values()])
    local = {key: piece.view(tensor.shape) for (key, tensor), piece in zip(remote.items(), pieces, strict=True)}
    return tree_unflatten([local.get(id(leaf), leaf) for leaf in leaves], structure)

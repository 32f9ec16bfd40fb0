"""Decides, before any weight is fetched, which dtype a model is loaded in and whether it fits at all."""

from contextvars import ContextVar
from typing import NamedTuple

import torch
lazy from transformers import AutoModelForCausalLM, PretrainedConfig

from perturbprop.engine.architecture import HALF_DTYPES, dtype_name, skeleton
from perturbprop.engine.memory import GIB, free_bytes
from perturbprop.errors import InputError

# The weights are loaded in float32 if they then take at most this share of the free memory.
_MOST_SHARE_FOR_FLOAT32 = 0.5
# Running a model takes at least about this share of its weights' size more, and for a large one up to this many bytes.
_LEAST_SPARE_SHARE = 0.25
_MOST_SPARE_BYTES = GIB

# How many processes on this machine each load a copy of the model, as a study's workers do at the same moment.
COPIES_ON_HOST = ContextVar("COPIES_ON_HOST", default=1)


class _Checkpoint(NamedTuple):
    n_weights: int
    dtype: torch.dtype

    def size(self, dtype: torch.dtype) -> int:
        return self.n_weights * dtype.itemsize

    def needs(self, dtype: torch.dtype) -> float:
        return self.size(dtype) + min(_LEAST_SPARE_SHARE * self.size(dtype), _MOST_SPARE_BYTES)


def loading_dtype(
    name: str, config: PretrainedConfig | None, asked: torch.dtype | None, device: torch.device, trust_remote_code: bool
) -> torch.dtype:
    """Returns the dtype to load a model in, or refuses one that does not fit on the device.

    Unless one is `asked` for, that is float32 where it fits with room to spare, and otherwise the checkpoint's own.
    Either holds the checkpoint's numbers exactly, so the choice changes no result.
    """
    checkpoint = None if config is None else _describe(config, trust_remote_code)
    if checkpoint is None:
        return asked or torch.float32
    free = free_bytes(device)
    n_copies = COPIES_ON_HOST.get() if device.type == "cpu" else 1
    has_room_to_spare = n_copies * checkpoint.size(torch.float32) <= _MOST_SHARE_FOR_FLOAT32 * free
    dtype = asked or (torch.float32 if has_room_to_spare else checkpoint.dtype)
    if checkpoint.needs(dtype) > free:
        raise InputError(
            f"{name} does not fit: its weights take {_gigabytes(checkpoint.size(dtype))} in {dtype_name(dtype)}, "
            f"running it needs {_gigabytes(checkpoint.needs(dtype))}, and {_gigabytes(free)} are free on {device}. "
            f"{_remedy(checkpoint, free)}"
        )
    return dtype


def checkpoint_dtype(config: PretrainedConfig | None) -> torch.dtype:
    """Returns the dtype that a checkpoint says it was saved in."""
    dtype = getattr(config, "dtype", None)
    return dtype if dtype in HALF_DTYPES else torch.float32


def _describe(config: PretrainedConfig, trust_remote_code: bool) -> _Checkpoint | None:
    """Returns None where the config does not tell the size, as that of a quantized checkpoint does not."""
    if getattr(config, "quantization_config", None) is not None:
        return None
    try:
        model = skeleton(AutoModelForCausalLM, config, trust_remote_code=trust_remote_code)
    except ValueError:  # TransformerLens loads some models with another class
        return None
    return _Checkpoint(model.num_parameters(), checkpoint_dtype(config))


def _remedy(checkpoint: _Checkpoint, free: int) -> str:
    half_size = _gigabytes(checkpoint.size(torch.bfloat16))
    if checkpoint.needs(torch.bfloat16) > free:
        return "Free some memory, or use another device or a smaller model."
    if checkpoint.dtype in HALF_DTYPES:
        return (
            f"Drop dtype: the checkpoint's own {dtype_name(checkpoint.dtype)} takes {half_size}, for the same results."
        )
    return f"With dtype='bfloat16', which rounds the weights, they take {half_size}."


def _gigabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:.3g} GB"

"""Recovers the constants that a model computes for itself, and that half precision has rounded.

Rotary frequencies and Gemma's embedding scale are such constants. They are in no checkpoint, so a float32 model has
them exactly, while loading or casting to bfloat16 can leave them with three digits.
"""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
lazy from transformer_lens.model_bridge import TransformerBridge
lazy from transformers import PreTrainedModel

from perturbprop.engine.architecture import HALF_DTYPES, skeleton

_CONSTANTS: WeakKeyDictionary[nn.Module, list[tuple[str, Tensor]]] = WeakKeyDictionary()


def exact_buffers(bridge: TransformerBridge) -> dict[int, Tensor]:
    """Returns, by the `id` of each rounded constant, its float32 values. One that the user has changed is left out."""
    model = bridge.original_model
    if not isinstance(model, PreTrainedModel):
        return {}
    exact = {}
    for module, name in _computed_buffers(model):
        buffer = module._buffers[name]
        if buffer is None or buffer.dtype not in HALF_DTYPES or buffer.is_meta:
            continue
        for constant_name, constant in _float32_constants(model):
            if constant_name == name and torch.equal(constant.to(buffer), buffer):
                exact[id(buffer)] = constant.to(buffer.device)
                break
    return exact


def _computed_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields the module and name of each floating-point buffer that checkpoints leave out."""
    for module in model.modules():
        for name in sorted(module._non_persistent_buffers_set):
            buffer = module._buffers.get(name)
            if buffer is not None and buffer.is_floating_point():
                yield module, name


def _float32_constants(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Has Hugging Face compute the buffers as it does on loading, in a float32 twin of the model without weights."""
    if model not in _CONSTANTS:
        twin = skeleton(type(model), model.config)
        places = list(_computed_buffers(twin))
        for module, name in places:
            # A buffer that Hugging Face does not fill stays NaN, and so equals nothing.
            module._buffers[name] = torch.full_like(getattr(module, name), torch.nan, device="cpu")
        twin.initialize_weights()
        _CONSTANTS[model] = [(name, getattr(module, name)) for module, name in places]
    return _CONSTANTS[model]

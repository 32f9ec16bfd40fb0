"""What a bridge's model has and lacks: a Hugging Face config, attention in each layer, weights in memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from perturbprop.engine.activations import hook_name

NO_ATTENTION = "this layer has no attention"


def hf_config(bridge: Any) -> Any:
    """None for TransformerLens's native models, such as gelu-2l."""
    return getattr(bridge.original_model, "config", None)


def layers_with(bridge: Any, site: str) -> list[int]:
    """The layers that have a site. Hybrids lack attention in some, and attention-only models lack the MLP in all."""
    known = bridge.hook_dict
    return [layer for layer in range(bridge.cfg.n_layers) if hook_name(site, layer) in known]


def stop_tokens(bridge: Any) -> frozenset[int]:
    """Every id that ends a generation. A chat model's end of turn is often not its tokenizer's end of text."""
    settings = getattr(bridge.original_model, "generation_config", None)
    listed = getattr(settings, "eos_token_id", None)
    found = [bridge.tokenizer.eos_token_id, *(listed if isinstance(listed, list | tuple) else [listed])]
    return frozenset(token for token in found if token is not None)


def is_offloaded(bridge: Any) -> bool:
    """Whether a `device_map` keeps some weights out of memory until their module runs."""
    return any(weight.is_meta for weight in bridge.original_model.parameters())


def input_device(bridge: Any) -> torch.device:
    """Where tokens go. TransformerLens runs offloaded modules on the CPU only."""
    device = bridge.embed.original_component.weight.device
    return torch.device("cpu") if device.type == "meta" else device


def own_weight(module: Any, name: str = "weight") -> Tensor:
    """A module's weight, fetched if it is offloaded."""
    weight = getattr(module, name)
    if not weight.is_meta:
        return weight.detach()
    from accelerate.utils import align_module_device

    with align_module_device(module):
        return getattr(module, name).detach()


def all_weights(bridge: Any) -> Iterator[Tensor]:
    """Each distinct weight in turn, so that an offloaded model is never in memory whole."""
    seen = set()
    for module in bridge.original_model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) not in seen:
                seen.add(id(weight))
                yield own_weight(module, name) if weight.is_meta else weight.detach()

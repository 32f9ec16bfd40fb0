"""What a bridge's model has and lacks: a Hugging Face config, attention in each layer, weights in memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
lazy from accelerate.utils import align_module_device

from perturbprop.graph.sites import hook_name

NO_ATTENTION = "this layer has no attention"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Where the hooks come from that are part of a model as it is booted.
_LIBRARIES = (
    "transformers.",
    "transformer_lens.model_bridge.component_setup",
    "transformer_lens.model_bridge.generalized_components.",
    "transformer_lens.model_bridge.supported_architectures.",
)


def hf_config(bridge: Any) -> Any:
    """None for TransformerLens's native models, such as gelu-2l."""
    return getattr(bridge.original_model, "config", None)


def layers_with(bridge: Any, activation: str) -> list[int]:
    """The layers that have an activation. Hybrids lack attention in some, and attention-only models lack the MLP."""
    known = bridge.hook_dict
    return [layer for layer in range(bridge.cfg.n_layers) if hook_name(activation, layer) in known]


def unit_counts(bridge: Any) -> dict[str, int]:
    """How many of each `Site.unit` a layer has."""
    config = bridge.cfg
    # The config's own width of the MLP is not always its true one.
    outputs = [getattr(getattr(block, "mlp", None), "out", None) for block in bridge.blocks]
    widths = [affine(out)[0].shape[1] for out in outputs[-1:] if hasattr(out, "original_component")]
    heads = {"head": config.n_heads, "kv_head": config.n_key_value_heads or config.n_heads}
    return heads | {"neuron": widths[0] if widths else 1}


def stop_tokens(bridge: Any) -> frozenset[int]:
    """Every id that ends a generation. A chat model's end of turn is often not its tokenizer's end of text."""
    settings = getattr(bridge.original_model, "generation_config", None)
    listed = getattr(settings, "eos_token_id", None)
    found = [bridge.tokenizer.eos_token_id, *(listed if isinstance(listed, list | tuple) else [listed])]
    return frozenset(token for token in found if token is not None)


def is_spread(bridge: Any) -> bool:
    """Whether a `device_map` put the weights on several devices, or keeps some out of memory until they are used."""
    devices = {device for device, _ in placements(bridge)}
    return len(devices) > 1 or torch.device("meta") in devices


def input_device(bridge: Any) -> torch.device:
    """Where tokens go. TransformerLens runs offloaded modules on the CPU only."""
    device = bridge.embed.original_component.weight.device
    return torch.device("cpu") if device.type == "meta" else device


def own_weight(module: Any, name: str = "weight") -> Tensor:
    """A module's weight, fetched if it is offloaded."""
    weight = getattr(module, name)
    if not weight.is_meta:
        return weight.detach()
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


def all_modules(bridge: Any) -> list[torch.nn.Module]:
    """Every module of a bridge and its model.

    The bridge's own `modules()` leaves out the Hugging Face model's outer ones, such as its embedding dropout. It also
    builds each one's name, which for thousands of hook points takes longer than a short prompt's pass.
    """
    found = dict.fromkeys(waiting := [bridge, bridge.original_model])
    while waiting:
        children = [child for child in waiting.pop()._modules.values() if child is not None and child not in found]
        found.update(dict.fromkeys(children))
        waiting += children
    return list(found)


def placements(bridge: Any) -> set[tuple[torch.device, torch.dtype]]:
    """The devices and dtypes that the weights have. An offloaded one is on the device `meta`."""
    weights = (weight for module in all_modules(bridge) for weight in module._parameters.values())
    return {(weight.device, weight.dtype) for weight in weights if weight is not None}


class UserHook(NamedTuple):
    """A hook that the user attached to a model, through TransformerLens or PyTorch."""

    module: int  # its module's place in `all_modules`
    when: str  # PyTorch's name for the module's table of such hooks
    function: Callable[..., Any]
    key: int  # PyTorch gives each hook that is attached a new one


def user_hooks(bridge: Any) -> Iterator[UserHook]:
    """Every attached hook, apart from the forward hooks with which the libraries make up the model."""
    for place, module in enumerate(all_modules(bridge)):
        for when in _HOOK_TABLES:
            for key, hook in vars(module)[when].items():
                function = _unwrapped(module, key, hook)
                home = getattr(getattr(function, "func", function), "__module__", None) or ""
                if "backward" in when or not home.startswith(_LIBRARIES):
                    yield UserHook(place, when, function, key)


def _unwrapped(module: torch.nn.Module, key: int, hook: Callable[..., Any]) -> Callable[..., Any]:
    """A hook point wraps each hook in a function of TransformerLens's, and lists the original beside it."""
    handles = [*vars(module).get("fwd_hooks", ()), *vars(module).get("bwd_hooks", ())]
    return next((handle.user_hook for handle in handles if handle.hook.id == key), hook)


def has_user_hooks(bridge: Any) -> bool:
    return any(user_hooks(bridge))


def affine(component: Any) -> tuple[Float[Tensor, "d_out d_in"], Tensor | None]:
    """Views of a linear component's weight and bias."""
    module = component.original_component
    weight, bias = own_weight(module), getattr(module, "bias", None)
    return weight.T if type(module).__name__ == "Conv1D" else weight, None if bias is None else bias.detach()


def linear_part(component: Any, width: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A norm's centring and gains, found by calling it, since architectures store their gains differently."""
    module = component.original_component
    weight = next(module.parameters(), torch.empty(0, device=device))  # OLMo's norm has no weights
    # Mean zero, and so large that the norm's epsilon does not matter.
    signs = torch.ones(width, device=weight.device).index_fill_(0, torch.arange(0, width, 2, device=weight.device), -1)
    probes = (100 * torch.stack([signs, -signs, signs.abs(), -signs.abs()])).to(weight.dtype)
    up, down, high, low = module.forward(probes).float()
    gain = (up - down) / 2 * signs
    centres = (high - low).abs().max() < gain.abs().max() / 2
    return lambda x: (x - x.mean(-1, keepdim=True) if centres else x) * gain

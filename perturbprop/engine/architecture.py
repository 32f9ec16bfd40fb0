"""Finds out what a bridge's model has and lacks: a Hugging Face config, attention in each layer, weights, hooks."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
lazy from accelerate.utils import align_module_device
lazy from transformer_lens.model_bridge import TransformerBridge
lazy from transformers import PretrainedConfig, PreTrainedModel

from perturbprop.errors import InputError
from perturbprop.graph.sites import hook_name

HALF_DTYPES = (torch.bfloat16, torch.float16)
NO_ATTENTION = "this layer has no attention"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Where the hooks come from that are part of a model as it is booted.
_LIBRARIES = (
    "transformers.",
    "transformer_lens.model_bridge.component_setup",
    "transformer_lens.model_bridge.generalized_components.",
    "transformer_lens.model_bridge.supported_architectures.",
)


def hf_config(bridge: TransformerBridge) -> PretrainedConfig | None:
    """Returns the Hugging Face config, which TransformerLens's native models, such as gelu-2l, do not have."""
    return getattr(bridge.original_model, "config", None)


def skeleton(model_class: type, config: PretrainedConfig, **options: object) -> PreTrainedModel:
    """Builds a float32 model whose weights have their shapes and take no memory. The class may be an `Auto` one."""
    build = getattr(model_class, "from_config", None) or model_class._from_config  # type: ignore[attr-defined]
    with torch.device("meta"):
        return build(copy.deepcopy(config), dtype=torch.float32, **options)


def dtype_name(dtype: torch.dtype | str) -> str:
    """Returns a name such as `float32`."""
    return str(dtype).removeprefix("torch.")


def stored_dtype(bridge: TransformerBridge) -> torch.dtype:
    """Returns the dtype that the weights are stored in, or in a quantized model, those that are not quantized."""
    return bridge.embed.original_component.weight.dtype


def is_quantized(bridge: TransformerBridge) -> bool:
    """Returns whether some weights are stored in a packed form, which only their own modules can multiply by."""
    if getattr(bridge.original_model, "hf_quantizer", None) is not None:
        return True
    return not all(_is_plain_dtype(dtype) for _, dtype in placements(bridge))


def blocks_gradients(bridge: TransformerBridge) -> bool:
    """Returns whether 4-bit layers use the kernel without a backward pass that bitsandbytes has for some CPUs."""
    if input_device(bridge).type != "cpu":
        return False
    return any(vars(module).get("support_avx512bf16_for_cpu") for module in all_modules(bridge))


def _is_plain_dtype(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize >= 2


def layers_with(bridge: TransformerBridge, activation: str) -> list[int]:
    """Returns the layers that have an activation. Hybrids lack attention in some, and some models have no MLP."""
    known = bridge.hook_dict
    return [layer for layer in range(bridge.cfg.n_layers) if hook_name(activation, layer) in known]


def node_counts(bridge: TransformerBridge) -> dict[str, int]:
    """Returns how many nodes a layer has of each kind that `Site.divided_into` can name."""
    config = bridge.cfg
    return {"head": config.n_heads, "kv_head": config.n_key_value_heads or config.n_heads, "neuron": _mlp_width(bridge)}


def _mlp_width(bridge: TransformerBridge) -> int:
    """Reads the width from the last MLP, since the config's own is not always the true one."""
    mlp = getattr(bridge.blocks[-1], "mlp", None)
    output = getattr(mlp, "out", None)
    if output is None or not hasattr(output, "original_component"):
        return 1
    # A quantized weight is packed into another shape, so the module's own count comes first.
    if (in_features := getattr(output.original_component, "in_features", None)) is not None:
        return in_features
    weight, _ = affine(output)
    return weight.shape[1]


def stop_tokens(bridge: TransformerBridge) -> frozenset[int]:
    """Returns every id that ends a generation. A chat model's end of turn is often not its tokenizer's end of text."""
    settings = getattr(bridge.original_model, "generation_config", None)
    listed = getattr(settings, "eos_token_id", None)
    if not isinstance(listed, list | tuple):
        listed = [listed]
    return frozenset(token for token in (bridge.tokenizer.eos_token_id, *listed) if token is not None)


def is_spread(bridge: TransformerBridge) -> bool:
    """Returns whether a `device_map` put the weights on several devices, or keeps some out of memory until used."""
    devices = {device for device, _ in placements(bridge)}
    return len(devices) > 1 or torch.device("meta") in devices


def input_device(bridge: TransformerBridge) -> torch.device:
    """Returns the device that tokens go to. TransformerLens runs offloaded modules on the CPU only."""
    device = bridge.embed.original_component.weight.device
    return torch.device("cpu") if device.type == "meta" else device


def own_weight(module: nn.Module, name: str = "weight") -> Tensor:
    """Returns a module's weight, fetched if it is offloaded."""
    weight = getattr(module, name)
    if not weight.is_meta:
        return weight.detach()
    with align_module_device(module):
        return getattr(module, name).detach()


def all_weights(bridge: TransformerBridge) -> Iterator[Tensor]:
    """Yields each distinct weight in turn, so that an offloaded model is never in memory whole."""
    seen = set()
    for module in bridge.original_model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) not in seen:
                seen.add(id(weight))
                yield own_weight(module, name) if weight.is_meta else weight.detach()


def all_modules(bridge: TransformerBridge) -> list[nn.Module]:
    """Returns every module of a bridge and its model.

    The bridge's own `modules()` leaves out the Hugging Face model's outer ones, such as its embedding dropout. It also
    builds each one's name, which for thousands of hook points takes longer than a short prompt's pass.
    """
    waiting = [bridge, bridge.original_model]
    found = dict.fromkeys(waiting)
    while waiting:
        children = [child for child in waiting.pop()._modules.values() if child is not None and child not in found]
        found.update(dict.fromkeys(children))
        waiting += children
    return list(found)


def placements(bridge: TransformerBridge) -> set[tuple[torch.device, torch.dtype]]:
    """Returns the devices and dtypes that the weights have. An offloaded one is on the device `meta`."""
    weights = (weight for module in all_modules(bridge) for weight in module._parameters.values())
    return {(weight.device, weight.dtype) for weight in weights if weight is not None}


class UserHook(NamedTuple):
    """A hook that the user attached to a model, through TransformerLens or PyTorch."""

    module: int  # its module's place in `all_modules`
    when: str  # PyTorch's name for the module's table of such hooks
    function: Callable[..., Any]
    key: int  # PyTorch gives each hook that is attached a new one


def user_hooks(bridge: TransformerBridge) -> Iterator[UserHook]:
    """Yields every attached hook, apart from the forward hooks with which the libraries make up the model."""
    for place, module in enumerate(all_modules(bridge)):
        for when in _HOOK_TABLES:
            for key, hook in vars(module)[when].items():
                function = _unwrapped(module, key, hook)
                if "backward" in when or not _defining_module(function).startswith(_LIBRARIES):
                    yield UserHook(place, when, function, key)


def _defining_module(function: Callable[..., Any]) -> str:
    """Returns the name of the Python module that defines a function, or the function inside a `partial`."""
    inner = getattr(function, "func", function)
    return getattr(inner, "__module__", None) or ""


def _unwrapped(module: nn.Module, key: int, hook: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the user's own function. A hook point wraps each hook, and lists the original beside it."""
    handles = [*vars(module).get("fwd_hooks", ()), *vars(module).get("bwd_hooks", ())]
    return next((handle.user_hook for handle in handles if handle.hook.id == key), hook)


def hooks_precede_unembedding(bridge: TransformerBridge) -> bool:
    """Returns whether all of the user's hooks are on modules that have finished before the unembedding starts."""
    modules = all_modules(bridge)
    last = {bridge, bridge.original_model, *bridge.unembed.modules()}
    return all(modules[hook.module] not in last for hook in user_hooks(bridge))


def has_user_hooks(bridge: TransformerBridge) -> bool:
    return any(user_hooks(bridge))


def affine(component: nn.Module) -> tuple[Float[Tensor, "d_out d_in"], Tensor | None]:
    """Returns views of a linear component's weight and bias."""
    module: Any = component.original_component
    weight = own_weight(module)
    if not _is_plain_dtype(weight.dtype):
        raise InputError("This reads the model's weights, which are quantized: load it without quantization.")
    if type(module).__name__ == "Conv1D":  # GPT-2 stores its weights transposed
        weight = weight.T
    bias = getattr(module, "bias", None)
    return weight, None if bias is None else own_weight(module, "bias")


def linear_part(norm: Callable[[Tensor], Tensor], width: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function that centres and scales as a norm does, without dividing by the input's size.

    The centring and the gains are found by calling the norm, since architectures store their gains differently.
    """
    ones = torch.ones(width, device=device)
    signs = ones.clone()
    signs[::2] = -1
    # The inputs are so large that the norm's epsilon does not matter.
    inputs = 100 * torch.stack([signs, -signs, ones, -ones])
    of_signs, of_opposite_signs, of_ones, of_minus_ones = norm(inputs)

    # Alternating signs have mean 0 and variance 1, so only the gains and the bias change them. The bias cancels.
    gains = (of_signs - of_opposite_signs) / 2 * signs
    # A norm that centres maps every constant vector to its bias.
    is_centring = bool((of_ones - of_minus_ones).abs().max() < gains.abs().max() / 2)

    def apply(x: Tensor) -> Tensor:
        if is_centring:
            x = x - x.mean(-1, keepdim=True)
        return x * gains

    return apply

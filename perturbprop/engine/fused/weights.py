"""Reads a bridge's live weights into the form that the fused engine runs, for the models whose structure it knows.

Everything comes from the Hugging Face modules and config, since the bridge's `cfg` misreports rotary
settings, attention scale and sliding windows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from transformer_lens.model_bridge import TransformerBridge
lazy from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
lazy from transformers import PreTrainedConfig

from perturbprop.engine.architecture import affine, hf_config, is_spread
from perturbprop.engine.kernels.elementwise import gelu_tanh
from perturbprop.engine.kernels.linear import Linear

type TensorFunction = Callable[[Tensor], Tensor]

# For each `model_type` that the fused engine runs, the names of the module classes that are its own.
_FAMILY_MODULES = frozendict(
    gpt2=("GPT2LMHeadModel", "GPT2Model", "GPT2Block", "GPT2Attention", "GPT2MLP"),
    gpt_neox=(
        "GPTNeoXForCausalLM",
        "GPTNeoXModel",
        "GPTNeoXLayer",
        "GPTNeoXAttention",
        "GPTNeoXMLP",
        "GPTNeoXRotaryEmbedding",
    ),
    llama=(
        "LlamaForCausalLM",
        "LlamaModel",
        "LlamaDecoderLayer",
        "LlamaAttention",
        "LlamaMLP",
        "LlamaRMSNorm",
        "LlamaRotaryEmbedding",
    ),
    qwen2=(
        "Qwen2ForCausalLM",
        "Qwen2Model",
        "Qwen2DecoderLayer",
        "Qwen2Attention",
        "Qwen2MLP",
        "Qwen2RMSNorm",
        "Qwen2RotaryEmbedding",
    ),
)
_GATED_FAMILIES = ("llama", "qwen2")
# The function that each class of activation module computes.
_ACTIVATIONS: frozendict[str, TensorFunction] = frozendict(
    NewGELUActivation=gelu_tanh,
    FastGELUActivation=gelu_tanh,
    GELUTanh=gelu_tanh,
    GELUActivation=F.gelu,
    SiLUActivation=F.silu,
    SiLU=F.silu,
    ReLU=F.relu,
)
_COMMON_MODULES = frozenset({"Linear", "Conv1D", "Embedding", "LayerNorm", "Dropout", "ModuleList", *_ACTIVATIONS})


def unsupported_structure(bridge: TransformerBridge) -> str | None:
    """Returns why the fused engine is not known to fit this model, as a clause for a message, or None if it is."""
    config = hf_config(bridge)
    if config is None:
        return "it is not a Hugging Face model"
    if config.model_type not in _FAMILY_MODULES:
        return f"its architecture is {config.model_type}, not one of {', '.join(_FAMILY_MODULES)}"
    for module in bridge.original_model.modules():
        if not _is_known(type(module), config.model_type):
            return f"it has an unknown submodule, {type(module).__name__}"
    if is_spread(bridge):
        return "its weights are offloaded, or spread over several devices"
    layer_types = getattr(config, "layer_types", None) or ()
    if "sliding_attention" in layer_types:
        return "it uses a sliding window"
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type") in ("dynamic", "longrope"):
        return "its rotary embedding changes with the length"
    return None


def _is_known(module_class: type[torch.nn.Module], family: str) -> bool:
    """Returns whether a class is one of the bridge's wrappers, or a library's class that belongs in this family."""
    if module_class.__module__.startswith("transformer_lens."):
        return True
    if not module_class.__module__.startswith(("torch.nn.", "transformers.")):
        return False
    return module_class.__name__ in _COMMON_MODULES or module_class.__name__ in _FAMILY_MODULES[family]


def read_norm(component: GeneralizedComponent) -> TensorFunction:
    """Returns the function that a LayerNorm or an RMSNorm computes."""
    module = component.original_component
    # The parameters are copied, since autograd refuses a tensor that was loaded in inference mode.
    gain = module.weight.detach().to(torch.float32, copy=True)
    if isinstance(module, torch.nn.LayerNorm):
        bias = None if module.bias is None else module.bias.detach().to(torch.float32, copy=True)
        return lambda x: F.layer_norm(x, gain.shape, gain, bias, module.eps)

    def rms_norm(x: Tensor) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(gain)
        normalized = x * (mean_square + module.variance_epsilon).rsqrt()
        return normalized.mul_(gain)

    return rms_norm


@dataclass(frozen=True)
class Block:
    """The parts of one transformer block, in the order in which they are applied."""

    attention_norm: TensorFunction
    qkv: Linear
    attention_scale: float
    attention_out: Linear
    mlp_norm: TensorFunction
    mlp_in: Linear
    gate: Linear | None  # in a gated MLP, the neurons are activation(gate(x)) * mlp_in(x)
    activation: TensorFunction
    mlp_out: Linear
    parallel: bool  # whether the MLP reads the block's input, without what the attention adds

    @property
    def linears(self) -> list[Linear]:
        return [part for part in vars(self).values() if isinstance(part, Linear)]

    @classmethod
    def read(cls, block: GeneralizedComponent, config: PreTrainedConfig) -> Block:
        """Reads one of a bridge's blocks. The linear maps hold views of its weights."""
        attention = block.attn
        mlp = block.mlp
        return cls(
            attention_norm=read_norm(block.ln1),
            qkv=_read_linear(attention.q, attention.k, attention.v),
            attention_scale=attention.original_component.scaling,
            attention_out=_read_linear(attention.o),
            mlp_norm=read_norm(block.ln2),
            mlp_in=_read_linear(getattr(mlp, "in")),
            gate=_read_linear(mlp.gate) if config.model_type in _GATED_FAMILIES else None,
            activation=_read_activation(mlp),
            mlp_out=_read_linear(mlp.out),
            parallel=getattr(config, "use_parallel_residual", False),
        )


def _read_linear(*components: GeneralizedComponent) -> Linear:
    return Linear([affine(component) for component in components])


def _read_activation(mlp: GeneralizedComponent) -> TensorFunction:
    class_names = [type(module).__name__ for module in mlp.original_component.children()]
    return next(_ACTIVATIONS[name] for name in class_names if name in _ACTIVATIONS)

"""Reading a bridge's live weights into the form that the fused loop runs.

Everything comes from the Hugging Face modules and config, since the bridge's `cfg` misreports rotary
settings, attention scale and sliding windows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from perturbprop.engine.architecture import affine, hf_config, is_spread, placements
from perturbprop.engine.kernels import Linear, gelu_tanh

Map = Callable[[Tensor], Tensor]

_ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel GPT2Model GPT2Block GPT2Attention GPT2MLP",
    "gpt_neox": "GPTNeoXForCausalLM GPTNeoXModel GPTNeoXLayer GPTNeoXAttention GPTNeoXMLP GPTNeoXRotaryEmbedding",
    "llama": "LlamaForCausalLM LlamaModel LlamaDecoderLayer LlamaAttention LlamaMLP LlamaRMSNorm LlamaRotaryEmbedding",
    "qwen2": "Qwen2ForCausalLM Qwen2Model Qwen2DecoderLayer Qwen2Attention Qwen2MLP Qwen2RMSNorm Qwen2RotaryEmbedding",
}
_ACTIVATIONS: dict[str, Map] = {
    "NewGELUActivation": gelu_tanh,
    "FastGELUActivation": gelu_tanh,
    "GELUTanh": gelu_tanh,
    "GELUActivation": F.gelu,
    "SiLUActivation": F.silu,
    "SiLU": F.silu,
    "ReLU": F.relu,
}
_PLAIN_MODULES = {"Linear", "Conv1D", "Embedding", "LayerNorm", "Dropout", "ModuleList", *_ACTIVATIONS}


def unsupported_structure(bridge: Any) -> str | None:
    """Why the fused loop is not known to fit this model, or None if it is."""
    config = hf_config(bridge)
    if config is None:
        return "it is not a Hugging Face model"
    if config.model_type not in _ARCHITECTURES:
        return f"its architecture is {config.model_type}, not one of {', '.join(_ARCHITECTURES)}"
    known = _PLAIN_MODULES | set(_ARCHITECTURES[config.model_type].split())
    for module in bridge.original_model.modules():
        kind = type(module)
        ours = kind.__module__.startswith(("torch.nn.", "transformers.")) and kind.__name__ in known
        if not ours and not kind.__module__.startswith("transformer_lens."):
            return f"it has an unknown submodule, {kind.__name__}"
    if is_spread(bridge) or len(placements(bridge)) > 1:
        return "its weights are offloaded, or spread over several devices or dtypes"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "it uses a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its rotary embedding changes with the length"
    return None


def norm(component: Any) -> Map:
    module = component.original_component
    gain = module.weight.detach().clone()  # autograd refuses a weight that was loaded in inference mode
    if isinstance(module, torch.nn.LayerNorm):
        bias = None if module.bias is None else module.bias.detach().clone()
        return lambda x: F.layer_norm(x, gain.shape, gain, bias, module.eps)

    def rms_norm(x: Tensor) -> Tensor:
        wide = x.float()
        square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / len(gain)
        return (wide * (square + module.variance_epsilon).rsqrt()).to(x.dtype).mul_(gain)

    return rms_norm


@dataclass(frozen=True)
class Block:
    attention_norm: Map
    qkv: Linear
    scale: float
    attention_out: Linear
    mlp_norm: Map
    mlp_in: Linear
    gate: Linear | None
    activation: Map
    mlp_out: Linear
    parallel: bool  # the MLP reads the block's input, not the attention's result

    @property
    def linears(self) -> list[Linear]:
        return [part for part in vars(self).values() if isinstance(part, Linear)]

    @classmethod
    def read(cls, block: Any, config: Any) -> Block:
        attn, mlp = block.attn, block.mlp

        def linear(*components: Any) -> Linear:
            return Linear([affine(component) for component in components])

        kinds = (type(module).__name__ for module in mlp.original_component.children())
        return cls(
            attention_norm=norm(block.ln1),
            qkv=linear(attn.q, attn.k, attn.v),
            scale=attn.original_component.scaling,
            attention_out=linear(attn.o),
            mlp_norm=norm(block.ln2),
            mlp_in=linear(getattr(mlp, "in")),
            gate=linear(mlp.gate) if config.model_type in ("llama", "qwen2") else None,
            activation=next(_ACTIVATIONS[kind] for kind in kinds if kind in _ACTIVATIONS),
            mlp_out=linear(mlp.out),
            parallel=getattr(config, "use_parallel_residual", False),
        )

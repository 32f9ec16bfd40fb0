"""Tiny offline models, with weights large enough for mistakes to show."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import perturbprop as pp

FUSED = ["gpt2", "gpt_neox", "llama", "qwen2"]
HOOKS_ONLY = ["qwen3", "gemma2", "granite"]
END = "<|endoftext|>"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # of the package's models; their oracles stay on the CPU
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
_SETTINGS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "llama": _GROUPED,
    "qwen2": _GROUPED | {"vocab_size": 2400},  # more rows than tokens, and than one chunk of the unembedding
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED | {"head_dim": 8, "sliding_window": 12, "final_logit_softcapping": 5.0},
    "granite": _GROUPED | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
}


@cache
def tokenizer(size=2200):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(pp.load_texts("sample"), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END)


def tiny_hf(kind, seed=0, **changes):
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 160}
    tokens = {"vocab_size": 2200, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **shape | tokens | _SETTINGS[kind] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.config.architectures = [type(model).__name__]
    for name, weight in model.named_parameters():
        gain = weight.ndim == 1 and name.endswith("weight")
        weight.data = gain + 0.25 * torch.randn_like(weight)
    return model


def boot(hf, name="tiny", vocabulary=2200):
    """Booting rewires a model in place, so the bridge gets a copy."""
    return TransformerBridge.boot_transformers(
        name, hf_model=copy.deepcopy(hf).to(DEVICE), tokenizer=copy.deepcopy(tokenizer(vocabulary)), device=DEVICE
    )


@cache
def tiny(kind):
    """A bridge that tests share and must not change, and its plain Hugging Face twin."""
    hf = tiny_hf(kind)
    return boot(hf, f"tiny-{kind}"), hf


def save_tiny(folder, kind="gpt2", seed=0):
    tiny_hf(kind, seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@cache
def pretrained(name):
    hf = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    return pp.load_model(name, device=DEVICE), hf.eval()

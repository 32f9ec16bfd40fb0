"""Tiny offline models, with weights large enough for mistakes to show."""

import copy
import json
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import perturbprop as pp

FUSED = ["gpt2", "gpt_neox", "llama", "qwen2"]
HOOKS_ONLY = ["qwen3", "gemma2", "granite"]
ARCHITECTURES = [
    *FUSED,
    *HOOKS_ONLY,
    "gemma3_text",
    "mistral",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "opt",
    "gptj",
    "bloom",
]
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
    "opt": {"ffn_dim": 48},
    "olmo": _GROUPED,
    "olmo2": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 12},
    "gemma3_text": _GROUPED | {"head_dim": 8, "sliding_window": 12},
    "phi": {"intermediate_size": 48},
    "phi3": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "gptj": {"rotary_dim": 4},
    "bloom": {},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_5_text": _GROUPED
    | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


@cache
def tokenizer(size=2200):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(pp.load_texts("sample"), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END)


@cache
def sentencepiece():
    """As Llama 2's: a space before the text, single digits, and bytes for what it lacks. It also has chat tokens."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Digits(individual_digits=True)]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    trainer = trainers.BpeTrainer(vocab_size=1940, special_tokens=["<s>", "</s>", "<|turn|>"], show_progress=False)
    backend.train_from_iterator([*pp.load_texts("sample"), *['"Yes" Yes 1 + 2 = 3 walk walks'] * 30], trainer)
    described = json.loads(backend.to_str())
    known = described["model"]["vocab"]
    known |= {f"<0x{byte:02X}>": len(known) + byte for byte in range(256)}
    backend = Tokenizer.from_str(json.dumps(described))
    backend.add_tokens(["<think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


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


def boot(hf, name="tiny", vocabulary=2200, reader=None):
    """Booting rewires a model in place, so the bridge gets a copy."""
    return TransformerBridge.boot_transformers(
        name,
        hf_model=copy.deepcopy(hf).to(DEVICE),
        tokenizer=copy.deepcopy(reader or tokenizer(vocabulary)),
        device=DEVICE,
    )


@cache
def tiny(kind):
    """A bridge that tests share and must not change, and its plain Hugging Face twin."""
    hf = tiny_hf(kind)
    return boot(hf, f"tiny-{kind}"), hf


@cache
def tiny_sentencepiece():
    hf = tiny_hf("llama")
    return boot(hf, "tiny-sentencepiece", reader=sentencepiece()), hf


def save_tiny(folder, kind="gpt2", seed=0, **changes):
    tiny_hf(kind, seed, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@cache
def pretrained(name):
    hf = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    return pp.load_model(name, device=DEVICE), hf.eval()

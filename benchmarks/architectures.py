"""Exact head sweeps on the families that only the hooks engine runs, and on short prompts. Times are per pair."""

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import perturbprop as pp
from benchmarks.harness import GPT2, benchmark, loaded, report, report_speedup
from benchmarks.sweeps import lens_sweep, our_sweep, stacked

FAMILIES = ("qwen3", "gemma2", "mistral", "olmo2")
# GPT-2's size. A gated MLP has three matrices, so it is two thirds as wide.
SHAPE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 2048}
SHAPE |= {"head_dim": 64, "vocab_size": 50257, "pad_token_id": 50256, "eos_token_id": 50256, "bos_token_id": 50256}
ANSWERS = 5335, 1757


def of_gpt2s_size(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SHAPE, num_key_value_heads=12 if family == "olmo2" else 4)
    hf = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    hf.config.architectures = [type(hf).__name__]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bridge = TransformerBridge.boot_transformers(
        family, hf_model=hf, tokenizer=AutoTokenizer.from_pretrained(GPT2), device=device
    )
    return pp.load_model(bridge)


def edited_once(model, texts, length, edit):
    clean = np.array([[50256, *one.ids[: length - 1]] for one in model.vocabulary.encode(texts)])
    perturbed = clean.copy()
    perturbed[:, edit] += 1
    return pp.Pairs.from_tokens(model, clean, perturbed)


def difference_of(_):
    return lambda logits: (logits[:, -1, ANSWERS[0]] - logits[:, -1, ANSWERS[1]]).mean()


def kl_from_clean(model, pairs):
    """The KL at every position. The clean side's probabilities are computed before the timing."""

    def metric_of(perturbed):
        clean = model.bridge(stacked(model, pairs[: len(perturbed)])[0]).log_softmax(-1)
        mass = clean.exp()
        return lambda logits: (mass * (clean - logits.log_softmax(-1))).sum(-1).mean()

    return metric_of


def against_lens(name, model, pairs, batches, target):
    theirs, values, size = lens_sweep(model, pairs, difference_of, batches, heads=6)
    ours, result = our_sweep(model, pairs, pp.LogitDiff(*ANSWERS))
    report_speedup(name, ours, theirs, target)
    patched = result.frame["patched"].to_numpy().reshape(len(pairs), -1)[:size, : len(values)]
    report("  largest difference from TransformerLens", np.abs(patched.mean(0) - values).max(), most=5e-4)
    return theirs


@benchmark
def architectures(texts):
    """144 heads, random weights of GPT-2's size; times as fast as TransformerLens at its best batch size"""
    for family in FAMILIES:
        model = of_gpt2s_size(family)
        short, medium = edited_once(model, texts[:32], 15, 10), edited_once(model, texts[:8], 48, 24)
        our_sweep(model, short[:1], layers=11)  # the probe, which is run once a process
        against_lens(f"{family}, 15 tokens, LogitDiff", model, short, (8, 16, 32), 10)
        against_lens(f"{family}, 48 tokens, LogitDiff", model, medium, (4, 8), 8)
        long = pp.perturb(model, texts[:2], "token", 0.3)
        theirs = lens_sweep(model, long, kl_from_clean(model, long), (1, 2), heads=6)[0]
        report_speedup(f"{family}, 128 tokens, kl", our_sweep(model, long[:1], "kl")[0], theirs, 3)


@benchmark
def short_prompts(texts):
    """GPT-2, 15 tokens with the edit at 10, LogitDiff; times as fast as TransformerLens at its best batch size"""
    model = loaded(GPT2)
    pairs = edited_once(model, texts[:64], 15, 10)
    theirs = against_lens("exact", model, pairs[:32], (8, 16, 32), 17)
    report_speedup("attribution", our_sweep(model, pairs, pp.LogitDiff(*ANSWERS), method="attribution")[0], theirs, 120)

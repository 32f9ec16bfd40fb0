"""A batched nnsight loop over all heads. It runs in nnsight's own environment, and so imports nothing of the project.

It reads a request from `sweeps.py` as JSON on standard input, and prints the seconds per pair at its best batch size.
"""

import json
import sys
import time

import torch
from nnsight import LanguageModel
from transformers import AutoModelForCausalLM, AutoTokenizer

request = json.load(sys.stdin)
device = "cuda" if torch.cuda.is_available() else "cpu"
plain = AutoModelForCausalLM.from_pretrained(request["model"], dtype=torch.float32).to(device).eval()
model = LanguageModel(plain, tokenizer=AutoTokenizer.from_pretrained(request["model"]))
n_layers = plain.config.num_hidden_layers
n_heads = plain.config.num_attention_heads
options = {"logits_to_keep": 1} if request["answers"] else {}


def output_projection(layer):
    if plain.config.model_type == "gpt2":
        return model.transformer.h[layer].attn.c_proj
    return model.model.layers[layer].self_attn.o_proj


def metric(logits, tokens):
    if request["answers"]:
        correct, incorrect = request["answers"]
        return (logits[:, -1, correct] - logits[:, -1, incorrect]).mean()
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def seconds_for_layer(layer, n_pairs, heads_at_once):
    clean = torch.tensor(request["clean"][:n_pairs], device=device)
    perturbed = torch.tensor(request["perturbed"][:n_pairs], device=device).repeat(heads_at_once, 1)
    with model.trace(clean, **options):
        source = output_projection(layer).input.save()
    d_head = source.shape[-1] // n_heads

    began = time.perf_counter()
    for first in range(0, n_heads, heads_at_once):
        with model.trace(perturbed, **options):
            z = output_projection(layer).input
            for index in range(heads_at_once):
                head = slice((first + index) * d_head, (first + index + 1) * d_head)
                z[index * n_pairs : (index + 1) * n_pairs, :, head] = source[:, :, head]
            value = metric(model.lm_head.output, perturbed).save()
        float(value)  # waits for a GPU
    return time.perf_counter() - began


def seconds_per_pair(n_pairs, heads_at_once):
    """Every layer costs the same whole passes, so the first and the last are timed, and scaled."""
    timed = [seconds_for_layer(layer, n_pairs, heads_at_once) for layer in (0, n_layers - 1)]
    return sum(timed) / len(timed) * n_layers / n_pairs


with torch.no_grad():
    print(min(seconds_per_pair(*batch) for batch in request["batches"]))

"""Every public analysis, and the ways to run it on the simulated device. These run in the device's own process."""

import copy
import gc
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from transformer_lens.model_bridge import TransformerBridge

import perturbprop as pp
from perturbprop.engine import transfers
from perturbprop.results.base import Result
from tests.models import tiny_hf, tokenizer
from tests.simulated_device import METER, NAME


@cache
def model_on(device, kind, dtype="float32", **changes):
    hf = tiny_hf(kind, **changes).to(getattr(torch, dtype)).to(device)
    return pp.load_model(TransformerBridge.boot_transformers("tiny", hf_model=hf, tokenizer=copy.deepcopy(tokenizer())))


def passages(model, n=2, length=20):
    return pp.perturb(model, pp.load_texts("sample")[:n], "typo", edits=1, max_tokens=length)


def questions(model, n=2, **options):
    return pp.perturb(model, pp.load_task("sample", **options)[:n], "swap", edits=1)


def attack(model):
    return pp.hotflip(model, pp.load_texts("sample")[:2], max_tokens=8, candidates=3)


def circuit(model, pairs):
    return pp.find_circuit(model, pairs, verify=4, steps=2)


def numbers_in(result):
    table = result.to_frame() if isinstance(result, Result) else result
    if isinstance(table, pd.DataFrame):
        return table.select_dtypes("number").to_numpy(float, na_value=np.nan)
    return np.asarray(table)


def patching(*metric, **options):
    return lambda model: pp.patch(model, passages(model), *metric, **options)


def scores(model):
    return pp.head_scores(model, passages(model))


# Each public call is named before any colon.
TOUR = {
    "cache": lambda model: pp.cache(model, passages(model)[0], "z")[1]["z", 1].cpu().numpy(),
    "causal_test": lambda model: pp.causal_test(model, passages(model), scores(model), "induction", n_random=2),
    "compare": lambda model: pp.compare(model, passages(model, 8), generate=10),
    "compare_attack": lambda model: pp.compare_attack(model, *attack(model)),
    "evaluate: choices": lambda model: pp.evaluate(model, questions(model)),
    "evaluate: written": lambda model: pp.evaluate(model, questions(model, choices=False), generate=10),
    "faithfulness": lambda model: pp.faithfulness(model, passages(model), "kl", ["a1.h0->logits", "input->a1.h0<q>"]),
    "find_circuit": lambda model: circuit(model, passages(model)).frame.sort_values(["sender", "receiver"])["score"],
    "head_scores": scores,
    "hotflip": lambda model: attack(model)[0].steps["loss"],
    "inspect_head": lambda model: pp.inspect_head(model, passages(model)[0], 1, 1, scores=scores(model)).patterns,
    "patch": patching(["kl", "divergence", pp.LogitDiff(7, 9)], component=["head", "k", "mlp"]),
    "patch: by position": patching("clean_nll", component="residual", by_position=True),
    "patch: screened": patching(method="screened", top=2, component="neuron", layers=1),
    "patch: attribution": patching(method="attribution"),
    "patch: mean": patching(ablation="mean", layers=1),
    "patch: paths": patching(receivers="logits", layers=1),
    "patch: generation": patching("generation_divergence", generate=3, layers=1),
    "patch: a function": patching(lambda logits: logits[0, -1, 5], layers=1),
    "patch: answers": lambda model: pp.patch(model, questions(model), "logit_diff", layers=1),
    "patch: bfloat16": patching(precision="bfloat16", layers=1),
    "propagation": lambda model: pp.propagation(model, passages(model)[0]),
    "shortlist_ablation": lambda model: pp.shortlist_ablation(
        model, pp.load_texts("sample")[:1], [2, 3], max_tokens=8
    ).frame.drop(columns="seconds"),
    "word_recovery": lambda model: pp.word_recovery(model, passages(model)),
}


def broken_rules():
    """Returns which of some things that a GPU refuses, the simulated device refuses too."""
    tensor = torch.ones(3, device=NAME)
    attempts = {
        "adding": lambda: tensor + tensor,
        "mixing": lambda: tensor + torch.ones(3),
        "float64": tensor.double,
        "numpy": tensor.numpy,
        "too much memory": lambda: torch.empty(METER.capacity, dtype=torch.uint8, device=NAME),
    }
    refused = []
    for name, attempt in attempts.items():
        try:
            attempt()
        except RuntimeError, TypeError:
            refused.append(name)
    return refused


def under_tf32(api):
    """Returns the engine, the error of a sweep, and that of the user's own pass after it, while TF32 is on."""
    model, on_cpu = model_on.__wrapped__(NAME, "llama"), model_on("cpu", "llama")
    tokens = torch.arange(300, 320)[None]
    if api == "old":
        torch.backends.cuda.matmul.allow_tf32 = True
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        found, expected = (pp.patch(one, passages(one)) for one in (model, on_cpu))
        outside = model.bridge(tokens.to(NAME)).cpu() - on_cpu.bridge(tokens)
    finally:
        torch.set_float32_matmul_precision("highest")
    error = (found.frame["patched"] - expected.frame["patched"]).abs().max()
    return found.info["engine"], error, float(outside.detach().abs().max())


def with_little_memory():
    """Returns some results on a device that has far less memory than the budget says, and on the CPU."""

    def numbers(model):
        swept = pp.patch(model, passages(model, 4))
        written = pp.evaluate(model, questions(model, 12, choices=False), generate=20)
        return [*swept.frame["patched"], *written.frame["answer_perturbed"].str.len()]

    model = pp.load_model(model_on(NAME, "llama"), memory_gb=1)
    gc.collect()
    whole_capacity, METER.capacity = METER.capacity, METER.allocated + 2 * 2**20
    try:
        return numbers(model), numbers(model_on("cpu", "llama"))
    finally:
        METER.capacity = whole_capacity


def load_onto_device(folder):
    """Returns a sweep of a model that `load_model` put on the device, and of one on the CPU."""
    models = [pp.load_model(folder, device=device) for device in (NAME, "cpu")]
    assert {weight.device.type for weight in models[0].bridge.original_model.parameters()} == {NAME}
    return [pp.patch(model, passages(model)).frame["patched"] for model in models]


def on_both_devices(call, kind, dtype):
    """Returns a call's numbers on the simulated device, and on the CPU."""
    return [numbers_in(TOUR[call](model_on(device, kind, dtype))) for device in (NAME, "cpu")]


# Work that grows with `size`, and still fits in one batch.
GROWING = {
    "cells": lambda model, size: pp.patch(model, passages(model), heads=list(range(size)), component=["head", "q"]),
    "places": lambda model, size: pp.patch(model, passages(model, 1, 8 * size), by_position=True, component="mlp"),
    "estimated places": lambda model, size: pp.patch(
        model, passages(model, 1, 8 * size), by_position=True, method="attribution"
    ),
    "edges": lambda model, size: pp.find_circuit(model, passages(model, 1, 8), steps=2, verify=6 * size),
    "sets of edges": lambda model, size: pp.faithfulness(
        model, passages(model), "kl", circuit(model, passages(model)), sizes=list(range(100, 100 + 20 * size, 5))
    ),
    "compared pairs": lambda model, size: pp.compare(model, passages(model, 2 * size), generate=2),
    "patched pairs": lambda model, size: pp.patch(model, passages(model, 2 * size, 8), heads=[(1, 1)]),
    "questions": lambda model, size: pp.evaluate(model, questions(model, 2 * size)),
    "written answers": lambda model, size: pp.evaluate(model, questions(model, 2 * size, choices=False), generate=2),
    "steps": lambda model, size: pp.evaluate(model, questions(model, choices=False), generate=1 + 2 * size),
    "estimated pairs": lambda model, size: pp.patch(model, passages(model, 2 * size, 8), method="attribution"),
    "words": lambda model, size: pp.word_recovery(model, passages(model, 2 * size, 12)),
}


class Costs(NamedTuple):
    uploads: Counter
    waits: Counter


def costs(work, kind, size):
    """Returns the uploads and the waits of some work, by line of source."""
    model = model_on(NAME, kind)
    GROWING[work](model, 1)  # so that what is done once for a model or a process is not counted
    transfers._uploaded_once.cache_clear()
    METER.reset()
    GROWING[work](model, size)
    return Costs(METER.uploads, METER.waits)


# Work that would take several times `BUDGET` if it were done at once.
BUDGET = 12 * 2**20
LARGE = {
    "compare": lambda model: pp.compare(model, passages(model, 24, 48), generate=8),
    "evaluate: choices": lambda model: pp.evaluate(model, questions(model, 64)),
    "evaluate: written": lambda model: pp.evaluate(model, questions(model, 32, choices=False), generate=36),
    "faithfulness": lambda model: pp.faithfulness(
        model, passages(model, 2, 32), "kl", circuit(model, passages(model, 1, 8))
    ),
    "find_circuit": lambda model: pp.find_circuit(model, passages(model, 4, 32), verify=20),
    "head_scores": lambda model: pp.head_scores(model, passages(model, 24, 64)),
    "hotflip": lambda model: pp.hotflip(model, pp.load_texts("sample")[:1], 0.05, max_tokens=48),
    "patch": lambda model: pp.patch(model, passages(model, 12, 32), heads=[0, 1]),
    "patch: neurons": lambda model: pp.patch(model, passages(model, 6, 32), component="neuron", method="integrated"),
    "patch: generation": lambda model: pp.patch(model, passages(model, 1, 32), "generation_divergence", generate=24),
    "word_recovery": lambda model: pp.word_recovery(model, passages(model, 32, 64)),
}


def peak_bytes(work, kind):
    """Returns the most memory that some work takes on the device, apart from the weights."""
    shape = {"num_hidden_layers": 4, "num_attention_heads": 16, "hidden_size": 128, "intermediate_size": 512}
    model = pp.load_model(model_on(NAME, kind, "bfloat16", **shape), memory_gb=BUDGET / 2**30)
    gc.collect()
    METER.reset()
    weights = METER.allocated
    LARGE[work](model)
    return METER.peak - weights

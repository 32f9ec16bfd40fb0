"""Every public analysis, and the ways to run it on the simulated device. These run in the device's own process."""

import copy
import gc
import tempfile
from functools import cache

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge

import perturbprop as pp
from tests.models import save_tiny, tiny_hf, tokenizer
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


def numbers_in(result, order=None):
    frame = result.to_frame()
    return (frame.sort_values(order) if order else frame).select_dtypes("number").to_numpy(float, na_value=np.nan)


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
    "shortlist_ablation": lambda model: pp.shortlist_ablation(model, pp.load_texts("sample")[:1], [2, 3], max_tokens=8),
    "word_recovery": lambda model: pp.word_recovery(model, passages(model)),
}


def on_both_devices(call, kind, dtype):
    """Returns a call's numbers on the simulated device, and on the CPU."""
    results = [TOUR[call](model_on(device, kind, dtype)) for device in (NAME, "cpu")]
    return [numbers_in(result) if hasattr(result, "info") and hasattr(result, "plot") and hasattr(result, "save") else np.asarray(result) for result in results]


# Work that grows with `size`, and still fits in one batch.
GROWING = {
    "cells": lambda model, size: pp.patch(model, passages(model), heads=list(range(size)), component=["head", "q"]),
    "places": lambda model, size: pp.patch(model, passages(model, 1, 8 * size), by_position=True, component="mlp"),
    "estimated places": lambda model, size: pp.patch(
        model, passages(model, 1, 8 * size), by_position=True, method="attribution"
    ),
    "edges": lambda model, size: pp.find_circuit(model, passages(model), steps=2, verify=6 * size),
    "sets of edges": lambda model, size: pp.faithfulness(
        model, passages(model), "kl", circuit(model, passages(model)), sizes=list(range(100, 100 + 30 * size, 10))
    ),
    "compared pairs": lambda model, size: pp.compare(model, passages(model, 2 * size), generate=2),
    "patched pairs": lambda model, size: pp.patch(model, passages(model, 2 * size, 8), heads=[(1, 1)]),
    "questions": lambda model, size: pp.evaluate(model, questions(model, 2 * size)),
    "written answers": lambda model, size: pp.evaluate(model, questions(model, 2 * size, choices=False), generate=2),
    "steps": lambda model, size: pp.evaluate(model, questions(model, choices=False), generate=1 + 2 * size),
    "words": lambda model, size: pp.word_recovery(model, passages(model, 2 * size, 12)),
}


def costs(work, kind, size):
    """Returns the uploads and the waits of some work, by line of source."""
    from perturbprop.engine import transfers

    model = model_on(NAME, kind)
    with model.session():
        transfers._uploaded_once.cache_clear()
    METER.reset()
    GROWING[work](model, size)
    return METER.uploads, METER.waits

"""Edges against TransformerLens and a plain loop. Times are per pair."""

import numpy as np
import torch
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch, faithfulness

import perturbprop as pp
from benchmarks.architectures import ANSWERS, edited_once
from benchmarks.harness import GPT2, benchmark, loaded, plain, report, report_speedup, timed
from benchmarks.limits import in_own_process, peak_gb
from benchmarks.sweeps import stacked

METRIC, SIZES = pp.LogitDiff(*ANSWERS), [100, 1000, 10_000]


def difference(logits):
    return logits[0, -1, ANSWERS[0]] - logits[0, -1, ANSWERS[1]]


def ours(model, pairs, method):
    seconds, circuit = timed(lambda: pp.find_circuit(model, pairs, METRIC, method=method, verify=0, progress=False))
    return seconds / len(pairs), circuit


@benchmark
def edges(texts):
    """GPT-2, 15 tokens with the edit at 10, 32,491 edges, LogitDiff; times as fast as the peer"""
    model = loaded(GPT2)
    pairs = edited_once(model, texts[:64], 15, 10)
    clean, perturbed = stacked(model, pairs[:1])
    bridge = pp.load_model(GPT2).bridge  # its own copy, as TransformerLens switches on more hooks
    config = EdgeAttributionConfig(granularity="edge")
    theirs, scores = timed(lambda: attribution_patch(bridge, clean, perturbed, difference, config), 2)
    (one, _), (five, circuit) = ours(model, pairs, "attribution"), ours(model, pairs[:32], "integrated")
    report_speedup("attribution, against TransformerLens's", one, theirs, 50)
    report("five integrated steps, in attributions", five / one, most=4, detail=f"{five:.3g} s")

    theirs = sum(
        timed(lambda k=k: faithfulness(bridge, clean, perturbed, difference, scores.top_edges(k)))[0] for k in SIZES
    )
    seconds = timed(lambda: pp.faithfulness(model, pairs[:16], METRIC, circuit, sizes=SIZES, progress=False))[0]
    report_speedup("a curve of three sizes, ours with random edges too", seconds / 16, theirs, 10)

    # A lower bound on any loop of whole passes: the passes alone, with no hooks, and logits at the last position only.
    hf = plain(GPT2)
    with torch.no_grad():
        loop = min(timed(lambda n=n: hf(clean.repeat(n, 1), logits_to_keep=1), 2)[0] / n for n in (32, 64, 128))
    report_speedup("every edge exactly, against whole passes", ours(model, pairs[:1], "exact")[0], 32_491 * loop, 20)


def circuit_peak(name, texts):
    model = pp.load_model(name)
    pairs = pp.perturb(model, texts, "token", 0.1)
    circuit = pp.find_circuit(model, pairs, steps=2, verify=2, progress=False)
    pp.faithfulness(model, pairs, "kl", circuit, sizes=[1000], progress=False)
    assert np.isfinite(circuit.frame["score"]).all()
    return peak_gb()


@benchmark
def circuit_memory(texts):
    """peak GB of find_circuit and faithfulness: SmolLM2-360M at 128 tokens (not a timing)"""
    few, many = (in_own_process(circuit_peak, "HuggingFaceTB/SmolLM2-360M-Instruct", texts[:n]) for n in (3, 9))
    report("9 pairs", many, most=8)
    report("against 3 pairs", many / few, most=1.2)

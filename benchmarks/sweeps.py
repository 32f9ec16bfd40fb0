"""Patching sweeps against TransformerLens and nnsight. Times are per pair."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformer_lens import patching
from transformer_lens.tools.analysis.attribution_patching import attribution_patch

import perturbprop as pp
from benchmarks.harness import GPT2, PYTHIA, SMOLLM2, benchmark, loaded, report, report_speedup, source, timed
from perturbprop.engine.kernels.products import product
from perturbprop.engine.low_precision.products import in_bfloat16, in_int8

NNSIGHT_PYTHON = Path(__file__).parents[1] / ".venv-nnsight" / "bin" / "python"


def stacked(model, pairs):
    return [torch.stack([pair.tokens[side] for pair in pairs]).to(model.bridge.W_E.device) for side in (0, 1)]


def nll_of(tokens):
    return lambda logits: torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), tokens[:, 1:].repeat(len(logits) // len(tokens), 1).flatten()
    )


@torch.no_grad()
def lens_sweep(model, pairs, metric_of, batches, heads):
    """Seconds per pair at TransformerLens's best batch size, its values, and that size.

    This is what `get_act_patch_attn_head_out_all_pos` calls. Every head costs it one whole forward pass, so only
    the first `heads` are timed, and scaled.
    """
    bridge, cells = model.bridge, pd.DataFrame(np.ndindex(model.n_layers, model.n_heads), columns=["layer", "head"])

    def sweep(size, count):
        clean, perturbed = stacked(model, pairs[:size])
        cache = bridge.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))[1]
        setter = patching.layer_head_vector_patch_setter
        seconds, values = timed(
            lambda: patching.generic_activation_patch(
                bridge, perturbed, cache, metric_of(perturbed), setter, "z", index_df=cells[:count]
            )
        )
        return seconds / size * len(cells) / count, values.flatten().cpu().numpy()

    best = min(batches, key=lambda size: sweep(size, 4)[0])
    return *sweep(best, heads), best


def nnsight_sweep(name, pairs, batches, answers=None):
    """Seconds per pair of nnsight's loop, in its own environment. The metric is the answers' difference, or the NLL."""
    if not NNSIGHT_PYTHON.exists():
        raise SystemExit("nnsight has no environment yet: run make .venv-nnsight/.installed")
    clean, perturbed = (side.tolist() for side in stacked(loaded(name), pairs))
    request = {"model": source(name), "clean": clean, "perturbed": perturbed, "batches": batches, "answers": answers}
    command = [NNSIGHT_PYTHON, Path(__file__).with_name("nnsight_sweep.py")]
    return float(subprocess.check_output(command, input=json.dumps(request), text=True).splitlines()[-1])


def our_sweep(model, pairs, metric="nll", **options):
    seconds, result = timed(lambda: pp.patch(model, pairs, metric, progress=False, **options))
    return seconds / len(pairs), result


def matrix_rates(device):
    """The best operations per second of each kernel on this device."""
    rows = 768 if device.type == "cpu" else 32768
    x, weight = torch.randn(rows, 768, device=device), torch.randn(3072, 768, device=device)
    low, byte, half, small = x.bfloat16(), x.to(torch.uint8), in_bfloat16([weight]), in_int8(weight)
    kernels = {"float32": lambda: product(x, weight), "bfloat16": lambda: half(low), "int8": lambda: small(byte)}
    return {name: 2 * rows * 768 * 3072 / timed(kernel, 30)[0] for name, kernel in kernels.items()}


def gpt2_operations(pairs):
    """Per pair, in linear maps: ours in the layers, ours in the unembedding, and a plain sweep's."""
    layer, after_attention, unembedding = 24 * 768**2, 18 * 768**2, 2 * 768 * 50257
    positions = np.mean([len(pair.clean_tokens) - pair.shared_prefix for pair in pairs])
    plain_sweep = 144 * len(pairs[0].clean_tokens) * (12 * layer + unembedding)
    return 144 * positions * (5.5 * layer + after_attention), 144 * positions * unembedding, plain_sweep


@benchmark
def sweep(texts):
    """GPT-2, 128 tokens, 144 heads, nll, 8 pairs; times as fast as TransformerLens"""
    model = loaded(GPT2)
    rates = matrix_rates(model.bridge.W_E.device)
    token, shuffle = (pp.perturb(model, texts[:8], kind, 0.3) for kind in ("token", "shuffle"))
    # Its cost depends on the shapes alone, so one timing serves both perturbations.
    theirs, values, size = lens_sweep(model, token, nll_of, (2, 4), heads=36)
    print(
        f"  TransformerLens's best batch is {size}; GFLOP/s: "
        + ", ".join(f"{k} {v / 1e9:.0f}" for k, v in rates.items())
    )
    for pairs, targets in ((token, (3.5, 7)), (shuffle, (4.5, 12))):
        layers, unembedding, plain_sweep = gpt2_operations(pairs)
        floors = ((layers + unembedding) / rates["float32"], layers / rates["bfloat16"] + unembedding / rates["int8"])
        results = []
        for precision, target, floor in zip(("float32", "auto"), targets, floors, strict=True):
            ours, result = our_sweep(model, pairs, precision=precision)
            report_speedup(f"{pairs.perturbation}, {result.info['precision']}", ours, theirs, target)
            report("  share of the best matrix rate", floor / ours)
            results.append(result.frame["patched"].to_numpy().reshape(len(pairs), -1))
        report("  share of the operations saved", 1 - (layers + unembedding) / plain_sweep)
        report("  largest error of the default precision", np.abs(results[0] - results[1]).max(), most=5e-4)
        if pairs is token:
            report(
                "  largest difference from TransformerLens",
                np.abs(results[1][:size, : len(values)].mean(0) - values).max(),
                most=5e-4,
            )

    estimated, _ = our_sweep(model, token, method="attribution")
    report_speedup("attribution", estimated, theirs, 60)
    report_speedup(
        "screened", our_sweep(model, pp.perturb(model, texts[:16], "token", 0.3), method="screened")[0], theirs, 20
    )
    clean, perturbed = stacked(model, token[:1])
    report_speedup(
        "attribution, against TransformerLens's own",
        estimated,
        timed(lambda: attribution_patch(model.bridge, clean, perturbed, nll_of(perturbed)), 3)[0],
        1,
    )


@benchmark
def screening(texts):
    """GPT-2, 32 pairs, nll: how many of the true top 10 heads screening patches exactly (not a timing)"""
    model = loaded(GPT2)
    pairs = pp.perturb(model, texts[:32], "token", 0.3)
    exact, screened = (our_sweep(model, pairs, method=method)[1] for method in ("exact", "screened"))
    top = exact.summary()["effect"].abs().nlargest(10).index
    report("token", (screened.frame["screened"][top] == "top").sum(), least=9)
    report("Spearman of estimate and truth, on those verified", screened.agreement()["spearman"][0])


@benchmark
def other_sweeps(texts):
    """times as fast as the faster of TransformerLens and a batched nnsight loop"""
    model, data = loaded(GPT2), pp.load_pairs(Path(__file__).parents[1] / "data" / "ioi.csv")
    pairs = pp.Pairs.from_texts(model, data["clean"], data["perturbed"])
    pairs = pp.Pairs.from_tokens(
        model, *([p.tokens[side] for p in pairs if len(p.clean_tokens) == 15] for side in (0, 1))
    )

    def difference_of(_):
        return lambda logits: (logits[:, -1, 5335] - logits[:, -1, 1757]).mean()

    peers = {
        "TransformerLens": lens_sweep(model, pairs, difference_of, (4, len(pairs)), heads=12)[0],
        "nnsight": nnsight_sweep(GPT2, pairs, [(2, 12), (8, 3)], answers=(5335, 1757)),
    }
    report_speedup(
        f"GPT-2, {len(pairs)} prompts of 15 tokens, LogitDiff",
        our_sweep(model, pairs, pp.LogitDiff(5335, 1757))[0],
        min(peers.values()),
        5,
    )
    print(f"    {peers}")

    model = loaded(SMOLLM2)
    pairs = pp.perturb(model, texts[:4], "token", 0.3)
    peers = {
        "TransformerLens": lens_sweep(model, pairs, nll_of, (1, 2, 4), heads=18)[0],
        "nnsight": nnsight_sweep(SMOLLM2, pairs, [(1, 3), (1, 9)]),
    }
    report_speedup("SmolLM2, 128 tokens, nll", our_sweep(model, pairs)[0], min(peers.values()), 5)
    print(f"    {peers}")


@benchmark
def precision(texts):
    """the largest error of bfloat16 differences against float32, in kl and clean_nll, over every head (not a timing)"""
    for name, count in ((GPT2, 4), (PYTHIA, 4), (SMOLLM2, 2)):
        errors = []
        for index, (kind, length) in enumerate([("token", 128), ("shuffle", 128), ("typo", 48), ("word", 32)]):
            pairs = pp.perturb(loaded(name), texts[48 + 4 * index :][:count], kind, 0.3, max_tokens=length)
            low, full = (
                our_sweep(loaded(name), pairs, ["kl", "clean_nll"], precision=one)[1].frame["patched"]
                for one in ("bfloat16", "float32")
            )
            errors += list((low - full).abs())
        report(name, max(errors), most=5e-4, detail=f"{len(errors)} values, median {np.median(errors):.1g}")

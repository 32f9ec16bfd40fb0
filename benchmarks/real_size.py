"""Speed and accuracy on chat models of over a billion weights. Set GSM8K to the path of its test problems."""

import os
from functools import partial

import numpy as np
import pandas as pd
import psutil
import torch
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch
from transformers import AutoModelForCausalLM, AutoTokenizer

import perturbprop as pp
from benchmarks.harness import MISSED, SMOLLM2, benchmark, report, report_speedup, source, timed
from benchmarks.limits import in_own_process
from benchmarks.sweeps import lens_sweep, our_sweep, stacked
from perturbprop.engine.kernels.onednn import bfloat16_is_faster

OLMO = "allenai/OLMo-2-0425-1B-Instruct"
LARGE_SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
STEPS = 320
_LEAST_BYTES_FOR_PEERS_EDGES = 64e9


def chat_questions(model, n, kind="swap", **options):
    """Bundled questions in the model's chat template, each with one edit."""
    return pp.perturb(model, pp.load_task("sample", chat=True, **options)[:n], kind, edits=1)


def gsm8k(model, n):
    problems = pd.read_json(os.environ["GSM8K"], lines=True)[:n]
    numbers = problems["answer"].str.rpartition("#### ")[2]
    task = pp.load_task(problems.assign(answer=numbers), chat=True)
    return pp.perturb(model, task, "typo", edits=4)


def effects(model, pairs, **options):
    frame = pp.patch(model, pairs, "answer_logprob", progress=False, **options).frame
    return frame["patched"] - frame["perturbed"], frame["noise"]


@benchmark
def storage(texts):
    """SmolLM2-135M, 2 chat questions: each head's effect with bfloat16 weights, against float32 ones (not a timing)"""
    exact = pp.load_model(source(SMOLLM2), dtype="float32")
    half = pp.load_model(source(SMOLLM2), dtype="bfloat16")
    pairs = chat_questions(exact, 2)
    layers = list(range(0, exact.n_layers, 3))
    expected, _ = effects(exact, pairs, layers=layers)
    report("median effect", expected.abs().median())
    for engine in ("fused", "hooks"):
        found, _ = effects(pp.load_model(half, engine=engine), pairs, layers=layers)
        report(f"{engine} engine: largest error", (found - expected).abs().max(), most=1e-3)
    found, noise = effects(half, pairs, layers=layers, precision="native")
    report("native: median error", (found - expected).abs().median())
    report("  its measured noise floor", noise.mean())
    report("  share of the errors within that", ((found - expected).abs() <= noise).mean())


def our_replies(dtype):
    model = pp.load_model(source(OLMO), dtype=dtype)
    pairs = gsm8k(model, 16)
    with model.session():
        pass  # the probe, which is run once a process
    seconds, answers = timed(lambda: pp.evaluate(model, pairs, generate=STEPS, progress=False))
    prompts = [pair.tokens[side].tolist() for side in (0, 1) for pair in pairs]
    return seconds, prompts, [*answers.frame["answer_clean"], *answers.frame["answer_perturbed"]]


def their_replies(dtype, prompts, steps):
    """Hugging Face's `generate` on all prompts at once, with its fastest attention."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hf = AutoModelForCausalLM.from_pretrained(source(OLMO), dtype=getattr(torch, dtype)).to(device)
    tokenizer = AutoTokenizer.from_pretrained(source(OLMO), padding_side="left")
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(device)
    hf(batch["input_ids"][:1, -1:])  # which reads the weights from their file
    # OLMo's config turns the KV cache off, and every step would then run the whole sequence.
    seconds, tokens = timed(lambda: hf.generate(**batch, max_new_tokens=steps, do_sample=False, use_cache=True))
    written = tokens[:, batch["input_ids"].shape[1] :]
    return seconds, [text.strip() for text in tokenizer.batch_decode(written, skip_special_tokens=True)]


@benchmark
def generation(texts):
    """OLMo-2-0425-1B-Instruct, 16 GSM8K problems and their typos, 320 tokens; times as fast as Hugging Face"""
    if "GSM8K" not in os.environ:
        print("  skipped: set GSM8K to the path of its test problems")
        return
    ours, prompts, replies = in_own_process(our_replies, "auto")
    n_tokens = sum(map(len, AutoTokenizer.from_pretrained(source(OLMO))(replies)["input_ids"]))
    report("tokens written", n_tokens, detail=f"in {ours:.0f} s")
    theirs, expected = in_own_process(their_replies, "float32", prompts, STEPS)
    report_speedup("in float32", ours, theirs, 4)
    report("  replies that are the same", np.equal(replies, expected).sum(), least=len(replies))
    if torch.cuda.is_available() or bfloat16_is_faster():
        theirs, rounded = in_own_process(their_replies, "bfloat16", prompts, STEPS)
        report_speedup("in bfloat16", ours, theirs, 1)
        report("  its replies that are the same as in float32", np.equal(rounded, expected).sum())
        return
    # Without bfloat16 instructions the whole would take half an hour. A few steps after one token bound it from below.
    few_steps, _ = in_own_process(their_replies, "bfloat16", [prompt[-1:] for prompt in prompts], 8)
    report_speedup("in bfloat16, without its prefill", ours, few_steps * STEPS / 8, 1)


@benchmark
def steering(texts):
    """SmolLM2-135M with a steering vector, 8 chat questions, 8 tokens; times as fast as on whole sequences"""
    model = pp.load_model(source(SMOLLM2))
    vector = model.bridge.W_E[1000].detach()
    model.bridge.add_hook("blocks.15.hook_resid_post", lambda residual, hook: residual + 20 * vector)
    pairs = chat_questions(model, 8, choices=False)
    found = []
    for one in (model, pp.load_model(model, positionwise_hooks=False)):
        pp.evaluate(one, pairs[:1], generate=1, progress=False)  # the probe
        found.append(timed(partial(pp.evaluate, one, pairs, generate=8, progress=False)))
    (fast, answers), (slow, expected) = found
    report_speedup("writing", fast, slow, 2)
    same = answers.frame["answer_perturbed"] == expected.frame["answer_perturbed"]
    report("  replies that are the same", same.sum(), least=len(same))


def equally_long(model, n):
    """TransformerLens needs both sides, and all pairs of a batch, to have one length."""
    pairs = chat_questions(model, 96, "token", choices=False)
    lengths = [len(pair.clean_tokens) for pair in pairs]
    usual = [pair for pair in pairs if len(pair.clean_tokens) == int(np.median(lengths))][:n]
    return pp.Pairs.from_tokens(model, *([pair.tokens[side] for pair in usual] for side in (0, 1)))


def race_on_chats(name):
    model = pp.load_model(source(name), dtype="float32")
    pairs = equally_long(model, 4)
    metric = pp.LogitDiff(1000, 2000)

    def difference(logits):
        return (logits[:, -1, 1000] - logits[:, -1, 2000]).mean()

    length = len(pairs[0].clean_tokens)
    print(f"  {name}: {length} tokens, the edits at {[pair.shared_prefix for pair in pairs]}")
    our_sweep(model, pairs[:1], metric, heads=[(model.n_layers - 1, 0)])  # the probe
    theirs, values, size = lens_sweep(model, pairs, lambda _: difference, (len(pairs),), heads=4)
    # Every head of a layer costs the same, so four of each are timed.
    ours, result = our_sweep(model, pairs, metric, heads=[0, 1, 2, 3])
    report_speedup("  exact heads", ours * model.n_heads / 4, theirs, 15)
    patched = result.frame["patched"].to_numpy().reshape(len(pairs), -1)[:size, : len(values)]
    report("    largest difference from TransformerLens", np.abs(patched.mean(0) - values).max(), most=1e-3)

    ours, _ = timed(lambda: pp.find_circuit(model, pairs, metric, method="attribution", verify=0, progress=False))
    report("  edge attribution, seconds", ours / len(pairs))
    if name == LARGE_SMOLLM2 and psutil.virtual_memory().available < _LEAST_BYTES_FOR_PEERS_EDGES:
        print("    TransformerLens is not tried, as it exhausts a machine of 24 GB")
        return list(MISSED)
    clean, perturbed = stacked(model, pairs[:1])
    config = EdgeAttributionConfig(granularity="edge")
    try:
        theirs, _ = timed(lambda: attribution_patch(model.bridge, clean, perturbed, difference, config))
    except (NotImplementedError, ValueError) as error:
        print(f"    TransformerLens cannot run it: {error}")
    else:
        report_speedup("    against TransformerLens's", ours / len(pairs), theirs, 100)
    return list(MISSED)


@benchmark
def chat_sweeps(texts):
    """bundled questions as chats, one token replaced, LogitDiff; times as fast as TransformerLens in float32"""
    for name in (OLMO, LARGE_SMOLLM2):
        MISSED.extend(in_own_process(race_on_chats, name))

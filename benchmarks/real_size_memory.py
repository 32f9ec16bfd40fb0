"""The memory that models of a real size take. Memory is each process's peak resident size, on Linux."""

import copy
import ctypes
import time
from pathlib import Path

import psutil
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import perturbprop as pp
from benchmarks.harness import SMOLLM2, benchmark, report, source
from benchmarks.limits import in_own_process, peak_gb
from benchmarks.real_size import LARGE_SMOLLM2, OLMO, chat_questions

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
NARROW_32_BY_32 = LLAMA_8B | {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 512}


def resident_gb():
    return psutil.Process().memory_info().rss / 1e9


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def random_llama(shape, dtype):
    """A model of this shape, with SmolLM2's tokenizer. Its weights repeat, since drawing billions takes minutes."""
    config = AutoConfig.for_model("llama", **shape, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        hf = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hf.to_empty(device=device)
    hf.model.rotary_emb = type(hf.model.rotary_emb)(config).to(device)
    torch.manual_seed(0)
    for weight in hf.parameters():
        drawn = torch.ones(len(weight)) if weight.ndim == 1 else 0.02 * torch.randn(1_000_003)
        for piece in weight.data.view(-1).split(len(drawn)):
            piece.copy_(drawn[: len(piece)])
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    return pp.load_model(TransformerBridge.boot_transformers("random", hf_model=hf.eval(), tokenizer=tokenizer))


def loading_peak(dtype):
    model = pp.load_model(source(OLMO), dtype=dtype)
    pp.evaluate(model, chat_questions(model, 1), progress=False)
    weights = sum(weight.nbytes for weight in model.bridge.original_model.parameters()) / 1e9
    return peak_gb(), weights


@benchmark
def loading(texts):
    """peak GB beside the weights, while OLMo-2-0425-1B-Instruct is loaded and asked one question (not a timing)"""
    for dtype in ("float32", "bfloat16"):
        peak, weights = in_own_process(loading_peak, dtype)
        report(dtype, peak - weights, most=1.5, detail=f"{peak:.3g} GB in all")


def peaks_of_analyses(is_8b, texts):
    """Each analysis with default settings, on enough pairs and cells to fill its batches."""
    model = random_llama(LLAMA_8B, torch.bfloat16) if is_8b else pp.load_model(source(LARGE_SMOLLM2), dtype="bfloat16")
    quiet = {"progress": False}
    n = 1 if is_8b else 4
    questions = chat_questions(model, 32)
    passages = pp.perturb(model, texts[:n], "typo", 0.1)
    last = model.n_layers - 1
    works = {
        "evaluate": lambda: pp.evaluate(model, chat_questions(model, 8 * n, choices=False), **quiet),
        "patch": lambda: pp.patch(model, passages[:1], layers=last - 1, **quiet),
        "find_circuit": lambda: pp.find_circuit(model, questions[:n], "answer_logprob", verify=8, **quiet),
        "compare": lambda: pp.compare(model, passages, **quiet),
    }
    if is_8b:
        works["head_scores"] = lambda: pp.head_scores(model, passages, **quiet)
    peaks = {}
    for name, work in works.items():
        began = time.perf_counter()
        work()
        peaks[name] = peak_gb(), time.perf_counter() - began
        print(f"    {name} is done, at {peak_gb():.3g} GB", flush=True)
        forget_peak()
    return peaks


def report_peaks(is_8b, texts, most):
    for name, (peak, seconds) in in_own_process(peaks_of_analyses, is_8b, texts).items():
        report(name, peak, most=most, detail=f"{seconds:.0f} s")


@benchmark
def memory_2b(texts):
    """peak GB of SmolLM2-1.7B-Instruct with bfloat16 weights, one analysis after another (not a timing)"""
    report_peaks(False, texts, most=6)


@benchmark
def memory_8b(texts):
    """peak GB of Llama 3.1 8B's shape with random bfloat16 weights, one analysis after another (not a timing)"""
    report_peaks(True, texts, most=20)


def faithfulness_growth(texts):
    model = pp.load_model(random_llama(NARROW_32_BY_32, torch.float32), memory_gb=0.5)
    pairs = pp.perturb(model, texts[:2], "token", 0.2, max_tokens=24)
    circuit = pp.find_circuit(model, pairs, method="attribution", metric=pp.LogitDiff(7, 9), verify=0, progress=False)
    ctypes.CDLL(None).malloc_trim(0)  # so that memory which is free already does not hide any growth
    forget_peak()
    before = resident_gb()
    pp.faithfulness(model, pairs, pp.LogitDiff(7, 9), circuit, progress=False)
    return (peak_gb() - before) * 1e9 / 2**30


@benchmark
def budget(texts):
    """GiB that default faithfulness adds on 32 layers of 32 heads, under memory_gb=0.5 (not a timing)"""
    report("faithfulness", in_own_process(faithfulness_growth, texts), most=0.5)

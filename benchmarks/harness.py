"""Timing, and figures held against their targets."""

import os
import platform
import tempfile
import time
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import perturbprop as pp

GPT2, PYTHIA, SMOLLM2 = "openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_WEIGHTS = "BENCHMARK_RANDOM_WEIGHTS"  # an environment variable, so that child processes see it
BENCHMARKS, MISSED = {}, []


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


def describe_machine():
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} threads"
    return f"{platform.platform()}, {where}, torch {torch.__version__}"


@cache
def random_twin(name):
    """A folder, which lives as long as the process, with this model's shape and tokenizer and random weights."""
    folder = tempfile.TemporaryDirectory()
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32).save_pretrained(folder.name)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder.name)
    return folder


def source(name):
    return random_twin(name).name if os.environ.get(RANDOM_WEIGHTS) else name


@cache
def loaded(name):
    """The model, with the one-off costs of a process paid, as the peers' are before they are timed."""
    model = pp.load_model(source(name))
    pp.compare(model, pp.perturb(model, pp.load_texts("sample", 2), "token"), generate=0, progress=False)
    return model


def plain(name):
    hf = AutoModelForCausalLM.from_pretrained(source(name), dtype=torch.float32)
    return hf.to(loaded(name).bridge.W_E.device).eval()


def timed(work, repeats=1):
    """The least of some wall times, and the result."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times), result


def report(name, value, least=None, most=None, detail=""):
    missed = (least is not None and not value >= least) or (most is not None and not value <= most)
    target = f"at least {least}" if least is not None else f"at most {most}" if most is not None else ""
    MISSED.extend([name] * missed)
    print(f"  {name:<52}{value:>9.3g}  {target:<16}{'MISSED' if missed else '':<8}{detail}", flush=True)


def report_speedup(name, ours, theirs, least=None):
    report(name, theirs / ours, least, detail=f"{ours:.3g} s against {theirs:.3g} s")

"""Memory and scaling. Memory is each process's peak resident size, on Linux."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import perturbprop as pp
from benchmarks.harness import GPT2, benchmark, loaded, report, timed

QWEN_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def peak_gb():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def every_analysis(name, texts, max_tokens, n):
    """Each kind of work at its full batch size, on few layers and steps, which do not add to the peak."""
    model = pp.load_model(name)
    last, quiet = model.n_layers - 1, {"progress": False}
    for kind in ("char" if max_tokens == 128 else "shuffle", "token"):
        pairs = pp.perturb(model, texts[:n], kind, 0.3, max_tokens=max_tokens)
        pp.compare(model, pairs, generate=4, **quiet)
    scores = pp.head_scores(model, pairs[:2], **quiet)
    pp.patch(model, pairs[:1], layers=[last - 1, last], **quiet)
    pp.patch(model, pairs[:1], ["divergence", "generation_divergence"], layers=last, generate=2, **quiet)
    pp.patch(model, pairs[:1], component=["head", "mlp"], method="screened", top=2, **quiet)
    pp.hotflip(model, texts[:1], 1 / max_tokens, max_tokens=max_tokens, candidates=12, **quiet)
    pp.inspect_head(model, pairs[0], 0, 0, scores=scores)
    return peak_gb()


def save_random_qwen(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **QWEN_SHAPE)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)


@benchmark
def memory(texts):
    """peak GB over every analysis (not a timing)"""
    long = [" ".join(texts[i : i + 10]) for i in range(3)]
    report("GPT-2 at 1,024 tokens", in_own_process(every_analysis, GPT2, long, 1023, 3), most=6)
    with tempfile.TemporaryDirectory() as folder:
        in_own_process(save_random_qwen, folder)
        report("Qwen2.5-0.5B's shape, random weights", in_own_process(every_analysis, folder, texts, 128, 8), most=12)
    report("GPT-2 large", in_own_process(every_analysis, "openai-community/gpt2-large", texts, 128, 8), most=12)


def on_many(work, texts):
    model, quiet = loaded(GPT2), {"progress": False}

    def pairs():
        return pp.perturb(model, texts, "token")

    with tempfile.TemporaryDirectory() as out:
        works = {
            "compare": lambda: pp.compare(model, pairs(), generate=0, **quiet),
            "patch": lambda: pp.patch(model, pairs(), layers=[10, 11], **quiet),
            "head_scores": lambda: pp.head_scores(model, texts, **quiet),
            "hotflip": lambda: pp.hotflip(model, texts, search="fast", **quiet),
            "study": lambda: pp.Study(models=model, texts=texts, perturbations="typo", rates=0.3).run(out, **quiet),
        }
        return timed(works[work])[0], peak_gb()


@benchmark
def scaling(texts):
    """ten times the passages, each count in a process of its own"""
    for work, n in {"compare": 16, "patch": 8, "head_scores": 32, "hotflip": 1, "study": 16}.items():
        few, many = (in_own_process(on_many, work, (texts * 5)[:count]) for count in (n, 10 * n))
        report(f"{work} from {n}: time", many[0] / few[0], most=11, detail=f"{many[0]:.3g} s against {few[0]:.3g} s")
        report("  peak memory", many[1] / few[1], most=1.2, detail=f"{many[1]:.3g} GB against {few[1]:.3g} GB")

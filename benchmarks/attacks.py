"""HotFlip against the plain loop on Hugging Face."""

import numpy as np

import perturbprop as pp
from benchmarks.harness import GPT2, benchmark, loaded, plain, report, report_speedup, timed
from tests.oracle import hotflip_step


@benchmark
def hotflip(texts):
    """GPT-2, 128 tokens, 30%, 50 candidates, per passage; times as fast as the plain loop, timed on two steps"""
    model, hf = loaded(GPT2), plain(GPT2)
    fast, (attack, _) = timed(lambda: pp.hotflip(model, texts[:1], search="fast", progress=False))
    exact, _ = timed(lambda: pp.hotflip(model, texts[:1], progress=False))
    tokens, steps = attack[0].clean_tokens.to(hf.device), attack.steps
    per_step = np.mean([timed(lambda p=p: hotflip_step(hf, tokens, p, 50, [50256]))[0] for p in steps["position"][:2]])
    report_speedup("exact", exact, per_step * len(steps), 5)
    report_speedup("fast", fast, per_step * len(steps), 25)


@benchmark
def hotflip_gain(texts):
    """the same under paper, on 8 passages: what fast keeps of exact's gain (not a timing; resumes in outputs/)"""
    gains = {}
    # The exact attacks are those of `perturbprop reproduce`, so its folder saves computing them twice.
    for search, folder in (("exact", "outputs/reproduction"), ("fast", "outputs/fast-hotflip")):
        attack = {"passages": 8, "search": search}
        study = pp.Study(texts=texts, protocol="paper", generate=0, analyses="hotflip", hotflip=attack)
        rows = study.run(folder, progress=False).behavior.select(model="gpt2", perturbation="hotflip", rate=0.3).frame
        gains[search] = rows["nll_delta"].mean()
        report(f"{search}: mean NLL gain", gains[search], detail=f"median {rows['nll_delta'].median():.3g}")
        report(f"{search}: on untouched tokens", rows["untouched_nll_delta"].mean())
    report("fast's share of the gain", gains["fast"] / gains["exact"], least=0.97)

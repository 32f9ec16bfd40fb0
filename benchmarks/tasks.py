"""`evaluate` against lm-evaluation-harness, on the same prompts. Set PIQA to the path of its validation questions."""

import os
import random

import numpy as np

import perturbprop as pp
from benchmarks.harness import GPT2, benchmark, loaded, plain, report, report_speedup, source, timed
from benchmarks.limits import in_own_process, peak_gb

TEMPLATE = "Question: {question}\nAnswer:"
BATCH_SIZES = (1, 8, 32)


def piqa(n=None):
    """JSON Lines with `question`, `choices` and `answer` (Bisk et al. 2020), which the project does not ship."""
    if "PIQA" not in os.environ:
        print("  skipped PIQA: set PIQA to the path of its validation questions")
        return None
    return pp.load_task(os.environ["PIQA"], n, template=TEMPLATE)


def short_choices(texts, n, few_shot_tokens=0, words=3):
    """Stretches of 30 tokens as questions, each with four choices of so many one-token words."""
    vocabulary, rng = loaded(GPT2).vocabulary, random.Random(0)
    ids = np.concatenate([one.ids for one in vocabulary.encode(texts)]).tolist()
    pool = [label[1:] for label in vocabulary.labels(range(1000, 5000)) if label[0] == " " and label[1:].isalpha()]
    rows = [
        {
            "question": vocabulary.decode(ids[start : start + 30]).strip(),
            "choices": [" ".join([first, *rng.sample(pool, words - 1)]) for first in rng.sample(pool, 4)],
            "answer": 0,
        }
        for start in rng.sample(range(few_shot_tokens, len(ids) - 30), n)
    ]
    return pp.load_task(rows, template=TEMPLATE, few_shot=vocabulary.decode(ids[:few_shot_tokens]).strip())


def harness_scores(peer, pairs, sides):
    """Each choice's log-probability, from the requests that lm-eval makes of a multiple-choice task."""
    from lm_eval.api.instance import Instance

    requests = [
        Instance("loglikelihood", {}, (getattr(pair, f"{side}_text"), f" {choice}"), 0)
        for side in sides
        for pair in pairs
        for choice in pair.choices
    ]
    return np.array([score for score, _ in peer.loglikelihood(requests, disable_tqdm=True)])


def harness(batch_size):
    from lm_eval.models.huggingface import HFLM

    return HFLM(plain(GPT2), tokenizer=source(GPT2), batch_size=batch_size)


def our_scores(answers, sides):
    return np.concatenate([scores for side in sides for scores in answers.frame[f"choice_logprobs_{side}"]])


def report_agreement(ours, theirs):
    """The difference is relative, as rounding adds up over a choice: at 230 tokens, lm-eval is 0.002 off float64."""
    difference = np.abs(ours - theirs)
    report(
        "  largest relative difference",
        np.abs(difference / theirs).max(),
        most=1e-4,
        detail=f"{difference.max():.2g} nats",
    )


def race(name, task, least=None, timed_on=None):
    """Both score both sides. Ours is timed from the task, so that it pays for perturbing and tokenizing too.

    Where the questions are all of one size, lm-eval is `timed_on` the first few, and its time is scaled up.
    """
    model, sides, peer = loaded(GPT2), ("clean", "perturbed"), harness(1)

    def perturbed():
        return pp.perturb(model, task, "typo", edits=2)

    def theirs(batch_size):
        peer.batch_size_per_gpu = batch_size
        return timed(lambda: harness_scores(peer, pairs, sides))

    pairs = perturbed()[:timed_on]
    peer.model(pairs[0].clean_tokens[None, :8].to(peer.device))  # each side's one-off costs
    pp.evaluate(model, pairs[:1], progress=False)
    found = {size: theirs(size) for size in BATCH_SIZES}
    best = min(found, key=lambda size: found[size][0])
    ours, answers = timed(lambda: pp.evaluate(model, perturbed(), progress=False))
    report_speedup(f"{name} (its batch: {best})", ours, found[best][0] * len(answers.frame) / len(pairs), least)
    report_agreement(our_scores(answers.select(sample=pairs.samples), sides), found[best][1])


@benchmark
def tasks(texts):
    """GPT-2's answers, against lm-eval at its best batch size"""
    if task := piqa(48):
        race("PIQA", task, 2)
    race("four choices of 3 tokens", short_choices(texts, 64), 5, timed_on=8)
    # lm-eval runs a prompt only once if every choice is a single token.
    race("four choices of 1 token", short_choices(texts, 64, words=1), timed_on=16)
    race("3 tokens, after 300 of examples", short_choices(texts, 64, 300), 15, timed_on=2)


@benchmark
def piqa_accuracy(texts):
    """GPT-2 on all of PIQA, question by question against lm-eval (not a timing)"""
    if task := piqa():
        pairs = pp.perturb(loaded(GPT2), task, "typo", 0)
        answers = pp.evaluate(loaded(GPT2), pairs, progress=False)
        for name, column in (("accuracy, %", "correct_clean"), ("normalized, %", "correct_normalized_clean")):
            accuracy = 100 * answers.frame[column].mean()
            report(name, accuracy, detail=f"{accuracy:.2f}")
        report_agreement(our_scores(answers, ["clean"]), harness_scores(harness(16), pairs, ["clean"]))


def peak_on(texts, n):
    model = loaded(GPT2)
    pp.evaluate(model, pp.perturb(model, short_choices(texts, n, 300), "typo", edits=2), progress=False)
    return peak_gb()


@benchmark
def task_memory(texts):
    """peak memory at ten times the questions, each count in a process of its own (not a timing)"""
    few, many = (in_own_process(peak_on, texts, n) for n in (40, 400))
    report("400 questions against 40", many / few, most=1.2, detail=f"{many:.3g} GB against {few:.3g} GB")

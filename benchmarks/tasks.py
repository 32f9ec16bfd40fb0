"""`evaluate` against lm-evaluation-harness, on the same prompts. Set PIQA to the path of its validation questions."""

import os
import random

import numpy as np

import perturbprop as pp
from benchmarks.harness import GPT2, benchmark, loaded, plain, report, report_speedup, source, timed
from benchmarks.limits import in_own_process, peak_gb

TEMPLATE = "Question: {question}\nAnswer:"
BATCH_SIZES = (1, 4, 16, 64)


def piqa(n=None):
    """JSON Lines with `question`, `choices` and `answer` (Bisk et al. 2020), which the project does not ship."""
    if "PIQA" not in os.environ:
        print("  skipped PIQA: set PIQA to the path of its validation questions")
        return None
    return pp.load_task(os.environ["PIQA"], n, template=TEMPLATE)


def short_choices(texts, n, few_shot_tokens=0):
    """Stretches of 30 tokens as questions, each with the four choices of a question of the bundled task."""
    vocabulary, sample = loaded(GPT2).vocabulary, pp.load_task("sample")
    ids = np.concatenate([one.ids for one in vocabulary.encode(texts)]).tolist()
    starts = random.Random(0).sample(range(few_shot_tokens, len(ids) - 30), n)
    rows = [
        {"question": vocabulary.decode(ids[start : start + 30]).strip(), "choices": one.choices, "answer": one.answer}
        for start, one in zip(starts, list(sample) * n, strict=False)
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


def race(name, task, least, trial):
    """Both score both sides. Ours is timed from the task, so that it pays for perturbing and tokenizing too."""
    model, sides, peer = loaded(GPT2), ("clean", "perturbed"), harness(1)

    def perturbed():
        return pp.perturb(model, task, "typo", edits=2)

    def theirs(batch_size, pairs):
        peer.batch_size_per_gpu = batch_size
        return timed(lambda: harness_scores(peer, pairs, sides))

    pairs = perturbed()
    theirs(4, pairs[:1])  # its one-off costs
    best = min(BATCH_SIZES, key=lambda size: theirs(size, pairs[:trial])[0])
    seconds, expected = theirs(best, pairs)
    ours, answers = timed(lambda: pp.evaluate(model, perturbed(), progress=False))
    report_speedup(f"{name} (its batch: {best})", ours, seconds, least)
    report_agreement(our_scores(answers, sides), expected)


@benchmark
def tasks(texts):
    """GPT-2's answers, against lm-eval at its best batch size"""
    if task := piqa(96):
        race("PIQA", task, 2, trial=32)
    race("four short choices", short_choices(texts, 64), 5, trial=16)
    race("with 300 tokens of examples", short_choices(texts, 12, 300), 15, trial=2)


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

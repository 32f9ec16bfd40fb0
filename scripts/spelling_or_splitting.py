"""The measurements behind docs/spelling-or-splitting.md. It resumes: each finished model and seed is kept."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import perturbprop as pp
from perturbprop.maths import stats
from perturbprop.results.files import save_table

MODELS = {"gpt2": False, "EleutherAI/pythia-160m": False, "HuggingFaceTB/SmolLM2-360M-Instruct": True}  # as a chat?
TYPOS = ("delete", "insert", "swap", "typo")


def measure(name, seeds, out):
    """Each question's answers and each keyword's recovery, after one edit of the keyword."""
    task = pp.load_task("sample", chat=True) if MODELS[name] else pp.load_task("sample", template="Q: {question}\nA:")
    model, paths = None, [[out / f"{Path(name).name}-{s}-{t}.parquet" for t in ("answers", "words")] for s in seeds]
    for seed, (answers, words) in zip(seeds, paths, strict=True):
        if not words.exists():
            model = model or pp.load_model(name)
            options = {"edits": 1, "only": task.column("keyword"), "seed": seed}
            conditions = [pp.perturb(model, task, kind, **options) for kind in ("split", *TYPOS)]
            pp.evaluate(model, conditions).save(answers)
            pp.word_recovery(model, conditions, seed=seed).save(words)
    return (pd.concat(map(pd.read_parquet, own), ignore_index=True) for own in zip(*paths, strict=True))


def matched(rows, columns):
    """For each question, the columns' means under `split` and under the typos, at equal numbers of added tokens.

    A number of added tokens counts only if both reach it on that question.
    """
    arm = np.where(rows["perturbation"] == "split", "split", "typos")
    cells = rows.assign(arm=arm, added=rows["added_tokens"]).groupby(["sample", "added_tokens", "arm"])
    return cells[["added", *columns]].mean().unstack().dropna().groupby("sample").mean()


def sizes(means):
    return {"questions": len(means), "added_tokens": means["added", "split"].mean()}


def compared(measured, arms, **labels):
    """The mean under `split` and under the typos, and their paired difference, with intervals over questions."""
    arms = arms.assign(difference=arms["typos"] - arms["split"])
    for arm, mean, low, high in zip(arms, arms.mean(), *stats.mean_interval(arms.to_numpy()), strict=True):
        yield {"measure": measured, "arm": arm, "value": mean, "ci_low": low, "ci_high": high, **labels}


def accuracy_rows(answers):
    losses = {name: answers[f"{name}_clean"] * 1.0 - answers[f"{name}_perturbed"] for name in ("correct", "logprob")}
    means = matched(answers.assign(**losses), ["correct_clean", *losses])
    yield {"measure": "clean accuracy", "value": means["correct_clean", "split"].mean(), **sizes(means)}
    yield from compared("accuracy loss", means["correct"], **sizes(means))
    yield from compared("log-probability loss", means["logprob"], **sizes(means))


def recovery_rows(words):
    for layer, rows in words.groupby("layer"):
        means = matched(rows, ["distance", "control_distance"])
        distance, control = means["distance"], means["control_distance"]
        ratio = distance.mean() / control.mean()
        # Each question's share in the recovery, to first order. Their means are the recoveries, and unlike two ratios
        # they can be compared question by question.
        arms = 1 - ratio - (distance - ratio * control) / control.mean()
        yield from compared("word recovery", arms, layer=layer, **sizes(means))


def unmatched_rows(answers):
    losses = answers.assign(value=answers["correct_clean"] * 1.0 - answers["correct_perturbed"])
    for kind, rows in losses.groupby("perturbation"):
        means = rows[["value", "added_tokens"]].mean()
        yield {"measure": "accuracy loss, unmatched", "arm": kind, "questions": rows["sample"].nunique(), **means}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("outputs/spelling-or-splitting"))
    arguments, found = parser.parse_args(), []
    for name in MODELS:
        answers, words = measure(name, range(arguments.seeds), arguments.out)
        rows = (*accuracy_rows(answers), *recovery_rows(words), *unmatched_rows(answers))
        found += [{"model": name, **row} for row in rows]
    summary = pd.DataFrame(found).round(4)
    save_table(summary, arguments.out / "spelling_or_splitting.csv")
    print(summary.to_string())

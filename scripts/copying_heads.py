"""The causal test behind docs/copying-heads.md. It resumes: each finished perturbation is kept."""

import argparse
from pathlib import Path

import pandas as pd

import perturbprop as pp
from perturbprop.inputs.edits import PERTURBATIONS
from perturbprop.inputs.texts import select_as_paper
from perturbprop.results.files import save_table
from perturbprop.results.patching import CausalTest

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--texts", default="wikitext2")
parser.add_argument("--n", type=int, default=16)
parser.add_argument("--out", type=Path, default=Path("outputs/copying-heads"))
arguments = parser.parse_args()

model, texts = pp.load_model("gpt2"), select_as_paper(pp.load_texts(arguments.texts), arguments.n)
scores, frames = pp.head_scores(model, texts), []
for kind in PERTURBATIONS:
    path = arguments.out / f"{kind}-{arguments.n}.parquet"
    if not path.exists():
        pairs = pp.perturb(model, texts, kind, 0.3, max_tokens=64)
        pp.causal_test(model, pairs, scores, "copying", k=[2, 4, 8, 16], n_random=49).save(path)
    frames.append(pd.read_parquet(path))

test = CausalTest(pd.concat(frames, ignore_index=True), {"score": "copying"})
save_table(test.summary(), arguments.out / "copying_heads.csv")
pp.save_figure(test.plot(), arguments.out / "copying-heads.png")
print(test.summary().round(3).to_string())

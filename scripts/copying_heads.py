"""The causal test behind docs/copying-heads.md. It resumes: each finished perturbation is kept."""

import pandas as pd
from arguments import passages_and_output

import perturbprop as pp
from perturbprop.analyses.causal_test.result import CausalTest
from perturbprop.inputs.perturbations.kinds import PAPER_PERTURBATIONS
from perturbprop.results.files import save_table

texts, out = passages_and_output(__doc__, 16, "outputs/copying-heads")
model = pp.load_model("gpt2")
scores, frames = pp.head_scores(model, texts), []
for kind in PAPER_PERTURBATIONS:
    path = out / f"{kind}-{len(texts)}.parquet"
    if not path.exists():
        pairs = pp.perturb(model, texts, kind, 0.3, max_tokens=64)
        pp.causal_test(model, pairs, scores, "copying", k=[2, 4, 8, 16], n_random=49).save(path)
    frames.append(pd.read_parquet(path))

test = CausalTest(pd.concat(frames, ignore_index=True), {"score": "copying"})
save_table(test.summary(), out / "copying_heads.csv")
pp.save_figure(test.plot(), out / "copying-heads.png")
print(test.summary().round(3).to_string())

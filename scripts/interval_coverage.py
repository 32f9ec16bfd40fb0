"""How often the behavior intervals miss on real values: the table of misses in docs/method.md.

All pairs of a condition stand for the population, and small samples are drawn from them with replacement.
"""

import argparse

import numpy as np
import pandas as pd

import perturbprop as pp
from perturbprop.results.ranges import range_of

MEASURES = ("kl", "nll_delta", "untouched_nll_delta", "divergence")
SIZES = (4, 8, 32)
SAMPLES = 4000


def misses(pairs_name, behavior):
    rng = np.random.default_rng(0)
    for measure in MEASURES:
        population = behavior[measure].dropna().to_numpy()
        row = {"pairs": pairs_name, "measure": measure}
        for size in SIZES:
            low, high = range_of(measure).mean_interval(rng.choice(population, (size, SAMPLES)))
            row[size] = np.mean((low > population.mean()) | (high < population.mean()))
        yield row


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="gpt2")
parser.add_argument("--texts", default="wikitext2", help="the first 128 passages of over 600 characters are used")
arguments = parser.parse_args()

model = pp.load_model(arguments.model)
passages = [text.strip() for text in pp.load_texts(arguments.texts) if len(text) > 600][:128]
questions = pp.load_task("sample", template="Q: {question}\nA:")
conditions = {
    "passages, typo 10%": pp.perturb(model, passages, "typo", 0.1, max_tokens=48),
    "passages, one swap": pp.perturb(model, passages, "swap", edits=1, max_tokens=48),
    "questions, one swap": pp.perturb(model, questions, "swap", edits=1),
}
rows = []
for name, pairs in conditions.items():
    rows += misses(name, pp.compare(model, pairs, levels="behavior", generate=0).behavior.frame)
print(pd.DataFrame(rows).to_string(index=False, float_format="{:.1%}".format))

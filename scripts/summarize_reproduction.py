"""Write a reproduction's summary tables, which hold none of its text, as CSV."""

import argparse
from pathlib import Path

import pandas as pd

import perturbprop as pp
from perturbprop.errors import check_choice
from perturbprop.paper.claims import judge
from perturbprop.results.files import save_table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("study", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--table", action="append", help="write only this table; repeatable")
arguments = parser.parse_args()

study = pp.load_study(arguments.study)
kept = ("signatures", "separability", "rank_agreement", "consistency", "attack_against_control", "head_correlations")
tables = {"verdicts": judge(study), **{name: study.conclusions[name] for name in kept if name in study.conclusions}}
for name in ("behavior", "geometry", "dimension", "patching", "shortlist"):
    if study.has(name):
        tables[name] = getattr(study, name).summary()
if study.has("attention"):
    # How much of the previous-token correlation under shuffle is depth. Entropy is in the paper's sign.
    shuffled = study.attention.select(model="gpt2", perturbation="shuffle", rate=0.3).frame
    fall = -shuffled.groupby(["layer", "head"])["entropy_delta"].mean()
    heads = study.head_scores.select(model="gpt2").frame.join(fall, on=["layer", "head"])
    tables["depth"] = pd.DataFrame(
        {"from_layer": first}
        | {name: rows[name].corr(rows["entropy_delta"], "spearman") for name in ("layer", "previous_token")}
        for first in range(6)
        for rows in [heads[heads["layer"] >= first]]
    )
for name in arguments.table or tables:
    check_choice("table", name, tables)
    save_table(tables[name].round(4), arguments.out / f"{name}.csv")

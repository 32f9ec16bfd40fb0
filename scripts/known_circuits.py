"""Check edges, paths and ablations on GPT-2 against two published circuits."""

import argparse
import itertools
import random

import pandas as pd
import torch

import perturbprop as pp

NAMES = ["Mary", "John", "Tom", "Sarah", "James", "Anna", "Kate", "Paul", "David", "Laura", "Alice", "Mark"]
SCENES = [("shop", "drink"), ("park", "ball"), ("school", "book"), ("office", "letter")]
# Wang et al. 2022, figure 2.
PUBLISHED_HEADS = "0.1 0.10 3.0 2.2 4.11 5.5 5.8 5.9 6.9 7.3 7.9 8.6 8.10 9.9 9.6 10.0 10.7 11.10"
PUBLISHED_HEADS += " 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9"


def indirect_objects(model, n=32):
    """Model-written prompts in which a third name replaces the repeated one."""
    triples = random.Random(0).sample(list(itertools.permutations(NAMES, 3)), n)
    rows = []
    for index, ((indirect, subject, other), (place, thing)) in enumerate(zip(triples, itertools.cycle(SCENES))):
        first, second = (indirect, subject) if index // 4 % 2 else (subject, indirect)
        prompt = f"When {first} and {second} went to the {place}, {{}} gave a {thing} to"
        rows.append((prompt.format(subject), prompt.format(other), f" {indirect}", f" {subject}"))
    clean, three_names, correct, incorrect = zip(*rows, strict=True)
    pairs = pp.Pairs.from_texts(model, clean, three_names, correct=correct, incorrect=incorrect)
    into_clean = {"direction": "perturbed_to_clean", "progress": False}
    for receivers in (["logits"], ["a9.h9<q>", "a9.h6<q>", "a10.h0<q>"]):
        summary = pp.patch(model, pairs, "logit_diff", receivers=receivers, **into_clean).summary()
        ranked = summary.sort_values("recovery", ascending=False)[["layer", "head", "recovery"]]
        print(f"Paths into {receivers}:", pd.concat([ranked.head(5), ranked.tail(2)]).to_string(index=False), sep="\n")

    kept = {tuple(map(int, head.split("."))) for head in PUBLISHED_HEADS.split()}
    others = [head for head in itertools.product(range(12), repeat=2) if head not in kept]
    reference = pp.Pairs.from_texts(model, three_names, three_names)
    for ablation in ("position_mean", "mean"):
        options = {"heads": others, "together": True, "ablation": ablation, "mean_over": reference}
        means = pp.patch(model, pairs, "logit_diff", **options, **into_clean).frame[["patched", "clean"]].mean()
        print(f"The {len(kept)} published heads, {ablation}: {means['patched']:.2f} of {means['clean']:.2f}")

    circuit = pp.find_circuit(model, pairs, "logit_diff", verify=0, progress=False)
    for rank in ("absolute", "signed"):
        curve = pp.faithfulness(model, pairs, "logit_diff", circuit, sizes=[500, 1000], rank=rank, progress=False)
        print(f"Faithfulness at 500 and 1,000 edges, {rank}:", curve.summary()["faithfulness"].round(2).tolist())


def greater_than(model, path):
    """Hanna et al. 2023's task, on EAP-IG's prompts."""
    pairs, labels = pp.Pairs.from_texts(model, **pp.load_pairs(path)), pd.read_csv(path)["label"].tolist()
    years = torch.tensor([model.vocabulary.encode([f"{year:02}"])[0].ids.item() for year in range(100)])

    def later_year(logits, pair):
        chances = logits[0, -1].softmax(-1)[years]
        return chances[labels[pair.sample] + 1 :].sum() - chances[: labels[pair.sample] + 1].sum()

    for method in ("integrated", "attribution"):
        circuit = pp.find_circuit(model, pairs, later_year, method=method, verify=0, progress=False)
        curve = pp.faithfulness(model, pairs, later_year, circuit, sizes=[200], progress=False)
        row, whole = curve.summary().iloc[0], curve.frame["clean"].mean()
        print(f"{method}: {row['value']:.4f} with {row['edges']} edges; the whole model {whole:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--greater-than", help="greater-than.csv from the repository hannamw/EAP-IG")
    path, gpt2 = parser.parse_args().greater_than, pp.load_model("gpt2")
    if path:
        greater_than(gpt2, path)
    else:
        indirect_objects(gpt2)

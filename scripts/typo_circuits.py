"""By which edges does one edited word reach GPT-2's later predictions? See docs/circuits.md."""

import itertools
import re

import pandas as pd
from arguments import passages_and_output

import perturbprop as pp
from perturbprop.results.files import save_table

LENGTH, FOLLOWING = 12, 4
SIZES = [10, 30, 100, 300, 1000, 3000, 10_000]


def shared(first, second):
    return len(first.frame[:100].merge(second.frame[:100], on=["sender", "receiver"]))


passages, out = passages_and_output(__doc__, 96, "outputs/typo_circuits.csv")
model = pp.load_model("gpt2")
texts, words = [], []
for passage in passages:
    # The first long word of one token after a few words of context, and a few words after it.
    parts = passage.split()
    for index in range(LENGTH - FOLLOWING - 1, len(parts) - FOLLOWING):
        if re.fullmatch("[a-z]{7,}", parts[index]) and len(model.vocabulary.encode([f" {parts[index]}"])[0].ids) == 1:
            texts.append(" ".join(parts[index + FOLLOWING + 1 - LENGTH : index + FOLLOWING + 1]))
            words.append(parts[index])
            break

half, rows, best = len(texts) // 2, [], {}
pairs = {kind: pp.perturb(model, texts, kind, edits=1, only=words) for kind in ("swap", "split", "word")}
for kind, own in pairs.items():
    circuit = pp.find_circuit(model, own[:half], "kl", verify=20)
    best[kind] = circuit
    print(kind, circuit.highlights().head(8).to_string(index=False), sep="\n")
    pp.save_figure(circuit.plot(edges=40), out.with_name(f"typo_circuit_{kind}.png"))
    curve = pp.faithfulness(model, own[half:], "kl", circuit, sizes=SIZES).summary()
    rows.append(curve.assign(found_on=kind))
    print(f"The other half has {shared(circuit, pp.find_circuit(model, own[half:], verify=0))} of its best 100 edges")
for first, second in itertools.permutations(pairs, 2):
    print(f"{first} and {second} share {shared(best[first], best[second])} of their best 100 edges")
    rows.append(
        pp.faithfulness(model, pairs[second][half:], "kl", best[first], sizes=300).summary().assign(found_on=first)
    )
table = pd.concat(rows)[
    ["perturbation", "found_on", "size", "edges", "faithfulness", "ci_low", "ci_high", "random", "n"]
]
print(table.round(2).to_string(index=False))
save_table(table.round(4), out)

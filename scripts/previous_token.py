"""Other readings of the paper's shuffle, and the previous-token correlation that each gives on GPT-2."""

import numpy as np
import pandas as pd
from arguments import passages_and_output

import perturbprop as pp
from perturbprop.results.files import save_table

texts, out = passages_and_output(__doc__, 48, "outputs/previous_token.csv")
model = pp.load_model("gpt2")
vocabulary, rng = model.vocabulary, np.random.default_rng(0)
whole = [one.ids.tolist() for one in vocabulary.encode(texts)]


def in_window(items, rate=0.3):
    width = int(rate * len(items))
    start = rng.integers(len(items) - width + 1)
    return [*items[:start], *rng.permutation(items[start : start + width]).tolist(), *items[start + width :]]


def scattered(ids):
    ids, places = np.array(ids), rng.permutation(len(ids))[: int(0.3 * len(ids))]
    ids[np.sort(places)] = ids[places]
    return ids.tolist()


def encoded(text):
    return vocabulary.encode([text])[0].ids.tolist()


readings = {
    "a window of the whole text's tokens": lambda text, ids: in_window(ids),
    "the same, decoded and encoded again": lambda text, ids: encoded(vocabulary.decode(in_window(ids))),
    "a window of the first 128 tokens": lambda text, ids: in_window(ids[:128]),
    "a window of words": lambda text, ids: encoded(" " + " ".join(in_window(text.split()))),
    "a window of words, without the leading space": lambda text, ids: encoded(" ".join(in_window(text.split()))),
    "scattered tokens": lambda text, ids: scattered(ids),
    "all tokens": lambda text, ids: in_window(ids[:128], 1),
}
scores, rows = pp.head_scores(model, texts, protocol="paper"), []
for name, shuffle in readings.items():
    shuffled = [shuffle(text, ids)[:128] for text, ids in zip(texts, whole, strict=True)]
    pairs = pp.Pairs.from_tokens(model, [ids[:128] for ids in whole], shuffled, protocol="paper")
    attention = pp.compare(model, pairs, levels="attention").attention.to_frame()
    means = attention.groupby(["layer", "head"])[["entropy_clean", "entropy_delta"]].mean().reset_index()
    fall = -means["entropy_delta"]  # the paper's sign
    found = {
        score: scores.frame[score].corr(fall, "spearman") for score in ("previous_token", "duplicate", "induction")
    }
    previous = scores.frame["previous_token"]
    others = {"pearson": previous.corr(fall), "relative": previous.corr(fall / means["entropy_clean"], "spearman")}
    rows.append({"reading": name, **found, **others})
save_table(pd.DataFrame(rows), out)
print(pd.DataFrame(rows).round(2).to_string())

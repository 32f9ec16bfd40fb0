import math

import numpy as np
import pandas as pd
import pytest
import torch

import perturbprop as pp
from perturbprop.inputs.files.texts import unrelated_text
from tests import oracle
from tests.models import DEVICE, FUSED, HOOKS_ONLY, pretrained, tiny

TABLES = ["behavior", "geometry", "dimension", "attention", "propagation"]
REAL = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def check_against_oracle(model, hf, pairs, tolerance, steps=5):
    result = pp.compare(model, pairs, generate=steps)
    decode, aligned = model.vocabulary.decode, pairs.protocol == "aligned"
    for pair in pairs:
        row = result.behavior.select(sample=pair.sample).frame.iloc[0]
        (old_logits, old_states, old_last, old_patterns), (new_logits, new_states, new_last, new_patterns) = (
            oracle.run(hf, tokens) for tokens in pair.tokens
        )
        rows = pair.alignment.tolist()
        first = next(i for i, (a, b) in enumerate(zip(*pair.tokens, strict=False)) if a != b)
        old, new = np.array([r for r in rows if max(r) >= max(1, first)] if aligned else rows[:-1]).T
        losses = (
            oracle.surprisals(old_logits, pair.clean_tokens),
            oracle.surprisals(new_logits, pair.perturbed_tokens),
        )
        same = [(i, j) for i, j in zip(old, new, strict=True) if i and pair.clean_tokens[i] == pair.perturbed_tokens[j]]
        expected = {
            "nll_clean": losses[0].mean(),
            "nll_perturbed": losses[1].mean(),
            "bits_per_byte_clean": losses[0].sum() / math.log(2) / len(decode(pair.clean_tokens[1:].tolist()).encode()),
            "untouched_nll_delta": np.mean([losses[1][j - 1] - losses[0][i - 1] for i, j in same]),
            "kl": oracle.kl(old_logits[old], new_logits[new]),
            "divergence": oracle.distance(
                decode(old_logits[old].argmax(-1).tolist()), decode(new_logits[new].argmax(-1).tolist())
            ),
            "generation_divergence": oracle.distance(*(decode(oracle.continuation(hf, t, steps)) for t in pair.tokens)),
        }
        assert row[list(expected)].to_dict() == pytest.approx({k: float(v) for k, v in expected.items()}, abs=tolerance)

        bos = int(pair.clean_tokens[0] == model.vocabulary.bos)
        other = [*pair.clean_tokens[:bos].tolist(), *model.vocabulary.encode([unrelated_text()])[0].ids]
        _, far_states, far_last, _ = oracle.run(hf, torch.tensor(other[: len(pair.perturbed_tokens)]))
        if not aligned:
            old_states[-1], new_states[-1], far_states[-1] = old_last, new_last, far_last
        geometry = result.geometry.select(sample=pair.sample).frame
        for column, states in (("cka", new_states), ("cka_floor", far_states)):
            ckas = [oracle.cka(x[old], y[new], aligned) for x, y in zip(old_states, states, strict=True)]
            np.testing.assert_allclose(geometry[column], ckas, atol=tolerance)
        keep = old_states[0][old].var(0).argsort(descending=True)[5:]
        for column, states in (("cosine", new_states), ("cosine_floor", far_states)):
            cosines = torch.cosine_similarity(old_states[0][old][:, keep], states[0][new][:, keep])
            assert geometry[column][0] == pytest.approx(float(cosines.mean()), abs=tolerance)

        attention = result.attention.select(sample=pair.sample).frame
        for side, (column, patterns, queries) in enumerate(
            [("entropy_clean", old_patterns, old), ("entropy_perturbed", new_patterns, new)]
        ):
            entropies = oracle.mean_entropy(patterns, [r[side] for r in rows], queries)
            np.testing.assert_allclose(attention[column], entropies.ravel(), atol=tolerance)
        np.testing.assert_allclose(
            attention["entropy_delta"], attention["entropy_perturbed"] - attention["entropy_clean"], atol=1e-6
        )
    return result


@pytest.mark.parametrize("protocol", ["aligned", "paper"])
@pytest.mark.parametrize(
    ("kind", "engine"), [*((k, e) for k in FUSED for e in ("fused", "hooks")), *((k, "auto") for k in HOOKS_ONLY)]
)
def test_tiny_models_match_hugging_face(texts, kind, engine, protocol):
    bridge, hf = tiny(kind)
    model = pp.load_model(bridge, engine=engine)
    pairs = pp.perturb(
        model, texts[:2], "word" if protocol == "aligned" else "token", 0.2, max_tokens=50, protocol=protocol
    )
    assert check_against_oracle(model, hf, pairs, 1e-4).info["engine"] == ("hooks" if engine == "auto" else engine)


@pytest.mark.hub
@pytest.mark.parametrize("engine", ["fused", "hooks"])
@pytest.mark.parametrize("name", REAL)
def test_pretrained_models_match_hugging_face(texts, name, engine):
    model, hf = pretrained(name)
    model = pp.load_model(model, engine=engine)
    check_against_oracle(model, hf, pp.perturb(model, texts[:1], "typo", 0.05), 1e-3)


def test_dimension_pools_a_group_and_drops_repeated_prefixes(model, texts):
    pairs = pp.perturb(model, [*texts[:7], texts[0], texts[8]], "token", 0.3, max_tokens=30)
    frame = pp.compare(model, pairs, levels="geometry").dimension.frame
    assert frame["group"].tolist() == [0, 0, 0]  # the ninth passage is an incomplete group
    assert frame["repeated"][0] >= len(pairs[7].compared)
    for side, column in enumerate(["id_clean", "id_perturbed"]):
        points = []
        for index, pair in enumerate(pairs[:8]):
            states = oracle.run(tiny("gpt2")[1], pair.tokens[side])[1][1]
            for i, _ in pair.compared.tolist():
                if not any(
                    torch.equal(p.tokens[s][: i + 1], pair.tokens[s][: i + 1]) for p in pairs[:index] for s in (0, 1)
                ):
                    points.append(states[i].numpy())
        assert frame[column][1] == pytest.approx(oracle.twonn(np.array(points)), rel=1e-4)


@pytest.mark.parametrize("protocol", ["aligned", "paper"])
def test_rate_zero_gives_zero_deltas_and_cka_one(model, texts, protocol):
    result = pp.compare(model, pp.perturb(model, texts[:3], "char", 0, max_tokens=30, protocol=protocol), generate=3)
    np.testing.assert_allclose(result.to_frame()["value"], 0, atol=1e-9)
    assert result.to_frame()["metric"].nunique() == 9


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_ragged_batches_and_shared_clean_passes_give_the_results_of_single_passages(texts, kind):
    bridge, ragged = tiny(kind)[0], [text[: 100 + 9 * i] for i, text in enumerate(texts[:10])]
    conditions = [pp.perturb(bridge, ragged, name, 0.2) for name in ("typo", "token", "shuffle")]
    together = pp.compare(bridge, conditions, generate=4)
    alone = [pp.compare(bridge, pairs, generate=4, batch_size=1) for pairs in conditions]
    for table in TABLES:
        expected = pd.concat([result.frames[table] for result in alone], ignore_index=True)
        pd.testing.assert_frame_equal(together.frames[table], expected, atol=1e-4, rtol=1e-4)


def test_awkward_passages_never_make_a_mean_missing(model, texts):
    with pytest.warns(UserWarning, match="1 of 7"):
        pairs = pp.perturb(
            model, ["", "a", "😀 привет", "<|endoftext|> so", texts[0], texts[0], texts[1]], "char", 0.1, max_tokens=40
        )
    result = pp.compare(model, pairs, generate=2)
    assert result.summary()["mean"].notna().all()
    short = result.geometry.select(sample=1).frame
    assert short["cka"].isna().all()
    assert short["reason"][0] == "CKA needs 16 compared positions"
    assert short["cosine"].notna().all()


def test_a_pair_with_nothing_to_compare_says_so(model):
    result = pp.compare(model, pp.Pairs.from_texts(model, ["the cat", "a cat"], ["the cat sat", "a dog"]), generate=2)
    assert result.behavior.frame["reason"][0] == "no aligned position to compare"
    assert result.behavior.summary("kl")["n"][0] == 1


def test_generation_stops_at_the_context(model, texts):
    pairs = pp.perturb(model, [texts[0] * 2, "The cat sat"], "token", 0.5, max_tokens=157)
    frames = [
        pp.compare(pp.load_model(model, engine=e), pairs, levels="behavior", generate=6).behavior.frame
        for e in ("fused", "hooks")
    ]
    assert frames[0]["generated"].tolist() == [3, 6]
    pd.testing.assert_frame_equal(*frames, atol=1e-4)


def test_propagation_map_is_flat_before_the_edit(model):
    pair = pp.Pairs.from_tokens(model, [3, 4, 5, 6, 7, 8], [3, 4, 5, 60, 7, 8])[0]
    frame = pp.propagation(model, pair).select(layer=2).frame
    assert frame["distance"].tolist() == [-1, -1, -1, 0, 1, 2]
    assert frame["change"][:3].abs().max() < 1e-6 < frame["change"][3:].min()


def test_paired_conclusions_need_the_same_texts(model, texts):
    def compared(others, length):
        conditions = [(texts[:2], "typo", 12), (others, "token", length)]
        return pp.compare(model, [pp.perturb(model, t, k, max_tokens=n) for t, k, n in conditions], generate=0)

    assert len(compared(texts[:2], 9).convergence.summary())
    unrelated = compared(texts[2:4], 12)
    assert unrelated.summary()["mean"].notna().any()
    for conclusion in (lambda: unrelated.convergence, unrelated.signatures.separability):
        with pytest.raises(pp.InputError, match="different texts"):
            conclusion()


def test_two_seeds_or_two_named_sets_are_two_conditions(model, texts):
    seeds = [pp.perturb(model, texts[:3], "typo", 0.2, seed, max_tokens=20) for seed in (0, 1)]
    result = pp.compare(model, seeds, generate=0)
    alone = [pp.compare(model, pairs, generate=0).behavior.frame["kl"].mean() for pairs in seeds]
    assert result.behavior.summary("kl").set_index("seed")["mean"].to_dict() == pytest.approx(dict(enumerate(alone)))
    row = result.convergence.summary().set_index("metric").loc["kl"]
    assert [row["first_seed"], row["second_seed"], row["mean"]] == pytest.approx([0, 1, alone[0] - alone[1]], abs=1e-5)
    assert {"typo seed 0", "typo seed 1"} <= {trace.name for trace in result.behavior.plot().data}
    pooled = type(result)(result.frames, {"pooled seeds": True}).behavior.summary("kl").iloc[0]
    assert [pooled["mean"], pooled["n"]] == pytest.approx([np.mean(alone), 3], abs=1e-5)
    assert pp.patch(model, seeds[1][:1], layers=0).frame["seed"].eq(1).all()
    own = [pp.Pairs.from_texts(model, "the cat sat", f"the {word} sat", name=word) for word in ("dog", "kat")]
    assert pp.compare(model, own, generate=0).behavior.summary("kl")["perturbation"].tolist() == ["dog", "kat"]


@pytest.mark.parametrize("kind", FUSED)
def test_cache_matches_transformer_lens(texts, kind):
    bridge = tiny(kind)[0]
    pair = pp.perturb(bridge, texts[0], "typo", max_tokens=12)[0]
    for cache, tokens in zip(pp.cache(bridge, pair), pair.tokens, strict=True):
        _, expected = bridge.run_with_cache(tokens[None].to(DEVICE))
        assert cache.keys() == expected.keys()
        torch.testing.assert_close(cache.decompose_resid().sum(0), cache["resid_post", -1], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(*(c.logit_attrs(c.decompose_resid(), torch.tensor([7])) for c in (cache, expected)))
        for name in cache:
            torch.testing.assert_close(cache[name], expected[name], atol=1e-4, rtol=1e-4, msg=name)
    clean, _ = pp.cache(bridge, pair, names=["pattern", "post"])
    assert clean["pattern", 1].shape == (1, 4, len(pair.clean_tokens), len(pair.clean_tokens))
    assert ("blocks.2.mlp.hook_post" in clean, "hook_embed" in clean) == (True, False)
    with pytest.raises(pp.InputError, match="no activation 'patern'"):
        pp.cache(bridge, pair, names="patern")

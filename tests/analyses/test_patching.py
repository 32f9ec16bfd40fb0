from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_lens import patching
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

import perturbprop as pp
from perturbprop.analyses.patching import sweep
from tests import oracle
from tests.models import DEVICE, FUSED, boot, pretrained, tiny, tiny_hf, tiny_sentencepiece

COMPONENTS = ["head", "attention", "mlp", "residual"]
METHODS = ["exact", "attribution", "screened"]
ENGINES = [
    *((kind, "fused") for kind in FUSED),
    ("gpt2", "hooks"),
    ("qwen2", "hooks"),
    ("qwen3", "auto"),
    ("gemma2", "auto"),
]


def cell_of(row):
    return row.component, row.layer, None if pd.isna(row.head) else int(row.head)


def expected(hf, pair, metric, cells, rows, into=1, value=None, decode=None):
    """One metric with `cells` patched at the alignment's `rows`, on plain Hugging Face."""
    clean, (old, at) = oracle.logits(hf, pair.clean_tokens), (pair.compared[:, 0], pair.compared[:, into])
    text = decode(oracle.continuation(hf, pair.clean_tokens, 4)) if metric == "generation_divergence" else None
    with oracle.patching(hf, pair.tokens[1 - into], cells, rows if into else rows.flip(1), value):
        logits = oracle.logits(hf, pair.tokens[into])
        if text is not None:
            return oracle.distance(text, decode(oracle.continuation(hf, pair.tokens[into], 4)))
    scored = old < len(clean) - 1
    return {
        "kl": lambda: oracle.kl(clean[old], logits[at]),
        "nll": lambda: oracle.nll(logits, pair.tokens[into]),
        "clean_nll": lambda: float(
            torch.nn.functional.cross_entropy(logits[at[scored]], pair.clean_tokens[old[scored] + 1])
        ),
        "divergence": lambda: oracle.distance(
            decode(clean[old].argmax(-1).tolist()), decode(logits[at].argmax(-1).tolist())
        ),
        "logit_diff": lambda: float(logits[-1, 7] - logits[-1, 9]),
        "peak": lambda: float(logits[0, -1].max() if logits.ndim == 3 else logits[-1].max()),
    }[metric]()


def peak(logits):
    return logits[0, -1].max()


@pytest.mark.parametrize("direction", ["clean_to_perturbed", "perturbed_to_clean"])
@pytest.mark.parametrize(("kind", "engine"), ENGINES)
def test_unequal_lengths_match_hugging_face_hooks(texts, kind, engine, direction):
    model, hf = pp.load_model(tiny(kind)[0], engine=engine), tiny(kind)[1]
    pairs = pp.Pairs.from_texts(
        model, texts[0][:90], texts[0][:50] + "xq#" + texts[0][53:70] + " zzj" + texts[0][70:90]
    )
    pair, into = pairs[0], int(direction == "clean_to_perturbed")
    assert len(pair.clean_tokens) != len(pair.perturbed_tokens)
    metrics = ["kl", "clean_nll", "divergence", "generation_divergence", pp.LogitDiff(7, 9), peak]
    frame = pp.patch(model, pairs, metrics, component=COMPONENTS, heads=[0, 3], direction=direction, generate=4).frame
    assert len(frame) == 3 * 5 * 6
    for row in frame.itertuples():
        arguments = {"rows": pair.alignment, "decode": model.vocabulary.decode}
        assert row.patched == pytest.approx(
            expected(hf, pair, row.metric, [cell_of(row)], into=into, **arguments), abs=1e-4
        ), row
    for row in frame.drop_duplicates("metric").itertuples():
        unpatched = [expected(hf, pair, row.metric, [], into=side, **arguments) for side in (0, 1)]
        assert [row.clean, row.perturbed] == pytest.approx(unpatched, abs=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_pretrained_sweeps_match_hugging_face_on_every_path(texts, name):
    model, hf = pretrained(name)
    pairs, heads = pp.perturb(model, texts[:1], "token", 0.3), [(0, 1), (0, 7), (2, 5), (4, 7), (5, 1)]
    truth = [expected(hf, pairs[0], m, [("head", *head)], pairs[0].alignment) for head in heads for m in ("kl", "nll")]
    for engine, precision in (("hooks", "auto"), ("fused", "float32"), ("fused", "bfloat16")):
        result = pp.patch(pp.load_model(model, engine=engine), pairs, ["kl", "nll"], heads=heads, precision=precision)
        np.testing.assert_allclose(result.frame["patched"], truth, atol=5e-4, rtol=0)
        assert ("bfloat16" in result.info["precision"]) == (precision == "bfloat16")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_nll_matches_transformer_lens(texts, kind):
    bridge = tiny(kind)[0]
    pairs = pp.perturb(bridge, texts[:1], "token", max_tokens=20)
    clean, perturbed = (tokens[None].to(DEVICE) for tokens in pairs[0].tokens)
    with torch.no_grad():
        theirs = get_act_patch_attn_head_out_all_pos(
            bridge, perturbed, bridge.run_with_cache(clean)[1], lambda logits: bridge.loss_fn(logits, perturbed)
        )
    np.testing.assert_allclose(pp.patch(bridge, pairs, "nll").frame["patched"], theirs.flatten().cpu(), atol=1e-4)


@pytest.mark.hub
def test_indirect_object_circuit(gpt2):
    data = pp.load_pairs(Path(__file__).parents[2] / "data" / "ioi.csv")
    pairs = pp.Pairs.from_texts(gpt2, data["clean"], data["perturbed"])
    result = pp.patch(gpt2, pairs, pp.LogitDiff(data["correct"], data["incorrect"]))
    recovery = result.summary().set_index(["layer", "head"])["recovery"]
    assert {(9, 9), (8, 6), (8, 10), (5, 5)} <= set(recovery.nlargest(6).index)
    assert set(recovery.nsmallest(2).index) == {(10, 7), (11, 10)}
    bridge, (clean, perturbed) = gpt2.bridge, (tokens[None].to(DEVICE) for tokens in pairs[0].tokens)
    right, wrong = (bridge.to_single_token(data[column][0]) for column in ("correct", "incorrect"))
    with torch.no_grad():
        theirs = get_act_patch_attn_head_out_all_pos(
            bridge, perturbed, bridge.run_with_cache(clean)[1], lambda x: x[0, -1, right] - x[0, -1, wrong]
        )
    np.testing.assert_allclose(result.select(sample=0).frame["patched"], theirs.flatten().cpu(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_a_pair_with_itself_changes_nothing_and_has_no_recovery(model, texts, method):
    result = pp.patch(
        model,
        pp.perturb(model, texts[:2], "char", 0, max_tokens=20),
        ["kl", "nll"],
        component=COMPONENTS,
        method=method,
    )
    assert (result.frame["patched"] == result.frame["clean"]).all()
    assert result.summary()["recovery"].isna().all()
    assert set(result.summary()["reason"]) == {"the clean-to-perturbed gap is near the engine's error"}


@pytest.mark.parametrize("kind", ["char", "typo", "token", "shuffle", "word", "synonym"])
def test_the_last_residual_recovers_everything(model, texts, kind):
    summary = pp.patch(
        model, pp.perturb(model, texts[:3], kind, max_tokens=25), component="residual", layers=2
    ).summary()
    assert summary["recovery"].tolist() == pytest.approx([1], abs=1e-5)


@pytest.mark.parametrize("positions", ["edited", "untouched", [3, 8, -1]])
def test_position_selection(model, texts, positions):
    pairs = pp.perturb(model, texts[:1], "typo", 0.1, max_tokens=20)
    pair, rows = pairs[0], pairs[0].alignment
    chosen = {"edited": ~pair.untouched, "untouched": pair.untouched}.get(
        str(positions), torch.isin(rows[:, 0], torch.tensor([3, 8, 20]))
    )
    for row in pp.patch(model, pairs, layers=1, positions=positions).frame.itertuples():
        assert row.patched == pytest.approx(
            expected(tiny("gpt2")[1], pair, "kl", [cell_of(row)], rows[chosen]), abs=1e-4
        )


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_by_position(texts, kind):
    bridge, hf = tiny(kind)
    pairs = pp.perturb(bridge, texts[:1], "typo", 0.1, max_tokens=14)
    pair, frame = pairs[0], pp.patch(bridge, pairs, component=["residual", "head"], heads=1, by_position=True).frame
    assert len(frame) == 6 * len(pair.alignment)
    for row in frame.itertuples():
        rows = pair.alignment[pair.alignment[:, 0] == row.position]
        assert row.patched == pytest.approx(expected(hf, pair, "kl", [cell_of(row)], rows), abs=1e-4)


@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_ablation(model, texts, ablation):
    pairs, hf = pp.perturb(model, texts[:2], "token", max_tokens=12), tiny("gpt2")[1]
    outputs = torch.stack([oracle.activation(hf, pair.clean_tokens, "mlp", 1) for pair in pairs])
    value = 0 if ablation == "zero" else torch.cat([outputs[:, :1].mean(0), outputs[:, 1:].mean((0, 1)).expand(12, -1)])
    frame = pp.patch(
        model, pairs, "nll", component="mlp", layers=1, ablation=ablation, direction="perturbed_to_clean"
    ).frame
    truth = [expected(hf, pair, "nll", [("mlp", 1, None)], pair.alignment, into=0, value=value) for pair in pairs]
    np.testing.assert_allclose(frame["patched"], truth, atol=1e-4)


@pytest.mark.parametrize("positions", ["all", "edited"])
@pytest.mark.parametrize("into", [0, 1])
def test_an_ablation_reaches_the_tokens_that_are_not_aligned(model, into, positions):
    pairs = pp.Pairs.from_texts(model, "the very old river ran to the sea", "the rivqzxer ran to the sea")
    pair, direction = pairs[0], ["perturbed_to_clean", "clean_to_perturbed"][into]
    spared = pair.alignment[pair.untouched, into].tolist() if positions == "edited" else []
    rows = torch.tensor([[0, p] for p in range(len(pair.tokens[into])) if p not in spared])
    assert not set(rows[:, 1].tolist()) <= set(pair.alignment[:, into].tolist())
    options = {"component": "mlp", "layers": 0, "ablation": "zero", "positions": positions, "direction": direction}
    truth = expected(tiny("gpt2")[1], pair, "logit_diff", [("mlp", 0, None)], rows if into else rows.flip(1), into, 0)
    assert pp.patch(model, pairs, pp.LogitDiff(7, 9), **options).frame["patched"][0] == pytest.approx(truth, abs=1e-4)


def test_a_position_counted_from_the_end_is_one_cell(model):
    pairs = pp.Pairs.from_texts(model, ["the cat sat on", "a very old cat sat on"], ["the dog sat on", "a dog sat on"])
    summary = pp.patch(model, pairs, component="residual", positions=[-1], by_position=True).summary()
    whole = pp.patch(model, pairs, component="residual", positions=[-1]).summary()
    assert summary[["position", "n"]].to_numpy().tolist() == [[-1, 2]] * 3
    assert summary["recovery"].tolist() == pytest.approx(whole["recovery"].tolist(), abs=1e-5)


@pytest.mark.parametrize("by_position", [False, True])
def test_screening_patches_whole_layers_exactly(model, texts, by_position):
    pairs, options = pp.perturb(model, texts[:2], "token", max_tokens=8), {"by_position": by_position}
    exact = pp.patch(model, pairs, component=COMPONENTS, **options).frame
    screened = pp.patch(model, pairs, component=COMPONENTS, method="screened", top=1, **options).frame
    layers = exact["component"] != "head"
    np.testing.assert_allclose(screened["patched"][layers], exact["patched"][layers], atol=1e-5)
    assert (screened["estimate"] - exact["patched"])[layers].abs().max() > 0.05


@pytest.mark.hub
def test_screening_finds_the_first_mlp_on_indirect_objects(gpt2):
    data = pp.load_pairs(Path(__file__).parents[2] / "data" / "ioi.csv")
    pairs, metric = pp.Pairs.from_texts(gpt2, data["clean"], data["perturbed"]), pp.LogitDiff(*list(data.values())[2:])
    result = pp.patch(gpt2, pairs, metric, component=["head", "mlp", "residual"], layers=0, method="screened", top=1)
    assert result.summary()["recovery"][-2:].tolist() == pytest.approx([0.89, 1], abs=0.005)


def test_the_last_position_is_patchable_for_logit_diff_without_changing_other_metrics(model):
    pairs = pp.Pairs.from_texts(model, "the old man and the", "the new man and the sea was")
    both = pp.patch(model, pairs, ["kl", pp.LogitDiff([7], [9])], component="residual", layers=2)
    assert both.summary()["recovery"].tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize("direction", ["clean_to_perturbed", "perturbed_to_clean"])
@pytest.mark.parametrize(
    ("kind", "engine"), [("gpt2", "fused"), ("gpt_neox", "fused"), ("qwen2", "fused"), ("qwen2", "hooks")]
)
def test_attribution_is_the_slope_of_a_small_patch(texts, kind, engine, direction):
    model, hf = pp.load_model(tiny(kind)[0], engine=engine), tiny_hf(kind).double()
    pairs, into = pp.perturb(model, texts[:1], "typo", 0.1, max_tokens=15), int(direction == "clean_to_perturbed")
    pair, metrics = pairs[0], ["clean_nll", pp.LogitDiff(7, 9), peak, *["kl"] * into]
    with torch.inference_mode():
        frame = pp.patch(
            model, pairs, metrics, component=COMPONENTS, heads=2, method="attribution", direction=direction
        ).frame
    assert not frame["exact"].any()
    for row in frame.itertuples():
        own, other = (
            oracle.activation(hf, pair.tokens[s], row.component, row.layer)[pair.alignment[:, s]]
            for s in (into, 1 - into)
        )
        part = slice(16, 24) if row.component == "head" else slice(None)
        up, down = (
            expected(hf, pair, row.metric, [cell_of(row)], pair.alignment, into, (own + h * (other - own))[:, part])
            for h in (1e-3, -1e-3)
        )
        assert row.patched - (row.perturbed if into else row.clean) == pytest.approx(
            (up - down) / 2e-3, abs=2e-3, rel=1e-2
        )


def test_screening_verifies_the_top_and_a_few_others(model, texts):
    pairs = pp.perturb(model, texts[:3], "token", max_tokens=20)
    exact, estimated = (pp.patch(model, pairs, method=m) for m in ("exact", "attribution"))
    screened = pp.patch(model, pairs, method="screened", top=3)
    verified = screened.frame["exact"]
    np.testing.assert_allclose(
        screened.frame["patched"], np.where(verified, exact.frame["patched"], estimated.frame["patched"]), atol=1e-5
    )
    top = estimated.summary().set_index(["layer", "head"])["effect"].abs().nlargest(3).index
    assert set(map(tuple, screened.select(screened="top").frame[["layer", "head"]].to_numpy())) == set(top)
    assert screened.agreement().set_index("cells")["count"].to_dict() == {"all": 7, "random": 4, "top": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "nll"}, "use 'kl' or 'clean_nll'"),
        ({"metric": "divergence", "method": "attribution"}, "no gradient"),
        ({"metric": "generation_divergence", "method": "screened"}, "no gradient"),
        ({"method": "attribution", "direction": "perturbed_to_clean"}, "gradient there is zero"),
        ({"metric": lambda logits: logits.argmax().float(), "method": "attribution"}, "no gradient"),
        ({"metric": lambda logits: logits[0, -1]}, "return one number"),
        ({"metric": pp.LogitDiff("", " the")}, "is empty"),
        ({"metric": pp.LogitDiff([1, 2, 3], [4, 5, 6])}, "3 values for 2 pairs"),
        ({"heads": 4}, "from 0 to 3"),
        ({"layers": [-1]}, "from 0 to 2"),
        ({"positions": [99]}, "clean positions"),
        ({"layers": [0], "heads": [(0, 1), (2, 3)]}, "layers= lacks 2"),
        ({"layers": 1, "component": "embedding"}, "before layer 0"),
        ({"top": 3}, "method='screened'"),
        ({"steps": 3, "method": "attribution"}, "method='integrated'"),
        ({"steps": 3, "method": "screened"}, "method='integrated'"),
        ({"mean_over": [], "ablation": "zero"}, "ablation='mean'"),
    ],
)
def test_refusals(model, texts, options, message):
    with pytest.raises(pp.InputError, match=message):
        pp.patch(model, pp.perturb(model, texts[:2], "char", max_tokens=10), **options)


def test_causal_test_patches_sets_together_and_finds_the_heads_that_matter(texts):
    hf, scores = tiny_hf("gpt2"), torch.zeros(3, 4)
    for layer, block in enumerate(hf.transformer.h):
        block.attn.c_proj.weight.data[8:] *= 0.01  # head 0 does all the work
        scores[layer, 0] = 3 - layer
    bridge = boot(hf)
    pairs = pp.perturb(bridge, texts[:4], "token", max_tokens=20)
    test = pp.causal_test(bridge, pairs, scores, k=[1, 2, 3], n_random=999)
    truth = expected(hf, pairs[0], "kl", [("head", 0, 0), ("head", 1, 0)], pairs[0].alignment)
    assert test.select(sample=0, draw=0, k=2).frame["patched"][0] == pytest.approx(truth, abs=1e-4)
    last = test.summary().iloc[-1]
    assert last["recovery"] > last["null_high"] > last["null_low"]
    assert test.p_value == pytest.approx(2 / 4**3, abs=0.02)
    assert pp.causal_test(bridge, pairs, scores.roll(1, 1), k=[1, 2, 3]).p_value > 0.05


@pytest.mark.parametrize("component", ["q", "k", "v", "pattern"])
def test_queries_keys_values_and_patterns_match_transformer_lens(texts, component):
    bridge = tiny("gpt2")[0]
    pairs = pp.perturb(bridge, texts[:1], "token", max_tokens=20)
    clean, perturbed = (tokens[None].to(DEVICE) for tokens in pairs[0].tokens)
    their_sweep = getattr(patching, f"get_act_patch_attn_head_{component}_all_pos")
    with torch.no_grad():
        theirs = their_sweep(bridge, perturbed, bridge.run_with_cache(clean)[1], lambda x: bridge.loss_fn(x, perturbed))
    ours = pp.patch(bridge, pairs, "nll", component=component).frame["patched"]
    np.testing.assert_allclose(ours, theirs.flatten().cpu(), atol=1e-4)


def answered(model):
    clean, perturbed = ["the old man went to the", "she saw the"], ["the olld man went to the", "she swa the"]
    return pp.Pairs.from_texts(
        model, clean, perturbed, correct=[" zebra crossing", " river"], incorrect=[" the", " qux"]
    )


@pytest.mark.parametrize("into", [0, 1])
@pytest.mark.parametrize("source", [lambda: tiny("gpt2"), lambda: tiny("gemma2"), tiny_sentencepiece])
def test_answers_of_several_tokens_match_hugging_face(source, into):
    bridge, hf = source()
    pairs, direction = answered(bridge), ["perturbed_to_clean", "clean_to_perturbed"][into]

    def logprob(pair, answer, cells):
        ids = bridge.tokenizer(pair.clean_text + answer, add_special_tokens=False).input_ids[
            len(pair.clean_tokens) - 1 :
        ]
        sides = [torch.cat([side, torch.tensor(ids)]) for side in pair.tokens]
        rows = torch.cat([pair.alignment, pair.alignment[-1] + torch.arange(1, len(ids) + 1)[:, None]])
        with oracle.patching(hf, sides[1 - into], cells, rows if into else rows.flip(1)):
            return -float(oracle.surprisals(oracle.logits(hf, sides[into]), sides[into])[-len(ids) :].sum())

    options = {"component": ["head", "residual"], "heads": 1, "direction": direction}
    result = pp.patch(bridge, pairs, ["answer_logprob", "logit_diff"], **options)
    for row in result.frame.itertuples():
        pair = pairs[row.sample]
        right, wrong = (logprob(pair, answer, [cell_of(row)]) for answer in (pair.correct, pair.incorrect))
        assert row.patched == pytest.approx(right - wrong * (row.metric == "logit_diff"), abs=2e-4)
    last = result.select(component="residual", layer=2).frame
    np.testing.assert_allclose(last["patched"], last["clean" if into else "perturbed"], atol=1e-3)


@pytest.mark.parametrize("method", ["attribution", "integrated", "screened"])
def test_answers_work_with_every_method_and_in_the_causal_test(model, method):
    pairs = answered(model)
    exact = pp.patch(model, pairs, "logit_diff").frame
    other = pp.patch(model, pairs, "logit_diff", method=method, top=3 if method == "screened" else None).frame
    pd.testing.assert_frame_equal(other[["clean", "perturbed"]], exact[["clean", "perturbed"]], atol=1e-4)
    assert np.corrcoef(*(f["patched"] - f["perturbed"] for f in (exact, other)))[0, 1] > 0.6
    test = pp.causal_test(model, pairs, torch.eye(3, 4), metric="logit_diff", k=[1], n_random=1).select(draw=0)
    np.testing.assert_allclose(test.frame["patched"], exact.query("layer == 0 and head == 0")["patched"], atol=1e-4)


def test_answers_belong_to_the_pairs_in_their_present_order(model):
    pairs, good, bad = answered(model)[::-1], [7, 11], [9, 13]
    given = pp.patch(model, pairs, pp.LogitDiff(good, bad), layers=0).frame
    pd.testing.assert_frame_equal(given, pp.patch(model, pairs.with_answers(good, bad), "logit_diff", layers=0).frame)
    logits = oracle.logits(tiny("gpt2")[1], pairs[0].clean_tokens)[-1]
    assert given["clean"][0] == pytest.approx(float(logits[7] - logits[9]), abs=1e-4)


@pytest.mark.parametrize("method", [*METHODS, "integrated"])
def test_the_positions_of_an_answer_are_swept_and_named(model, method):
    pairs = answered(model)[:1]
    pair, options = pairs[0], {"component": "residual", "layers": 2, "by_position": True, "method": method}
    result = pp.patch(model, pairs, ["answer_logprob", "logit_diff"], **options)
    rows = result.select(metric="answer_logprob").summary()
    answer = model.vocabulary.labels(pair.answer_ids(pair.correct)[:-1])
    assert rows["token"].tolist()[-len(answer) - 1 :] == [pair.clean_labels[-1], *answer]
    assert result.plot().data
    if method == "exact":  # after the last block, each position bears on its own prediction alone
        assert rows["recovery"].sum() == pytest.approx(1, abs=1e-3)


def test_a_tuple_is_one_head_and_a_list_is_several(model, texts):
    pairs = pp.perturb(model, texts[:1], "token", max_tokens=8)

    def cells(unit, **options):
        return pp.patch(model, pairs, **options).frame[["layer", unit]].to_numpy().tolist()

    assert cells("head", heads=(1, 2)) == [[1, 2]]
    assert cells("neuron", neurons=(1, 2), component="neuron") == [[1, 2]]
    assert cells("head", heads=[1, 2], layers=0) == [[0, 1], [0, 2]]


def test_a_sweep_of_too_many_rows_is_refused_before_anything_runs(model, texts, monkeypatch):
    pairs = pp.perturb(model, texts[:3], "typo", max_tokens=20)
    options = {"component": "neuron", "by_position": True, "method": "attribution"}
    rows = len(pp.patch(model, pairs, **options).frame)
    monkeypatch.setattr(sweep, "MOST_ROWS", rows - 1)
    monkeypatch.delattr(pp.Model, "session")
    with pytest.raises(pp.InputError, match=f"would have {rows:,} rows"):
        pp.patch(model, pairs, **options)
    with pytest.raises(pp.InputError, match="would have 300,003 rows"):
        pp.causal_test(model, pairs, torch.eye(3, 4), k=[1], n_random=100_000)


def test_a_mean_at_each_position_is_over_prompts_followed_by_the_same_answer(model):
    hf, answer = tiny("gpt2")[1], " zebra crossing"
    prompts = [[0, 5, 6, 7], [0, 8, 9, 10]]
    pairs = pp.Pairs.from_tokens(model, prompts[0], [0, 5, 11, 7], correct=answer)
    ids = pairs[0].answer_ids(answer)
    prompts.append(list(range(len(prompts[0]) + len(ids) - 1)))  # as long as a prompt with its answer, and unrelated
    options = {"component": "mlp", "layers": 1, "ablation": "position_mean", "direction": "perturbed_to_clean"}
    found = pp.patch(model, pairs, "answer_logprob", mean_over=pp.Pairs.from_tokens(model, prompts, prompts), **options)

    whole = [torch.tensor(prompt + ids) for prompt in prompts[:2]]
    mean = torch.stack([oracle.activation(hf, tokens, "mlp", 1) for tokens in whole]).mean(0)
    with oracle.patching(hf, whole[0], [("mlp", 1, None)], torch.arange(len(mean))[:, None].repeat(1, 2), mean):
        truth = -float(oracle.surprisals(oracle.logits(hf, whole[0]), whole[0])[-len(ids) :].sum())
    assert found.frame["patched"][0] == pytest.approx(truth, abs=1e-4)
    with pytest.warns(UserWarning, match="no other of their length"):
        pp.patch(model, pairs, "answer_logprob", **options)


def test_marks_gather_one_effect_from_templates_of_different_lengths(model):
    clean = ["the man saw the river", "long ago the old man saw the river"]
    pairs = pp.Pairs.from_texts(model, clean, [text.replace("man", "house") for text in clean]).mark(who="man", END=-1)
    marks = pp.patch(model, pairs, component="embedding", by_position="marks").summary().set_index("mark")
    assert marks["recovery"].to_dict() == pytest.approx({"who": 1, "END": 0}, abs=1e-4)
    assert marks["n"].tolist() == [2, 2]
    assert pp.patch(model, pairs, component="embedding", positions="who").summary()["recovery"][0] == pytest.approx(
        1, abs=1e-4
    )
    roles = pp.patch(
        model, pp.Pairs.from_texts(model, clean[0], "the house saw the river"), by_position="marks", heads=0
    )
    assert list(roles.summary()["mark"].unique()) == ["edited_word", "next", "later", "last"]
    assert "edited_word" in roles.plot().layout.xaxis.ticktext
    with pytest.raises(pp.InputError, match=r"Unknown positions 'whom'.*Did you mean 'who'"):
        pp.patch(model, pairs, positions="whom")


def test_together_patches_the_selection_as_one_set(model, texts):
    pairs, cells = pp.perturb(model, texts[:1], "typo", 0.1, max_tokens=15), [(0, 1), (2, 3)]
    result = pp.patch(model, pairs, heads=cells, together=True)
    truth = expected(tiny("gpt2")[1], pairs[0], "kl", [("head", *cell) for cell in cells], pairs[0].alignment)
    assert result.frame["patched"].tolist() == pytest.approx([truth], abs=1e-4)
    assert result.plot().data[0].y[0] == pytest.approx(result.summary()["recovery"][0])
    parts, whole = (
        pp.patch(model, pairs, heads=cells, together=t, method="attribution").summary() for t in (False, True)
    )
    assert whole["effect"][0] == pytest.approx(parts["effect"].sum(), abs=1e-5)


def test_a_mean_at_each_position_is_over_prompts_of_that_length(model, texts):
    pairs, hf = pp.perturb(model, texts[:1], "token", max_tokens=12), tiny("gpt2")[1]
    others, options = pp.perturb(model, texts[1:4], "token", max_tokens=12), {"direction": "perturbed_to_clean"}
    options |= {"component": "mlp", "layers": 1, "ablation": "position_mean"}
    mean = torch.stack([oracle.activation(hf, pair.clean_tokens, "mlp", 1) for pair in others]).mean(0)
    result = pp.patch(model, pairs, "nll", mean_over=others, **options)
    truth = expected(hf, pairs[0], "nll", [("mlp", 1, None)], pairs[0].alignment, into=0, value=mean)
    assert result.frame["patched"][0] == pytest.approx(truth, abs=1e-4)
    row = result.summary().iloc[0]
    assert (row["ablation"], row["change"]) == (
        "position_mean",
        pytest.approx(truth - result.frame["clean"][0], abs=1e-4),
    )
    assert "blation" in result.plot().layout.title.text
    with pytest.raises(pp.InputError, match="has 13 tokens, and the prompts of mean_over have 9"):
        pp.patch(model, pairs, mean_over=pp.perturb(model, texts[:2], "token", max_tokens=8), **options)


@pytest.mark.parametrize("direction", ["clean_to_perturbed", "perturbed_to_clean"])
def test_integrated_gradients_of_the_embedding_add_up_to_the_gap(model, texts, direction):
    pairs, options = pp.perturb(model, texts[:2], "token", 0.2, max_tokens=12), {"component": "embedding"}
    found = [pp.patch(model, pairs, method="integrated", steps=n, direction=direction, **options) for n in (2, 200)]
    few, many = (abs(result.summary()["recovery"][0] - 1) for result in found)
    assert many < 0.02 < few

from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import perturbprop as pp
from perturbprop.graph.edges import Graph
from tests import edges, oracle
from tests.models import pretrained, tiny, tiny_hf

ANSWER = pp.LogitDiff(7, 9)
MODELS = [("gpt2", "fused"), ("gpt_neox", "fused"), ("llama", "fused"), ("gpt2", "hooks")]
MODELS += [(kind, "hooks") for kind in ("qwen3", "gemma2", "olmo2")]


def uneven(model):
    """Two pairs whose gaps in `difference` have one sign, so that they have recoveries."""
    clean = ["the old man went to the house by the river", "she saw the water and the"]
    perturbed = ["the old man went to the hzuoxse by the river", "she sqwxa the water and the"]
    rows = pp.patch(model, pp.Pairs.from_texts(model, clean, perturbed), ANSWER, heads=(0, 0)).frame
    if (rows["perturbed"] - rows["clean"]).prod() < 0:
        clean[1], perturbed[1] = perturbed[1], clean[1]
    return pp.Pairs.from_texts(model, clean, perturbed)


def difference(logits):
    return float(logits[-1, 7] - logits[-1, 9])


def recovery(hf, pairs, chosen, share=1):
    sides = np.array([[difference(oracle.logits(hf, tokens)) for tokens in pair.tokens] for pair in pairs])
    values = np.array([difference(edges.patched(hf, pair, chosen, share=share)) for pair in pairs])
    return (values - sides[:, 0]).mean() / (sides[:, 1] - sides[:, 0]).mean()


def one_of_each_kind(frame):
    kinds = [frame["sender"].str[0], frame["receiver"].str.replace(r"[\d.]", "", regex=True)]
    return frame.groupby(kinds).head(1)


def test_gpt2s_graph_has_the_published_size():
    graph = Graph(12, 12, 12, has_mlps=True, parallel=False)
    assert (len(graph.senders), len(graph.receivers), graph.all_edges.sum()) == (157, 445, 32_491)
    assert graph.all_edges.sum() - Graph(12, 12, 12, has_mlps=True, parallel=True).all_edges.sum() == 144


def test_pruning_drops_what_does_not_join_the_input_to_the_logits():
    graph = Graph(2, 4, 2, has_mlps=True, parallel=False)
    joined = [("input", "a0.h1<v>"), ("a0.h3", "m1"), ("m1", "logits")]  # value head 1 serves query heads 2 and 3
    loose = [("a0.h0", "m1"), ("input", "m0"), ("m0", "a1.h0<q>")]
    kept = np.zeros_like(graph.all_edges)
    kept[tuple(np.transpose([graph.entry(*edge) for edge in joined + loose]))] = True
    assert set(map(tuple, np.argwhere(graph.pruned(kept)).tolist())) == {graph.entry(*edge) for edge in joined}


@pytest.mark.parametrize(("kind", "engine"), MODELS)
def test_edges_paths_and_sets_match_hugging_face(kind, engine):
    model, hf = pp.load_model(tiny(kind)[0], engine=engine), tiny(kind)[1]
    pairs = uneven(model)
    assert all(len(pair.clean_tokens) != len(pair.perturbed_tokens) for pair in pairs)
    circuit = pp.find_circuit(model, pairs, ANSWER, method="exact")
    sample = one_of_each_kind(circuit.summary())
    assert len(sample) == 15
    for row in sample.itertuples():
        assert row.recovery == pytest.approx(recovery(hf, pairs, [(row.sender, row.receiver)]), abs=2e-4), row

    receivers = ["a1.h1<k>", "a2.h3<q>", "m2", "logits"]
    for row in pp.patch(model, pairs[:1], ANSWER, heads=1, receivers=receivers).frame.itertuples():
        chosen = [(f"a{row.layer}.h1", receiver) for receiver in receivers[row.layer :]]
        chosen = [edge for edge in chosen if kind != "gpt_neox" or edge != ("a2.h1", "m2")]
        assert row.patched == pytest.approx(difference(edges.patched(hf, pairs[0], chosen, into=1)), abs=2e-4)

    best = circuit.summary()[["sender", "receiver"]].to_numpy().tolist()
    graph = Graph(3, 4, getattr(hf.config, "num_key_value_heads", 4), True, kind == "gpt_neox")
    kept = np.zeros_like(graph.all_edges)
    kept[tuple(np.transpose([graph.entry(*edge) for edge in best[:60]]))] = True
    rest = [tuple(edge) for edge in best if not graph.pruned(kept)[graph.entry(*edge)]]
    curve = pp.faithfulness(model, pairs, ANSWER, circuit, sizes=[0, 60, len(best)]).summary()
    assert curve["faithfulness"].tolist() == pytest.approx([0, 1 - recovery(hf, pairs, rest), 1], abs=5e-4)
    assert curve["edges"].tolist() == [0, len(best) - len(rest), len(best)]


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_pretrained_edges_and_paths_match_hugging_face(name):
    model, hf = pretrained(name)
    pairs = pp.Pairs.from_texts(model, "She went to the hospital because she", "She went to the hopsitall because she")
    for options, sender, receivers in [
        ({"component": "embedding"}, "input", ["m0"]),
        ({"component": "mlp", "layers": 0}, "m0", ["a3.h1<v>"]),
        ({"component": "mlp", "layers": 0}, "m0", ["a2.h2<k>", "a4.h5<q>", "m5", "logits"]),
        ({"heads": [(1, 3)]}, "a1.h3", ["a2.h0<q>", "m3"]),
    ]:
        row = pp.patch(model, pairs, ANSWER, receivers=receivers, **options).frame.iloc[0]
        truth = difference(edges.patched(hf, pairs[0], [(sender, receiver) for receiver in receivers], into=1))
        assert row["patched"] == pytest.approx(truth, abs=5e-4)


@pytest.mark.parametrize(("kind", "engine"), [MODELS[0], MODELS[1], MODELS[2], MODELS[5]])
def test_an_edges_attribution_is_the_slope_of_a_small_patch(kind, engine):
    model, hf = pp.load_model(tiny(kind)[0], engine=engine), tiny_hf(kind).double()
    pairs = uneven(model)
    for row in one_of_each_kind(
        pp.find_circuit(model, pairs, ANSWER, method="attribution", verify=0).summary()
    ).itertuples():
        up, down = (recovery(hf, pairs, [(row.sender, row.receiver)], share) for share in (1e-2, -1e-2))
        assert row.recovery == pytest.approx((up - down) / 2e-2, abs=2e-3, rel=1e-2), row


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_the_inputs_integrated_edges_add_up_to_the_gap(texts, kind):
    pairs = pp.perturb(tiny(kind)[0], texts[:2], "token", 0.2, max_tokens=10)
    rows = pp.find_circuit(tiny(kind)[0], pairs, "kl", steps=200, verify=0).summary()
    assert rows.loc[rows["sender"] == "input", "recovery"].sum() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "qwen3", "granite", "phi", "mistral"])
def test_patching_all_of_a_senders_edges_is_patching_the_sender(kind, method):
    model = pp.load_model(tiny(kind)[0])
    pairs = uneven(model)
    receivers = list(pp.find_circuit(model, pairs, ANSWER, steps=1, verify=0).frame["receiver"].cat.categories)
    for options in ({"component": ["embedding", "head", "attention", "mlp"]}, {"heads": 2, "together": True}):
        node, paths = (pp.patch(model, pairs, method=method, receivers=r, **options).frame for r in (None, receivers))
        np.testing.assert_allclose(paths["patched"], node["patched"], atol=1e-4)


def test_running_sums_give_the_intervals_of_whole_rows_and_verify_the_strongest(model, texts):
    pairs = pp.perturb(model, texts[:9], "token", max_tokens=12)

    def peak(logits):
        return logits[0, -1].softmax(-1).max()

    rows = pp.find_circuit(model, pairs, "kl", verify=30).summary()
    assert rows["exact_recovery"].notna().tolist() == [True] * 30 + [False] * (len(rows) - 30)
    assert rows["score"].abs().is_monotonic_decreasing
    edge = rows[rows["sender"] == "input"].iloc[0]
    options = {"component": "embedding", "receivers": edge["receiver"], "direction": "perturbed_to_clean"}
    estimated, exact = (pp.patch(model, pairs, method=m, **options) for m in ("integrated", "exact"))
    columns = ["recovery", "ci_low", "ci_high"]
    assert edge[columns].tolist() == pytest.approx(estimated.summary()[columns].iloc[0].tolist(), abs=1e-5)
    assert edge["exact_recovery"] == pytest.approx(exact.summary()["recovery"][0], abs=1e-5)
    assert edge["p_value"] == pytest.approx(scipy.stats.ttest_1samp(estimated.frame["patched"], 0).pvalue, rel=1e-3)
    assert pp.find_circuit(model, pairs[:2], peak, verify=0).summary()["score"].abs().max() > 0


def test_curves_areas_and_listed_edges(model, texts):
    pairs = pp.perturb(model, texts[:3], "token", max_tokens=12)
    circuit = pp.find_circuit(model, pairs, "kl", verify=0)
    absolute, signed = (pp.faithfulness(model, pairs, "kl", circuit, rank=rank) for rank in ("absolute", "signed"))
    shares = absolute.summary()["size"] / len(circuit.frame)
    assert absolute.cpr == pytest.approx(np.trapezoid(signed.summary()["faithfulness"], shares), abs=1e-5)
    assert absolute.cmd == pytest.approx(np.trapezoid((1 - absolute.summary()["faithfulness"]).abs(), shares))
    half = absolute.summary().iloc[-2]
    assert half["faithfulness"] > half["random"] + 0.1
    listed = [f"{row.sender}->{row.receiver}" for row in circuit.summary()[: half["size"]].itertuples()]
    assert pp.faithfulness(model, pairs, "kl", listed).summary()["value"][0] == pytest.approx(half["value"], abs=1e-5)
    assert {trace.name for trace in absolute.plot().data} >= {"by absolute score", "by signed score", "random edges"}


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_figure_orders_layers_and_tells_signs_and_ports_apart(texts, kind):
    model = pp.load_model(tiny(kind)[0])
    pairs = pp.perturb(model, texts[:3], "token", max_tokens=12)
    circuit = pp.find_circuit(model, pairs, ANSWER, verify=3)
    figure = circuit.plot(edges=100, scores=pp.head_scores(model, pairs))
    lines, rows = [line for line in figure.data if line.hovertemplate][::-1], circuit.summary()[:100]
    assert all(line.y[0] < line.y[-1] for line in lines)
    assert (np.diff([line.line.width for line in lines]) <= 0).all()
    assert len({(line.line.dash, r[-2]) for line, r in zip(lines, rows["receiver"], strict=True) if "<" in r}) == 3
    assert len({(line.line.color[:8], s > 0) for line, s in zip(lines, rows["score"], strict=True)}) == 2
    assert "patched exactly" in lines[0].hovertemplate
    assert any("induction" in label.hovertext for label in figure.layout.annotations)
    assert any(".kv" in label.text for label in figure.layout.annotations) == (kind == "llama")
    direct, total = (pp.patch(model, pairs, receivers=receivers) for receivers in ("logits", None))
    points = direct.plot(against=total).data[1]
    np.testing.assert_allclose([points.x, points.y], [direct.summary()["recovery"], total.summary()["recovery"]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, p: pp.patch(m, p, receivers="a9.h9<q>"), "no receiver 'a9.h9<q>'"),
        (lambda m, p: pp.patch(m, p, receivers="a1.h1"), "such as logits, a0.h0<q>"),
        (lambda m, p: pp.patch(m, p, receivers="a0.h1<q>"), "does not come after a0.h0"),
        (lambda m, p: pp.patch(m, p, heads=[(0, 0), (2, 1)], receivers="m1"), "does not come after a2.h1"),
        (lambda m, p: pp.patch(m, p, component="q", receivers="logits"), "not at q"),
        (lambda m, p: pp.patch(m, p, component="pattern"), "different keys"),
        (lambda m, p: pp.find_circuit(m, p, "kl", method="attribution"), "gradient there is zero"),
        (lambda m, p: pp.find_circuit(m, p, ["kl", "clean_nll"]), "one metric"),
        (lambda m, p: pp.faithfulness(m, p, "kl", [("m2", "m1")]), "m1 does not come after m2"),
        (lambda m, p: pp.faithfulness(m, p, "kl", ["m0"]), "not an edge"),
        (lambda m, p: pp.faithfulness(m, p, "kl", ["m0->m1"], sizes=5), "1 edges to choose from"),
        (lambda m, p: pp.find_circuit(tiny("lfm2")[0], p), "have no attention"),
    ],
)
def test_refusals(model, call, message):
    with pytest.raises(pp.InputError, match=message) as caught:
        call(model, uneven(model))
    assert "\n" not in str(caught.value)


@pytest.mark.hub
def test_the_indirect_object_circuits_paths(gpt2):
    data = pp.load_pairs(Path(__file__).parents[2] / "data" / "ioi.csv")
    pairs = pp.Pairs.from_texts(gpt2, **data)[:8]

    def ranked(receivers):
        summary = pp.patch(gpt2, pairs, "logit_diff", receivers=receivers, direction="perturbed_to_clean").summary()
        return summary.set_index(["layer", "head"])["recovery"].sort_values(ascending=False).index.tolist()

    direct = ranked("logits")
    assert (set(direct[:3]), set(direct[-2:])) == ({(9, 9), (9, 6), (10, 0)}, {(10, 7), (11, 10)})
    assert set(ranked(["a9.h9<q>", "a9.h6<q>", "a10.h0<q>"])[:4]) == {(8, 6), (8, 10), (7, 3), (7, 9)}


def test_what_is_no_circuit_or_does_not_apply_gets_one_short_line(model, texts):
    pairs = pp.perturb(model, texts[:2], "token", max_tokens=8)
    circuit = pp.find_circuit(model, pairs, verify=0)
    rows = circuit.frame
    for wrong in (rows.to_dict(), [rows], [rows.to_numpy().tolist()], [(1, [2])], "x" * 10**6):
        with pytest.raises(pp.InputError, match=r"^The circuit holds [^\n]{1,200}not an edge[^\n]*$"):
            pp.faithfulness(model, pairs, "kl", wrong)
    with pytest.raises(pp.InputError, match=r"^The model has no sender 'x{100,400} … [^\n]{1,400}counted from 0.$"):
        pp.faithfulness(model, pairs, "kl", [("x" * 10**6, "logits")])
    with pytest.raises(pp.InputError, match="needs scores"):
        pp.faithfulness(model, pairs, "kl", ["input->logits"], rank="signed")
    with pytest.raises(pp.InputError, match="method='integrated'"):
        pp.find_circuit(model, pairs, method="attribution", steps=50)

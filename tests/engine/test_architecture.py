"""Models that are not a plain stack of attention and MLP blocks, or that load in unusual ways."""

import copy
import http.server
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources.transformers import source

import perturbprop as pp
from tests import oracle
from tests.models import DEVICE, boot, save_tiny, tiny, tiny_hf, tokenizer


def check_patches(bridge, hf, pairs, components, **options):
    frame, pair = pp.patch(bridge, pairs[:1], component=components, heads=2, **options).frame, pairs[0]
    clean = oracle.logits(hf, pair.clean_tokens)[pair.compared[:, 0]]
    for row in frame.dropna(subset="patched").itertuples():
        cell = row.component, row.layer, 2 if row.component == "head" else None
        with oracle.patching(hf, pair.clean_tokens, [cell], pair.alignment):
            truth = oracle.kl(clean, oracle.logits(hf, pair.perturbed_tokens)[pair.compared[:, 1]])
        assert row.patched == pytest.approx(truth, abs=1e-4)
    return frame


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text"])
def test_a_hybrid_runs_its_attention_layers_and_marks_the_others(texts, kind):
    bridge, hf = tiny(kind)
    pairs = pp.perturb(bridge, texts[:4], "typo", 0.1, max_tokens=14)
    swept = check_patches(bridge, hf, pairs, ["head", "residual"], method="screened")
    assert swept.loc[swept["patched"].isna(), ["layer", "reason"]].to_numpy().tolist() == [
        [layer, "this layer has no such component"] for layer in (0, 2)
    ]
    result, scores = pp.compare(bridge, pairs, generate=2), pp.head_scores(bridge, texts[:2], max_tokens=14)
    for frame, column in ((result.attention.frame, "entropy_delta"), (scores.frame, "copying")):
        assert (frame[column].isna() == (frame["layer"] != 1)).all()
        assert set(frame.loc[frame["layer"] != 1, "reason"]) == {"this layer has no attention"}
    assert pp.relate_heads(scores, result).summary().query("score == 'induction'")["spearman"].notna().all()
    assert pp.causal_test(bridge, pairs, scores, "induction", n_random=2).info["heads"][0].startswith("1.")
    assert pp.explore(bridge, pairs, scores=scores).inspection.info["layer"] == 1
    with pytest.raises(pp.InputError, match=r"no attention: choose from \[1\]"):
        pp.inspect_head(bridge, pairs[0], 0, 0, scores=scores)
    with pytest.raises(pp.InputError, match="no head in these layers"):
        pp.patch(bridge, pairs, layers=0)


def test_opt_with_narrow_embeddings_and_norms_after_its_additions(texts):
    hf = tiny_hf("opt", word_embed_proj_dim=16, do_layer_norm_before=False)
    bridge = boot(hf)
    pairs = pp.perturb(bridge, texts[:2], "typo", 0.1, max_tokens=14)
    check_patches(bridge, hf, pairs, ["head", "residual"])
    attack = pp.hotflip(bridge, texts[:1], 1, candidates=2, max_tokens=5, protocol="paper")[0]
    tokens = attack[0].perturbed_tokens
    assert attack[0].steps[-1]["loss"] == pytest.approx(oracle.nll(oracle.logits(hf, tokens), tokens), abs=1e-4)
    assert pp.compare(bridge, attack, generate=1).geometry.frame["cosine"].notna().all()
    scores = pp.head_scores(bridge, pairs)
    assert scores.frame["copying"].isna().all() and scores.frame["induction"].notna().all()
    assert "as wide as the residual stream" in scores.frame["reason"][0]
    assert "induction" in pp.inspect_head(bridge, pairs[0], 1, 1, scores=scores).facts_html()
    assert len(pp.cache(bridge, pairs[0], "pattern")[0]) == 3
    with pytest.raises(pp.InputError, match="names="):
        pp.cache(bridge, pairs[0])


@pytest.mark.parametrize("name", ["gelu-2l", "attn-only-2l"])
def test_transformer_lens_toy_models(texts, monkeypatch, name):
    shape = {"d_model": 32, "d_head": 8, "n_heads": 4, "n_layers": 2, "n_ctx": 160, "d_vocab": 2200, "d_mlp": 64}
    config = TransformerBridgeConfig(**shape, act_fn="gelu", normalization_type="LN", attn_only="attn" in name)
    bridge = TransformerBridge.boot_native(config, tokenizer=copy.deepcopy(tokenizer()), device=DEVICE)
    monkeypatch.setattr(source, "_boot_tl_legacy", lambda *_, **__: bridge)  # in place of the download
    model = pp.load_model(name)
    pairs = pp.perturb(model, texts[:2], "typo", 0.2, max_tokens=14)
    with torch.no_grad():
        loss = float(bridge(pairs[0].clean_tokens[None].to(DEVICE), return_type="loss"))
    assert pp.compare(model, pairs, generate=2).behavior.frame["nll_clean"][0] == pytest.approx(loss, abs=1e-4)
    swept = pp.patch(model, pairs, component=["head", "mlp"]).frame
    assert swept["patched"].isna().tolist() == ((swept["component"] == "mlp") & config.attn_only).tolist()
    assert pp.head_scores(model, pairs).frame["copying"].notna().all()


@pytest.mark.skipif(DEVICE != "cpu", reason="TransformerLens offloads beside the CPU only")
def test_offloaded_weights_give_the_numbers_of_resident_ones(texts, tmp_path):
    folder = save_tiny(tmp_path / "model", "llama")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    places |= dict.fromkeys(["model.layers.0", "model.layers.2", "model.norm", "model.rotary_emb"], "cpu")
    offloaded = TransformerBridge.boot_transformers(folder, device_map=places, offload_folder=str(tmp_path / "off"))

    def numbers(model):
        pairs = pp.perturb(model, texts[:2], "typo", 0.2, max_tokens=14)
        return [
            *pp.compare(model, pairs, generate=2).to_frame()["value"],
            *pp.patch(model, pairs, method="screened", top=2).frame["patched"],
            *pp.hotflip(model, texts[:1], max_tokens=8, candidates=3)[0].steps["loss"],
            *pp.inspect_head(model, pairs[0], 1, 1).patterns.flat,
        ]

    np.testing.assert_allclose(numbers(offloaded), numbers(pp.load_model(folder)), atol=1e-4)
    with pp.load_model(offloaded).session() as engine:
        assert engine.shortcuts.resumes and engine.shortcuts.stops_at_unembedding
    assert pp.load_model(offloaded).weight_hash() == pp.load_model(folder).weight_hash()


def test_every_analysis_stops_when_the_model_overflows(texts):
    hf = tiny_hf("llama").half()
    hf.model.layers[1].mlp.down_proj.weight.data *= 30_000
    model = pp.load_model(boot(hf), precision="native")
    pairs = pp.perturb(model, texts[:1], "token", max_tokens=14)
    for analysis, given in [
        *((call, pairs) for call in (pp.compare, pp.patch, pp.head_scores)),
        *((call, pairs[0]) for call in (pp.cache, pp.propagation)),
        (pp.hotflip, texts[0][:50]),
    ]:
        with pytest.raises(pp.InputError, match="not finite in float16: drop precision='native'"):
            analysis(model, given)
        analysis(pp.load_model(model, precision="auto"), given)


@pytest.mark.hub
def test_pythia_in_native_float16_is_refused(texts):
    model = pp.load_model("EleutherAI/pythia-70m", dtype="float16", precision="native")
    with pytest.raises(pp.InputError, match="not finite in float16"):
        pp.compare(model, pp.perturb(model, texts[:8], "typo"), generate=0)


@pytest.mark.parametrize("engine", ["fused", "hooks"])
def test_every_stop_token_of_the_generation_config_ends_a_continuation(texts, engine):
    hf = tiny_hf("llama")
    pairs = pp.perturb(tiny("llama")[0], texts[:1], "token", 0.5, max_tokens=10)
    whole = [oracle.continuation(hf, tokens, 6) for tokens in pairs[0].tokens]
    hf.generation_config.eos_token_id = [0, whole[0][1], whole[1][3]]
    model = pp.load_model(boot(hf), engine=engine)
    stopped = [model.vocabulary.decode(oracle.continuation(hf, tokens, 6)[:-1]) for tokens in pairs[0].tokens]
    assert oracle.distance(*stopped) != oracle.distance(*map(model.vocabulary.decode, whole))
    found = pp.compare(model, pairs, generate=6).behavior.frame["generation_divergence"][0]
    patched = pp.patch(model, pairs, "generation_divergence", layers=0, generate=6).frame["perturbed"][0]
    assert found == patched == pytest.approx(oracle.distance(*stopped))


def test_a_folder_named_like_an_alias_is_that_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "pythia-70m")
    assert [pp.load_model(name).n_layers for name in ("pythia-70m", "./pythia-70m")] == [3, 3]
    with pytest.raises(pp.InputError, match="has no revision"):
        pp.load_model("pythia-70m", revision="step1000")
    with pytest.raises(pp.InputError, match="no folder gpt2"):
        pp.load_model(tmp_path.relative_to(tmp_path) / "gpt2")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_folder_without_a_tokenizer(tmp_path, kind):
    tiny_hf(kind).save_pretrained(tmp_path)
    with pytest.raises(pp.InputError, match=r"no tokenizer: add one with tokenizer\.save_pretrained"):
        pp.load_model(tmp_path)


@pytest.mark.slow
def test_a_gated_repository(hub_at):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = hub_at(hub.server_port)
        command = [sys.executable, "-m", "perturbprop", "heads", "--model", "some/model"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert (done.returncode, "some/model is gated" in done.stderr) == (2, True), done.stderr

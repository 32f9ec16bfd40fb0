"""Where weights are stored changes no result."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import perturbprop as pp
from perturbprop.engine.arithmetic.settings import full_float32
from perturbprop.engine.kernels import onednn, products
from tests import oracle
from tests.models import ARCHITECTURES, DEVICE, FUSED, boot, tiny_hf

TOKENS = torch.arange(300, 420)


def twins(kind, dtype=torch.bfloat16, **changes):
    """A bridge that was cast to half precision, buffers and all, and the float32 model with the same weights."""
    exact = tiny_hf(kind, **changes)
    for weight in exact.parameters():
        weight.data = weight.data.to(dtype).float()
    return boot(copy.deepcopy(exact).to(dtype)), exact


def engines_of(kinds):
    return [(kind, "hooks") for kind in kinds] + [(kind, "fused") for kind in FUSED]


@pytest.mark.parametrize(("kind", "engine"), engines_of([*ARCHITECTURES, "lfm2", "qwen3_5_text"]))
def test_bfloat16_weights_give_the_float32_models_logits_and_effects(texts, kind, engine):
    half, exact = twins(kind)
    model = pp.load_model(half, engine=engine)
    with model.session() as running:
        (run,) = running.run([TOKENS])
        np.testing.assert_allclose(run.prediction.logits().cpu(), oracle.logits(exact, TOKENS), atol=2e-4)
        assert running.resume_names or kind in ("lfm2", "qwen3_5_text", "bloom")

    pairs = pp.perturb(model, texts[:1], "typo", 0.2, max_tokens=16)
    for method in ("exact", "attribution"):
        found, expected = (pp.patch(one, pairs, method=method) for one in (model, boot(exact)))
        np.testing.assert_allclose(found.frame["patched"], expected.frame["patched"], atol=1e-4)
        assert found.info["precision"] == "float32"


def every_number(model, texts):
    pairs = pp.perturb(model, texts[:2], "typo", 0.2, max_tokens=24)
    circuit = pp.find_circuit(model, pairs, verify=3)
    return [
        *pp.compare(model, pairs, generate=4).to_frame()["value"],
        *circuit.frame.sort_values(["sender", "receiver"])[["score", "exact_score"]].to_numpy().flat,
        *pp.faithfulness(model, pairs, "kl", circuit, sizes=[40]).frame["patched"],
        *pp.patch(model, pairs, ablation="mean", component="mlp").frame["patched"],
        *pp.head_scores(model, pairs).frame[["previous_token", "induction", "copying"]].to_numpy().flat,
        *pp.hotflip(model, texts[:1], max_tokens=10, candidates=3)[0].steps["loss"],
        *pp.cache(model, pairs[0], "resid_post")[1]["resid_post", 2].flatten().tolist(),
    ]


@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float16), ("gemma2", torch.bfloat16)]
)
def test_every_analysis_agrees(texts, kind, dtype):
    half, exact = twins(kind, dtype)
    np.testing.assert_allclose(every_number(half, texts), every_number(boot(exact), texts), atol=2e-4, rtol=1e-4)


class LargestFloat32(TorchDispatchMode):
    """Notes the size of the largest float32 tensor that is made from a half-precision one."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and result.itemsize > args[0].itemsize:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("uses_onednn", [True, False])
@pytest.mark.parametrize(("kind", "engine"), [("llama", "fused"), ("llama", "hooks"), ("gpt2", "hooks")])
def test_no_weight_is_copied_to_float32(texts, monkeypatch, kind, engine, uses_onednn):
    for name in ("_CPU_TILE_ENTRIES", "_DEVICE_TILE_ENTRIES"):
        monkeypatch.setattr(products, name, 1024)
    if not uses_onednn:
        monkeypatch.setattr(onednn, "serves", lambda *_: False)
    half, exact = twins(kind, intermediate_size=256)
    model = pp.load_model(half, engine=engine)
    pairs = pp.perturb(model, texts[:1], "token", max_tokens=6)
    expected = pp.patch(boot(exact), pairs, method="screened", top=1).frame["patched"]
    with LargestFloat32() as widened:
        found = pp.patch(model, pairs, method="screened", top=1).frame["patched"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert 0 < widened.largest <= 2200  # the unembedding's bias has that many entries, and an MLP's weight 4,096


@pytest.mark.parametrize("engine", ["fused", "hooks"])
def test_a_dead_head_has_no_effect(texts, engine):
    half, _ = twins("llama")
    half.blocks[0].attn.o.original_component.weight.data[:, :8] = 0
    pairs = pp.perturb(half, texts[:4], "typo", 0.2, max_tokens=24)
    frame = pp.patch(pp.load_model(half, engine=engine), pairs, heads=[(0, 0)]).frame
    np.testing.assert_allclose(frame["patched"], frame["perturbed"], atol=1e-5)


def test_bfloat16_differences_use_the_stored_weights(texts, monkeypatch):
    half, exact = twins("llama")
    pairs = pp.perturb(half, texts[:1], "token", 0.05, max_tokens=60)
    expected = pp.patch(boot(exact), pairs, precision="float32").frame["patched"]
    monkeypatch.delattr(onednn, "packed")
    found = pp.patch(half, pairs, precision="bfloat16")
    assert found.info["precision"] == "bfloat16 differences"
    np.testing.assert_allclose(found.frame["patched"], expected, atol=5e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_native_precision_is_the_models_own_and_measures_its_noise(texts, dtype):
    half, _ = twins("llama", dtype)
    native = pp.load_model(half, precision="native")
    with native.session() as engine:
        (run,) = engine.run([TOKENS], ["blocks.1.hook_resid_post"])
        _, own = half.run_with_cache(TOKENS[None].to(DEVICE))
        assert run["resid_post", 1].dtype == dtype
        torch.testing.assert_close(run["resid_post", 1], own["resid_post", 1][0], atol=0.25, rtol=0.02)

    pairs = pp.perturb(half, texts[:8], "typo", 0.2, max_tokens=24)
    noisy, exact = (pp.patch(half, pairs, pp.LogitDiff(7, 9), precision=one) for one in ("native", "auto"))
    effects = [result.frame["patched"] - result.frame["perturbed"] for result in (noisy, exact)]
    errors = (effects[0] - effects[1]).abs()
    floor = noisy.info["noise_floor"]["logit_diff"]
    assert (errors <= noisy.frame["noise"]).mean() > 0.8
    assert errors.median() < floor < 30 * errors.median()
    assert "noise_floor" not in exact.info
    assert "noise_floor" in pp.find_circuit(native, pairs[:2], verify=2).info
    with pytest.raises(pp.InputError, match="its own half-precision"):
        pp.load_model(native, engine="fused")


def test_a_hooks_own_half_precision_tensors_are_read_and_written(texts):
    half, exact = twins("llama")
    projection = torch.eye(32, dtype=torch.bfloat16, device=DEVICE).roll(1, 0)
    last_seen = torch.zeros(32, dtype=torch.bfloat16, device=DEVICE)

    def hook(activation, hook):
        last_seen.copy_(activation[0, 0].detach())
        return activation + activation @ projection.to(activation.dtype)

    found = []
    for bridge in (boot(exact), half):
        last_seen.zero_()
        bridge.add_hook("blocks.1.hook_resid_post", hook)
        found.append(pp.patch(bridge, pp.perturb(bridge, texts[:1], "token", max_tokens=12)).frame["patched"])
        assert last_seen.any()
    np.testing.assert_allclose(*found, atol=1e-4)


def test_a_buffer_that_the_user_changed_is_used():
    half, exact = twins("llama")
    half.rotary_emb.original_component.inv_freq.fill_(0.25)
    exact.model.rotary_emb.inv_freq.fill_(0.25)
    with pp.load_model(half).session() as engine:
        logits = engine.run([TOKENS])[0].prediction.logits().cpu()
    np.testing.assert_allclose(logits, oracle.logits(exact, TOKENS), atol=2e-4)


def test_autocast_does_not_reach_an_analysis(model, texts):
    pairs = pp.perturb(model, texts[:1], "token", max_tokens=12)
    expected = pp.patch(model, pairs).frame["patched"]
    with torch.autocast(DEVICE, torch.bfloat16):
        assert pp.patch(model, pairs).frame["patched"].equals(expected)


def test_tf32_returns_when_the_last_session_ends():
    def other_thread():
        with full_float32(torch.device("cpu")):
            has_begun.set()
            may_end.wait()

    has_begun, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=other_thread)
    torch.set_float32_matmul_precision("high")
    try:
        with full_float32(torch.device("cpu")):
            thread.start()
            has_begun.wait()
        assert torch.get_float32_matmul_precision() == "highest"
        may_end.set()
        thread.join()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        may_end.set()
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sketch_shows_small_edits(dtype):
    model = pp.load_model(boot(tiny_hf("llama", intermediate_size=4096).to(dtype)))
    weight = model.bridge.blocks[1].mlp.out.original_component.weight.data
    sketches = [model.weight_sketch()]
    assert model.weight_sketch() == sketches[0]
    for edit in (
        lambda: weight[:, 7].zero_(),
        lambda: weight[3, 9].mul_(1.01),
        lambda: weight[:, 11].neg_(),
        lambda: weight.neg_(),
        lambda: weight[:, :2].copy_(weight[:, [1, 0]]),
    ):
        edit()
        sketches.append(model.weight_sketch())
    assert len(set(sketches)) == len(sketches)

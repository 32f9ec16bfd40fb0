import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import perturbprop as pp
from perturbprop.engine import patches
from perturbprop.engine.batch import Batch
from perturbprop.engine.fused.engine import FusedEngine
from perturbprop.engine.hooks.engine import HooksEngine
from perturbprop.engine.kernels import linear, onednn
from tests import oracle
from tests.models import DEVICE, HOOKS_ONLY, boot, tiny, tiny_hf, tokenizer

TOKENS = torch.arange(300, 330)


def nll(model):
    result = pp.compare(model, pp.Pairs.from_tokens(model, TOKENS, TOKENS.flip(0)), generate=2)
    return result.behavior.frame["nll_clean"][0], result.info["engine"]


def own_nll(bridge):
    with torch.no_grad():
        return pytest.approx(oracle.nll(bridge(TOKENS[None].to(DEVICE))[0].cpu(), TOKENS), abs=1e-4)


@pytest.mark.parametrize("kind", HOOKS_ONLY)
def test_fused_refuses_what_it_does_not_know(kind):
    with pytest.raises(pp.InputError, match="engine='auto'"):
        pp.load_model(tiny(kind)[0], engine="fused")


@pytest.mark.parametrize(
    ("kind", "changes", "engine"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}, "hooks"),
        ("llama", {"hidden_act": "tanh"}, "hooks"),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}, "fused"),
        ("gpt_neox", {"use_parallel_residual": False}, "fused"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "fused"),
    ],
)
def test_unusual_configurations(kind, changes, engine):
    hf = tiny_hf(kind, **changes)
    assert nll(boot(hf)) == (pytest.approx(oracle.nll(oracle.logits(hf, TOKENS), TOKENS), abs=1e-4), engine)


def test_the_probe_catches_a_changed_forward():
    bridge = boot(tiny_hf("llama"))
    assert nll(bridge)[1] == "fused"
    bridge.blocks[1].mlp.original_component.act_fn.forward = torch.tanh
    assert nll(bridge) == (own_nll(bridge), "hooks")


@pytest.mark.parametrize("how", ["lens", "torch", "logits"])
def test_a_users_hooks_apply_and_stay(how):
    bridge = boot(tiny_hf("gpt2"))
    before = nll(bridge)
    if how == "torch":
        bridge.blocks[1].mlp.register_forward_hook(lambda module, inputs, output: 0 * output)
    else:
        bridge.add_hook("blocks.1.attn.hook_z" if how == "lens" else "unembed.hook_out", lambda x, hook: 0.1 * x)
    hooked = own_nll(bridge)
    assert nll(bridge) == (hooked, "hooks")
    assert before[0] != hooked
    assert nll(bridge)[0] == hooked


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "qwen2"])
def test_edited_weights_are_used(texts, kind):
    model = pp.load_model(boot(tiny_hf(kind)), precision="bfloat16")
    pairs = pp.perturb(model, texts[:1], "token", max_tokens=30)
    before, swept = nll(model)[0], pp.patch(model, pairs).frame
    model.bridge.blocks[0].attn.W_V.data.mul_(-2)
    assert nll(model) == (own_nll(model.bridge), "fused")
    assert before != own_nll(model.bridge)
    after = pp.patch(model, pairs).frame["patched"]
    np.testing.assert_allclose(after, pp.patch(pp.load_model(model, engine="hooks"), pairs).frame["patched"], atol=5e-4)
    assert (after - swept["patched"]).abs().max() > 0.01


def test_compatibility_mode_is_recorded_and_right():
    bridge = boot(tiny_hf("gpt2"))
    before = nll(bridge)[0]
    bridge.enable_compatibility_mode(disable_warnings=True)
    assert nll(bridge)[0] == pytest.approx(before, abs=1e-4)
    assert pp.compare(bridge, pp.Pairs.from_tokens(bridge, TOKENS, TOKENS), generate=0).info["compatibility_mode"]


@pytest.mark.parametrize("interrupt", [False, True])
@pytest.mark.parametrize("engine", ["fused", "hooks"])
def test_the_model_is_left_as_it_was_found(texts, monkeypatch, engine, interrupt):
    bridge = boot(tiny_hf("gpt2"))
    expected = nll(bridge)[0]
    bridge.train()
    bridge.original_model.train()
    bridge.blocks[0].eval()
    next(bridge.original_model.parameters()).requires_grad_(False)

    def state():
        modules = [
            (
                m.training,
                vars(m).get("forward"),
                len(m._forward_hooks),
                len(m._forward_pre_hooks),
                len(m._backward_hooks),
                len(getattr(m, "fwd_hooks", ())),
            )
            for m in [*bridge.modules(), *bridge.original_model.modules()]
        ]
        return (
            modules,
            [(p.requires_grad, p.grad, float(p.detach().sum())) for p in bridge.original_model.parameters()],
            torch.is_grad_enabled(),
        )

    model, before = pp.load_model(bridge, engine=engine), state()
    assert nll(model)[0] == pytest.approx(expected, abs=1e-4)  # no dropout
    pairs = pp.perturb(model, texts[:1], "token", max_tokens=10)
    if interrupt:

        def stop(*_, **__):
            raise KeyboardInterrupt

        monkeypatch.setattr(patches, "_apply_patches", stop)  # inside a hook, while the first blocks are skipped
        with pytest.raises(KeyboardInterrupt):
            pp.patch(model, pairs, layers=2)
        monkeypatch.undo()
    else:
        pp.patch(model, pairs, layers=2)
        pp.hotflip(model, texts[:1], max_tokens=10, candidates=3)
    assert nll(model)[0] == pytest.approx(expected, abs=1e-4)
    assert state() == before


@pytest.mark.parametrize("engine", [FusedEngine, HooksEngine])
def test_batches_shrink_when_memory_runs_out(model, texts, monkeypatch, engine):
    model = pp.load_model(model, engine=engine.name)
    pairs = pp.perturb(model, texts[:8], "token", max_tokens=20)

    def results():
        attack = pp.hotflip(model, texts[:1], max_tokens=10, candidates=9)[0]
        return [
            *pp.compare(model, pairs, generate=2).to_frame()["value"],
            *pp.patch(model, pairs[:1]).frame["patched"],
            *attack.steps["loss"],
        ]

    expected, refused = results(), []

    def scarce(self, batch, hooks, forward=engine.forward_unchecked):
        if len(batch.rows) > 2:
            refused.append(len(batch.rows))
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, batch, hooks)

    monkeypatch.setattr(engine, "forward_unchecked", scarce)
    np.testing.assert_allclose(results(), expected, atol=1e-4)
    assert {8, 9} <= set(refused)


def test_batch_sizes_follow_the_budget(model):
    sizes = []
    for budget in (0.001, 1):
        with pp.load_model(model, memory_gb=budget).session() as engine:
            sizes.append(engine.batch_size(32))
    assert sizes[0] == 1 < 24 <= sizes[1]


@pytest.fixture
def with_onednn(monkeypatch):
    """Has float32 products go through oneDNN, also on a processor where that is not the fastest way."""
    if DEVICE != "cpu" or not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(onednn, "serves", lambda weight, arithmetic: arithmetic == torch.float32)
    monkeypatch.setattr(onednn, "packing_pays", lambda: True)


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_packed_weights_give_the_same_results(texts, monkeypatch, with_onednn, kind):
    pairs, packed, pack = pp.perturb(tiny(kind)[0], texts[:8], "token"), [], onednn.packed
    monkeypatch.setattr(onednn, "packed", lambda *given: packed.append(given) or pack(*given))

    def patched(engine):
        packed.clear()
        return pp.patch(pp.load_model(tiny(kind)[0], engine=engine), pairs).frame["patched"], bool(packed)

    found = [patched("fused"), patched("hooks")]
    monkeypatch.setattr(linear.Linear, "pack_after", lambda *_: None)
    expected, was_packed = patched("fused")
    assert not was_packed
    for values, was_packed in found:
        assert was_packed
        np.testing.assert_allclose(values, expected, atol=1e-4)


def test_results_are_the_same_without_the_private_operators(model, texts, monkeypatch, with_onednn):
    pairs = pp.perturb(model, texts[:1], "token", 0.05, max_tokens=60)
    expected = pp.patch(model, pairs, precision="float32").frame["patched"]
    monkeypatch.setattr(onednn, "serves", lambda weight, arithmetic: False)
    monkeypatch.setattr(onednn, "int8_is_exact", lambda device: False)
    for name in ("multiply", "int8_map"):
        monkeypatch.delattr(onednn, name)
    for precision in ("float32", "bfloat16"):
        found = pp.patch(model, pairs, precision=precision)
        assert precision in found.info["precision"]
        np.testing.assert_allclose(found.frame["patched"], expected, atol=5e-4)


def test_a_copy_of_a_model_keeps_the_settings_that_are_not_given(model):
    frugal = pp.load_model(model, precision="float32", memory_gb=0.25)
    hooks = pp.load_model(frugal, engine="hooks")
    assert (hooks.engine, hooks.precision, hooks.memory_gb) == ("hooks", "float32", 0.25)
    again = pp.load_model(hooks, precision="auto")
    assert (again.engine, again.precision, again.memory_gb) == ("hooks", "auto", 0.25)


def failing_once(monkeypatch, engine, error):
    def fail(*_):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(engine, "run", fail)


@pytest.mark.parametrize("engine", [FusedEngine, HooksEngine])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), RuntimeError("a passing fault")])
def test_one_failure_of_the_probe_does_not_cost_the_fast_paths(monkeypatch, engine, error):
    model = pp.load_model(boot(tiny_hf("gpt2")), engine="hooks" if engine is HooksEngine else "auto")
    failing_once(monkeypatch, engine, error)
    if "memory" in str(error):
        with pytest.raises(pp.InputError, match="Out of memory"):
            nll(model)
    else:
        assert nll(model) == (own_nll(model.bridge), "hooks")
    with model.session() as used:
        assert type(used) is engine
        assert engine is FusedEngine or (used.shortcuts.stops_at_unembedding and used.shortcuts.resumes)


def test_a_failure_that_recurs_is_named_and_not_probed_for_ever(monkeypatch):
    bridge, tries = boot(tiny_hf("gpt2")), []
    monkeypatch.setattr(FusedEngine, "run", lambda *_: tries.append(1) or {}["unsupported"])
    for _ in range(4):
        with pytest.raises(pp.InputError, match="failed with KeyError"):
            pp.load_model(bridge, engine="fused")
    assert len(tries) == 2


def test_weights_that_overflowed_and_were_mended_get_the_fused_engine():
    bridge = boot(tiny_hf("gpt2"))
    weight = bridge.ln_final.original_component.weight.data
    weight[0] = torch.nan
    for _ in range(3):
        with pytest.raises(pp.InputError, match="not finite"):
            nll(bridge)
    weight[0] = 1
    assert nll(bridge)[1] == "fused"


def test_a_multimodal_model_is_refused_before_anything_is_installed(tmp_path, monkeypatch):
    AutoConfig.for_model("gemma3", architectures=["Gemma3ForConditionalGeneration"]).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.delattr(subprocess, "check_call")
    with pytest.raises(pp.InputError, match="pip install torchvision"):
        pp.load_model(tmp_path)


def test_loading_errors_name_the_remedy(tmp_path, model_folder):
    assert pp.load_model(model_folder, dtype="bfloat16").bridge.W_U.dtype == torch.bfloat16
    AutoConfig.for_model("bert").save_pretrained(tmp_path / "bert")
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote" / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "remote" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for source, message in (("bert", "encoder model"), ("remote", "trust_remote_code"), ("absent", "give a Hub name")):
        with pytest.raises(pp.InputError, match=message):
            pp.load_model(tmp_path / source)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(pp.InputError, match="device='cpu'"):
        pp.load_model(model_folder, device="cuda:99")
    with pytest.raises(pp.InputError, match="scale_attn_weights"):
        pp.load_model(boot(tiny_hf("gpt2", scale_attn_weights=False)))


@pytest.mark.parametrize("kind", ["olmo2", "gemma2", "mixtral"])
def test_the_last_mlp_runs_only_where_it_is_read(texts, monkeypatch, kind):
    bridge, _ = tiny(kind)
    pairs = pp.perturb(bridge, texts[:3], "typo", 0.2, max_tokens=14).with_answers(" the old house", " a")
    narrowed = []

    def spread(self, values, original=Batch.spread_from_read):
        narrowed.append(values.shape[1] < self.tokens.shape[1])
        return original(self, values)

    def numbers():
        results = [pp.patch(bridge, pairs, "logit_diff", method=method) for method in ("exact", "attribution")]
        return [result.frame["patched"] for result in results]

    numbers()  # the probe
    monkeypatch.setattr(Batch, "spread_from_read", spread)
    found = numbers()
    assert any(narrowed)
    monkeypatch.setattr(HooksEngine, "_narrowing_hooks", lambda self, batch: {})
    np.testing.assert_allclose(found, numbers(), atol=1e-4)

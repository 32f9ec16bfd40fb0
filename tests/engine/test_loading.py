"""The dtype that a model is loaded in, the refusal of one that does not fit, and quantized models."""

import numpy as np
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import perturbprop as pp
from perturbprop.engine import memory, sizing
from perturbprop.engine.architecture import blocks_gradients
from tests.models import DEVICE, save_tiny, tiny_hf, tokenizer


def save_in(dtype, folder, kind="llama"):
    hf = tiny_hf(kind).to(dtype)
    hf.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder), hf.num_parameters()


@pytest.fixture
def free(monkeypatch):
    return lambda n_bytes: monkeypatch.setattr(sizing, "free_bytes", lambda device: n_bytes)


@pytest.mark.parametrize(
    ("saved", "free_per_weight", "loaded"),
    [
        (torch.bfloat16, 8, "float32"),
        (torch.bfloat16, 7, "bfloat16"),
        (torch.float16, 3, "float16"),
        (torch.float32, 6, "float32"),
    ],
)
def test_float32_is_loaded_where_there_is_room_and_no_weight_is_rounded(tmp_path, free, saved, free_per_weight, loaded):
    folder, n_weights = save_in(saved, tmp_path)
    expected = pp.load_model(folder, dtype="float32").weight_hash()
    free(free_per_weight * n_weights)
    model = pp.load_model(folder)
    assert (model.dtype, model.weight_hash()) == (loaded, expected)


@pytest.mark.skipif(DEVICE != "cpu", reason="workers have a GPU each")
def test_workers_on_one_machine_share_its_room(tmp_path, free):
    folder, n_weights = save_in(torch.bfloat16, tmp_path)
    free(20 * n_weights)
    with sizing.COPIES_ON_HOST.set(3):
        assert pp.load_model(folder).dtype == "bfloat16"
    assert pp.load_model(folder).dtype == "float32"


@pytest.mark.parametrize(
    ("saved", "asked", "free_per_weight", "remedy"),
    [
        (torch.bfloat16, None, 2, "a smaller model"),
        (torch.bfloat16, "float32", 4, "Drop dtype"),
        (torch.float32, None, 4, "dtype='bfloat16', which rounds"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_from_its_config(tmp_path, free, saved, asked, free_per_weight, remedy):
    folder, n_weights = save_in(saved, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    free(free_per_weight * n_weights)
    with pytest.raises(pp.InputError, match=f"does not fit: .* {free_per_weight * n_weights / 1e9:.3g} GB .*{remedy}"):
        pp.load_model(folder, dtype=asked)


@pytest.mark.parametrize(("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", None)])
def test_a_jobs_memory_limit_counts(tmp_path, monkeypatch, line, file):
    limit = tmp_path / (file or "memory/job/memory.limit_in_bytes")
    (limit.parent / "step").mkdir(parents=True)
    (limit.parent / "step" / "memory.max").write_text("max\n")
    limit.write_text("5000\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_resident_bytes", lambda: 1000)
    assert memory.free_bytes(torch.device("cpu")) == 4000


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_study_resumes_across_both_ways_of_storing_a_checkpoint(tmp_path, kind):
    folder, _ = save_in(torch.bfloat16, tmp_path / "model", kind)

    def run(out, kinds, **options):
        study = pp.Study(models=folder, n=2, max_tokens=12, perturbations=kinds, analyses=["behavior"], **options)
        return study.run(tmp_path / out, progress=False).frames["behavior"]

    run("mixed", ["typo"], dtype="float32")
    mixed = run("mixed", ["typo", "token"], dtype="bfloat16")
    np.testing.assert_allclose(mixed["kl"], run("whole", ["typo", "token"])["kl"], atol=1e-4)
    with pytest.raises(pp.InputError, match="another arithmetic"):
        run("mixed", ["typo", "shuffle"], dtype="bfloat16", precision="native")


def test_rounded_weights_are_another_model(tmp_path):
    folder = save_tiny(tmp_path)
    assert pp.load_model(folder).weight_hash() != pp.load_model(folder, dtype="bfloat16").weight_hash()


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantized_model_is_right_or_refused(tmp_path, texts, bits):
    pytest.importorskip("bitsandbytes")
    folder = save_tiny(tmp_path, "llama", hidden_size=64, intermediate_size=128)
    quantization = BitsAndBytesConfig(**{bits: True})
    hf = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map=DEVICE)
    bridge = TransformerBridge.boot_transformers(folder, hf_model=hf)
    pairs = pp.perturb(bridge, texts[:1], "token", 0.5, max_tokens=8)

    neurons = pp.patch(bridge, pairs, component="neuron", layers=2)
    assert neurons.frame["neuron"].tolist() == list(range(128))
    assert neurons.info["noise_floor"]["kl"] > 0
    # All neurons together are the whole MLP.
    together = pp.patch(bridge, pairs, component="neuron", layers=2, together=True).frame["patched"]
    np.testing.assert_allclose(together, pp.patch(bridge, pairs, component="mlp", layers=2).frame["patched"], atol=1e-4)

    scores = pp.head_scores(bridge, pairs)
    assert scores.frame["induction"].notna().all() and scores.frame["copying"].isna().all()
    assert set(scores.frame["reason"]) == {"copying needs weights that are not quantized"}
    assert pp.inspect_head(bridge, pairs[0], 1, 1, scores=scores).patterns.size
    with pytest.raises(pp.InputError, match="quantized: patch nodes"):
        pp.find_circuit(bridge, pairs)

    if not blocks_gradients(bridge):
        assert pp.hotflip(bridge, texts[:1], max_tokens=8, candidates=2)[0].steps["loss"].notna().all()
    if DEVICE == "cpu":
        bridge.blocks[0].mlp.out.original_component.support_avx512bf16_for_cpu = True
        with pp.load_model(bridge).session() as engine, pytest.raises(pp.InputError, match="no gradients"):
            next(engine.backward_passes([], [], []))

import numpy as np
import pytest
import torch

import perturbprop as pp
from perturbprop.engine.low_precision import differences, readout, sweep
from tests.models import DEVICE, FUSED, boot, tiny, tiny_hf


def errors(bridge, pairs, **options):
    low, full = (
        pp.patch(bridge, pairs, ["kl", "clean_nll"], precision=precision, **options)
        for precision in ("bfloat16", "float32")
    )
    assert (low.info["precision"], full.info["precision"]) == (differences.NAME, "float32")
    return (low.frame["patched"] - full.frame["patched"]).abs()


@pytest.fixture
def kept_in_bfloat16(monkeypatch):
    """For each batch that was tried in bfloat16, how many of its rows were not run again in float32."""
    counts, bfloat16_scores = [], sweep._CorrectedScorer.bfloat16_scores

    def counting(*given):
        scores = bfloat16_scores(*given)
        counts.append(len(scores))
        return scores

    monkeypatch.setattr(sweep._CorrectedScorer, "bfloat16_scores", counting)
    return counts


def with_small_effects(kind):
    """A tiny model whose heads have small effects, as a real model's do."""
    hf = tiny_hf(kind)
    for name, weight in hf.named_parameters():
        if name.endswith(("attn.c_proj.weight", "attention.dense.weight", "o_proj.weight")):
            weight.data *= 0.03
    return boot(hf)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": [(1, 2)]},
        {"direction": "perturbed_to_clean"},
        {"ablation": "zero", "component": ["head", "mlp"]},
        {"by_position": True, "heads": 1},
    ],
)
@pytest.mark.parametrize("kind", FUSED)
def test_the_tolerance_holds_for_large_effects_and_for_small_ones(texts, kept_in_bfloat16, kind, options):
    pairs = pp.perturb(tiny(kind)[0], texts[:3], "shuffle", 0.3, max_tokens=60)
    assert errors(tiny(kind)[0], pairs, **options).max() < 5e-4
    # Large effects are mostly run again in float32, so only small ones show the error of bfloat16 itself.
    kept_in_bfloat16.clear()
    assert errors(with_small_effects(kind), pairs, **options).max() < 5e-4
    assert sum(kept_in_bfloat16) > 0


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("kind", FUSED)
def test_gradients_take_most_of_the_rounding_out(texts, monkeypatch, kind, by_position):
    bridge = with_small_effects(kind)
    pairs = pp.perturb(bridge, texts[:1], "typo", 0.2, max_tokens=20)
    monkeypatch.setattr(sweep, "MAX_RISK", np.inf)
    monkeypatch.setattr(readout, "ROUNDED_KL", -1)
    corrected = errors(bridge, pairs, by_position=by_position)
    pad = sweep.pad_sequence
    monkeypatch.setattr(sweep, "pad_sequence", lambda found: 0 * pad(found))
    raw = errors(bridge, pairs, by_position=by_position)
    assert (corrected / raw)[raw > 3e-6].median() < 0.5  # below that lies float32's own rounding


def test_sites_that_keep_failing_skip_their_try(model, texts, monkeypatch):
    monkeypatch.setattr(sweep, "MAX_RISK", -1)
    calls = []
    for name in ("bfloat16_scores", "float32_scores"):
        method = getattr(sweep._CorrectedScorer, name)
        monkeypatch.setattr(
            sweep._CorrectedScorer, name, lambda *given, m=method: calls.append(m.__name__) or m(*given)
        )
    pp.patch(model, pp.perturb(model, texts[:5], "token", max_tokens=20), precision="bfloat16")
    assert (calls.count("bfloat16_scores"), calls.count("float32_scores")) == (2, 5)


@pytest.mark.parametrize("sharpness", [1, 3, 100])
def test_sampled_tokens_stand_for_the_whole_distribution(sharpness):
    torch.manual_seed(0)
    mass, values = (sharpness * (torch.randn(5000) + 0.3 * torch.randn(7, 5000))).softmax(-1), torch.rand(5000)
    tokens, shares = readout.sample_vocabulary(mass, 1000)
    assert len(tokens) <= 1000
    assert set(mass.argmax(-1).tolist()) <= set(tokens.tolist())
    np.testing.assert_allclose(shares.sum(-1), 1, atol=1e-5)
    np.testing.assert_allclose(shares @ values[tokens], mass @ values, atol=0.03)


def test_a_sample_of_the_vocabulary_serves_only_small_movements(model, texts, monkeypatch):
    pairs = pp.perturb(model, texts[:2], "token", 0.3, max_tokens=100)
    monkeypatch.setattr(readout, "SAMPLED_TOKENS", 500)
    assert errors(model, pairs).max() < 5e-4
    monkeypatch.setattr(readout, "SAMPLED_KL", np.inf)
    monkeypatch.setattr(readout, "ROUNDED_KL", np.inf)
    assert errors(model, pairs).max() > 5e-4


def test_a_movement_at_one_position_is_not_hidden_by_the_mean(model):
    torch.manual_seed(0)
    with model.session() as engine:
        base = torch.randn(100, 32, device=engine.device)
        output, rows, near = (
            base.repeat(20, 1, 1),
            torch.arange(100),
            readout.NearbyReadout(differences.LowPrecision(engine, True).unembedding, base),
        )
        output[:, 7] += torch.randn(20, 32, device=engine.device)
        truth = engine.readout.logits(output).logsumexp(-1)
        close, rough = near.accurate(output, rows, near.estimate_kl(output, rows)), near.rough(output, rows)
    assert (close.summary.logsumexp - truth).abs().max() < 1e-5 < 1e-3 < (rough.summary.logsumexp - truth).abs().max()


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_a_model_and_pairs_made_in_inference_mode(texts, kind):
    with torch.inference_mode():
        bridge = boot(tiny_hf(kind))
        assert errors(bridge, pp.perturb(bridge, texts[:1], "typo", max_tokens=30)).max() < 5e-4


@pytest.mark.hub
def test_induction_heads_that_lift_unlikely_tokens(gpt2):
    rng = np.random.default_rng(0)
    half, other = rng.choice(gpt2.vocabulary.ordinary, (2, 40)).tolist()
    pairs = pp.Pairs.from_tokens(gpt2, [[50256, *half, *half]], [[50256, *other, *half]])
    assert errors(gpt2, pairs, layers=[7, 9, 10]).max() < 5e-4


def test_the_default_precision_switches_on_for_a_wide_model_and_holds_its_tolerance(texts, monkeypatch):
    hf = tiny_hf("gpt2", hidden_size=256, num_attention_heads=8)
    for weight in hf.parameters():
        weight.data *= 1 if weight.ndim == 1 else 0.15
    bridge = boot(hf)
    pairs = pp.perturb(bridge, texts[:1], "token", max_tokens=40)
    for faster in (False, True):
        monkeypatch.setattr(differences, "bfloat16_is_faster", lambda faster=faster: faster)
        default, full = (pp.patch(bridge, pairs, precision=precision) for precision in (None, "float32"))
        assert ("bfloat16" in default.info["precision"]) == (faster and DEVICE == "cpu")
        np.testing.assert_allclose(default.frame["patched"], full.frame["patched"], atol=5e-4, rtol=0)

import numpy as np
import pytest
import torch

import perturbprop as pp
from perturbprop.analyses.hotflip.options import HotflipOptions
from perturbprop.analyses.hotflip.search import GreedySearch
from tests import oracle
from tests.models import DEVICE, FUSED, boot, pretrained, tiny, tiny_hf


def check_steps(model, hf, pair, candidates, objective="nll", tolerance=1e-4):
    """At each step the choice is the plain loop's best, or ties with it."""
    tokens, chosen = pair.clean_tokens.clone(), {step["position"] for step in pair.steps}
    counted = torch.tensor([objective == "nll" or t not in chosen for t in range(1, len(tokens))])
    banned = list(set(range(hf.config.vocab_size)) - set(model.vocabulary.ordinary.tolist()))
    assert pair.steps
    for step in pair.steps:
        current, losses = oracle.hotflip_step(hf, tokens, step["position"], candidates, banned, counted)
        assert losses[step["new_token"]] == pytest.approx(max(losses.values()), abs=tolerance)
        assert step["loss"] == pytest.approx(max(current, *losses.values()), abs=tolerance)
        if step["accepted"]:
            tokens[step["position"]] = step["new_token"]
    assert torch.equal(tokens, pair.perturbed_tokens)


@pytest.mark.parametrize("objective", ["nll", "untouched"])
@pytest.mark.parametrize(
    ("kind", "engine", "precision"),
    [
        *((kind, "fused", "float32") for kind in FUSED),
        ("qwen2", "fused", "bfloat16"),
        ("gpt2", "hooks", "auto"),
        ("gemma2", "auto", "auto"),
    ],
)
def test_exact_search_makes_the_plain_loops_choices(texts, kind, engine, precision, objective):
    model = pp.load_model(tiny(kind)[0], engine=engine, precision=precision)
    attack, _ = pp.hotflip(model, texts[:1], 0.4, candidates=8, max_tokens=20, objective=objective)
    check_steps(model, tiny(kind)[1], attack[0], 8, objective)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_pretrained_models_under_no_grad(texts, name):
    model, hf = pretrained(name)
    with torch.no_grad():
        attack, _ = pp.hotflip(model, texts[:1], 0.15, candidates=10, max_tokens=20, precision="bfloat16")
    check_steps(model, hf, attack[0], 10, tolerance=2e-3)


@pytest.mark.parametrize(("kind", "engine"), [("gpt2", "fused"), ("qwen2", "fused"), ("gpt_neox", "hooks")])
@torch.no_grad()
def test_gradient_matches_finite_differences(kind, engine):
    model, hf, tokens = pp.load_model(tiny(kind)[0], engine=engine), tiny_hf(kind).double(), torch.arange(300, 320)
    for position in (0, 4, 17):
        with model.session() as running:
            gradient = GreedySearch(running, tokens, [], HotflipOptions(), torch.arange(1)).gradient(position)
        nudges = torch.zeros(32, 20, 32, dtype=torch.float64)
        nudges[:, position] = 1e-3 * torch.eye(32)
        up, down = (
            torch.stack(
                [
                    oracle.surprisals(x, tokens).sum()
                    for x in hf(inputs_embeds=hf.get_input_embeddings()(tokens) + sign * nudges).logits
                ]
            )
            for sign in (1, -1)
        )
        np.testing.assert_allclose(gradient.cpu(), (up - down) / 2e-3, atol=5e-3, rtol=1e-2)


@pytest.mark.parametrize("protocol", ["aligned", "paper"])
@pytest.mark.parametrize("search", ["exact", "fast"])
def test_invariants(model, texts, search, protocol):
    attack, control = pp.hotflip(model, texts[:3], 1, candidates=5, search=search, max_tokens=14, protocol=protocol)
    assert not attack.steps["accepted"].all()
    for pair, matched in zip(attack, control, strict=True):
        clean = oracle.nll(oracle.logits(tiny("gpt2")[1], pair.clean_tokens), pair.clean_tokens)
        losses = [step["loss"] for step in pair.steps]
        assert (np.diff(losses) >= 0).all()
        assert losses[0] >= clean - 1e-5
        assert losses[-1] == pytest.approx(
            oracle.nll(oracle.logits(tiny("gpt2")[1], pair.perturbed_tokens), pair.perturbed_tokens), abs=1e-4
        )
        accepted = sorted(step["position"] for step in pair.steps if step["accepted"])
        for one in (pair, matched):
            assert (one.clean_tokens != one.perturbed_tokens).nonzero()[:, 0].tolist() == accepted
        assert sorted(step["position"] for step in pair.steps) == list(
            range(1, 14) if protocol == "aligned" else range(14)
        )


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize("objective", ["nll", "untouched"])
def test_fast_search_shortlists_by_own_surprisal_too_where_that_counts(texts, objective, kind):
    model, hf = pp.load_model(tiny(kind)[0]), tiny(kind)[1]
    ordinary, embedded = torch.tensor(model.vocabulary.ordinary), hf.get_input_embeddings()(torch.arange(2200))
    pair = pp.hotflip(model, texts[:1], 0.5, candidates=1, search="fast", max_tokens=20, objective=objective)[0][0]
    tokens, chosen, differs = pair.clean_tokens.clone(), {step["position"] for step in pair.steps}, []
    counted = torch.tensor([objective == "nll" or t not in chosen for t in range(1, len(tokens))])
    for step in pair.steps:
        position = step["position"]
        allowed = ordinary[ordinary != tokens[position]]
        later = embedded.detach() @ oracle.embedding_gradient(hf, tokens, position, counted)
        whole = later * counted.sum() - oracle.logits(hf, tokens)[position - 1] * counted[position - 1]
        assert step["new_token"] == allowed[whole[allowed].argmax()]
        differs.append(step["new_token"] != allowed[later[allowed].argmax()])
        tokens[position] = step["new_token"] if step["accepted"] else tokens[position]
    assert any(differs) == (objective == "nll")


@pytest.mark.parametrize("search", ["exact", "fast"])
def test_a_users_hook_sees_the_whole_passage(texts, search):
    def halve_one_position(activation, hook):
        return activation * torch.where(torch.arange(activation.shape[1]).flip(0) == 3, 0.5, 1)[:, None].to(activation)

    bridge = boot(tiny_hf("gpt2"))
    bridge.add_hook("blocks.1.hook_resid_post", halve_one_position)
    pair = pp.hotflip(bridge, texts[:1], 0.5, candidates=6, search=search, max_tokens=20)[0][0]
    logits = bridge(pair.perturbed_tokens[None].to(DEVICE))[0].detach().cpu()
    assert pair.steps[-1]["loss"] == pytest.approx(oracle.nll(logits, pair.perturbed_tokens), abs=1e-4)


def test_attack_against_control_and_transfer(model, texts):
    attack, control = pp.hotflip(model, texts[:8], 0.3, candidates=20, max_tokens=24, search="fast")
    row = pp.compare_attack(model, attack, control).summary().set_index("metric").loc["nll_delta"]
    differences = np.subtract(
        *(pp.compare(model, pairs, generate=0).behavior.frame["nll_perturbed"] for pairs in (attack, control))
    )
    assert [row["mean"], row["median"]] == pytest.approx([differences.mean(), differences.median()], abs=1e-5)
    assert row["attack_wins"]
    assert not row["all_agree"]  # one group gives dimension no interval
    other = boot(tiny_hf("llama"), vocabulary=900)
    transferred = pp.compare_attack(other, attack.retokenize(other), control.retokenize(other)).summary()
    assert transferred.set_index("metric").loc["nll_delta", "mean"] < row["mean"]


def test_shortlist_ablation(model, texts):
    summary = pp.shortlist_ablation(model, texts[:3], [1, 5, 25], max_tokens=16).summary()
    assert summary["mean"].is_monotonic_increasing
    assert summary["gain_per_candidate"][2] == pytest.approx((summary["mean"][2] - summary["mean"][1]) / 20)
    assert summary["evaluated"].tolist() == pytest.approx(summary["evaluated"][0] * np.array([1, 5, 25]))

"""A user's hooks get the fast paths if, and only if, they act on each position alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import perturbprop as pp
from tests.models import DEVICE, boot, tiny_hf

VECTOR = torch.linspace(-2, 2, 32, device=DEVICE)
UNIT = VECTOR / VECTOR.norm()
RESIDUAL = "blocks.1.hook_resid_pre"


def adding_at(index):
    def hook(x, hook):
        x[index] += VECTOR

    return hook


def zero_head(z, hook):
    z[:, :, 2] = 0
    return z


def zero_neurons(post, hook):
    post[..., [3, 5]] = 0


def zero_first_key(pattern, hook):
    pattern[..., 0] = 0


POSITIONWISE = {
    "steering": (RESIDUAL, lambda x, hook: x + 2 * VECTOR.to(x.device, x.dtype)),
    "steering in place": ("blocks.0.hook_resid_post", adding_at(np.s_[:, :, :])),
    "steering by the norm": (RESIDUAL, lambda x, hook: x + x.norm(dim=-1, keepdim=True) * UNIT),
    "projecting out": (RESIDUAL, lambda x, hook: x - (x @ UNIT).unsqueeze(-1) * UNIT),
    "clamping": ("blocks.1.hook_mlp_out", lambda x, hook: F.relu(x).clamp(max=1)),
    "ablating a head": ("blocks.1.attn.hook_z", zero_head),
    "ablating neurons": ("blocks.1.mlp.hook_post", zero_neurons),
    "scaling the logits": ("unembed.hook_out", lambda x, hook: x / 2),
}
OTHERS = {
    "the last position": (RESIDUAL, adding_at(np.s_[:, -1])),
    "one late position": (RESIDUAL, adding_at(np.s_[:, 12])),
    "late positions": (RESIDUAL, adding_at(np.s_[:, 14:])),
    "late positions, from the end": (RESIDUAL, adding_at(np.s_[..., 14:, :])),
    "the first row": (RESIDUAL, adding_at(0)),
    "one length": (RESIDUAL, lambda x, hook: x + VECTOR if x.shape[1] == 17 else x + 0),
    "one length, by size": (RESIDUAL, lambda x, hook: x + VECTOR * (x.size(1) == 17)),
    "the mean over positions": (RESIDUAL, lambda x, hook: x - x.mean(1, keepdim=True)),
    "the largest of all": (RESIDUAL, lambda x, hook: x / x.max()),
    "a running sum": (RESIDUAL, lambda x, hook: x.cumsum(1)),
    "a pattern": ("blocks.1.attn.hook_pattern", zero_first_key),
    "only looking": (RESIDUAL, lambda x, hook: None),
}


def resumes(model):
    with pp.load_model(model).session() as engine:
        return engine.shortcuts.resumes


def numbers(model, texts):
    pairs = pp.perturb(model, texts[:2], "typo", edits=1, max_tokens=20)
    return [
        *pp.patch(model, pairs, component=["head", "residual"]).frame["patched"],
        *pp.compare(model, pairs, levels="behavior", generate=6).to_frame()["value"],
    ]


def check_against_whole_sequences(bridge, texts):
    slow = pp.load_model(bridge, positionwise_hooks=False)
    assert resumes(bridge) and not resumes(slow)
    np.testing.assert_allclose(numbers(bridge, texts), numbers(slow, texts), atol=1e-4)


@pytest.mark.parametrize("name", POSITIONWISE)
def test_a_positionwise_hook_gets_the_fast_paths_and_the_same_numbers(texts, name):
    bridge = boot(tiny_hf("llama"))
    assert resumes(pp.load_model(bridge, engine="hooks"))  # this verdict must not be taken for the hooked model's
    bridge.add_hook(*POSITIONWISE[name])
    check_against_whole_sequences(bridge, texts)


@pytest.mark.parametrize("when", ["before", "after"])
def test_so_does_a_pytorch_hook_on_a_block(texts, when):
    bridge = boot(tiny_hf("llama"))
    if when == "before":
        bridge.blocks[1].register_forward_pre_hook(lambda module, inputs: (inputs[0] + VECTOR, *inputs[1:]))
    else:
        bridge.blocks[0].register_forward_hook(lambda module, inputs, output: output.add_(VECTOR))
    check_against_whole_sequences(bridge, texts)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_hook_is_shown_whole_sequences(name):
    bridge = boot(tiny_hf("llama"))
    bridge.add_hook(*POSITIONWISE["steering"])
    bridge.add_hook(*OTHERS[name])
    assert not resumes(bridge)


def test_the_user_can_vouch_for_a_hook(texts):
    bridge = boot(tiny_hf("llama"))
    bridge.add_hook(RESIDUAL, lambda x, hook: x - torch.einsum("bpd,d,e->bpe", x, UNIT, UNIT))
    vouched = pp.load_model(bridge, positionwise_hooks=True)
    assert resumes(vouched) and not resumes(bridge)
    np.testing.assert_allclose(numbers(vouched, texts), numbers(bridge, texts), atol=1e-4)
    with pytest.raises(pp.InputError, match="True or False"):
        pp.load_model(bridge, positionwise_hooks="yes")

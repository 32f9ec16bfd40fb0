import numpy as np
import pytest
import torch

import perturbprop as pp
from tests.models import tiny, tiny_sentencepiece


@torch.no_grad()
def last_states(hf, ids):
    """The residual after each block, at the last token."""
    blocks, states = hf.transformer.h if hasattr(hf, "transformer") else hf.model.layers, []
    hooks = [
        block.register_forward_hook(lambda _, __, out: states.append(out[0].flatten(0, -2)[-1])) for block in blocks
    ]
    hf(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(states)


@pytest.mark.parametrize("load", [lambda: tiny("gpt2"), tiny_sentencepiece, lambda: tiny("lfm2")])
def test_distances_are_those_of_plain_hugging_face(load):
    bridge, hf = load()
    starts, words = ["We saw the", "They had never met a", "It was not"], ["mountain", "stranger", "unbelievable"]
    texts = [f"{start} {word} at all" for start, word in zip(starts, words, strict=True)]
    pairs = pp.perturb(bridge, texts, "delete", edits=1, only=words)
    result, misspelt = pp.word_recovery(bridge, pairs), [pair.perturbed_text.split()[-3] for pair in pairs]
    distances = []
    for sample, rows in result.frame.groupby("sample"):
        control = rows["control_word"].iloc[0].replace("·", "")
        assert control in set(misspelt) - {misspelt[sample]}
        clean, *others = (
            last_states(hf, bridge.tokenizer(f"{starts[sample]} {word}")["input_ids"])
            for word in (words[sample], misspelt[sample], control)
        )
        distances.append([1 - torch.cosine_similarity(clean, other).numpy() for other in others])
        assert pytest.approx(np.array(distances[-1]), abs=1e-4) == rows[["distance", "control_distance"]].to_numpy().T
    edited, controlled = np.mean(distances, 0)
    assert result.summary()["recovery"].to_numpy() == pytest.approx(1 - edited / controlled, abs=1e-3)


def test_several_words_a_pair_and_several_conditions(model, texts):
    conditions = [pp.perturb(model, texts[:12], kind, edits=3, max_tokens=24) for kind in ("split", "token")]
    result = pp.word_recovery(model, conditions)
    summary = result.summary()
    assert ((summary["ci_low"] < summary["recovery"]) & (summary["recovery"] < summary["ci_high"])).all()
    assert summary["n"].eq(12).all() and summary["words"].gt(24).all()
    # A random token is no nearer to the word that it replaced than another random token is.
    first = summary[(summary["perturbation"] == "token") & (summary["layer"] == 0)].iloc[0]
    assert abs(first["recovery"]) < 0.3
    assert {trace.name for trace in result.plot().data} >= {"split", "token"}


def test_a_word_is_never_its_own_control(model):
    with pytest.raises(pp.InputError, match="different edited words"):
        pp.word_recovery(
            model, pp.perturb(model, ["a mountain", "the Mountain"], "swap", edits=1, only=[(2, 10), (4, 12)])
        )

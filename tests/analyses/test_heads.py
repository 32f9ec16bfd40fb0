import numpy as np
import pytest
import torch

import perturbprop as pp
from perturbprop.analyses.heads.scores import copying_tokens, repeated_sequences
from tests import oracle
from tests.models import boot, tiny, tiny_hf


def unfactored_copying(hf, tokens, folded):
    found = []
    for block in oracle.blocks(hf):
        if hf.config.model_type == "gpt2":
            first, last, centres = block.ln_1, hf.transformer.ln_f, True
            reads, writes = block.attn.c_attn.weight[:, 64:].split(8, 1), block.attn.c_proj.weight.split(8)
        else:
            first, last, centres = block.input_layernorm, hf.model.norm, False
            reads, writes = block.self_attn.v_proj.weight.T.split(8, 1), block.self_attn.o_proj.weight.T.split(8)

        def fold(norm, centres=centres):
            return (torch.eye(32) - centres / 32) @ norm.weight.diag() if folded else torch.eye(32)

        for head, write in enumerate(writes):
            circuit = fold(first) @ reads[head * len(reads) // 4] @ write @ fold(last)
            logits = hf.get_input_embeddings().weight[tokens] @ circuit @ hf.lm_head.weight.T
            found.append(float((logits.topk(5).indices == tokens[:, None]).any(1).float().mean()))
    return found


@pytest.mark.parametrize("protocol", ["aligned", "paper"])
@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
@torch.no_grad()
def test_copying_matches_the_unfactored_product_and_finds_a_planted_head(texts, kind, protocol):
    hf = tiny_hf(kind, tie_word_embeddings=True)
    block = oracle.blocks(hf)[1]
    if kind == "gpt2":
        block.attn.c_proj.weight[24:] = block.attn.c_attn.weight[:, 88:].T
    else:
        block.self_attn.o_proj.weight[:, 24:] = block.self_attn.v_proj.weight[8:].T
    model = pp.load_model(boot(hf))
    scores = pp.head_scores(model, texts[:1], protocol=protocol).frame["copying"]
    np.testing.assert_allclose(
        scores, unfactored_copying(hf, copying_tokens(model, 0), protocol == "aligned"), atol=1e-3
    )
    assert scores.idxmax() == 7
    assert scores[7] > 5 * scores.drop(7).max()


def test_a_dead_head_copies_nothing(texts):
    hf = tiny_hf("gpt2")
    hf.transformer.h[0].attn.c_proj.weight.data[:8] = 0
    assert pp.head_scores(boot(hf), texts[:1]).frame["copying"][0] == 0


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_attention_scores_match_hugging_face(texts, kind):
    model, hf = pp.load_model(tiny(kind)[0]), tiny(kind)[1]
    frame = pp.head_scores(model, texts[:3], max_tokens=20).frame

    def mean(sequences, first, offset):
        patterns = [oracle.run(hf, tokens)[3].numpy() for tokens in sequences]
        return np.mean([p[:, :, t, t - offset] for p in patterns for t in range(first, p.shape[-1])], axis=0).ravel()

    clean = [pair.clean_tokens for pair in pp.perturb(model, texts[:3], "token", 0, max_tokens=20)]
    repeated, length = repeated_sequences(model, "aligned", 0)
    second = len(repeated[0]) - length
    np.testing.assert_allclose(frame["previous_token"], mean(clean, 1, 1), atol=1e-5)
    np.testing.assert_allclose(frame["duplicate"], mean(repeated, second, length), atol=1e-5)
    np.testing.assert_allclose(frame["induction"], mean(repeated, second, length - 1), atol=1e-5)


@pytest.mark.hub
def test_gpt2s_known_heads(gpt2, texts):
    frame = pp.head_scores(gpt2, texts[:4]).to_frame().set_index(["layer", "head"])
    assert frame["previous_token"].idxmax() == (4, 11)
    assert set(frame["induction"].nlargest(5).index) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}

"""Patching a chat's pairs by their answers, against plain Hugging Face."""

import pytest
import torch

import perturbprop as pp
from tests.chat import tiny_chat
from tests.models import pretrained

ROW = {"question": "What is the capital of Argentina?", "choices": ["Lima", "Buenos Aires", "La Paz"], "answer": 1}


@torch.no_grad()
def plain_patched(hf, pair, answer, layer, head):
    """The answer's log-probability on the perturbed side, with one head's clean output at the aligned positions."""
    clean, perturbed = (torch.tensor([side.tolist() + answer]) for side in pair.tokens)
    rows = pair.alignment.tolist() + [[len(side) + step for side in pair.tokens] for step in range(len(answer))]
    source, target = torch.tensor(rows).T
    projection, width, kept = hf.model.layers[layer].self_attn.o_proj, hf.config.head_dim, []

    def patch(_, inputs):
        kept.append(inputs[0].clone())
        if len(kept) == 2:
            inputs[0][0, target, head * width : (head + 1) * width] = kept[0][
                0, source, head * width : (head + 1) * width
            ]

    with projection.register_forward_pre_hook(patch):
        hf(clean)
        logits = hf(perturbed).logits[0, -len(answer) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(answer)), answer].sum())


@pytest.mark.parametrize(
    ("load", "cell"),
    [
        (lambda: tiny_chat("sentencepiece")[:2], (1, 2)),
        pytest.param(lambda: pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), (23, 4), marks=pytest.mark.hub),
    ],
)
def test_patched_values(load, cell):
    model, hf = load()
    pairs = pp.perturb(model, pp.load_task([ROW], chat=True), "swap", edits=2, only="Argentina")
    answers, pair = pp.evaluate(model, pairs).frame.iloc[0], pairs[0]
    found = pp.patch(model, pairs, ["answer_logprob", "logit_diff"], heads=[cell]).frame.set_index("metric")
    wrong = ROW["choices"][max((0, 2), key=answers["choice_logprobs_perturbed"].__getitem__)]
    right, other = (plain_patched(hf, pair, pair.answer_ids(text), *cell) for text in (pair.correct, wrong))
    assert len(pair.clean_tokens) != len(pair.perturbed_tokens) and len(pair.answer_ids(pair.correct)) > 1
    assert found["patched"].to_dict() == pytest.approx({"answer_logprob": right, "logit_diff": right - other}, abs=1e-3)
    assert abs(right - answers["logprob_perturbed"]) > 0.01

    last = pp.patch(model, pairs, "answer_logprob", component="residual", layers=hf.config.num_hidden_layers - 1)
    assert last.frame["patched"][0] == pytest.approx(answers["logprob_clean"], abs=1e-3)
    assert last.summary()["recovery"][0] == pytest.approx(1, abs=1e-3)

"""Patching a chat's pairs by their answers, against plain Hugging Face."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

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
    both_sides = np.add(answers["choice_logprobs_clean"], answers["choice_logprobs_perturbed"])
    wrong = ROW["choices"][max((0, 2), key=both_sides.__getitem__)]
    right, other = (plain_patched(hf, pair, pair.answer_ids(text), *cell) for text in (pair.correct, wrong))
    assert len(pair.clean_tokens) != len(pair.perturbed_tokens) and len(pair.answer_ids(pair.correct)) > 1
    assert found["patched"].to_dict() == pytest.approx({"answer_logprob": right, "logit_diff": right - other}, abs=1e-3)
    assert abs(right - answers["logprob_perturbed"]) > 0.01

    last = pp.patch(model, pairs, "answer_logprob", component="residual", layers=hf.config.num_hidden_layers - 1)
    assert last.frame["patched"][0] == pytest.approx(answers["logprob_clean"], abs=1e-3)
    assert last.summary()["recovery"][0] == pytest.approx(1, abs=1e-3)


def test_the_rival_choice_opens_no_gap_under_random_answer_keys(model):
    """Each question comes under each of its four keys, so that its mean gap is what a random key gives on average."""
    questions, choices = pp.load_task("sample"), [" the", " and", " of", " to"]
    rows = [{"question": one.text, "choices": choices, "answer": key} for one in questions for key in range(4)]
    pairs = pp.perturb(model, pp.load_task(rows), "token", 1)
    answers = pp.evaluate(model, pairs).frame
    clean, perturbed = (np.stack(answers[f"choice_logprobs_{side}"]) for side in ("clean", "perturbed"))
    keys, samples = np.array([row["answer"] for row in rows]), np.arange(len(rows))

    def gaps_against_best_of(scores):
        rivals = np.where(np.eye(4, dtype=bool)[keys], -np.inf, scores).argmax(1)
        return (perturbed - clean)[samples, keys] - (perturbed - clean)[samples, rivals]

    def gaps(pairs):
        frame = pp.patch(model, pairs, "logit_diff", component="mlp", layers=2).frame
        return (frame["perturbed"] - frame["clean"]).to_numpy()

    def p_value(gaps):
        return stats.ttest_1samp(gaps.reshape(-1, 4).mean(1), 0).pvalue

    found = gaps(pairs)
    np.testing.assert_allclose(found, gaps_against_best_of(clean + perturbed), atol=1e-3)
    assert p_value(gaps_against_best_of(perturbed)) < 0.001  # what one side's rival would show
    assert p_value(found) > 0.05
    exchanged = [
        replace(pair, clean_tokens=pair.perturbed_tokens, perturbed_tokens=pair.clean_tokens) for pair in pairs
    ]
    np.testing.assert_allclose(gaps(replace(pairs, items=tuple(exchanged))), -found, atol=1e-3)


def test_a_repeat_of_the_correct_choice_is_no_rival(model):
    row = {"question": "Where did the man go?", "choices": ["sea", "sea", "river"], "answer": 0}
    pairs = pp.perturb(model, pp.load_task([row], template="{question}\n{choices}\n"), "swap", edits=1)
    assert pairs[0].wrong_answers == ["C"]

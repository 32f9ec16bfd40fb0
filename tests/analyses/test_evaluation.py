import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from transformers import AutoTokenizer

import perturbprop as pp
from perturbprop.analyses.answers.result import Answers
from perturbprop.inputs.tasks.grading import holds_answer
from perturbprop.results.conditions import POOLED
from tests.chat import TEMPLATES, chat_ids, tiny_chat
from tests.models import boot, pretrained, tiny, tiny_hf, tokenizer

QA = "Question: {question}\nAnswer:"
SIDES = ("clean", "perturbed")
# Choices that share a start, of which one is the start of another, and one is a single token.
SHARING = {"question": "Where is it?", "choices": ["in the old house", "in the old", "in the sea", "in"], "answer": 2}
ROWS = [
    SHARING,
    SHARING | {"choices": SHARING["choices"][:3]},
    *({"question": one.text, "choices": one.choices, "answer": one.answer} for one in pp.load_task("sample", 4)),
]


@torch.no_grad()
def plain_logprob(hf, prompt, answer):
    logits = hf(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(answer)), answer].sum())


def plain_answer(hf, reader, prompt, steps, chat):
    stops = [reader.eos_token_id, hf.generation_config.eos_token_id]
    ids = torch.tensor([prompt])
    new = hf.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps, do_sample=False, eos_token_id=stops
    )
    new = [token for token in new[0, len(prompt) :].tolist() if token not in stops]
    # The byte-fallback decoder would replace valid bytes beside a stray one, so only whole texts are compared.
    text = reader.decode(new)
    return (text if chat else text.split("\n")[0]).strip()


def check_against_hugging_face(model, hf, reader, rows, chat, steps):
    def encode(question):
        message = f"Be brief.\n\n{QA.format(question=question)}"
        return chat_ids(reader, message) if chat else reader(message)["input_ids"]

    options = {"template": QA, "chat": chat, "few_shot": "Be brief."}
    choosing, writing = (
        pp.evaluate(
            model, pp.perturb(model, pp.load_task(rows, choices=given, **options), "swap", edits=1), generate=steps
        )
        for given in (None, False)
    )
    for row, chosen, written in zip(rows, *(one.frame.to_dict("records") for one in (choosing, writing)), strict=True):
        for side in SIDES:
            prompt = encode(chosen[f"question_{side}"])
            start = "\n" if chat else ":"
            answers = [
                reader(start + " " * (not chat) + text)["input_ids"][len(reader(start)["input_ids"]) :]
                for text in row["choices"]
            ]
            scores = np.array([plain_logprob(hf, prompt, answer) for answer in answers])
            assert chosen[f"choice_logprobs_{side}"] == pytest.approx(scores, abs=1e-3)
            assert chosen[f"answer_{side}"] == row["choices"][scores.argmax()]
            assert chosen[f"correct_{side}"] == (scores.argmax() == row["answer"])
            normalized = (scores / list(map(len, row["choices"]))).argmax()
            assert chosen[f"correct_normalized_{side}"] == (normalized == row["answer"])
            for found in (chosen, written):
                assert found[f"logprob_{side}"] == pytest.approx(scores[row["answer"]], abs=1e-3)
            expected = plain_answer(hf, reader, prompt, steps, chat)
            assert written[f"answer_{side}"] == expected or "\ufffd" in expected
    assert (choosing.frame["logprob_clean"] - choosing.frame["logprob_perturbed"]).abs().max() > 0.01
    return writing


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_scores_and_answers_are_hugging_faces(kind, chat):
    check_against_hugging_face(*tiny_chat(kind), ROWS[:4], chat, 5)


@pytest.mark.parametrize("kind", ["gemma2", "lfm2"])
def test_models_that_run_through_hooks(kind):
    check_against_hugging_face(*tiny(kind), tokenizer(), ROWS[:2], False, 3)


@pytest.mark.hub
def test_a_real_chat_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [{"question": "What is the capital of France?", "choices": ["Paris", "Buenos Aires"], "answer": 0}, ROWS[2]]
    written = check_against_hugging_face(*pretrained(name), AutoTokenizer.from_pretrained(name), rows, True, 12)
    assert written.frame["correct_clean"][0]


@pytest.mark.parametrize(
    ("token", "chat", "answer"), [("\n", False, ""), ("<|endoftext|>", True, ""), ("a", True, "aaa")]
)
def test_where_a_written_answer_ends(token, chat, answer):
    hf, reader = tiny_hf("gpt2"), tiny_chat("bytes")[2]
    hf.transformer.ln_f.weight.data[:] = 0  # the model then predicts one token, whatever it reads
    hf.transformer.wte.weight.data[reader(token)["input_ids"][0]] = 50 * hf.transformer.ln_f.bias.data
    model = boot(hf, reader=reader)
    pairs = pp.perturb(model, pp.load_task([{"question": "What now?", "answer": "aaa"}], chat=chat), "swap")
    (row,) = pp.evaluate(model, pairs, generate=3).frame.itertuples()
    assert (row.answer_clean, row.cut_off_clean, row.correct_clean) == (answer, bool(answer), bool(answer))
    assert pp.evaluate(model, pairs, judge=lambda text, accepted: accepted == ["aaa"]).frame["correct_clean"].all()


def test_conditions_batches_and_hooks_change_nothing(model):
    task = pp.load_task(ROWS, template=QA)
    conditions = [pp.perturb(model, task, "split", 0.5)[1:], pp.perturb(model, task, "token", 0.2)]
    together = pp.evaluate(model, conditions)
    with model.bridge.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)]):
        hooked = pp.evaluate(model.bridge, conditions[1])
    for pairs in conditions:
        alone = pp.evaluate(pp.load_model(model, memory_gb=1e-6), pairs)
        pd.testing.assert_frame_equal(together.select(perturbation=pairs.perturbation).frame, alone.frame, atol=1e-3)
    pd.testing.assert_frame_equal(hooked.frame, alone.frame, atol=1e-3)
    with pytest.raises(pp.InputError, match=r"select\(perturbation"):
        _ = together.broken


def test_own_pairs_choose_between_their_answers(model):
    pairs = pp.Pairs.from_texts(model, "the old", "the odl", correct=" unbelievable", incorrect=300)
    prompt, answers = pairs[0].clean_tokens.tolist(), [tokenizer()(" unbelievable")["input_ids"], [300]]
    expected = [plain_logprob(tiny("gpt2")[1], prompt, answer) for answer in answers]
    assert pp.evaluate(model, pairs).frame["choice_logprobs_clean"][0] == pytest.approx(expected, abs=1e-3)
    with pytest.raises(pp.InputError, match="no answers"):
        pp.evaluate(model, pp.perturb(model, "the old", "swap"))


@pytest.mark.parametrize(
    ("text", "answer", "holds"),
    [
        ("It is PARIS.", "Paris", True),
        ("A Parisian", "Paris", False),
        ("new-york, I think", "New York", True),
        ("in the U.S.", "US", True),
        ("About $1,000.", "1000", True),
        ("3.5 or -3 or 13", "3", False),
        ("首都是北京。", "北京", True),
        ("no", "?", False),
    ],
)
def test_grading(text, answer, holds):
    assert holds_answer(text, ["never", answer]) == holds


def made_up(clean, perturbed, **labels):
    text = "<img src=x onerror=alert(1)> $a$ \x1b[2J"
    columns = dict.fromkeys(["question_clean", "edited_words", "expected", "answer_clean", "answer_perturbed"], text)
    labels = {
        "model": "m",
        "perturbation": "<b>",
        "rate": 0.1,
        "seed": 0,
        "added_tokens": 1,
        "sample": range(len(clean)),
    } | labels
    sides = {"correct_clean": np.array(clean, bool), "correct_perturbed": np.array(perturbed, bool)}
    logprobs = {"logprob_clean": -1.0, "logprob_perturbed": -np.arange(len(clean)), "question_perturbed": text + "<i>"}
    return pd.DataFrame(labels | columns | sides | logprobs)


def test_the_summary_and_the_broken_questions():
    clean, perturbed = [1] * 12 + [0] * 8, [0] * 9 + [1] * 4 + [0] * 7
    answers = Answers(made_up(clean, perturbed), {})
    summary = answers.summary().set_index("metric")
    assert (answers.broken, answers.fixed) == (list(range(9)), [12])
    assert summary.loc["accuracy_delta", ["mean", "broken", "fixed"]].tolist() == pytest.approx([-0.4, 9, 1])
    assert summary.loc["accuracy_delta", "p_value"] == pytest.approx(stats.binomtest(1, 10).pvalue)
    exact = stats.binomtest(12, 20).proportion_ci()
    assert summary.loc["accuracy_clean", ["ci_low", "ci_high"]].tolist() == pytest.approx(list(exact))

    # The same questions under a second seed are no new observations.
    pooled = Answers(pd.concat([made_up(clean, perturbed, seed=seed) for seed in (0, 1)]), {POOLED: True}).summary()
    numbers = ["metric", "mean", "ci_low", "ci_high", "n", "p_value"]
    pd.testing.assert_frame_equal(pooled[numbers], answers.summary()[numbers])

    page, lines = answers._repr_html_() + answers.plot().to_json(), repr(answers.examples(2))
    assert "5 of 9 broken" in page and not any(raw in page for raw in ("<img", "<i>", "<b>", "$a$"))
    assert "Sample 8" in lines and "\x1b" not in lines


def test_the_figure_starts_each_curve_at_the_clean_accuracy():
    rows = [made_up([1, 1, 1, 0], own, rate=rate) for rate, own in ((0.2, [0] * 4), (0.1, [1, 1, 0, 0]))]
    line = Answers(pd.concat(rows, ignore_index=True), {}).plot().data[-1]
    assert (list(line.x), list(line.y)) == ([0, 10, 20], [0.75, 0.5, 0])


def test_other_analyses_take_a_tasks_pairs():
    model = tiny_chat("bytes")[0]
    pairs = pp.perturb(model, pp.load_task(ROWS[2:], chat=True), "swap", edits=1)
    assert pp.compare(model, pairs, generate=2).behavior.frame["kl"].gt(0).all()
    scores = pp.head_scores(model, pairs)
    assert pp.inspect_head(model, pairs[0], 1, 1, scores=scores).plot().data
    pp.explore(model, pairs, scores=scores).select(1, 2)


@pytest.mark.parametrize("template", ["{question}", "{question}\n{choices}\nAnswer:"])
def test_a_choice_that_is_listed_twice_is_correct_in_both_places(model, template):
    def graded(answer):
        row = {"question": "Where did the man go?", "choices": ["sea", "river", "sea", "river "], "answer": answer}
        pairs = pp.perturb(model, pp.load_task([row], template=template), "swap", edits=1)
        return pp.evaluate(model, pairs).frame.loc[0, ["correct_clean", "correct_normalized_clean"]].tolist()

    sea, river, sea_again, river_again = map(graded, range(4))
    assert (sea, river) == (sea_again, river_again)
    assert [bool(one) != bool(other) for one, other in zip(sea, river, strict=True)] == [True, True]


def test_answers_that_are_given_later_replace_a_tasks_own(model):
    row = {"question": "Where did the man go?", "choices": ["sea", "river", "house"], "answer": 0}
    pairs = pp.perturb(model, pp.load_task([row]), "swap", edits=1)
    scores = pp.evaluate(model, pairs).frame["choice_logprobs_clean"][0]
    moved, two = (
        pp.evaluate(model, pairs.with_answers(*given)).frame.iloc[0] for given in (["river"], ["house", "sea"])
    )
    assert (moved["expected"], moved["logprob_clean"]) == ("river", pytest.approx(scores[1], abs=1e-4))
    assert two["choice_logprobs_clean"] == pytest.approx([scores[2], scores[0]], abs=1e-4)


def test_a_judge_with_nothing_to_grade_is_refused(model):
    with pytest.raises(pp.InputError, match="only chooses"):
        pp.evaluate(model, pp.perturb(model, pp.load_task("sample", 2), "swap"), judge=lambda text, accepted: True)


def test_rows_follow_the_order_of_the_pairs(model):
    pairs = pp.perturb(model, pp.load_task("sample", 3), "swap")[::-1]
    for table in (pp.evaluate(model, pairs), pp.compare(model, pairs, generate=0).behavior):
        assert pairs.select(table.frame["sample"] == 2).samples == [2]

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import perturbprop as pp
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from tests.chat import TEMPLATES, chat_ids, tiny_chat
from tests.models import sentencepiece, tiny_hf

QA = "Question: {question}\nAnswer:"
COLOURS = ["red", "green", "blue"]
ROW = {"question": "Which {colour} has the biggest {0} leaves?", "choices": COLOURS, "answer": 1}


@pytest.mark.parametrize(
    "row",
    [
        {"choices": COLOURS, "answer": 1},
        {"choices": COLOURS, "answer": "b"},
        {"choices": COLOURS, "answer": "green"},
        {"choices": {"text": COLOURS, "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "choices": [{"text": text, "label": label} for text, label in zip(COLOURS, "ABC", strict=True)],
            "answer": "B",
        },
        {"A": "red", "B": "green", "C": "blue", "D": None, "Answer": "B"},
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_the_usual_layouts(row, suffix, tmp_path):
    frame, path = pd.DataFrame([{"question": "Grass is?", **row}]), tmp_path / f"task{suffix}"
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix[1:]}")(path, index=False)
    (question,) = pp.load_task(path)
    assert (question.text, question.choices, question.correct) == ("Grass is?", tuple(COLOURS), "green")


def test_numbers_as_choices_are_never_guessed_at():
    def correct(*answers, **options):
        rows = [{"question": "?", "choices": [1, 2, 3], "answer": answer} for answer in answers]
        return [question.correct for question in pp.load_task(rows, **options)]

    assert correct(1) == correct("1", answer_as="index") == ["2"]
    assert correct("1", "3") == correct(1, 3, answer_as="index_from_1") == ["1", "3"]
    with pytest.raises(pp.InputError, match="question 1 has the answer '1', but no choices"):
        pp.load_task([ROW, ROW | {"choices": None}])
    with pytest.raises(pp.InputError, match="answer_as"):
        correct("1")


def test_fields_letters_examples_and_braces():
    template = "{{On}} {topic}: {question}\n{choices}\nAnswer:"
    task = pp.load_task([ROW | {"topic": "{plants}"}], template=template, few_shot="Q: {x}\nA: y")
    expected = f"Q: {{x}}\nA: y\n\n{{On}} {{plants}}: {ROW['question']}\nA. red\nB. green\nC. blue\nAnswer:"
    assert task.to_frame()["message"][0] == expected
    assert (task[0].choices, task[0].correct, task.column("topic")) == (("A", "B", "C"), "B", ["{plants}"])
    assert pp.load_task([ROW], choices=False)[0].accepted == ("green",)
    assert pp.load_task([{"question": "?", "answer": '["4", "four"]'}])[0].accepted == ("4", "four")


def test_the_bundled_task_keeps_its_columns_when_sampled():
    task = pp.load_task("sample", n=20)[5:]
    assert len(task) == 15
    assert all(word in question.text for word, question in zip(task.column("keyword"), task, strict=True))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "?", "answer": "a"}, {}, "no column 'question'"),
        (ROW, {"answer": "key"}, "no column 'key'"),
        (ROW | {"answer": 3}, {}, "not among its choices"),
        (ROW | {"answer": "pink"}, {}, "not among its choices"),
        (ROW | {"choices": "['red' 'green']"}, {}, "no list"),
        (ROW | {"choices": ["red", "", "blue"]}, {}, "none empty"),
        ({"question": "?", "answer": "['4' 'four']"}, {}, "write them as"),
        ({"question": "?", "answer": None}, {}, "has no answer"),
        (ROW, {"template": "Answer:"}, "0 times"),
        (ROW, {"template": "{question} {context}"}, "field 'context'"),
        (ROW, {"template": "{question} {question.__class__}"}, "no such column"),
        (ROW, {"template": "{question} {"}, "brace"),
        (ROW, {"system": "Be brief."}, "chat=True"),
        (ROW, {"n": 2}, "at most 1"),
        (ROW, {"chat": True}, "has none"),
    ],
)
def test_bad_tasks(model, row, options, message):
    with pytest.raises(pp.InputError, match=message) as error:
        pp.perturb(model, pp.load_task([row], **options), "typo")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_ids_are_the_tokenizers_own(kind):
    bridge, _, reader = tiny_chat(kind)
    rows = [ROW, ROW | {"question": " user \n"}]
    for pair, row in zip(pp.perturb(bridge, pp.load_task(rows, chat=True, system="Hm."), "swap"), rows, strict=True):
        assert pair.clean_tokens.tolist() == chat_ids(reader, row["question"], "Hm.")
        assert pair.perturbed_tokens.tolist() == chat_ids(reader, pair.prompt.inside(pair.perturbed_text), "Hm.")
        assert pair.vocabulary.label(pair.answer_ids("green")) == "green"
    for template, joiner in ((QA, " "), (QA + " ", " "), (QA + "\n", "")):
        pair = pp.perturb(bridge, pp.load_task([ROW], template=template), "swap")[0]
        prompt = template.format(question=ROW["question"]).rstrip(" ")
        assert pair.clean_tokens.tolist() == reader(prompt)["input_ids"]
        assert pair.clean_tokens.tolist() + pair.answer_ids("green") == reader(f"{prompt}{joiner}green")["input_ids"]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_prompt_has_a_bos_only_if_the_saved_tokenizer_adds_one(adds_bos, tmp_path):
    tiny_hf("llama").save_pretrained(tmp_path)
    sentencepiece().save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tmp_path, add_bos_token=adds_bos).save_pretrained(tmp_path)
    pair = pp.perturb(pp.load_model(tmp_path), pp.load_task([ROW]), "swap")[0]
    assert pair.clean_tokens.tolist() == AutoTokenizer.from_pretrained(tmp_path)(ROW["question"])["input_ids"]
    assert (pair.clean_labels[0] == "<s>") == adds_bos


@given(st.sampled_from(list(TEMPLATES)), st.booleans(), st.sampled_from(list(PERTURBATIONS)), st.integers(0, 999))
def test_nothing_but_the_question_changes(tokenizer, chat, kind, seed):
    bridge = tiny_chat(tokenizer)[0]
    task = pp.load_task([ROW], template=QA, chat=chat, few_shot=ROW["question"])
    pair = pp.perturb(bridge, task, kind, 0.7, seed)[0]
    head, _, tail = pair.clean_text.rpartition(ROW["question"])
    assert pair.perturbed_text.startswith(head) and pair.perturbed_text.endswith(tail)
    read = "".join(pair.perturbed_labels).lstrip()
    assert read.startswith(head) and read.endswith(tail)
    assert (pair.correct, pair.choices) == ("green", tuple(COLOURS))


def test_hotflip_attacks_only_the_question():
    task = pp.load_task([ROW], template=QA, chat=True)
    for (pair,) in pp.hotflip(tiny_chat("bytes")[0], task, 1, candidates=3):
        head, _, tail = pair.clean_text.partition(ROW["question"])
        assert not pair.unchanged and pair.correct == "green"
        assert "".join(pair.perturbed_labels).startswith(head) and "".join(pair.perturbed_labels).endswith(tail)


def test_a_prompt_is_never_cut(model, texts):
    rows = [ROW, ROW | {"question": texts[0] * 2}, ROW | {"choices": ["red", texts[0] * 2]}, ROW | {"question": " "}]
    with pytest.warns(UserWarning, match="3 of 4"):
        pairs = pp.perturb(model, pp.load_task(rows), "swap", 0.1)
    assert [reason.split()[0] for reason in pairs.excluded.values()] == ["outgrows", "with", "the"]
    for options in ({"max_tokens": 5}, {"protocol": "paper"}):
        with pytest.raises(pp.InputError, match="never cut"):
            pp.perturb(model, pp.load_task([ROW]), "swap", **options)


@pytest.mark.parametrize("kind", ["swap", "split", "token"])
def test_a_chat_moves_into_the_other_models_template(kind):
    (first, *_), (second, _, reader) = tiny_chat("bytes"), tiny_chat("sentencepiece")
    pairs = pp.perturb(first, pp.load_task([ROW], chat=True), kind, 0.9).mark(W="leaves", END=-1)
    stored = pp.Pairs.from_frame(first, pd.DataFrame(json.loads(pairs.to_frame().to_json(orient="records"))))
    (pair,) = stored.retokenize(second)
    assert pair.clean_tokens.tolist() == chat_ids(reader, ROW["question"])
    assert pair.prompt.inside(pair.perturbed_text) == pairs[0].prompt.inside(pairs[0].perturbed_text)
    assert not pair.unchanged and (pair.correct, pair.choices) == ("green", tuple(COLOURS))
    assert "".join(pair.clean_labels[: pair.marks["W"] + 1]).endswith("leaves")
    assert pair.marks["END"] == len(pair.clean_tokens) - 1

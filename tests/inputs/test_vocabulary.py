"""Special tokens, answers, and the tokenizer features that current models have."""

import copy

import numpy as np
import pytest
import torch
from tokenizers import decoders, normalizers

import perturbprop as pp
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from tests import oracle
from tests.models import END, boot, pretrained, sentencepiece, tiny_hf, tiny_sentencepiece, tokenizer

CHAT = "<|turn|>user\nThe big dog bought a house?</s>\n<|turn|>model<think> and then we walk home"


@pytest.fixture
def chat():
    return pp.load_model(tiny_sentencepiece()[0])


def markup(model, tokens):
    return [label for label in model.vocabulary.labels(tokens.tolist()) if label in ("<|turn|>", "</s>", "<think>")]


@pytest.mark.parametrize(("text", "bos"), [(CHAT, []), ("<s>The cat", []), ("The cat</s> sat", [0])])
def test_ids_are_hugging_faces_with_a_bos_only_before_ordinary_text(chat, text, bos):
    expected = [*bos, *sentencepiece()(text, add_special_tokens=False).input_ids]
    for pairs in (pp.Pairs.from_texts(chat, text, text + " x"), *(pp.perturb(chat, text, k, 0) for k in PERTURBATIONS)):
        assert pairs[0].clean_tokens.tolist() == expected


def test_a_written_bos_aligns_with_an_added_one(model):
    pair = pp.Pairs.from_texts(model, f"{END}the cat sat", "the cat sat")[0]
    assert pair.unchanged
    assert pair.alignment.tolist() == [[i, i] for i in range(len(pair.clean_tokens))]


@pytest.mark.parametrize("kind", [*PERTURBATIONS, lambda text, rate, rng: text[::-1], "hotflip"])
def test_no_perturbation_edits_or_moves_a_special_token(chat, kind):
    for seed in range(3):
        if kind == "hotflip":
            pair = pp.hotflip(chat, CHAT, 1, seed, candidates=2)[0][0]
        else:
            pair = pp.perturb(chat, CHAT, kind, 1, seed)[0]
        assert not pair.unchanged
        assert markup(chat, pair.perturbed_tokens) == ["<|turn|>", "</s>", "<|turn|>", "<think>"]
        assert markup(chat, pair.clean_tokens[pair.alignment[pair.untouched, 0]]) == markup(chat, pair.clean_tokens)


@pytest.mark.parametrize(
    ("prompt", "answer", "token"),
    [('He said "', "Yes", "Yes"), ("1 + 2 = ", "3", "3"), ("we walk", "s", "s"), ("He said", " Yes", "▁Yes")],
)
def test_an_answer_is_tokenized_after_its_prompt(chat, prompt, answer, token):
    pairs, ids = pp.Pairs.from_texts(chat, prompt, f"So {prompt}"), sentencepiece().get_vocab()
    row = pp.patch(chat, pairs, pp.LogitDiff(answer, 9), layers=0).frame.iloc[0]
    logits = oracle.logits(tiny_sentencepiece()[1], pairs[0].clean_tokens)[-1]
    assert row["clean"] == pytest.approx(float(logits[ids[token]] - logits[9]), abs=1e-4)


def test_a_combining_accent_stays_with_its_letter(chat):
    text = "the cafe\u0301 is open"
    length = len(sentencepiece()("the cafe\u0301", add_special_tokens=False).input_ids)
    assert pp.perturb(chat, text, "char", 0, max_tokens=length)[0].clean_text == "the cafe\u0301"
    pair = pp.Pairs.from_texts(chat, text, "the caf\u00e9 is open")[0]
    assert pair.unchanged
    assert [length, length] in pair.alignment.tolist()


def test_a_stray_byte_spoils_only_itself(chat):
    ids = sentencepiece()("the 😀🙀", add_special_tokens=False).input_ids
    assert sentencepiece().decode(ids[:-3]).count("\ufffd") == 5
    assert chat.vocabulary.decode(ids[:-3]) == "the 😀\ufffd"


@pytest.mark.parametrize("reader", [tokenizer, sentencepiece])
def test_own_tokens_of_unequal_length_align_as_their_texts_do(reader):
    bridge = boot(tiny_hf("llama"), reader=reader())
    texts = pp.Pairs.from_texts(bridge, "We saw 😀 the old house there", "We saw 🙀 the very olld house there")[0]
    tokens = pp.Pairs.from_tokens(bridge, *texts.tokens)[0]
    assert (tokens.alignment.tolist(), tokens.edits) == (texts.alignment.tolist(), texts.edits)
    assert pp.Pairs.from_tokens(bridge, *texts.tokens, protocol="paper")[0].alignment.diff(dim=1).eq(0).all()


def test_added_tokens_beyond_the_embedding_are_never_drawn_and_are_refused_in_text(texts):
    reader = copy.deepcopy(tokenizer())
    reader.add_tokens([f"word{i}" for i in range(2000)])
    bridge = boot(tiny_hf("gpt2"), reader=reader)
    pairs = pp.perturb(bridge, texts[:2], "token", 1, max_tokens=30)
    assert np.isfinite(pp.compare(bridge, pairs, generate=1).behavior.frame["kl"]).all()
    with pytest.raises(pp.InputError, match="'word7', which is beyond the model's 2200"):
        pp.perturb(bridge, "a word7", "typo")


@pytest.mark.hub
def test_a_chat_template_gives_its_own_ids_and_hugging_faces_numbers():
    model, hf = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    reader, messages = model.bridge.tokenizer, [{"role": "user", "content": "What is the capital of France?"}]
    text = reader.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = torch.tensor(reader.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    pairs = pp.Pairs.from_texts(model, text, text.replace("capital", "captial"))
    assert torch.equal(pairs[0].clean_tokens, ids)
    row = pp.compare(model, pairs, levels="behavior", generate=0).behavior.frame.iloc[0]
    assert row["nll_clean"] == pytest.approx(oracle.nll(oracle.logits(hf, ids), ids), abs=1e-4)


def last_kl(pairs, count):
    """Ours, and plain Hugging Face's over the last `count` positions of both sides."""
    model, hf = pretrained("openai-community/gpt2")
    theirs = oracle.kl(*(oracle.logits(hf, tokens)[-count:] for tokens in pairs[0].tokens))
    return pp.compare(model, pairs, levels="behavior", generate=0).behavior.frame["kl"][0], theirs


@pytest.mark.hub
def test_a_word_given_in_pieces(gpt2):
    def ids(*pieces):
        return [50256, *(i for piece in pieces for i in gpt2.vocabulary.encode([piece])[0].ids.tolist())]

    clean = ids("She went to the hospital because she felt very")
    split = ids("She went to the", " h", "os", "p", "ital", " because she felt very")
    ours, theirs = last_kl(pp.Pairs.from_tokens(gpt2, clean, split), 5)
    assert ours == pytest.approx(theirs, abs=1e-4) == pytest.approx(0.66, abs=0.005)


@pytest.mark.hub
@pytest.mark.parametrize("order", [1, -1])
def test_a_letter_at_a_words_end_is_compared(gpt2, order):
    texts = ["Yesterday the president gave a long", "Yesterday the presidentt gave a long"][::order]
    ours, theirs = last_kl(pp.Pairs.from_texts(gpt2, *texts), 4)
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert order == -1 or ours == pytest.approx(0.994, abs=1e-3)


@pytest.mark.hub
def test_answers_that_lack_their_space_are_refused_and_endings_are_not(gpt2):
    def clean(prompt, *answers):
        pairs = pp.Pairs.from_texts(gpt2, prompt, prompt.replace("nurse", "doctor").replace("she", "they"))
        return pp.patch(gpt2, pairs, pp.LogitDiff(*answers), heads=[(11, 0)]).frame["clean"][0]

    for answers in (("she", "he"), (" she", "he")):
        with pytest.raises(pp.InputError, match="lacks its space"):
            clean("The nurse said that", *answers)
    assert clean("The nurse said that", " she", " he") == pytest.approx(2.12, abs=0.005)
    assert clean("Every day she walk", "s", "ed") == clean("Every day she walk", 82, 276)


def test_an_ending_stays_an_ending_where_line_breaks_become_spaces():
    reader = copy.deepcopy(sentencepiece())
    reader.backend_tokenizer.normalizer = normalizers.Replace("\n", " ")  # as T5's does
    bridge = boot(tiny_hf("llama"), reader=reader)
    (pair,) = pp.Pairs.from_texts(bridge, "we walk", "they walk")
    assert pair.vocabulary.labels(pair.answer_ids("s Yes")) == ["s", " Yes"]
    for seed in range(3):
        (split,) = pp.perturb(bridge, "we walks home", "split", edits=1, only="walks", seed=seed)
        assert split.perturbed_labels != split.clean_labels
        assert "".join(split.perturbed_labels) == "".join(split.clean_labels)


def test_an_added_run_of_spaces_counts_one_byte_a_space():
    reader = copy.deepcopy(sentencepiece())
    reader.backend_tokenizer.normalizer = normalizers.Replace(" ", "▁")  # as Gemma's does
    reader.add_tokens(["▁▁▁▁"])
    hf = tiny_hf("llama", vocab_size=2300)
    bridge, text = boot(hf, reader=reader), "the    old house"
    pairs = pp.Pairs.from_texts(bridge, text, text + " there")
    assert "    " in pairs[0].clean_labels
    bits = oracle.surprisals(oracle.logits(hf, pairs[0].clean_tokens), pairs[0].clean_tokens).sum() / np.log(2)
    found = pp.compare(bridge, pairs, levels="behavior", generate=0).behavior.frame["bits_per_byte_clean"][0]
    assert found == pytest.approx(float(bits) / len(f" {text}"), abs=1e-4)


def test_a_byte_level_decoder_is_recognised_inside_a_sequence():
    reader = copy.deepcopy(tokenizer())
    reader.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteLevel()])
    (pair,) = pp.Pairs.from_texts(boot(tiny_hf("gpt2"), reader=reader), "the café", "the cafe")
    assert "".join(pair.clean_labels[1:]) == "the café"


def test_a_chat_template_gets_the_same_date_on_every_day():
    reader = copy.deepcopy(tokenizer())
    reader.chat_template = "Today is {{ strftime_now('%d %b %Y') }}. {{ messages[0].content }} Reply:"
    (pair,) = pp.perturb(boot(tiny_hf("gpt2"), reader=reader), pp.load_task("sample", 1, chat=True), "swap")
    assert pair.clean_text.startswith("Today is 26 Jul 2024. ")
    reader.chat_template = "{% set layout = '%d' %}{{ strftime_now(layout) }} {{ messages[0].content }}"
    with pytest.raises(pp.InputError, match="from day to day"):
        pp.perturb(boot(tiny_hf("gpt2"), reader=reader), pp.load_task("sample", 1, chat=True), "swap")

import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import OSA

import perturbprop as pp
from perturbprop.inputs.perturbations.kinds import PERTURBATIONS
from tests.models import tiny, tiny_sentencepiece

SPELLING = ["delete", "insert", "swap", "case", "space", "homoglyph", "split"]
COUNTABLE = [name for name, kind in PERTURBATIONS.items() if kind.countable]
bridges = st.sampled_from([lambda: tiny("gpt2")[0], lambda: tiny_sentencepiece()[0]])
WORDS = ["president", "careful", "Mountain", "started", "people", "unbelievably", "привет", "naïve", "καλημέρα"]


def ends(labels):
    return np.cumsum(list(map(len, labels))).tolist()


@pytest.mark.parametrize("kind", COUNTABLE)
@given(bridges, st.integers(0, 31), st.integers(0, 3), st.integers(0, 99))
def test_edits_makes_exactly_that_many(texts, kind, bridge, index, count, seed):
    pair = pp.perturb(bridge(), texts[index], kind, edits=count, seed=seed, max_tokens=60)[0]
    assert len(pair.edits) == count
    assert pair.unchanged == (count == 0)
    assert all((edit.old == edit.new) == (kind == "split") for edit in pair.edits)
    if kind in ("delete", "insert", "case", "homoglyph", "char", "typo"):
        assert OSA.distance(pair.clean_text, pair.perturbed_text) == count


@pytest.mark.parametrize("kind", SPELLING)
@given(bridges, st.sampled_from(WORDS[:6]), st.sampled_from([" was", " and so", ""]), st.integers(0, 999))
def test_only_the_chosen_word_changes_and_its_last_tokens_align(kind, bridge, word, after, seed):
    count = 1 if kind in ("space", "split") else 1 + seed % 2
    pair = pp.perturb(bridge(), f"Then the {word}{after}", kind, edits=count, only=word, seed=seed)[0]
    new = re.fullmatch(f"Then the (.*){after}", pair.perturbed_text)[1]
    assert new[0] == word[0] or kind in ("case", "homoglyph")
    last = [ends(labels).index(ends(labels)[-1] - len(after)) for labels in (pair.clean_labels, pair.perturbed_labels)]
    last[1] += pair.perturbed_labels[last[1] + 1 : last[1] + 2] == [""]
    assert last in pair.alignment.tolist()
    (edited,) = pair.edited_words
    assert [edited.clean[-1], edited.perturbed[-1]] == last
    assert "".join(pair.perturbed_labels[i] for i in edited.perturbed) == " " + new


@pytest.mark.parametrize("word", [*WORDS[6:], "नमस्ते", unicodedata.normalize("NFD", "éléphant")])
@pytest.mark.parametrize("kind", ["delete", "insert", "swap", "space"])
def test_any_alphabet_and_letters_keep_their_marks(model, word, kind):
    for pair in (pp.perturb(model, word, kind, edits=1, seed=seed)[0] for seed in range(8)):
        (edit,) = pair.edits
        following = pair.clean_text[edit.end : edit.end + 1] or "a"
        assert not any(unicodedata.category(text[0]).startswith("M") for text in (edit.old or "a", following))
        assert pair.perturbed_text[0] == word[0] and pair.perturbed_text != word


def test_what_one_edit_is(model):
    def outcomes(text, kind):
        return {pp.perturb(model, text, kind, edits=1, seed=seed)[0].perturbed_text for seed in range(60)}

    assert outcomes("cat", "delete") == {"ct", "ca"}
    assert outcomes("book", "swap") == {"boko"}
    assert outcomes("Q я", "insert") == {"QW я", "QA я", "Q яя"}
    assert outcomes("aß Я", "case") == {"Aß Я", "aß я"}
    assert outcomes("a to", "space") == {"ato", "a t o"}
    assert outcomes("fa ж", "homoglyph") == {"f\u0430 ж"}


@given(bridges, st.integers(0, 31), st.floats(0.2, 1))
def test_split_keeps_the_text_and_cuts_inside_tokens(texts, bridge, index, rate):
    pair = pp.perturb(bridge(), texts[index], "split", rate, max_tokens=30)[0]
    assert pair.vocabulary.decode(pair.perturbed_tokens[1:].tolist()) == pair.perturbed_text == pair.clean_text
    before, after = (
        {len(pair.clean_text) - ends(labels)[-1] + end for end in ends(labels)}
        for labels in (pair.clean_labels, pair.perturbed_labels)
    )
    assert pair.edits and {edit.start for edit in pair.edits} <= after - before


@pytest.mark.parametrize("kind", SPELLING)
def test_the_rate_is_met(model, texts, kind):
    pairs = pp.perturb(model, texts, kind, 0.1, max_tokens=50)
    unit = r"[^\W\d_]+" if kind in ("space", "split") else r"[acdehijopqsvwxyABCEHIJKMNOPSTXYZ]"
    unit = unit if kind in ("space", "split", "homoglyph") else r"[^\W\d_]"
    rates = [len(pair.edits) / len(re.findall(unit, pair.clean_text)) for pair in pairs]
    assert rates == pytest.approx([pair.achieved_rate for pair in pairs])
    assert np.mean(rates) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("kind", [*PERTURBATIONS, lambda text, rate, rng: text.upper()])
def test_only_takes_a_word_a_span_or_a_pattern(model, kind):
    text = "The unbelievably big cars passed the carsick man"
    for only in ("unbelievably big cars", [(4, 25)], re.compile(r"unb.*?cars")):
        pair = pp.perturb(model, [text], kind, 1, only=only)[0]
        assert not pair.unchanged
        assert pair.perturbed_text.startswith("The") and pair.perturbed_text.endswith(" passed the carsick man")


def test_a_word_is_chosen_whole_and_texts_without_room_are_excluded(model):
    with pytest.warns(UserWarning, match="2 of 3"):
        pairs = pp.perturb(model, ["a carsick cars", "a carsick", "a b"], "case", edits=4, only=["cars", "cars", "b"])
    assert pairs[0].perturbed_text == "a carsick CARS"
    assert pairs.excluded == {1: "only= finds nothing in it", 2: "there is no room for 4 edit(s)"}


def test_swaps_fill_a_word_when_asked_to(model):
    assert {pp.perturb(model, "abcde", "swap", edits=2, seed=s)[0].perturbed_text for s in range(12)} == {"acbed"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0.1, "edits": 1}, "give one of them"),
        ({"kind": "shuffle", "edits": 1}, "give it a rate"),
        ({"edits": 1.5}, "whole number"),
        ({"edits": 1, "protocol": "paper"}, "lose edits"),
        ({"only": ["a", "b", "c"]}, "3 items for 1 texts"),
        ({"only": [3]}, "give a word"),
    ],
)
def test_bad_settings(model, options, message):
    with pytest.raises(pp.InputError, match=message):
        pp.perturb(model, "text here", **{"kind": "swap"} | options)

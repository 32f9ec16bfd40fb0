import pickle

import numpy as np
import pandas as pd
import pytest

import perturbprop as pp
from tests.models import tiny_sentencepiece

CLEAN = ["When Al and Mary left, Al also gave it to", "Then, much later on, Tom and Ann met and Tom spoke to"]
PERTURBED = [
    "When Al and Mary left, Bartholomew also gave it to",
    "Then, much later on, Tom and Ann met and Jo spoke to",
]


@pytest.fixture
def pairs(model):
    own = pp.Pairs.from_texts(model, CLEAN, PERTURBED, correct=[" Mary", " Ann"], incorrect=[" Al", 300])
    return own.mark(S2=["Al", "Tom"], END=-1)


def read_so_far(pair, name):
    return "".join(pair.clean_labels[1 : pair.marks[name] + 1]).strip()


def test_a_mark_is_the_last_token_of_the_last_occurrence(pairs):
    assert [read_so_far(pair, "S2") for pair in pairs] == [CLEAN[0][:25], CLEAN[1].removesuffix(" spoke to")]
    assert pairs[1].regions() == {"S2": [pairs[1].marks["S2"]], "END": [len(pairs[1].clean_tokens) - 1]}
    for place, message in (("Zed", "lacks"), (99, "position from"), ([1, 2, 3], "3 values for 2"), (0.5, "a text")):
        with pytest.raises(pp.InputError, match=message):
            pairs.mark(X=place)


def test_answers_and_marks_follow_their_pairs(model, pairs, tmp_path):
    pairs.to_frame().to_parquet(tmp_path / "pairs.parquet")
    stored = pp.Pairs.from_frame(model, pd.read_parquet(tmp_path / "pairs.parquet"))
    for some in (
        pickle.loads(pickle.dumps(pairs))[1:],
        pairs.select([1]),
        pairs.select(np.array([False, True])),
        stored[1:],
    ):
        (pair,) = some
        assert (pair.sample, pair.correct, pair.incorrect, pair.marks) == (1, " Ann", 300, pairs[1].marks)
    moved = pairs.retokenize(tiny_sentencepiece()[0])
    assert moved[1].incorrect == model.vocabulary.label([300])
    for old, new in zip(pairs, moved, strict=True):
        assert [read_so_far(new, name) for name in new.marks] == [read_so_far(old, name) for name in old.marks]
    with pytest.raises(pp.InputError, match="no sample 2"):
        pairs.select([2])


def test_values_may_be_given_for_excluded_samples_too(model):
    with pytest.warns(UserWarning, match="excluded"):
        pairs = pp.Pairs.from_texts(model, ["", "a b", "c d"], ["", "a c", "c e"], correct=["x", "y", "z"])
    assert [pair.correct for pair in pairs] == ["y", "z"]
    assert [pair.sample for pair in pairs.select([False, True])] == [2]


def test_roles(model):
    pair = pp.Pairs.from_texts(
        model, "We saw the unbelievably big dog at the", "We saw the xnbelievably big dog at the"
    )[0]
    read = {name: "".join(pair.clean_labels[i] for i in positions) for name, positions in pair.regions().items()}
    assert len(pair.regions()["edited_word"]) > 1 and " unbelievably".endswith(read["edited_word"])
    assert (read["next"] + read["later"], read["last"]) == (" big dog at", " the")
    assert len(pair.regions()["next"]) == 1
    same = pp.Pairs.from_texts(model, "the cat", "the cat")[0].regions()
    assert same["edited_word"] == same["next"] == same["later"] == []


def test_an_extended_pair_aligns_its_ends_and_the_answer(model):
    pair = pp.Pairs.from_texts(model, "the cat", "the cat sat down")[0]
    ids, (clean, perturbed) = pair.answer_ids(" unbelievably"), map(len, pair.tokens)
    longer = pair.extended(ids)
    assert len(ids) > 1 and [side[-len(ids) :].tolist() for side in longer.tokens] == [ids, ids]
    assert longer.alignment[-len(ids) - 1 :].tolist() == [[clean + i, perturbed + i] for i in range(-1, len(ids))]
    assert (np.diff(longer.alignment, axis=0) > 0).all()
    assert (longer.perturbed_text, pair.answer_ids(7)) == ("the cat sat down unbelievably", [7])

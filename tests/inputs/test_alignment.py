import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perturbprop as pp
from perturbprop.inputs.alignment import diff


@pytest.mark.hub
@pytest.mark.parametrize(
    ("clean", "perturbed", "expected"),
    [
        ("The cat sat down", "The dog sat down", [(0, 0), (1, 1), (2, 2), (3, 3), (4, 4)]),
        ("I saw Ann, then left", "I saw Anna, then left", [(0, 0), (1, 1), (2, 2), (3, 3), (4, 4), (5, 5), (6, 6)]),
        # " qu" "kc" "k" for " quick"
        ("The quick fox", "The qukck fox", [(0, 0), (1, 1), (2, 4), (3, 5)]),
        ("The cat sat", "The big black cat sat", [(0, 0), (1, 1), (2, 4), (3, 5)]),
        ("The big black cat sat", "The cat sat", [(0, 0), (1, 1), (4, 2), (5, 3)]),
        ("cat sat", "cat sat down", [(0, 0), (1, 1), (2, 2)]),
        # The emoji is two tokens, and only the second has read all of it.
        ("I 😀 you", "I like you", [(0, 0), (1, 1), (3, 2), (4, 3)]),
        ("I 😀 cats", "I 😀 dogs", [(0, 0), (1, 1), (3, 3), (4, 4)]),
        # Five tokens on each side, and yet not aligned by index.
        ("big cat sat down", "cat sat down there", [(0, 0), (2, 1), (3, 2), (4, 3)]),
    ],
)
def test_literal_positions(gpt2, clean, perturbed, expected):
    pair = pp.Pairs.from_texts(gpt2, clean, perturbed)[0]
    assert list(map(tuple, pair.alignment.tolist())) == expected, (pair.clean_labels, pair.perturbed_labels)


def test_diff_is_by_character_only_inside_replacements_of_equal_length():
    assert diff("a cat Ann.", "a cut Anna.").tolist() == [[3, 4, 3, 4], [5, 9, 5, 10]]


words = st.text("ab é😀,\n中", min_size=2, max_size=25)


@given(words, words)
def test_edits_rebuild_the_perturbed_text_and_alignment_increases(model, clean, perturbed):
    pair = pp.Pairs.from_texts(model, clean, perturbed)[0]
    rebuilt = clean
    for edit in reversed(pair.edits):
        assert rebuilt[edit.start : edit.end] == edit.old
        rebuilt = rebuilt[: edit.start] + edit.new + rebuilt[edit.end :]
    assert rebuilt == perturbed
    assert pair.alignment[0].tolist() == [0, 0]
    assert (np.diff(pair.alignment, axis=0) > 0).all()


@given(st.integers(0, 31), st.floats(0, 1), st.sampled_from(["char", "typo"]))
def test_aligned_tokens_are_exactly_those_that_end_together(model, texts, index, rate, kind):
    pair = pp.perturb(model, texts[index].encode("ascii", "ignore").decode(), kind, rate, max_tokens=20)[0]
    clean, perturbed = (
        np.cumsum([0, *map(len, labels[1:])]).tolist() for labels in (pair.clean_labels, pair.perturbed_labels)
    )
    assert pair.alignment.tolist() == [[i, perturbed.index(end)] for i, end in enumerate(clean) if end in perturbed]

import itertools
import random
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from perturbprop.errors import InputError
from perturbprop.inputs.files.limits import MAX_PASSAGE_CHARACTERS
from perturbprop.inputs.files.passages import as_passages
from perturbprop.inputs.files.texts import load_pairs, load_texts, select_as_paper, unrelated_text

DATA = Path(__file__).parents[2] / "data"
TEXTS = [" one ", "NA", "007"]
PAIRS = {"clean": ["a b", "c"], "perturbed": ["a x", " c"]}
# As in WikiText, lines have a space at each end. Those numbered from 100 have more than 128 words.
LINES = [f" {i}" + " word" * (127 if i < 100 else 128) + " " for i in range(500)]


def test_bundled_texts_are_long_and_distinct():
    sample = load_texts("sample")
    assert len(set(sample)) == 32
    assert min(len(text.split()) for text in sample) > 128
    assert len(unrelated_text().split()) > 900
    assert "\n" not in unrelated_text()


def test_n_is_a_seeded_sample():
    assert load_texts("sample", 5, seed=7) == random.Random(7).sample(load_texts("sample"), 5)
    assert load_texts("sample", 5) != load_texts("sample", 5, seed=7)


@pytest.mark.parametrize(("n", "message"), [(33, "has 32 passages"), (0, "at least 1"), (1.5, "whole number")])
def test_a_bad_n_is_refused(n, message):
    with pytest.raises(InputError, match=message):
        load_texts("sample", n)


@pytest.mark.parametrize("read", [load_texts, as_passages])
@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        iter,
        np.array,
        lambda texts: pd.Series(texts, index=[9, 3, 5]),
        lambda texts: pd.DataFrame({"label": ["x", "y", "z"], "Text": texts}),
        lambda texts: pd.DataFrame({"id": [1, 2, 3], "tweet": texts}),
        lambda texts: datasets.Dataset.from_dict({"label": [0, 1, 0], "text": texts}),
        lambda texts: datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(),
        lambda texts: datasets.Dataset.from_dict({"text": texts})["text"],
        lambda texts: [{"text": text} for text in texts],
    ],
)
def test_objects_give_the_same_passages(read, make):
    passages = read(make(TEXTS))
    assert passages == TEXTS
    assert {type(passage) for passage in passages} == {str}


def test_a_string_is_one_passage_and_missing_values_keep_their_place():
    assert as_passages("sample") == ["sample"]
    assert as_passages(["a", "", None, float("nan"), pd.NA, np.float32("nan"), "b"]) == ["a", *[""] * 5, "b"]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", 7], "passage 1 is not text but 7"),
        (["a", b"b"], "passage 1 is not text"),
        (["a\ud800"], "lone surrogate"),
        (["a" * (MAX_PASSAGE_CHARACTERS + 1)], "over the limit"),
        (itertools.repeat("a"), "over the limit"),
        ({"a", "b"}, "from a set"),
        (None, "list of strings"),
        (Path("a.txt"), "load_texts"),
        ([("a", "b")], "2 values a row"),
        (pd.DataFrame({"question": ["a"], "answer": ["b"]}), "'question', 'answer'"),
        (datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": TEXTS})), "splits 'test'"),
    ],
)
def test_bad_passages_are_refused_in_one_line(texts, message):
    with pytest.raises(InputError, match=message) as error:
        as_passages(texts)
    assert str(error.value).isprintable()


def test_the_papers_selection():
    expected = random.Random(1).sample(LINES[100:], 300)
    assert select_as_paper(LINES) == select_as_paper(line + "\n" for line in LINES) == expected
    assert select_as_paper(LINES, 8) == expected[:8]
    assert sorted(select_as_paper(LINES[:110])) == LINES[100:110]
    with pytest.raises(InputError, match="has 300 passages"):
        select_as_paper(LINES, 301)


def test_wikitext_comes_from_the_hub(monkeypatch):
    def load_dataset(path, name, split):
        assert (path, name, split) == ("Salesforce/wikitext", "wikitext-2-raw-v1", "test")
        return datasets.Dataset.from_dict({"text": ["", *(line + "\n" for line in LINES)]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load_texts("wikitext2", 4, seed=2) == select_as_paper(LINES, 4, seed=2)


def test_a_missing_network_gets_the_remedy(monkeypatch):
    def load_dataset(*args, **kwargs):
        raise ConnectionError("unreachable\nand more")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(InputError, match=r"^Cannot download .* check the network.*\.$"):
        load_texts("wikitext2")


@pytest.mark.parametrize(
    "source",
    [
        PAIRS,
        [("a b", "a x"), ("c", " c")],
        pd.DataFrame(PAIRS).to_dict("records"),
        pd.DataFrame(PAIRS)[["perturbed", "clean"]],
        datasets.Dataset.from_dict(PAIRS),
    ],
)
def test_objects_give_the_same_pairs(source):
    assert load_pairs(source) == PAIRS


def test_pairs_columns_can_be_named():
    assert load_pairs({"x": ["a"], "y": ["b"]}, clean="y", perturbed="x") == {"clean": ["b"], "perturbed": ["a"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["ab", "cd"], "1 value"),
        ([("a", "b"), ("c",)], "Item 1"),
        ([], "no pairs"),
        ({"clean": ["a", "b"], "perturbed": ["a"]}, "2 clean, 1 perturbed"),
        ({"clean": ["a"], "noisy": ["b"]}, "no column 'perturbed': choose from 'clean', 'noisy'"),
    ],
)
def test_bad_pairs_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        load_pairs(source)


def test_the_example_inputs_load():
    assert len(load_texts(DATA / "passages.txt")) == 6
    assert len(load_pairs(DATA / "pairs.csv")["clean"]) == 8
    ioi = load_pairs(DATA / "ioi.csv")
    assert len(ioi["clean"]) == 16
    for clean, perturbed, correct, incorrect in zip(*ioi.values(), strict=True):
        assert correct[0] == incorrect[0] == " "
        assert clean.count(incorrect) == perturbed.count(correct) == 2


def test_reading_a_csv_file_imports_nothing_heavy():
    code = (
        "import sys; from perturbprop.inputs.files.texts import load_pairs; load_pairs(sys.argv[1]);"
        "print({'torch', 'pandas', 'datasets', 'pyarrow', 'openpyxl'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, DATA / "pairs.csv"], text=True) == "set()\n"

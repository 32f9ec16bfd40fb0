import gzip
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from perturbprop.inputs.synonyms import all_synonyms, common_synonyms

DATA = files("perturbprop.inputs") / "data"


@pytest.mark.parametrize(
    ("word", "synonym"),
    [("he", "helium"), ("cars", "automobile"), ("bought", "purchase"), ("geese", "goose"), ("john", "toilet")],
)
def test_plain_look_up_covers_every_sense_and_does_not_inflect(word, synonym):
    assert synonym in all_synonyms(word)


def test_plain_look_up_keeps_wordnets_order():
    assert all_synonyms("car") == ("auto", "automobile", "machine", "motorcar", "railcar", "gondola")


@pytest.mark.parametrize(
    ("word", "synonym"),
    [
        ("cars", "automobiles"),
        ("bought", "purchased"),
        ("purchased", "bought"),
        ("buying", "purchasing"),
        ("buys", "purchases"),
        ("began", "started"),
        ("kids", "children"),
        ("bigger", "larger"),
        ("largest", "biggest"),
        ("halted", "stopped"),
        ("quickly", "rapidly"),
    ],
)
def test_common_synonyms_are_inflected_like_the_word(word, synonym):
    assert synonym in common_synonyms(word)


def test_a_form_that_may_be_past_or_participle_gets_no_synonym_that_is_only_one():
    assert "begin" in common_synonyms("start")
    assert not {"began", "begun", "beginned"} & set(common_synonyms("started"))


@pytest.mark.parametrize("word", ["he", "in", "was", "can", "will", "a", "two", "john"])
def test_function_words_and_names_are_left_alone(word):
    assert all_synonyms(word)
    assert common_synonyms(word) == ()


@pytest.mark.parametrize(("word", "rare"), [("car", "gondola"), ("buy", "bribe"), ("hour", "hr"), ("minute", "min")])
def test_rare_senses_and_abbreviations_are_not_offered(word, rare):
    assert rare in all_synonyms(word)
    assert rare not in common_synonyms(word)


@pytest.mark.parametrize("look_up", [all_synonyms, common_synonyms])
def test_synonyms_are_other_single_lower_case_words(look_up):
    words = {word for word in (DATA / "sample.txt").read_text("utf-8").lower().split() if word.isalpha()}
    assert sum(bool(look_up(word)) for word in words) > len(words) / 3
    for word in words:
        found = look_up(word)
        assert word not in found
        assert len(set(found)) == len(found)
        assert all(synonym.lower().replace("_", " ").split() == [synonym] for synonym in found)


@pytest.mark.parametrize("word", ["", "zzzzzz", "猫", "~"])
def test_unknown_words_have_none(word):
    assert all_synonyms(word) == common_synonyms(word) == ()


@pytest.mark.skipif(not Path("/usr/share/wordnet/data.noun").exists(), reason="needs Debian's wordnet-base")
def test_the_script_rebuilds_the_shipped_tables(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "build_synonyms.py"
    subprocess.run([sys.executable, script, "--out", tmp_path], check=True)
    for name in ("all_synonyms.tsv.gz", "common_synonyms.tsv.gz"):
        same = gzip.decompress((tmp_path / name).read_bytes()) == gzip.decompress((DATA / name).read_bytes())
        assert same, name
    assert "Princeton University" in (DATA / "WORDNET_LICENSE").read_text()

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import perturbprop as pp
from perturbprop.inputs.perturbations.kinds import PAPER_PERTURBATIONS, PERTURBATIONS
from tests.models import boot, tiny, tiny_hf


@pytest.mark.parametrize("protocol", ["aligned", "paper"])
@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_rate_zero_changes_nothing_and_randomness_follows_the_text(model, texts, kind, protocol):
    options = {"max_tokens": 24, "protocol": protocol}
    assert all(pair.unchanged and not pair.edits for pair in pp.perturb(model, texts[:4], kind, 0, **options))
    rate = 0.9 if kind in PAPER_PERTURBATIONS else 0.2  # at 0.9, every letter that can be deleted is
    among, alone = (
        pp.perturb(model, texts[:6], kind, rate, **options)[5],
        pp.perturb(model, texts[5], kind, rate, **options)[0],
    )
    assert torch.equal(among.perturbed_tokens, alone.perturbed_tokens)
    assert not torch.equal(
        alone.perturbed_tokens, pp.perturb(model, texts[5], kind, rate, seed=1, **options)[0].perturbed_tokens
    )


@pytest.mark.parametrize("kind", ["char", "typo", "word", "synonym"])
def test_edits_account_for_every_change_at_the_asked_rate(model, texts, kind):
    pairs = pp.perturb(model, texts, kind, 0.15, max_tokens=50)
    for pair in pairs:
        text = pair.clean_text
        for edit in reversed(pair.edits):
            text = text[: edit.start] + edit.new + text[edit.end :]
        assert text == pair.perturbed_text == model.vocabulary.decode(pair.perturbed_tokens[1:].tolist())
        assert len(pair.clean_tokens) == 51
    assert np.mean([pair.achieved_rate for pair in pairs]) == pytest.approx(0.15, abs=0.02)


def test_typos_are_neighbouring_keys_in_the_same_case(model):
    edits = pp.perturb(model, "sQ. " * 25, "typo", 1)[0].edits
    found = {old: {edit.new for edit in edits if edit.old == old} for old in "sQ. "}
    assert found == {"s": set("adwezx"), "Q": set("WA"), ".": {","}, " ": set()}


def test_token_noise_never_inserts_special_or_absent_tokens(texts):
    pairs = pp.perturb(tiny("qwen2")[0], texts, "token", 1)
    tokens = torch.cat([pair.perturbed_tokens[1:] for pair in pairs])
    assert (tokens.min(), tokens.max()) >= (1, 2190)
    assert tokens.max() < 2200


def test_shuffle_permutes_one_window(model, texts):
    for pair in pp.perturb(model, texts, "shuffle", 0.25, max_tokens=40):
        changed = (pair.clean_tokens != pair.perturbed_tokens).nonzero()
        assert 0 < changed.min() <= changed.max() < changed.min() + 10
        assert sorted(pair.clean_tokens) == sorted(pair.perturbed_tokens)


def test_short_prompts_get_the_rate_on_average_only_under_aligned(model):
    prompts = [f"one two {i}" for i in range(300)]
    assert np.mean([p.achieved_rate for p in pp.perturb(model, prompts, "word", 0.2)]) == pytest.approx(0.2, abs=0.03)
    assert all(pair.unchanged for pair in pp.perturb(model, prompts, "word", 0.2, protocol="paper"))


def test_paper_cuts_both_sides_and_adds_no_bos(model, texts):
    pair = pp.perturb(model, texts[0], "char", 0.5, max_tokens=30, protocol="paper")[0]
    assert len(pair.clean_tokens) == len(pair.perturbed_tokens) == 30
    assert pair.clean_tokens[0] != 0
    assert pair.compared.tolist() == [[i, i] for i in range(29)]


def test_synonyms_keep_case_punctuation_and_names(model):
    pair = pp.perturb(model, 'He met Mark and bought "CARS".', "synonym", 1)[0]
    changes = {edit.old: edit.new for edit in pair.edits}
    assert changes["bought"] == "purchased"
    assert changes['"CARS".'] in {'"AUTOS".', '"AUTOMOBILES".'}
    assert not {"He", "Mark", "and"} & changes.keys()
    own = pp.perturb(model, "Big, big dog", "synonym", 1, synonyms=lambda word: {"large"} if word == "big" else set())
    assert own[0].perturbed_text == "Large, large dog"


def test_the_diff_shows_split_characters_whole_and_marks_them(model):
    pair = pp.Pairs.from_texts(model, "the 😀", "the 🙀")[0]  # they differ in the third of four bytes
    assert re.findall(r'underline">(.*?)<', pair._repr_html_()) == ["😀", "🙀"]
    broken = pp.Pairs.from_tokens(model, pair.clean_tokens[:-1], pair.clean_tokens)[0]
    assert broken.clean_labels[-1] == r"\xf0\x9f\x98"


def test_own_function(model):
    def shout(text, rate, rng):
        return text.replace("cat", "CAT")

    pairs = pp.perturb(model, ["the cat sat"], shout)
    assert (pairs.perturbation, pairs[0].perturbed_text, len(pairs[0].edits)) == ("shout", "the CAT sat", 3)


def test_hash_seed_does_not_matter():
    code = (
        "import numpy as np;"
        "from perturbprop.inputs.perturbations.kinds.words import synonym;"
        "from perturbprop.inputs.perturbations.noise import Noise;"
        "from perturbprop.inputs.perturbations.perturb import passage_rng;"
        "print(synonym('big red dog', Noise(passage_rng(0, 'k', 't'), 1, "
        "'aligned', None, np.ones(11, bool), lambda w: set('abcdefgh'))).text)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": s}) for s in "12"]
    assert runs[0] == runs[1] != b"big red dog\n"


def test_exclusions_are_counted_and_keep_sample_numbers(model, texts):
    with pytest.warns(UserWarning, match="3 of 4 passages excluded"):
        pairs = pp.perturb(model, ["", "你好世界", texts[0], "The cat sat."], "typo", 0.9)
    assert [pair.sample for pair in pairs] == [3]
    assert [reason.split()[0] for reason in pairs.excluded.values()] == ["empty,", "typo", "outgrows"]
    with pytest.raises(pp.InputError, match="without QWERTY letters"):
        pp.perturb(model, "你好世界", "typo")


def test_a_window_keeps_whole_characters(model):
    assert pp.perturb(model, "😀😀😀", "char", 0, max_tokens=6)[0].clean_text == "😀"


def test_a_window_longer_than_the_context_is_cut_with_a_warning(model, texts):
    with pytest.warns(UserWarning, match="room for 159"):
        assert len(pp.perturb(model, texts[0] * 2, "token", max_tokens=160)[0].clean_tokens) == 160


def test_own_pairs_are_never_cut_unasked(model, texts):
    with pytest.raises(pp.InputError, match="max_tokens=159"):
        pp.Pairs.from_texts(model, texts[0] * 2, "short")
    assert len(pp.Pairs.from_texts(model, texts[0] * 2, texts[0], max_tokens=10)[0].clean_tokens) == 11


def test_from_tokens_takes_ids_as_given(model):
    pair = pp.Pairs.from_tokens(model, torch.tensor([[5, 6, 7]]), [[5, 9, 7]])[0]
    assert (pair.clean_tokens.tolist(), pair.alignment.tolist()) == ([5, 6, 7], [[0, 0], [1, 1], [2, 2]])
    with pytest.raises(pp.InputError, match="token ids"):
        pp.Pairs.from_tokens(model, [[5, 99999]], [[5, 6]])


def test_another_tokenizer_is_refused_until_retokenized(model, texts):
    other, pairs = boot(tiny_hf("llama"), vocabulary=900), pp.perturb(model, texts[:2], "word", max_tokens=20)
    with pytest.raises(pp.InputError, match="retokenize"):
        pp.compare(other, pairs)
    moved = pairs.retokenize(other)
    assert moved[0].perturbed_text == pairs[0].perturbed_text
    assert len(moved[0].clean_tokens) > len(pairs[0].clean_tokens)
    assert pp.compare(other, moved, generate=0).behavior.frame["kl"].gt(0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rate": 30}, "use 0.3"), ({"kind": "typos"}, "Did you mean 'typo'"), ({"protocol": "x"}, "aligned, paper")],
)
def test_bad_settings(model, options, message):
    with pytest.raises(pp.InputError, match=message):
        pp.perturb(model, "text here", **{"kind": "typo"} | options)

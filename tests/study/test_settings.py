from pathlib import Path

import pytest

import perturbprop as pp
from perturbprop.study.planning.plan import Plan
from tests.studies import dropping, reading

DATA = Path(__file__).parents[2] / "data"


@pytest.mark.parametrize("path", sorted(DATA.glob("*.toml")), ids=lambda path: path.name)
def test_example_studies_are_valid(path):
    assert Plan(pp.Study.from_toml(path).design).shards


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rate = [0.3]", "Did you mean 'rates'"),
        ("[patching]\nmetric = 'kl'", "Did you mean 'metrics'"),
        ("rates = [30]", "use 0.3"),
        ("perturbations = ['typos']", "'typos'"),
        ("analyses = ['behavior']\n[hotflip]\nsearch = 'fast'", "add 'hotflip'"),
        ("models = [3]", "Expected a model"),
        ("perturbations = ['os.system']", "Unknown perturbation"),
        ("perturbations = [{mine = 'os.system'}]", "Unknown perturbation"),
        ("[patching]\nmetrics = ['os:system']", "Unknown metric"),
        ("trust_remote_code = true", "cannot run code"),
        ("seed = 1\nseeds = [2]", "both seed and seeds"),
        ("seeds = [-1]", "seeds cannot be -1"),
        ("pairs = 'p.csv'\nseeds = [1, 2]", "same under every seed"),
        ("correct = 'label'", "give pairs"),
        ("revisions = {gtp2 = 'main'}", "Did you mean 'gpt2'"),
        ("revisions = {gpt2 = []}", "revisions"),
        ("models = ['./pythia-70m']", "no folder"),
        ("rates = [", "not valid TOML"),
        ("[patching]\nmetrics = ['nll']", "use 'kl'"),
    ],
)
def test_mistakes_in_a_study_file(tmp_path, content, message):
    (tmp_path / "study.toml").write_text(content)
    with pytest.raises(pp.InputError, match=message) as caught:
        pp.Study.from_toml(tmp_path / "study.toml").run(tmp_path / "out")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_study_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "é.txt").write_text("one text")
    (tmp_path / "study.toml").write_text('texts = "é.txt"\nrates = 0.5\n', encoding=encoding, newline="\r\n")
    study = pp.Study.from_toml(tmp_path / "study.toml")
    assert (study.texts, study.rates) == (str(tmp_path / "é.txt"), [0.5])


def test_overrides_replace_either_spelling_of_the_seeds_and_can_trust_code(tmp_path):
    (tmp_path / "study.toml").write_text("seed = 3\ntrust_remote_code = true")
    assert pp.Study.from_toml(tmp_path / "study.toml", trust_remote_code=True).seeds == [3]
    assert pp.Study.from_toml(tmp_path / "study.toml", trust_remote_code=False, seeds=[1, 2]).seeds == [1, 2]


def test_a_study_file_names_every_column(tmp_path):
    (tmp_path / "p.csv").write_text("w,x,y,z\none,two, a, b\n")
    keys = 'pairs = "p.csv"\nclean = "x"\nperturbed = "w"\ncorrect = "z"\nincorrect = "y"'
    (tmp_path / "study.toml").write_text(keys)
    columns = Plan(pp.Study.from_toml(tmp_path / "study.toml").design).columns
    assert columns == {"clean": ["two"], "perturbed": ["one"], "correct": [" b"], "incorrect": [" a"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"perturbations": [dropping("e"), dropping("a")]},
        {"perturbations": dropping("e"), "patching": {"perturbations": dropping("a")}},
        {"perturbations": {"typo": dropping("e")}},
        {"perturbations": {"hotflip": dropping("e")}},
        {"patching": {"metrics": [reading(1), reading(2)]}},
        {"patching": {"metrics": {"kl": reading(1)}}},
    ],
)
def test_one_name_stands_for_one_function(settings):
    with pytest.raises(pp.InputError, match="is taken"):
        pp.Study(**settings)

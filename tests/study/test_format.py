import json
import shutil
from pathlib import Path

import pytest

import perturbprop as pp
from perturbprop.study.plan import Plan

DATA = Path(__file__).parents[2] / "data"


@pytest.fixture
def released(tmp_path):
    """A folder as format 1 wrote it. It is never written again: later releases must open it."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path)
    return tmp_path


def test_format_1_opens_whole(released):
    study = pp.load_study(released)
    assert study.complete
    assert {name: len(frame) for name, frame in study.frames.items()} == {
        "pairs": 6,
        "excluded": 3,
        "behavior": 6,
        "geometry": 18,
        "dimension": 9,
        "propagation": 174,
        "propagation_map": 225,
        "attention": 72,
        "head_scores": 12,
        "patching": 48,
        "hotflip_steps": 6,
        "shortlist": 4,
    }
    assert "Patching head" in study.write_report().read_text(encoding="utf-8")


def test_a_later_format_is_refused(released):
    manifest = json.loads((released / "manifest.json").read_text())
    (released / "manifest.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(pp.InputError, match="upgrade"):
        pp.load_study(released)


def test_unit_keys_are_pinned():
    """A changed key makes every user's study compute that unit again."""
    units = Plan(pp.Study(texts=["one text"], perturbations="typo")).units
    assert {unit.kind: unit.key for unit in units} == {
        "pairs": "c11f1921d146e6891054",
        "behavior": "098f9bb08196732608e7",
        "geometry": "2274b6931a9a4d46f783",
        "attention": "e0c787f3b9ff56836320",
        "heads": "7709b0fa37d91025b5b8",
        "patching": "9e918c40f4397ab1c7c1",
    }


def test_a_revised_search_outdates_its_own_units_and_no_others():
    def versions(search):
        study = pp.Study(texts=["one text"], analyses=["behavior", "hotflip"], hotflip={"search": search})
        return {(unit.analysis, unit.version) for unit in Plan(study).units}

    assert versions("fast") - versions("exact") == {("hotflip", 2)}
    assert versions("exact") - versions("fast") == {("hotflip", 1)}


@pytest.mark.parametrize("path", sorted(DATA.glob("*.toml")), ids=lambda path: path.name)
def test_example_studies_are_valid(path):
    assert Plan(pp.Study.from_toml(path)).units


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rate = [0.3]", "Did you mean 'rates'"),
        ("[patching]\nmetric = 'kl'", "Did you mean 'metrics'"),
        ("rates = [30]", "use 0.3"),
        ("perturbations = ['typos']", "'typos'"),
        ("analyses = ['behavior']\n[hotflip]\nsearch = 'fast'", "add 'hotflip'"),
        ("models = [3]", "Expected a model"),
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

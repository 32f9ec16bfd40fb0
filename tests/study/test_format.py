import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import perturbprop as pp
from perturbprop.study.planning.plan import Plan
from perturbprop.study.storage.migrations import format_2
from tests.chat import tiny_chat
from tests.models import boot, tiny_hf
from tests.studies import archived, assert_same_tables, cheap, shard_files, watch_shards

TASK = {
    "pairs": (8, 93.991),
    "answers": (8, 512.623),
    "word_recovery": (45, 466.528),
    "geometry": (24, 85.998),
    "dimension": (6, 338.97),
    "propagation": (165, 1156.978),
    "propagation_map": (78, 1375.459),
    "patching": (24, 2266.412),
    "faithfulness": (4, 1483.314),
}
# Each table's rows, and the sum of the magnitudes of its numbers, as the release that wrote the archive read them.
ARCHIVES = {
    1: {
        "pairs": (6, 132.008),
        "excluded": (3, 3.5),
        "behavior": (6, 318.356),
        "geometry": (18, 55.668),
        "dimension": (9, 536.891),
        "propagation": (174, 1310.518),
        "propagation_map": (225, 7441.783),
        "attention": (72, 361.271),
        "head_scores": (12, 35.664),
        "patching": (48, 862.203),
        "hotflip_steps": (6, 8048.222),
        "shortlist": (4, 390.552),
    },
    2: {
        "pairs": (12, 253.915),
        "excluded": (6, 10.0),
        "behavior": (12, 624.541),
        "geometry": (36, 146.045),
        "dimension": (18, 1057.504),
        "propagation": (297, 2401.887),
        "propagation_map": (450, 15335.979),
        "attention": (144, 798.022),
        "patching": (96, 1793.82),
        "head_scores": (12, 35.661),
        "hotflip_steps": (11, 16763.058),
        "shortlist": (8, 639.046),
    },
    # A task under `edits`. These sums leave out the column `edits`, which format 2 lacks.
    "2_task": TASK | {"circuit": (262, 955.462)},
    3: TASK | {"circuit": (262, 910.719)},
}


def unpacked(version, folder):
    """A folder as a release wrote it. The archives are never written again: later releases must open them."""
    shutil.unpack_archive(Path(__file__).with_name(f"format_{version}.tar.xz"), folder)
    return folder


def assert_as_archived(study, version):
    assert study.complete
    numbers = {
        name: f.select_dtypes("number").drop(columns="edits", errors="ignore") for name, f in study.frames.items()
    }
    found = {name: (len(f), f.abs().sum().sum()) for name, f in numbers.items()}
    assert found == {name: pytest.approx(numbers, abs=1e-3) for name, numbers in ARCHIVES[version].items()}


@pytest.mark.parametrize("version", ARCHIVES)
def test_every_format_opens_whole_with_its_numbers(tmp_path, version):
    study = pp.load_study(unpacked(version, tmp_path))
    assert_as_archived(study, version)
    assert all(0 in set(frame["seed"]) for frame in study.frames.values())
    assert "ecovery of the " in study.write_report().read_text(encoding="utf-8")


@pytest.mark.slow
def test_format_1_is_extended_without_mixing_definitions_or_losing_its_numbers(model, tmp_path):
    folder = unpacked(1, tmp_path / "old")
    with pytest.raises(pp.InputError, match="other weights"):
        archived(boot(tiny_hf("gpt2", seed=1), model.name)).run(folder)
    assert_as_archived(pp.load_study(folder), 1)

    with pytest.warns(UserWarning) as caught:
        part = cheap(model, texts=archived(model).texts, max_tokens=24, generate=2).run(folder)
    assert ["manifest.1.json" in str(caught[0].message), "repeat those runs" in str(caught[1].message)] == [True] * 2
    assert set(part.behavior.frame["perturbation"]) == {"token"}
    assert set(part.missing["perturbation"].dropna()) == {"typo", "hotflip", "hotflip_control"}
    whole = archived(model, seeds=[0, 1]).run(folder)
    assert whole.complete
    fresh = archived(model, seeds=[0, 1]).run(tmp_path / "fresh")
    pd.testing.assert_frame_equal(whole.patching.summary(), fresh.patching.summary())
    assert_as_archived(earlier := pp.load_study(folder / "manifest.1.json"), 1)
    assert earlier.write_report().name == "report.1.html"


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats_gain_the_arms_of_their_search(tmp_path, version):
    rows = pp.load_study(unpacked(version, tmp_path)).behavior.frame
    arms = rows.groupby("perturbation")["arm"].first().to_dict()
    assert arms == {"hotflip": "attack", "hotflip_control": "control", "typo": ""}


@pytest.mark.parametrize(
    ("stored", "read"), [(["edited", "last"], ["edited_word", "last"]), (["edited", "S2"], ["edited", "S2"])]
)
def test_format_2s_role_is_renamed_and_a_users_mark_is_not(stored, read):
    table = pa.table(
        {"perturbation": ["typo"] * 2, "rate": [0.1] * 2, "edits": [1] * 2, "seed": [0] * 2, "mark": stored}
    )
    assert format_2.upgrade_table("patching", table, None, {})["mark"].to_pylist() == read


def test_format_2_gains_its_edits_and_keeps_the_shards_that_still_count(tmp_path, monkeypatch):
    old = pp.load_study(unpacked("2_task", tmp_path))
    assert all(set(frame["edits"]) == {2} for frame in old.frames.values())
    assert old.answers.frame["edited_words"].str.contains("→").all()
    assert all(set(frame["arm"]) == {""} for frame in old.frames.values())

    rows = [{"question": one.text, "choices": one.choices[:3], "answer": 0} for one in pp.load_task("sample", 4)]
    settings = {"task": rows, "perturbations": ["swap", "case"], "edits": 2, "generate": 0}
    computed = watch_shards(monkeypatch)
    with pytest.warns(UserWarning):
        new = pp.Study(models=tiny_chat("bytes")[0], analyses=["answers", "geometry"], **settings).run(tmp_path)
    assert {shard.series.analysis for shard in computed if shard.series.condition.perturbation == "swap"} == {"answers"}
    assert new.geometry.summary().groupby("perturbation")["edits"].agg(list).tolist() == [[2] * 3] * 3
    assert_as_archived(pp.load_study(tmp_path / "manifest.1.json"), "2_task")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"perturbation": "typo"', '"perturbation": "tzpo"'),
        ('"perturbation": "hotflip_control"', '"perturbation": "hotflip_controm"'),
        ('"model": "tiny-gpt2"', '"model": "tiny-gpt3"'),
        ('"kind": "behavior"', '"kind": "behavjor"'),
        ('"rate": 0.3', '"rate": 0.2'),
        ('"seed": 0', '"seed": 4'),
        ('"variant": "kl"', '"variant": "km"'),
        ('"reads": "attack"', '"reads": "attbck"'),
        ('"sealed": true', '"sealed": false'),
        ('"units": [[0, 3', '"units": [[0, 2'),
        ('"clean_to_perturbed"', '"clean_to_perturbfd"'),
        ('"tiny-gpt2": {', '"tiny-gpt3": {'),
    ],
)
def test_a_changed_label_in_the_manifest_is_reported_and_nothing_is_written(model, tmp_path, old, new):
    path = unpacked(2, tmp_path) / "manifest.json"
    path.write_text(changed := path.read_text().replace(old, new, 1))
    for open_it in (pp.load_study, archived(model).run):
        with pytest.raises(pp.InputError, match="is damaged"):
            open_it(tmp_path)
    assert path.read_text() == changed


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 4}')
    with pytest.raises(pp.InputError, match="upgrade"):
        pp.load_study(tmp_path)


@pytest.mark.parametrize("version", ARCHIVES)
def test_a_manifest_with_a_missing_key_gets_one_line(tmp_path, version):
    path = unpacked(version, tmp_path) / "manifest.json"
    whole, records = path.read_text(), "units" if version == 1 else "series"
    places = [(key,) for key in json.loads(whole)] + [(records, 0, key) for key in json.loads(whole)[records][0]]
    places += [("settings", key) for key in json.loads(whole)["settings"]]
    places += [("models", *json.loads(whole)["models"], key) for key in ("weights", "architecture", "ran")]
    for *parents, key in places:
        inner = manifest = json.loads(whole)
        for parent in parents:
            inner = inner[parent]
        del inner[key]
        path.write_text(json.dumps(manifest))
        with pytest.raises(pp.InputError, match=f"^[^\n]*damaged[^\n]*{key}[^\n]*$"):
            pp.load_study(tmp_path)


def test_flipped_bits_and_swapped_files_are_computed_again(model, tmp_path, no_report):
    study = cheap(model, analyses=["behavior", "geometry"])
    before, rng = study.run(tmp_path / "whole"), random.Random(0)
    folder = shutil.copytree(before.folder, tmp_path / "damaged")
    for path in shard_files(folder):
        data = bytearray(path.read_bytes())
        data[-rng.randrange(1, min(len(data), 3000))] ^= 1 << rng.randrange(8)  # in the footer
        path.write_bytes(data)
    first, second = sorted(before.folder.glob("units/behavior/*"))
    shutil.copy(first, folder / "units" / "behavior" / second.name)
    with pytest.warns(UserWarning, match="6 shards are missing"):
        assert not pp.load_study(folder).frames
    assert_same_tables(study.run(folder), before)


def test_a_flipped_bit_in_the_footer_of_format_1_is_noticed_or_harmless(tmp_path):
    store = pp.load_study(unpacked(1, tmp_path)).store
    shard = next(shards[0] for series, shards in store.shards.items() if series.analysis == "behavior")
    path, rng = tmp_path / "units" / "behavior" / f"{shard.key}.parquet", random.Random(0)
    whole, expected = path.read_bytes(), store.read(shard)["behavior"].to_pandas()
    for _ in range(300):
        data = bytearray(whole)
        data[-rng.randrange(1, int.from_bytes(whole[-8:-4], "little"))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        if (tables := store.read(shard)) is not None:
            pd.testing.assert_frame_equal(tables["behavior"].to_pandas(), expected, check_dtype=False)


def test_shard_keys_are_pinned():
    """A changed key makes every user's study compute that shard again."""
    analyses = ["behavior", "geometry", "attention", "patching", "hotflip"]
    study = pp.Study(texts=["one text"], perturbations="typo", analyses=analyses, hotflip={"shortlists": [1]})
    keys = {
        (s.analysis, s.reads): shard[0].key
        for s, shard in Plan(study.design).shards.items()
        if s.condition[0] != "hotflip_control"
    }
    assert keys == {
        ("pairs", None): "5ab4f720bcbb55ae42e1",
        ("behavior", None): "5d1687057d9e473a82c3",
        ("geometry", None): "ead76e5e0aa1643af7af",
        ("attention", None): "959355f702efaeae671b",
        ("heads", None): "d9d62e08e900529cced4",
        ("patching", None): "1fbfff282427928e1a95",
        ("attack", None): "61b2a9019e56ae8dcc3b",
        ("behavior", "attack"): "98c64b3de2035277d173",
        ("geometry", "attack"): "2dafbecc6dcd35e44111",
        ("attention", "attack"): "e0135966315468689374",
        ("shortlist", None): "4c8dd4607c9640b4d2ba",
    }

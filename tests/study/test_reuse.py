"""A stored shard is reused only if everything that it came from is the same."""

import copy
import hashlib
import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from huggingface_hub import constants
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import perturbprop as pp
from perturbprop.analyses.hotflip.analysis import SEARCH_VERSIONS
from perturbprop.engine import loading
from perturbprop.study.planning.plan import Plan
from tests.models import DEVICE, boot, save_tiny, tiny_hf, tokenizer
from tests.studies import archived, cheap, dropping, raise_version, reading, shard_files, watch_shards

pytestmark = pytest.mark.usefixtures("no_report")


def kl(model, texts):
    pairs = pp.perturb(model, texts[:10], "token", max_tokens=20)
    return pytest.approx(pp.compare(model, pairs, generate=0).behavior.frame["kl"].tolist(), abs=1e-5)


def test_another_hook_is_refused_and_the_same_one_resumes(texts, tmp_path, monkeypatch):
    bridge = boot(tiny_hf("gpt2"))

    def run(scale, layer=1):
        # This hook acts only on sequences of the study's length, so that no test input can show it.
        def hook(value, hook):
            return value * scale if value.shape[1] == 21 else value

        with bridge.hooks(fwd_hooks=[(f"blocks.{layer}.hook_mlp_out", hook)]):
            found = cheap(bridge).run(tmp_path).behavior.frame["kl"].tolist()
            assert found == kl(bridge, texts)
            return found

    assert run(0.5) != kl(bridge, texts)
    computed = watch_shards(monkeypatch)
    for other in (lambda: run(0.6), lambda: run(0.5, layer=2), lambda: cheap(bridge).run(tmp_path)):
        with pytest.raises(pp.InputError, match="other hooks"):
            other()
    run(0.5)
    assert not computed


def test_a_replaced_module_shows_in_the_outputs(tmp_path):
    bridge = boot(tiny_hf("gpt2"))
    cheap(bridge).run(tmp_path)
    bridge.blocks[0].mlp.original_component.act = torch.nn.ReLU()
    with pytest.raises(pp.InputError, match="other outputs"):
        cheap(bridge).run(tmp_path)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", lambda c: c.update(activation_function="relu"), r"config \(activation_function\)"),
        ("config.json", lambda c: c.update(layer_norm_epsilon=1.1e-5), r"config \(layer_norm_epsilon\)"),
        ("generation_config.json", lambda c: c.update(eos_token_id=[0, 5]), "other stop tokens"),
        ("tokenizer.json", lambda c: c["model"]["merges"].pop(), "another tokenizer"),
        (None, None, "other weights"),
    ],
)
def test_an_edited_model_folder_is_refused_and_changes_nothing(tmp_path, file, change, message):
    folder, out = save_tiny(tmp_path / "model"), tmp_path / "out"
    cheap(folder, passages=1).run(out)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    edit_json(Path(folder, file), change) if file else save_tiny(folder, seed=1)
    with pytest.raises(pp.InputError, match=message):
        cheap(folder, passages=1, rates=[0.3, 0.5] if file is None else 0.3).run(out)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_a_loaded_model_is_recorded_as_it_is(model_folder, tmp_path):
    model = pp.load_model(model_folder, dtype="bfloat16", precision="float32")
    manifest = cheap(model, analyses="patching", passages=1).run(tmp_path).manifest
    assert (manifest["models"][model_folder]["dtype"], manifest["settings"]["precision"]) == ("float32", "float32")
    with pytest.raises(pp.InputError, match="other weights"):  # this checkpoint is float32, so bfloat16 rounded it
        cheap(model_folder).run(tmp_path)
    with pytest.raises(pp.InputError, match="loaded in bfloat16"):
        cheap(model, dtype="float32").run(tmp_path)


def test_a_new_attack_is_measured_anew_and_nothing_else_is(model, tmp_path, monkeypatch):
    archived(model).run(tmp_path)
    computed = watch_shards(monkeypatch)
    levels = {
        (level, name) for level in ("behavior", "geometry", "attention") for name in ("hotflip", "hotflip_control")
    }
    raise_version(monkeypatch, "attack")
    assert pp.load_study(tmp_path).complete
    with pytest.warns(UserWarning, match="kind attack"):
        results = archived(model).run(tmp_path)
    assert {(shard.series.analysis, shard.series.condition.perturbation) for shard in computed} == {
        ("attack", "hotflip"),
        ("shortlist", "hotflip"),
        *levels,
    }
    assert results.complete

    computed.clear()
    attack = next(shards[0] for series, shards in reversed(results.store.shards.items()) if series.analysis == "attack")
    (tmp_path / "units" / "hotflip_steps" / f"{attack.key}.parquet").unlink()
    assert archived(model).run(tmp_path).complete
    assert {(shard.series.analysis, shard.series.condition.perturbation) for shard in computed} == {
        ("attack", "hotflip"),
        *levels,
    }


def test_a_revised_search_changes_its_own_keys_and_no_others(monkeypatch):
    def keys(search):
        study = pp.Study(texts=["one text"], analyses=["behavior", "hotflip"], hotflip={"search": search})
        return {(series.condition.perturbation, shards[0].key) for series, shards in Plan(study.design).shards.items()}

    exact, fast = keys("exact"), keys("fast")
    monkeypatch.setitem(SEARCH_VERSIONS, "fast", 99)
    assert keys("exact") == exact
    assert {name for name, _ in keys("fast") & fast} == set(pp.Study().design.settings.perturbations)


def test_a_table_never_mixes_two_versions(model, tmp_path, monkeypatch):
    cheap(model, rates=[0.3, 0.5], analyses=["behavior", "geometry"]).run(tmp_path)
    raise_version(monkeypatch, "behavior")
    with pytest.warns(UserWarning):
        results = cheap(model, passages=4).run(tmp_path)
    assert pd.read_parquet(tmp_path / "behavior.parquet")[["rate", "sample"]].values.tolist() == [
        [0.3, i] for i in range(4)
    ]
    assert (set(results.missing["analysis"]), set(results.geometry.frame["rate"])) == ({"behavior"}, {0.3, 0.5})


def test_an_option_that_the_manifest_lacks_was_at_its_default(model, tmp_path, monkeypatch):
    cheap(model, analyses="patching", passages=1).run(tmp_path)
    edit_json(tmp_path / "manifest.json", lambda manifest: manifest["settings"]["patching"].pop("ablation"))
    with pytest.raises(pp.InputError, match="ablation is None there and 'zero' here"):
        cheap(model, analyses="patching", passages=1, patching={"ablation": "zero"}).run(tmp_path)
    computed = watch_shards(monkeypatch)
    assert "for head " in cheap(model, analyses="patching", passages=1).run(tmp_path).findings[0]
    assert not computed


def test_functions_run_under_their_names_and_again_when_they_change(model, texts, tmp_path, monkeypatch):
    def run(letter, token):
        sweep = {"metrics": ["kl", reading(token)], "perturbations": "drop", "layers": 2}
        analyses, perturbations = ["behavior", "patching"], ["token", dropping(letter)]
        results = cheap(model, perturbations=perturbations, analyses=analyses, patching=sweep, passages=3).run(tmp_path)
        pairs = pp.perturb(model, texts[:3], dropping(letter), max_tokens=20)
        direct = pp.patch(model, pairs, reading(token), layers=2).frame
        found = results.patching.select(metric="last_logit").frame.drop(columns="precision")
        pd.testing.assert_frame_equal(found, direct, atol=1e-5)
        assert results.complete
        redone = {
            (shard.series.analysis, shard.series.condition.perturbation, shard.series.variant) for shard in computed
        }
        computed.clear()
        return redone

    computed = watch_shards(monkeypatch)
    everything = run("e", 5)
    assert not run("e", 5)
    with pytest.warns(UserWarning, match="metric last_logit"):
        assert run("e", 6) == {("patching", "drop", "last_logit")}
    with pytest.warns(UserWarning, match="perturbation drop"):
        assert run("t", 6) == {shard for shard in everything if shard[1] == "drop"}


def test_a_function_with_randomness_of_its_own_is_refused_and_can_be_replaced(model, tmp_path):
    cheap(model).run(tmp_path)
    with pytest.raises(pp.InputError, match="its rng argument"):
        cheap(model, perturbations=lambda text, rate, rng: f"{random.random()} {text}").run(tmp_path)
    results = cheap(model, perturbations={"no_e": dropping("e"), "no_t": dropping("t")}).run(tmp_path)
    assert (results.complete, set(results.behavior.frame["perturbation"])) == (True, {"token", "no_e", "no_t"})


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a tiny model under a branch of `me/tiny` in an offline Hugging Face cache, and returns its commit."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(branch, seed):
        repository, commit = tmp_path / "hub" / "models--me--tiny", hashlib.sha1(bytes([seed])).hexdigest()
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        return commit, save_tiny(repository / "snapshots" / commit, seed=seed)

    return publish


def test_revisions_are_models_of_their_own(publish, texts, tmp_path, monkeypatch):
    made = {branch: publish(branch, seed) for seed, branch in enumerate(["main", "step1", "step2"])}
    cheap("me/tiny", revisions={"me/tiny": "step2"}).run(tmp_path / "out")
    study = cheap("me/tiny", revisions=["step1", "step2"])
    results = study.run(tmp_path / "out")
    for name, branch in {"me/tiny": "step2", "me/tiny@step1": "step1", "me/tiny@step2": "step2"}.items():
        commit, folder = made[branch]
        assert results.manifest["models"][name]["commit"] == commit
        assert results.behavior.select(model=name).frame["kl"].tolist() == kl(pp.load_model(folder), texts)
    with monkeypatch.context() as patched:
        patched.setattr(loading, "_boot", None)  # the same commits need no loading
        assert study.run(tmp_path / "out").complete
    publish("step1", seed=7)
    with pytest.warns(UserWarning, match="me/tiny@step1 is not the model .* other weights"):
        study.run(tmp_path / "out")


@pytest.mark.parametrize("file", ["study.toml", "inner/study.toml"])
def test_a_folder_named_like_a_hub_model_is_that_folder(publish, model_folder, tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(model_folder, Path(file).parent / "pythia-70m")
    Path(file).write_text('models = ["./pythia-70m"]\nn = 1\nanalyses = "behavior"\nperturbations = "token"')
    study = pp.Study.from_toml(file)
    (record,) = study.run("out").manifest["models"].values()
    assert (record["weights"], record["commit"]) == (pp.load_model(model_folder).weight_hash(), None)
    assert len(shard_files(Path("out"))) == 3
    (source,) = Plan(study.design).sources.values()
    monkeypatch.chdir("out")  # as a worker that was started elsewhere
    assert source.load().n_layers == 3
    shutil.rmtree(tmp_path / folder)
    with pytest.raises(pp.InputError, match="no folder"):
        source.load()


def test_a_model_without_a_hugging_face_config_is_known_by_its_outputs(texts, tmp_path):
    def toy(activation):
        shape = {"d_model": 32, "d_head": 8, "n_heads": 4, "n_layers": 2, "n_ctx": 160, "d_vocab": 2200, "d_mlp": 64}
        config = TransformerBridgeConfig(**shape, act_fn=activation, normalization_type="LN", seed=0)
        return TransformerBridge.boot_native(config, tokenizer=copy.deepcopy(tokenizer()), device=DEVICE)

    first, second = toy("gelu"), toy("relu")
    second.original_model.load_state_dict(first.original_model.state_dict())
    assert cheap(first).run(tmp_path).behavior.frame["kl"].tolist() == kl(first, texts)
    with pytest.raises(pp.InputError, match="other outputs"):
        cheap(second).run(tmp_path)

import io
import socket
import subprocess
import sys

import pandas as pd
import pytest

import perturbprop as pp
from perturbprop.cli import main
from perturbprop.engine import loading
from tests.studies import HOSTILE, cheap


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line, *more):
        with pytest.raises(SystemExit) as stopped:
            main([*line.split(), *map(str, more)])
        return stopped.value.code, *capsys.readouterr()

    return call


def test_help_imports_nothing_heavy():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "perturbprop", "run", "--help"], capture_output=True, text=True
    )
    assert "--perturbation" in trace.stdout
    assert not {line.split("|")[-1].strip() for line in trace.stderr.splitlines()} & {"torch", "pandas", "numpy"}


def test_run_then_report_without_a_model(cli, model_folder, tmp_path, monkeypatch):
    status, out, _ = cli(
        "run --n 3 --perturbation typo --perturbation synonym --rate 0.3 --max-tokens 24 --out d --model", model_folder
    )
    assert (status, "Predictions change under" in out) == (0, True)
    for table in ("behavior", "geometry", "dimension", "attention", "patching", "pairs"):
        assert set(pd.read_parquet(f"d/{table}.parquet")["perturbation"]) == {"typo", "synonym"}
    (tmp_path / "d" / "report.html").unlink()
    monkeypatch.setattr(loading, "_boot", None)
    assert cli("report d --csv")[0] == 0
    assert (tmp_path / "d" / "report.html").exists()
    assert len(pd.read_csv("d/csv/behavior.csv")) == 6


def test_circuit(cli, model_folder):
    line = "circuit --n 4 --max-tokens 16 --verify 2 --size 20 --steps 2 --out d --model"
    status, out, errors = cli(line, model_folder)
    assert status == 0, errors
    top = pd.read_parquet("d/circuit.parquet").iloc[0]
    assert (status, out.splitlines()[2].split()[:2]) == (0, [top["sender"], top["receiver"]])
    assert pd.read_parquet("d/faithfulness.parquet")["size"].unique().tolist() == [20]
    status, _, errors = cli(line, model_folder, "--method", "screened")
    assert (status, errors.count("\n")) == (2, 1)


def test_one_failed_model_costs_no_other_and_sets_the_status(cli, model_folder):
    status, _, errors = cli(
        "run --n 2 --analysis behavior --perturbation token --generate 0 --out d --model ./no/such/model --model",
        model_folder,
    )
    assert (status, "./no/such/model failed" in errors) == (1, True)
    assert len(pd.read_parquet("d/behavior.parquet")) == 2


@pytest.mark.slow
def test_local_workers(cli, model_folder):
    line = "run --n 9 --analysis behavior --perturbation token --generate 0 --max-tokens 20 --model"
    assert cli(line, model_folder, "--out", "a", "--workers", 2)[0] == cli(line, model_folder, "--out", "b")[0] == 0
    pd.testing.assert_frame_equal(
        pd.read_parquet("a/behavior.parquet"), pd.read_parquet("b/behavior.parquet"), atol=1e-4
    )


def test_patch_own_pairs(cli, model_folder, tmp_path):
    (tmp_path / "p.csv").write_text("clean,perturbed,correct,incorrect\nthe cat sat on,the big dog sat on, the, a\n")
    status, out, _ = cli(
        "patch --pairs p.csv --metric logit_diff --metric kl --head 1.2 --head 0 --positions 3,-1 --out d --model",
        model_folder,
    )
    model = pp.load_model(model_folder)
    pairs = pp.Pairs.from_texts(model, "the cat sat on", "the big dog sat on")
    direct = pp.patch(model, pairs, pp.LogitDiff(" the", " a"), heads=[(1, 2), 0], positions=[3, -1])
    assert (status, "recovery" in out) == (0, True)
    assert pp.load_study("d").patching.select(metric="logit_diff").frame["patched"].tolist() == pytest.approx(
        direct.frame["patched"].tolist(), abs=1e-5
    )


def test_perturb_shows_text_as_text_and_saves_pairs(cli, model_folder, monkeypatch):
    text = HOSTILE.replace("\n", " ")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    status, out, _ = cli("perturb --texts - --rate 0 --model", model_folder)
    assert (status, "\x1b" in out) == (0, False)
    assert r"\x1b[31m [red]end[/red]" in out
    assert cli("perturb --n 2 --max-tokens 20 --out p.jsonl --model", model_folder)[0] == 0
    expected = pp.perturb(pp.load_model(model_folder), pp.load_texts("sample", 2), "typo", max_tokens=20)
    assert pp.load_pairs("p.jsonl")["perturbed"] == [pair.perturbed_text for pair in expected]


def test_heads_and_reproduce(cli, model_folder):
    assert "induction" in cli("heads --n 2 --out h.csv --model", model_folder)[1]
    assert len(pd.read_csv("h.csv")) == 12
    assert (
        "shards to compute"
        in cli("reproduce --texts sample --n 2 --analysis behavior --dry-run --model", model_folder)[1]
    )
    status, out, _ = cli("reproduce --texts sample --n 2 --analysis behavior --model", model_folder)
    assert (status, "not run" in out) == (0, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --rate 30", "use 0.3"),
        ("run --rate many", "Invalid value for '--rate'"),
        ("run --analysis geometri", "'geometry'"),
        ("run --texts absent.csv", "Cannot read"),
        ("run absent.toml", "Cannot read"),
        ("run --modle gpt2", "--model"),
        ("run --workers 0", "at least 1"),
        ("patch --metric divergence --method screened", "no gradient"),
        ("patch --metric logit_diff", "correct and incorrect"),
        ("patch --head x", "cannot be 'x'"),
        ("perturb --out pairs.doc", ".csv"),
        ("perturb --perturbation typos", "'typo'"),
        ("heads --n 99", "32 passages"),
        ("run --model . --revision step1", "no revisions"),
        ("run --clean text", "give pairs"),
        ("report .", "no manifest.json"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(cli, monkeypatch, line, message):
    monkeypatch.setattr(loading, "_boot", None)
    status, _, errors = cli(line)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


def test_a_bad_head_is_refused_before_the_weights_load(cli, model_folder, monkeypatch):
    monkeypatch.setattr(loading, "_boot", None)
    status, _, errors = cli("patch --head 1.4 --model", model_folder)
    assert (status, errors) == (2, "Error: The model has no head 4: use a head from 0 to 3.\n")


@pytest.mark.slow
def test_a_missing_network(hub_at):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = hub_at(closed.getsockname()[1])
        done = subprocess.run(
            [sys.executable, "-m", "perturbprop", "heads"], env=environment, capture_output=True, text=True
        )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "check the name and the network" in done.stderr


def test_a_command_prints_only_what_it_was_asked_for(cli, model_folder):
    common = "--n 3 --max-tokens 16 --no-progress --model"
    cli(f"patch --rate 0.9 --metric clean_nll --seed 1 {common}", model_folder)
    second, alone = (cli(f"patch {out} {common}", model_folder)[1].splitlines()[:-1] for out in ("", "--out alone"))
    assert second == alone
    assert set(pp.load_study("outputs/patch").frames["patching"]["metric"]) == {"kl", "clean_nll"}
    fewer = f"run --analysis patching --perturbation token --patch-passages 2 {common}"
    second, alone = (cli(fewer, model_folder, "--out", out)[1].splitlines()[:-1] for out in ("outputs/patch", "few"))
    assert second == alone
    status, _, errors = cli(f"patch --layer 1 {common}", model_folder)
    assert (status, "patching.layers is None there and [1] here" in errors, "--out" in errors) == (2, True, True)


def test_flags_name_the_columns_of_pairs(cli, model_folder, tmp_path):
    (tmp_path / "p.csv").write_text("w,x,y_id,z_id\nthe cat sat,the dog sat,5,7\n")
    line = "patch --pairs p.csv --clean x --perturbed w --correct z_id --incorrect y_id --metric logit_diff --model"
    assert cli(line, model_folder)[0] == 0
    model = pp.load_model(model_folder)
    direct = pp.patch(model, pp.Pairs.from_texts(model, "the dog sat", "the cat sat"), pp.LogitDiff(7, 5))
    assert pp.load_study("outputs/patch").patching.frame["clean"][0] == pytest.approx(direct.frame["clean"][0])


@pytest.mark.parametrize(
    "line",
    [
        "perturb --texts t.csv --out t.csv",
        "heads --texts t.csv --out d/../t.csv",
        "perturb --texts t.csv --out link.csv",
        "perturb --texts link.csv --out t.csv",
        "heads --texts t.csv --out d/verdicts.csv",
        "reproduce --texts d/verdicts.csv --out d",
    ],
)
def test_an_output_never_replaces_the_input(cli, tmp_path, monkeypatch, line):
    monkeypatch.setattr(loading, "_boot", None)
    (tmp_path / "t.csv").write_text("text\nmy only copy\n")
    (tmp_path / "link.csv").symlink_to("t.csv")
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "verdicts.csv").hardlink_to(tmp_path / "t.csv")
    status, _, errors = cli(line)
    assert (status, "is an input" in errors) == (2, True)
    assert (tmp_path / "t.csv").read_text() == "text\nmy only copy\n"


def test_an_export_replaces_only_its_own_files(cli, model, tmp_path):
    cheap(model).run("d")
    mine = tmp_path / "d" / "csv" / "behavior.csv"
    mine.parent.mkdir()
    mine.write_text("mine")
    status, _, errors = cli("report d --csv")
    assert (status, "behavior.csv was not exported" in errors) == (2, True)
    assert [(path, path.read_text()) for path in mine.parent.iterdir()] == [(mine, "mine")]
    mine.unlink()
    assert cli("report d --csv")[0] == 0
    cheap(model, rates=0.5).run("d")
    assert (cli("report d --csv")[0], len(pd.read_csv(mine))) == (0, 20)
    mine.write_bytes(mine.read_bytes() + b"my note")
    assert (cli("report d --csv")[0], mine.read_bytes()[-7:]) == (2, b"my note")
    (tmp_path / "d" / "verdicts.csv").write_text("mine")
    assert "verdicts.csv was not exported" in cli("reproduce --texts sample --out d")[2]


def test_opening_a_study_does_not_import_transformer_lens():
    code = "import sys, perturbprop as pp; pp.load_study; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

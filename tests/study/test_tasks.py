import re
from datetime import datetime

import pandas as pd
import pytest
from distributed import Client

import perturbprop as pp
from perturbprop.analyses.patching import sweep
from perturbprop.cli import main
from perturbprop.study.planning import plan
from perturbprop.study.running.cluster import client as cluster
from tests.chat import tiny_chat
from tests.studies import HOSTILE, assert_same_tables, watch_shards

ROWS = [
    {"question": one.text, "choices": one.choices[:2], "answer": 0, "keyword": word}
    for task in [pp.load_task("sample", 20)]
    for one, word in zip(task, task.column("keyword"), strict=True)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    _, hf, reader = tiny_chat("bytes")
    path = tmp_path_factory.mktemp("models") / "chat"
    hf.save_pretrained(path)
    reader.save_pretrained(path)
    return str(path)


def asking(folder, **changes):
    settings = {"task": ROWS, "template": "{question}", "perturbations": ["split", "homoglyph"], "edits": 1}
    patching = {"broken": True, "passages": 20, "component": "residual", "by_position": "marks"}
    settings |= {"only": "{keyword}", "marks": {"W": "{keyword}", "END": -1}, "patching": patching}
    return pp.Study(models=folder, **{key: value for key, value in (settings | changes).items() if value is not None})


@pytest.mark.filterwarnings("ignore:.*excluded")
def test_a_study_gives_what_the_calls_give_and_resumes(folder, tmp_path, monkeypatch):
    study, model, task = asking(folder).run(tmp_path, progress=False), pp.load_model(folder), pp.load_task(ROWS)
    pairs = pp.perturb(model, task, "homoglyph", edits=1, only=task.column("keyword"))
    answers = pp.evaluate(model, pairs)
    assert answers.broken == study.answers.select(perturbation="homoglyph").broken != []
    broken = pairs.select(answers.broken)
    broken = broken.mark(W=[ROWS[sample]["keyword"] for sample in answers.broken], END=-1)
    patched = pp.patch(model, broken, "answer_logprob", component="residual", by_position="marks")
    for found, expected, column in (
        (study.answers, answers, "logprob_perturbed"),
        (study.word_recovery, pp.word_recovery(model, pairs), "control_distance"),
        (study.patching, patched, "patched"),
    ):
        own = found.select(perturbation="homoglyph").frame
        assert own[column].to_numpy() == pytest.approx(expected.frame[column].to_numpy(), abs=1e-3)
    stored = study.pairs(model, "homoglyph").select(answers.broken)[0]
    assert (stored.correct, stored.choices, stored.marks) == (broken[0].correct, broken[0].choices, broken[0].marks)
    assert study.findings[0].startswith(f"Accuracy is {answers.frame['correct_clean'].mean():.1%}")
    assert any("broken questions" in line for line in study.findings)

    computed = watch_shards(monkeypatch)
    asking(folder).run(tmp_path, progress=False)
    assert computed == []
    for change in ({"edits": 2}, {"template": "Q: {question}"}, {"only": None}, {"chat": True}):
        with pytest.raises(pp.InputError, match="other settings"):
            asking(folder, **change).run(tmp_path, progress=False)


def test_a_changed_judge_or_chat_template_is_never_mixed_in(tmp_path):
    bridge = tiny_chat("bytes")[0]

    def run(judge):
        settings = {"task": ROWS[:2], "chat": True, "choices": False, "generate": 2, "analyses": "answers"}
        return pp.Study(models=bridge, perturbations="swap", judge=judge, **settings).run(tmp_path, progress=False)

    assert run(lambda text, accepted: True).answers.frame["correct_clean"].all()
    with pytest.warns(UserWarning, match="judge"):
        assert not run(lambda text, accepted: False).answers.frame["correct_clean"].any()
    with pytest.MonkeyPatch.context() as changed, pytest.raises(pp.InputError, match="another chat template"):
        changed.setattr(bridge.tokenizer, "chat_template", "Hi. " + bridge.tokenizer.chat_template)
        run(lambda text, accepted: False)


@pytest.mark.slow
def test_every_analysis_on_dask(folder, tmp_path):
    analyses = ["answers", "word_recovery", "behavior", "geometry", "attention", "patching", "hotflip"]
    options = {"analyses": analyses, "hotflip": {"passages": 3, "candidates": 2}, "generate": 2, "seeds": [0, 1]}
    study = asking(folder, chat=True, only=re.compile(r"[A-Z]{4,}", re.IGNORECASE), **options)
    alone = study.run(tmp_path / "alone", progress=False)
    with cluster.local_cluster(2) as workers, Client(workers, set_as_default=False) as client:
        assert_same_tables(study.run(tmp_path / "dask", client=client, progress=False), alone)
    assert set(alone.answers.frame["perturbation"]) == {"split", "homoglyph", "hotflip", "hotflip_control"}


def test_from_the_command_line(folder, tmp_path, capsys):
    # One question under each of its answers, so that whatever a random model chooses is right once, and can break.
    letters = list("abcdefghijklmnopqrstuvwxyz")
    rows = [{"question": HOSTILE, "choices": letters, "answer": answer} for answer in range(26)]
    pd.DataFrame(rows).to_json(tmp_path / "task.jsonl", orient="records", lines=True)
    (tmp_path / "examples.txt").write_text("Q: a\nA: b\n")
    flags = "--chat --perturbation case --rate 0.3 --rate 0.9 --mark END=-1 --analysis answers --no-progress"
    paths = {"--model": folder, "--task": "task.jsonl", "--few-shot": "examples.txt", "--out": "out"}
    named = [word for flag, path in paths.items() for word in (flag, str(tmp_path / path))]
    with pytest.raises(SystemExit) as stopped:
        main(["run", *flags.split(), "--template", r"Q: {question}\nA:", *named])
    assert (stopped.value.code, "Accuracy is" in capsys.readouterr().out) == (0, True)
    assert (
        f"Q: a\nA: b\nQ: {rows[0]['question']}\nA:" in pd.read_parquet(tmp_path / "out/pairs.parquet")["clean_text"][0]
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert re.search(r"[1-9]\d* of \d+ broken questions", page) and "<script>window.hacked" not in page


def test_own_pairs_bring_their_answers_and_marks(model, tmp_path):
    rows = [{"clean": "Al met Jo and", "perturbed": "Al met Bo and", "correct": " left at once", "name": "Jo"}]
    patching = {"metrics": "answer_logprob", "component": "mlp", "positions": "N"}
    study = pp.Study(
        models=model, pairs=rows, marks={"N": "{name}"}, analyses=["answers", "patching"], patching=patching
    )
    results = study.run(tmp_path, progress=False)
    assert results.patching.frame["clean"][0] == pytest.approx(results.answers.frame["logprob_clean"][0], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat": True}, "belongs to a task"),
        ({"task": "sample", "texts": "sample"}, "drop the setting texts"),
        ({"task": "sample", "protocol": "paper"}, "never cut"),
        ({"task": pp.load_task(ROWS), "chat": True}, "give chat to load_task"),
        ({"task": "sample", "only": "{word}"}, "no other column 'word'"),
        ({"analyses": "answers"}, "needs answers"),
        ({"task": "sample", "judge": print}, "only chooses"),
        ({"patching": {"top": 3}}, "method='screened'"),
        ({"analyses": "circuit", "circuit": {"method": "exact", "steps": 3}}, "method='integrated'"),
        ({"edits": 1, "rates": 0.1}, "give one of them"),
        ({"edits": 1, "perturbations": "shuffle"}, "no separate edits"),
        ({"only_pattern": "("}, "no regular expression"),
    ],
)
def test_bad_settings(settings, message, tmp_path):
    with pytest.raises(pp.InputError, match=message):
        pp.Study(models="no-such-model", **settings).run(tmp_path)


def test_prompts_of_another_date_are_never_mixed_in(folder, tmp_path, monkeypatch, no_report):
    study = pp.Study(models=folder, task=ROWS[:2], chat=True, perturbations="swap", analyses="answers")
    study.run(tmp_path, progress=False)
    computed = watch_shards(monkeypatch)
    monkeypatch.setattr(plan, "CHAT_DATE", datetime(2030, 1, 1))
    with pytest.warns(UserWarning, match="chat date"):
        study.run(tmp_path, progress=False)
    assert {shard.series.analysis for shard in computed} == {"pairs", "answers"}


def test_a_study_whose_whole_table_is_too_large_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "MOST_ROWS", 200)
    with pytest.raises(pp.InputError, match="would have 480 rows"):
        pp.Study(models=model, task=ROWS, perturbations=["swap", "case"], analyses="patching").run(tmp_path)
    assert not (tmp_path / "units" / "patching").exists()


@pytest.mark.parametrize("in_file", [False, True])
def test_the_flags_of_a_sweep_reach_a_circuit(folder, tmp_path, in_file):
    (tmp_path / "study.toml").write_text('analyses = "circuit"')
    chosen = [str(tmp_path / "study.toml")] if in_file else ["--analysis", "circuit"]
    flags = "--metric clean_nll --method attribution --patch-passages 2 --perturbation token --max-tokens 8"
    with pytest.raises(SystemExit) as stopped:
        main(["run", *chosen, *flags.split(), "--model", folder, "--out", str(tmp_path / "out")])
    assert stopped.value.code == 0
    study = pp.load_study(tmp_path / "out")
    assert study.circuit.frame.loc[0, ["metric", "n"]].tolist() == ["clean_nll", 2]
    assert study.manifest["settings"]["circuit"]["method"] == "attribution"

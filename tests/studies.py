"""Small studies that several test modules share."""

import pandas as pd

import perturbprop as pp
from perturbprop.analyses.registry import ANALYSES
from perturbprop.study.running import worker

# Every way in which text could be taken for markup, a formula or a terminal command.
HOSTILE = (
    "=1+1 </script><script>window.hacked=1</script> <b>bold</b> $x$ 😀 שלום the "
    "the the\nnext \x1b[31m [red]end[/red] &amp;"
)


def small(models, **changes):
    settings = {
        "texts": pp.load_texts("sample")[:18],
        "perturbations": ["typo", "token"],
        "rates": [0.1, 0.3],
        "analyses": ["behavior", "geometry", "attention", "patching", "hotflip"],
        "max_tokens": 24,
        "generate": 2,
        "patching": {"passages": 9, "rates": 0.3, "metrics": ["kl", "clean_nll"]},
        "hotflip": {"passages": 9, "rates": 0.1, "candidates": 3, "shortlists": [1]},
    }
    return pp.Study(models=models, **settings | changes)


def cheap(models, **changes):
    settings = {"texts": pp.load_texts("sample")[:10], "perturbations": "token", "analyses": "behavior"}
    return pp.Study(models=models, **settings | {"max_tokens": 20, "generate": 0} | changes)


def assert_same_tables(found, expected):
    assert found.complete
    assert found.frames.keys() == expected.frames.keys()
    for name in expected.frames:
        left, right = (
            pd.read_parquet(study.folder / f"{name}.parquet").drop(columns="seconds", errors="ignore")
            for study in (found, expected)
        )
        pd.testing.assert_frame_equal(left, right, atol=1e-4, rtol=1e-4, obj=name)


def archived(models, **changes):
    """The study in the archives of tests/study, with every kind of shard and one excluded passage."""
    first, second = pp.load_texts("sample")[:2]
    return small(models, **{"texts": [first, "", second], "perturbations": "typo", "rates": 0.3} | changes)


def shard_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("units/*/*.parquet")}


def watch_shards(monkeypatch):
    """A list that gets every shard computed in this process from now on."""
    computed, perform = [], worker.perform

    def noting(job, work):
        computed.extend(work.shards if work else ())
        return perform(job, work)

    monkeypatch.setattr(worker, "perform", noting)
    return computed


def raise_version(monkeypatch, name):
    """As a later release would."""
    monkeypatch.setattr(ANALYSES[name], "version", ANALYSES[name].version + 1)


def dropping(letter):
    """A user's perturbation, with a value in its closure."""

    def drop(text, rate, rng):
        return "".join(c for c in text if c != letter or rng.random() >= rate)

    return drop


def reading(token):
    """A user's metric, with a value in its closure."""

    def last_logit(logits):
        return logits[0, -1, token]

    return last_logit

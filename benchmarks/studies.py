"""A study's memory as its passages grow, and what damage to its files does."""

import random
import tempfile
from pathlib import Path

import perturbprop as pp
from benchmarks.harness import benchmark, report, timed
from benchmarks.limits import in_own_process, peak_gb
from tests.models import save_tiny


def short_passages(texts, count):
    words, rng = " ".join(texts).split(), random.Random(0)
    starts = [rng.randrange(len(words) - 12) for _ in range(count)]
    return [" ".join(words[start : start + 12]) for start in starts]


def through_the_report(model, passages, out):
    """The peak GB of a run, the GB of its tables, and its seconds."""
    levels = ["behavior", "geometry", "attention"]
    study = pp.Study(
        models=model, texts=passages, perturbations=["typo", "token"], analyses=levels, max_tokens=16, generate=0
    )
    seconds, results = timed(lambda: study.run(out, progress=False))
    return peak_gb(), sum(frame.memory_usage(deep=True).sum() for frame in results.frames.values()) / 1e9, seconds


@benchmark
def study_memory(texts):
    """peak GB through the report, less the tables, at 2,000 and 20,000 short passages on a tiny model"""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(Path(folder, "model"))
        for count in (2_000, 20_000):
            passages, out = short_passages(texts, count), Path(folder, str(count))
            peak, tables, seconds = in_own_process(through_the_report, model, passages, out)
            found[count] = peak - tables
            report(f"{count} passages", found[count], detail=f"and {tables:.3g} GB of tables, in {seconds:.0f} s")
    report("growth", found[20_000] / found[2_000], most=1.5)


@benchmark
def damage(texts):
    """3,000 single-bit flips in a study's shard files, of which none may pass for a whole shard"""
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(Path(folder, "model"))
        study = pp.Study(models=model, texts=short_passages(texts, 8), perturbations="typo", generate=0)
        results = study.run(Path(folder, "out"), progress=False)
        shards, rng, unnoticed = [shard for own in results.store.shards.values() for shard in own], random.Random(0), 0
        for _ in range(3_000):
            shard = rng.choice(shards)
            path = results.folder / "units" / rng.choice(shard.series.tables) / f"{shard.key}.parquet"
            whole = path.read_bytes()
            flipped = bytearray(whole)
            flipped[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
            path.write_bytes(flipped)
            unnoticed += results.store.pending(shards) != [shard] or results.store.files.read(shard) is not None
            path.write_bytes(whole)
        report("flips that are not computed again", unnoticed, most=0)

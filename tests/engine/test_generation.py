"""Continuous batching gives each prompt the tokens that Hugging Face gives it alone."""

import pytest
import torch
from tqdm import tqdm

import perturbprop as pp
from perturbprop.engine import generation
from perturbprop.engine.generation import Prompt, generate
from perturbprop.engine.kv_cache import GrowingKVCache
from tests import oracle
from tests.models import tiny

STEPS = 45
PROMPTS = [torch.arange(300 + 40 * index, 303 + 47 * index) for index in range(7)]
LENGTHS = [45, 3, 1, 40, 17, 45, 34]  # where each reply is told to end


def written(model, **options):
    def prompts():
        for tokens, length in zip(PROMPTS, LENGTHS, strict=True):
            (run,) = engine.run([tokens], engine.prefix_names)
            yield Prompt(run, lambda reply, length=length: len(reply) == length)

    with model.session() as engine:
        replies = generate(engine, prompts(), STEPS, **options)
    assert all(len(reply) == STEPS for reply in replies)
    return [reply[:length] for reply, length in zip(replies, LENGTHS, strict=True)]


def expected(hf):
    replies = []
    for tokens, length in zip(PROMPTS, LENGTHS, strict=True):
        for _ in range(length):
            tokens = torch.cat([tokens, oracle.logits(hf, tokens)[-1:].argmax(-1)])
        replies.append(tokens[-length:].tolist())
    return replies


@pytest.fixture
def layouts(monkeypatch):
    """The rows that joined, all rows, and the bytes of the cache, each time that it was laid out."""
    seen = []

    def lay_out(self, joining, room, original=GrowingKVCache.lay_out):
        original(self, joining, room)
        seen.append((len(joining), len(self.lengths), sum(buffer.nbytes for buffer in self._buffers.values())))

    monkeypatch.setattr(GrowingKVCache, "lay_out", lay_out)
    return seen


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma2"])  # the last two have a sliding window
def test_prompts_take_the_places_of_replies_that_end(monkeypatch, layouts, kind):
    bridge, hf = tiny(kind)
    for name in ("_MOST_CPU_ROWS", "_MOST_DEVICE_ROWS"):
        monkeypatch.setattr(generation, name, 3)
    assert written(pp.load_model(bridge)) == expected(hf)
    assert max(rows for _, rows, _ in layouts) == 3
    assert any(0 < joined < rows for joined, rows, _ in layouts)


def test_a_reply_that_no_longer_fits_is_suspended_and_goes_on_later(monkeypatch, layouts):
    bridge, hf = tiny("gpt2")
    monkeypatch.setattr(generation, "_STEPS_FORESEEN", 2)
    monkeypatch.setattr(generation, "_STEPS_OF_ROOM", 2)
    budget = 400_000
    assert written(pp.load_model(bridge, memory_gb=budget / 2**30)) == expected(hf)
    assert sum(joined for joined, _, _ in layouts) > len(PROMPTS)
    assert max(size for _, _, size in layouts) <= generation.CACHE_SHARE * budget


def test_replies_survive_running_out_of_memory(monkeypatch):
    def advance(self, original=GrowingKVCache.advance):
        if len(self.lengths) > 2 and self.lengths.min() > 8:
            refused.append(len(self.lengths))
            raise torch.OutOfMemoryError("out of memory")
        original(self)

    refused = []
    monkeypatch.setattr(GrowingKVCache, "advance", advance)
    bridge, hf = tiny("llama")
    assert written(pp.load_model(bridge)) == expected(hf)
    assert refused


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_bar_counts_tokens(tmp_path, kind):
    bridge, hf = tiny(kind)
    with (tmp_path / "bar").open("w") as file, tqdm(total=STEPS * len(PROMPTS), file=file) as bar:
        assert written(pp.load_model(bridge), bar=bar) == expected(hf)
        assert bar.n == bar.total == sum(LENGTHS)


def test_both_sides_and_all_conditions_share_one_batch(model, layouts):
    task = pp.load_task("sample", choices=False)[:5]
    conditions = [pp.perturb(model, task, kind, edits=1) for kind in ("swap", "delete")]
    pp.evaluate(model, conditions, generate=4)
    assert [rows for _, rows, _ in layouts] == [15]

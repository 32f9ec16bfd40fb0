"""A user's model under several threads, and under Ctrl-C."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.overrides import _get_current_function_mode

import perturbprop as pp
from perturbprop.engine.architecture import all_modules
from perturbprop.engine.batch import Row
from perturbprop.engine.hooks.engine import HooksEngine
from tests.models import DEVICE, boot, tiny_hf


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("engine", ["hooks", "auto"])
def test_two_threads_on_one_model_get_their_own_numbers(texts, eager_switching, engine):
    bridge = boot(tiny_hf("gpt2"))
    conditions = [pp.perturb(bridge, text, "token", max_tokens=12) for text in texts[:2]]

    def sweep(pairs):
        result = pp.patch(pp.load_model(bridge, engine=engine), pairs)
        return result.frame["patched"].tolist(), result.info["engine"]

    expected = list(map(sweep, conditions))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(sweep, conditions * 10)) == expected * 10


def test_the_users_own_pass_in_another_thread_meets_none_of_our_changes(texts, monkeypatch):
    model = pp.load_model(boot(tiny_hf("gpt2")), engine="hooks")
    pairs, tokens = pp.perturb(model, texts[:1], "token", max_tokens=12), torch.arange(5, 18, device=DEVICE)[None]
    expected, plain, theirs = pp.patch(model, pairs).frame["patched"], model.bridge(tokens), []
    call = HooksEngine._call_model

    def after_the_users_pass(*given):
        with ThreadPoolExecutor(1) as thread:
            theirs.append(thread.submit(model.bridge, tokens).result())
        return call(*given)

    monkeypatch.setattr(HooksEngine, "_call_model", after_the_users_pass)
    np.testing.assert_array_equal(pp.patch(model, pairs).frame["patched"], expected)
    assert len(theirs) > 2
    assert all(torch.equal(logits, plain) for logits in theirs)


def state(bridge):
    modules = [
        (
            m.training,
            vars(m).get("forward"),
            [*m._forward_hooks, *m._forward_pre_hooks],
            [*vars(m).get("fwd_hooks", ())],
        )
        for m in all_modules(bridge)
    ]
    return modules, _get_current_function_mode()


def interrupted_at_every_line(work, functions):
    """Runs `work` again and again, with Ctrl-C at one more line of the chosen functions each time."""
    for chosen in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, chosen=chosen, lines=lines):
            if event == "line" and next(lines) == chosen:
                raise KeyboardInterrupt
            return interrupt

        earlier = sys.gettrace()
        sys.settrace(lambda frame, *_: interrupt if functions(frame.f_code) else None)
        try:
            with suppress(KeyboardInterrupt):
                work()
                return
        finally:
            sys.settrace(earlier)
        yield chosen


def test_ctrl_c_at_any_line_of_a_pass_leaves_nothing_on_the_model():
    model = pp.load_model(boot(tiny_hf("gpt2")), engine="hooks")
    names = ["blocks.2.attn.hook_z", "blocks.2.hook_mlp_out"]

    def attaches_or_detaches(code):
        return code.co_filename.endswith(("instrumented.py", "borrowing.py")) or code.co_name == "add_hook"

    with model.session() as engine:
        (base,) = engine.run([torch.arange(1, 9)], [*engine.resume_names, *names])
        before, row = state(model.bridge), Row(base.tokens, base, 3, stage=4)
        tries = interrupted_at_every_line(lambda: engine.run([row], names), attaches_or_detaches)
        restored = [state(model.bridge) == before for _ in tries]
    assert len(restored) > 100
    assert all(restored)


def test_ctrl_c_while_modes_change_or_a_cache_is_made_leaves_nothing_on_the_model():
    bridge = boot(tiny_hf("gpt2"))
    bridge.blocks[0].attn.hook_z.train()
    (pair,) = pp.Pairs.from_tokens(bridge, [1, 2, 3], [1, 4, 3])
    before, functions = state(bridge), {"_set_training", "_remove_temporary_hook", "remove_hooks"}
    tries = interrupted_at_every_line(
        lambda: pp.cache(bridge, pair, "blocks.0.attn.hook_z"), lambda code: code.co_name in functions
    )
    restored = [state(bridge) == before for _ in tries]
    assert len(restored) > 15
    assert all(restored)

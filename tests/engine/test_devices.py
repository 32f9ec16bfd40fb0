"""The choice of kernels and budgets for hardware that this machine may not have."""

import os
import runpy
import time

import pytest
import torch

import perturbprop as pp
from perturbprop.engine import memory
from perturbprop.engine.fused import attention
from perturbprop.engine.kernels import onednn
from tests.models import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="there is a real device")


def test_grouped_heads_are_repeated_off_the_cpu(monkeypatch):
    seen = []
    monkeypatch.setattr(
        attention.F, "scaled_dot_product_attention", lambda q, *_, **o: seen.append(o["enable_gqa"]) or q
    )
    for device in ("cpu", "meta"):
        q, k = torch.ones(1, 5, 4, 8, device=device), torch.ones(1, 5, 2, 8, device=device)
        attention.attend(q, k, k, 1.0)
    assert seen == [True, False]


def test_the_budget_counts_pytorchs_cached_blocks_as_free(monkeypatch):
    for name, value in (("mem_get_info", (10, 100)), ("memory_reserved", 80), ("memory_allocated", 30)):
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert memory.default_budget(torch.device("cuda"), 0, torch.float32) == 30


@pytest.fixture
def processor(monkeypatch):
    """Gives this machine's processor other capabilities."""

    def having(*capabilities):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities, True))
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
        onednn._processor_has.cache_clear()

    yield having
    onednn._processor_has.cache_clear()


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (["neon"], (False, False, False)),
        (["avx2"], (True, False, False)),
        (["avx2", "avx512_f"], (True, True, False)),
        (["avx2", "avx512_f", "avx512_bf16"], (True, True, True)),
    ],
)
def test_kernels_follow_the_processor_and_no_clock(processor, monkeypatch, capabilities, expected):
    processor(*capabilities)
    with monkeypatch.context() as stopped:
        stopped.delattr(time, "perf_counter")
        weight = torch.ones(256, 512)
        plain, transposed = (onednn.serves(one, torch.float32) for one in (weight, weight.T))
        assert (plain, transposed, onednn.bfloat16_is_faster()) == expected


def test_child_processes_inherit_no_limit_on_kernel_caches(model, texts, monkeypatch):
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "7")
    runpy.run_path(onednn.__file__)  # as importing it does
    onednn.limit_kernel_caches.cache_clear()
    pp.compare(model, pp.perturb(model, texts[:1], "token", max_tokens=8), generate=0)
    assert onednn.limit_kernel_caches.cache_info().currsize == 1
    assert (os.getenv("LRU_CACHE_CAPACITY"), os.getenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY")) == (None, "7")

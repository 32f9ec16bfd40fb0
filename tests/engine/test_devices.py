"""What a GPU needs of us, checked without one."""

import os
import runpy
import time

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import perturbprop as pp
from perturbprop.engine import kernels, memory
from perturbprop.engine.fused import attention
from tests.models import DEVICE, tiny

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="there is a real device")
_TO_HOST = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_WAITS = _TO_HOST | {"nonzero", "unique", "equal"}


class SimulatedDevice(TorchFunctionMode):
    """Takes the weights, and all that is computed from them, to be on a device without float64."""

    def __init__(self, bridge):
        super().__init__()
        self.remote, self.waits = WeakIdKeyDictionary(), 0
        for weight in bridge.original_model.parameters():
            self.remote[weight] = True

    def __torch_function__(self, function, types, arguments=(), options=None):
        out, name = function(*arguments, **options or {}), getattr(function, "__name__", "")
        if any(isinstance(x, torch.Tensor) and x in self.remote for x in tree_leaves((arguments, options))):
            self.waits += name in _WAITS
            if name == "cpu":
                return out.clone()
            for x in tree_leaves(out):
                if isinstance(x, torch.Tensor):
                    assert x.dtype != torch.float64, f"{name} makes float64 on the device"
                    self.remote[x] = True
        return out


@pytest.mark.parametrize("method", ["exact", "attribution", "integrated"])
@pytest.mark.parametrize("kind", ["gpt2", "qwen3"])
def test_the_host_waits_for_each_pair_and_batch_but_not_for_each_cell(texts, kind, method):
    bridge = tiny(kind)[0]
    pairs = pp.perturb(bridge, texts[:2], "token", 0.5, max_tokens=8)

    def waits(**options):
        with SimulatedDevice(bridge) as device:
            cells = len(pp.patch(bridge, pairs, ["kl", pp.LogitDiff(7, 9)], method=method, **options).frame)
        return device.waits, cells

    waits(heads=[(0, 0)])  # the probe runs once
    (few, _), (many, cells) = waits(heads=[(0, 0)]), waits(by_position=True)
    assert 0 < few <= many <= few + (12 if method == "exact" else 0) < cells / 10


def test_no_analysis_makes_float64_on_the_device(model, texts):
    pairs = pp.perturb(model, texts[:2], "token", max_tokens=24)
    with SimulatedDevice(model.bridge) as device:
        pp.compare(model, pairs, generate=2)
        pp.hotflip(model, texts[:1], max_tokens=8, candidates=3)
        pp.patch(model, pairs, ["kl", "divergence"], layers=2)
        assert "bfloat16" in pp.patch(model, pairs, layers=2, precision="bfloat16").info["precision"]
        with pytest.raises(AssertionError, match="float64"):
            model.bridge.embed.original_component.weight.double()
    assert device.waits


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
    assert memory.default_budget(torch.device("cuda")) == 30


@pytest.fixture
def processor(monkeypatch):
    """Gives this machine's processor other capabilities."""

    def having(*capabilities):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities, True))
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
        kernels._onednn_is_fast.cache_clear()

    yield having
    kernels._onednn_is_fast.cache_clear()


@pytest.mark.parametrize(
    ("capabilities", "onednn", "bfloat16"),
    [
        (["neon"], False, False),
        (["avx2"], False, False),
        (["avx2", "avx512_f"], True, False),
        (["avx2", "avx512_f", "avx512_bf16"], True, True),
    ],
)
def test_kernels_follow_the_processor_and_no_clock(processor, monkeypatch, capabilities, onednn, bfloat16):
    processor(*capabilities)
    with monkeypatch.context() as stopped:
        stopped.delattr(time, "perf_counter")
        chosen = kernels._uses_onednn(torch.ones(2, 2)), kernels.bfloat16_is_faster()
    assert chosen == (onednn, bfloat16)


def test_child_processes_inherit_no_limit_on_kernel_caches(model, texts, monkeypatch):
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "7")
    runpy.run_path(kernels.__file__)  # as importing it does
    kernels.limit_kernel_caches.cache_clear()
    pp.compare(model, pp.perturb(model, texts[:1], "token", max_tokens=8), generate=0)
    assert kernels.limit_kernel_caches.cache_info().currsize == 1
    assert (os.getenv("LRU_CACHE_CAPACITY"), os.getenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY")) == (None, "7")

"""A GPU's rules, checked on the simulated device, which has a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import perturbprop as pp
from tests import device_tour, simulated_device
from tests.models import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="there is a real device")
ENGINES = ["llama", "qwen3"]  # the fused one, and hooks


@pytest.fixture(scope="module")
def on_device():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), simulated_device.register) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def test_the_device_has_a_gpus_rules(on_device):
    assert on_device(device_tour.broken_rules) == ["mixing", "float64", "numpy", "too much memory"]


def test_the_tour_has_every_public_analysis():
    in_analyses = {name for name in pp.__all__ if getattr(pp, name).__module__.startswith("perturbprop.analyses.")}
    without_a_model = {"analysis", "relate_heads"}
    assert in_analyses - without_a_model <= {name.partition(":")[0] for name in device_tour.TOUR}


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("gemma2", "float32")])
@pytest.mark.parametrize("call", device_tour.TOUR)
def test_every_analysis_gives_the_cpus_numbers(on_device, call, kind, dtype):
    found, expected = on_device(device_tour.on_both_devices, call, kind, dtype)
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize("work", device_tour.GROWING)
def test_waits_and_uploads_do_not_grow_within_a_batch(on_device, work, kind):
    few, many = (on_device(device_tour.costs, work, kind, size) for size in (1, 4))
    assert 0 < many.waits.total() <= few.waits.total(), many.waits - few.waits
    # A pair's own token ids and alignment are sent once for each pair, without waiting. Rows of unequal length add
    # an upload of their mask.
    allowance = {"compared pairs": 6 * 6, "estimated pairs": 6}.get(work, 2)
    assert 0 < many.uploads.total() <= few.uploads.total() + allowance, many.uploads - few.uploads


def test_a_long_generation_waits_once_in_many_steps(on_device):
    short, long = (on_device(device_tour.costs, "steps", "llama", size) for size in (4, 52))  # 9 and 105 steps
    assert long.waits.total() - short.waits.total() <= 2 * 5


@pytest.mark.parametrize("api", ["old", "new"])
def test_tf32_changes_no_result_and_keeps_the_fused_engine(on_device, api):
    engine, error, error_outside = on_device(device_tour.under_tf32, api)
    assert engine == "fused"
    assert error < 1e-4 < error_outside


def test_a_model_loads_onto_the_device(on_device, model_folder):
    np.testing.assert_allclose(*on_device(device_tour.load_onto_device, model_folder), atol=1e-4)


def test_batches_shrink_when_the_device_is_full(on_device):
    found, expected = on_device(device_tour.with_little_memory)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("work", device_tour.LARGE)
def test_the_memory_budget_holds(on_device, work):
    kind = "qwen3" if ":" in work else "llama"  # each engine gets about half of the work, which is slow here
    assert device_tour.BUDGET / 8 < on_device(device_tour.peak_bytes, work, kind) <= device_tour.BUDGET

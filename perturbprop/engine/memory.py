"""Batch sizes that follow a memory budget, and shrink when memory runs out all the same."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TypeVar

import psutil
import torch

from perturbprop.errors import InputError

Item = TypeVar("Item")
Done = TypeVar("Done")


def default_budget(device: torch.device) -> int:
    """Bytes for activations: half of what is free, and on the CPU at most 1.5 GiB, as more gains nothing."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    return min(psutil.virtual_memory().available // 2, 3 << 29)


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 1 GiB of freed memory for reuse, from now on.

    By default it hands each layer's activations back to the system, and faulting them in again takes up to a
    quarter of a sweep's time.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)


def _out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators and oneDNN raise a plain RuntimeError.
    signs = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error) for s in signs)


def in_batches(items: Sequence[Item], size: int, work: Callable[[Sequence[Item]], Done]) -> Iterator[Done]:
    """`work` on successive batches. One that runs out of memory is tried again at half the size."""
    start = 0
    while start < len(items):
        batch = items[start : start + size]
        try:
            done = work(batch)
        except (MemoryError, RuntimeError) as error:
            if not _out_of_memory(error):
                raise
            if len(batch) == 1:
                raise InputError(
                    "Out of memory on a single passage: lower max_tokens, or use a smaller model or dtype."
                ) from error
            size = len(batch) // 2
        else:
            start += len(batch)
            yield done

"""Batch sizes that follow a memory budget, and shrink when memory runs out all the same."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import psutil
import torch

from perturbprop.errors import InputError

KEPT_BYTES = 1 << 30


def default_budget(device: torch.device) -> int:
    """Bytes for activations: half of what is free, and on the CPU at most 1.5 GiB, as more gains nothing."""
    if device.type == "cuda":
        # The driver counts as used the blocks that PyTorch has freed and keeps for its next tensors.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2
    return min(psutil.virtual_memory().available // 2, 3 << 29)


class Heap:
    """Has glibc keep freed memory for reuse, from now on. Other C libraries are left alone.

    By default it hands each layer's activations back to the system, and faulting them in again takes up to a
    quarter of a sweep's time.
    """

    def __init__(self) -> None:
        self.libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self.least = _resident()
        if self.libc:
            trim_threshold, mmap_threshold = -1, -3
            self.libc.mallopt(mmap_threshold, 32 << 20)
            self.libc.mallopt(trim_threshold, KEPT_BYTES)

    def release(self) -> None:
        """Hand free memory back once the process has grown by `KEPT_BYTES`. On its own, glibc frees only the top."""
        if self.libc and _resident() > self.least + KEPT_BYTES:
            self.libc.malloc_trim(0)
            self.least = _resident()
        self.least = min(self.least, _resident())


process_heap = cache(Heap)


def _resident() -> int:
    return psutil.Process().memory_info().rss


def is_out_of_memory(error: BaseException | None) -> bool:
    # The CPU and MPS allocators and oneDNN raise a plain RuntimeError.
    signs = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error) for s in signs)


def in_batches[Item, Done](items: Sequence[Item], size: int, work: Callable[[Sequence[Item]], Done]) -> Iterator[Done]:
    """`work` on successive batches. One that runs out of memory is tried again at half the size."""
    start = 0
    while start < len(items):
        batch = items[start : start + size]
        try:
            done = work(batch)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise InputError(
                    "Out of memory on a single passage: lower max_tokens, or use a smaller model or dtype."
                ) from error
            size = len(batch) // 2
        else:
            start += len(batch)
            yield done

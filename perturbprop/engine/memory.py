"""Manages memory: the default budget, the process's heap, and batches that shrink when memory runs out."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import psutil
import torch

from perturbprop.errors import InputError

MIB = 2**20
GIB = 2**30
FLOAT32_BYTES = 4

# The runs that an analysis holds may take this share of the budget, and the pass in progress takes the rest.
KEPT_SHARE = 0.5
WORKING_SHARE = 1 - KEPT_SHARE

# On the CPU, the default budget is at most the larger of some bytes and a share of the weights' size. More would speed
# up only long generations. Half-precision weights get less, since they show that memory is short.
_FLOAT32_CPU_BUDGET = (1.5 * GIB, 0.5)
_HALF_PRECISION_CPU_BUDGET = (1 * GIB, 0.1)
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# How much freed memory the process may hold on to for reuse.
_RETAINED_BYTES = GIB
# The numbers of two parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The CPU and MPS allocators and oneDNN raise a plain RuntimeError, which only its message gives away.
_OUT_OF_MEMORY_PHRASES = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")


def free_bytes(device: torch.device) -> int:
    """Returns how much more memory this process can have on a device."""
    if _uses_host_memory(device):
        own = psutil.Process().memory_info()
        # Linux counts mapped files as available, but ours are the weights and the libraries, which must stay.
        available = psutil.virtual_memory().available - getattr(own, "shared", 0)
        return max(0, min([available, *(limit - _resident_bytes() for limit in _cgroup_limits())]))
    backend = torch.get_device_module(device)
    free, _ = backend.mem_get_info(device)
    # The driver counts as used the blocks that PyTorch has freed and keeps for its next tensors.
    return free + backend.memory_reserved(device) - backend.memory_allocated(device)


def _uses_host_memory(device: torch.device) -> bool:
    """Returns whether a device reports no memory of its own. Apple's GPUs share the host's."""
    return device.type == "mps" or not hasattr(getattr(torch, device.type, None), "mem_get_info")


def _cgroup_limits() -> Iterator[int]:
    """Yields the limits that a container or a SLURM job sets on Linux. The machine's free memory does not show them."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, own_group = line.split(":", 2)
        # Version 1 of cgroups has a tree for each controller, and version 2 has one tree without a name.
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        relative = Path(own_group.lstrip("/"))
        for group in (relative, *relative.parents):
            file = _CGROUP_ROOT / controllers / group / file_name
            if file.is_file() and (limit := file.read_text().strip()) != "max":
                yield int(limit)


def default_budget(device: torch.device, weight_bytes: int, dtype: torch.dtype) -> int:
    """Returns how many bytes the activations may take: half of what is free, and on the CPU no more than is useful."""
    half_of_free = free_bytes(device) // 2
    if not _uses_host_memory(device):
        return half_of_free
    n_bytes, share = _FLOAT32_CPU_BUDGET if dtype == torch.float32 else _HALF_PRECISION_CPU_BUDGET
    return min(half_of_free, int(max(n_bytes, share * weight_bytes)))


class Heap:
    """Makes glibc keep freed memory for reuse, for the rest of the process. Other C libraries are left alone.

    By default glibc hands each layer's activations back to the system, and faulting them in again takes up to a
    quarter of a sweep's time.
    """

    def __init__(self) -> None:
        libc_name, _ = platform.libc_ver()
        self.libc = ctypes.CDLL(None) if libc_name == "glibc" else None
        self.lowest_resident = _resident_bytes()
        if self.libc is not None:
            self.libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
            self.libc.mallopt(_M_TRIM_THRESHOLD, _RETAINED_BYTES)

    def release(self, at_once: bool = False) -> None:
        """Hands free memory back to the system: `at_once`, or if the process has grown by more than it may retain.

        On its own, glibc hands back only what lies at the top of the heap.
        """
        is_due = at_once or _resident_bytes() > self.lowest_resident + _RETAINED_BYTES
        if self.libc is not None and is_due:
            self.libc.malloc_trim(0)
            self.lowest_resident = _resident_bytes()
        self.lowest_resident = min(self.lowest_resident, _resident_bytes())


@cache
def process_heap() -> Heap:
    """Returns the process's one `Heap`, which the first call sets up."""
    return Heap()


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)


def out_of_memory_on_one_passage() -> InputError:
    return InputError("Out of memory on a single passage: lower max_tokens, or use a smaller model or dtype.")


def in_batches[Item, Result](
    items: Sequence[Item], size: int, work: Callable[[Sequence[Item]], Result]
) -> Iterator[Result]:
    """Yields the result of `work` on successive batches of at most `size` items.

    If a batch runs out of memory, it is tried again at half its size, and the later batches keep that size.
    """
    start = 0
    while start < len(items):
        batch = items[start : start + size]
        try:
            result = work(batch)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise out_of_memory_on_one_passage() from error
            size = len(batch) // 2
        else:
            start += len(batch)
            yield result

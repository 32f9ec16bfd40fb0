"""A device that has a GPU's rules and the CPU's kernels, so that those rules can be tested without a GPU.

Its tensors live in host memory, but PyTorch takes them for another device's. Like a GPU, it refuses to mix its tensors
with the CPU's, and like Apple's it has no float64. It counts what a GPU would pay for, and can run out of memory.
PyTorch cannot unregister a device, so `register` needs a process of its own.
"""

import sys
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "simulated"
aten = torch.ops.aten

_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only describe a storage anew, so the CPU's kernels serve any device.
_METADATA_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "view_as_real", "view_as_complex"}
# These take their indices from the CPU as well, and upload them.
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The host must know the result of these, or its shape.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "repeat_interleave"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


class Meter:
    """What the device has been asked for.

    Attributes:
        uploads: The copies from the host, by the line of source that made them.
        waits: Likewise, the times that the host waited for the device. A blocking upload is also a wait.
        allocated: How many bytes its tensors take.
        peak: The most that they took since `reset`.
        capacity: The most that they may take.
    """

    def __init__(self):
        self.allocated = 0
        self.capacity = 2**33
        self.reset()

    def reset(self):
        self.uploads = Counter()
        self.waits = Counter()
        self.peak = self.allocated

    def allocate(self, storage):
        size = storage.nbytes()
        if self.allocated + size > self.capacity:
            raise torch.OutOfMemoryError("The simulated device is out of memory.")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.allocated -= size

    def upload(self, is_blocking):
        self.uploads[_calling_line()] += 1
        if is_blocking:
            self.wait()

    def wait(self):
        self.waits[_calling_line()] += 1


METER = Meter()


def _calling_line():
    """Returns the nearest line that is not PyTorch's, this file's, or one that only passes a call on."""
    frame = sys._getframe()
    while frame.f_back is not None:
        path = Path(frame.f_code.co_filename)
        is_plumbing = path.name in ("simulated_device.py", "transfers.py") or "torch" in path.parts
        if not is_plumbing and frame.f_code.co_name != "__torch_function__":
            break
        frame = frame.f_back
    return f"{'/'.join(path.parts[-3:])}:{frame.f_lineno}"


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(value):
    """Returns a CPU tensor over the same memory."""
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _is_on_device(value):
        return value
    storage = value.untyped_storage().host
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def _point_at(tensor, host):
    """Makes a tensor of the device use a CPU tensor's memory."""
    if host.dtype == torch.float64:
        raise TypeError("The simulated device has no float64.")
    host_storage = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        host_storage.data_ptr(), torch.device(NAME, 0), host_storage.nbytes()
    )
    storage.host = host_storage
    METER.allocate(storage)
    arguments = (tensor, storage, host.storage_offset(), host.shape, host.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, *arguments)


def _on_device(host):
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _check_operands(name, arguments, options):
    for value in tree_leaves((arguments, options)):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{name} was given a generator of the CPU.")
        if not isinstance(value, torch.Tensor):
            continue
        is_index = name in _INDEXING and value is not arguments[0] and not value.is_floating_point()
        if _is_on_device(value):
            if is_index and value.dtype == torch.bool:
                METER.wait()
        elif is_index:
            METER.upload(is_blocking=True)
        elif value.ndim > 0 or (name in _INDEXING and value is arguments[0]):
            raise RuntimeError(f"{name} expected all tensors to be on the same device.")


def _as_tf32(value):
    """Keeps 10 of a float32 tensor's 23 binary digits."""
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
        return (value.view(torch.int32) & -(2**13)).view(torch.float32)
    return value


def _run_on_host(operator, *arguments, **options):
    name = operator.overloadpacket.__name__
    _check_operands(name, arguments, options)
    if name in _WAITING:
        METER.wait()
    originals = {}

    def unwrap(value):
        host = _on_host(value)
        if _is_on_device(value):
            originals[id(host)] = value, host
        return host

    def wrap(host):
        if not isinstance(host, torch.Tensor):
            return host
        if id(host) not in originals:
            return _on_device(host)
        original, _ = originals[id(host)]
        return original if original.shape == host.shape else _point_at(original, host)  # an output was resized

    arguments, options = tree_map(unwrap, (arguments, options))
    if name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        arguments = tree_map(_as_tf32, arguments)
    return tree_map(wrap, operator(*arguments, **options))


def _copy(target, source, non_blocking=False):
    if not _is_on_device(target):
        METER.wait()
    elif not _is_on_device(source):
        METER.upload(is_blocking=not non_blocking)
    _on_host(target).copy_(_on_host(source))
    return target


def _product_into_float32(first, second, out_dtype):
    """CUDA's product of half-precision matrices with a float32 result, which the CPU lacks."""
    return _on_device(_on_host(first).to(out_dtype) @ _on_host(second).to(out_dtype))


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def mem_get_info(self, device=None):
        return METER.capacity - METER.allocated, METER.capacity

    def memory_allocated(self, device=None):
        return METER.allocated

    memory_reserved = memory_allocated

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_LIBRARIES = []


def register():
    """Adds the device to this process's PyTorch."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    # Backward passes then run in the calling thread, where the meter can see the line that started them.
    torch.autograd.set_multithreading_enabled(False)
    kernels = {"copy_": _copy, "mm.dtype": _product_into_float32}
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        has_cpu_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        if namespace != "aten" or name in kernels or not (has_cpu_kernel or name == "convolution"):
            continue
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        if packet in _METADATA_ONLY:
            kernels[name] = partial(operator.redispatch, _CPU_KERNELS)
        else:
            kernels[name] = partial(_run_on_host, operator)
    _LIBRARIES.append(torch.library.Library("aten", "IMPL"))
    for name, kernel in kernels.items():
        _LIBRARIES[-1].impl(name, kernel, "PrivateUse1")

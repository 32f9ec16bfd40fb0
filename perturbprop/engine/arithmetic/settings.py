"""Suspends the settings with which PyTorch computes float32 operations in a lower precision, such as TF32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_FULL_PRECISIONS = ("ieee", "none")


def _backends() -> list[Any]:
    """Returns the kinds of operation that a language model uses, and that each have an `fp32_precision`."""
    backends = torch.backends
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]  # type: ignore[attr-defined]


class _Precisions(NamedTuple):
    """PyTorch keeps one older setting beside those of its backends, and raises an error where they disagree."""

    overall: str | None  # None if they disagree already
    by_backend: list[str]

    @classmethod
    def current(cls) -> _Precisions:
        try:
            overall = torch.get_float32_matmul_precision()
        except RuntimeError:
            overall = None
        return cls(overall, [backend.fp32_precision for backend in _backends()])

    def apply(self) -> None:
        if self.overall is not None:
            torch.set_float32_matmul_precision(self.overall)
        for backend, precision in zip(_backends(), self.by_backend, strict=True):
            backend.fp32_precision = precision


class _Suspension:
    """The settings belong to the whole process, so they return only when the last session in any thread has ended."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders: set[object] = set()
        self.users_own: _Precisions | None = None

    def hold(self, holder: object) -> None:
        with self.lock:
            self.holders.add(holder)
            current = _Precisions.current()
            if any(precision not in _FULL_PRECISIONS for precision in current.by_backend):
                self.users_own = current
                overall = None if current.overall is None else "highest"
                _Precisions(overall, ["ieee"] * len(current.by_backend)).apply()

    def release(self, holder: object) -> None:
        """It is safe to call this again."""
        with self.lock:
            self.holders.discard(holder)
            if not self.holders and self.users_own is not None:
                self.users_own.apply()
                self.users_own = None


_SUSPENSION = _Suspension()


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """A context in which float32 products keep all their digits, and autocast is off."""
    holder = object()
    try:
        try:
            _SUSPENSION.hold(holder)
            with torch.autocast(device.type, enabled=False):
                yield
        finally:
            _SUSPENSION.release(holder)
    finally:
        _SUSPENSION.release(holder)  # again, in case Ctrl-C fell into the first time

"""The bytes of CPU storages. No op of torch's runs, so no mode or profiler sees this."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

import torch

from tritonsafe_kernels.errors import ignoring

#: A `torch.UntypedStorage`, most of whose methods are private.
Storage = Any
_Untyped: Any = torch.UntypedStorage

_libc = ctypes.CDLL(None)

#: Some builds of Python have no `os.memfd_create`, though the system has.
_memfd_create = getattr(_libc, "memfd_create", None)
_CLOSE_ON_EXEC = 1

#: `ctypes.string_at` stops at 2 GiB.
_Memory = ctypes.c_char * sys.maxsize


def in_memfd(size: int) -> Storage | None:
    """Shared memory that is not in /dev/shm, if this system has any."""
    descriptor = _memfd_create(b"torch", _CLOSE_ON_EXEC) if _memfd_create else -1
    if descriptor < 0:
        return None
    try:
        with ignoring(OSError):
            os.ftruncate(descriptor, size)
            return _Untyped._new_shared_fd_cpu(descriptor, size)  # it keeps a duplicate
        return None
    finally:
        os.close(descriptor)


def private(size: int) -> Storage:
    return _Untyped(size, device="cpu")


def write(storage: Storage, source: bytes | int) -> Storage:
    """Fill it from `source`, which may be an address."""
    ctypes.memmove(storage.data_ptr(), source, storage.nbytes())
    return storage


def clear(storage: Storage) -> None:
    ctypes.memset(storage.data_ptr(), 0, storage.nbytes())


def to_bytes(storage: Storage) -> Any:
    return _Memory.from_address(storage.data_ptr())[: storage.nbytes()]


def of_bytes(data: bytes) -> Storage:
    return write(private(len(data)), data)


def are_equal(a: Storage, b: Storage) -> bool:
    starts = ctypes.c_void_p(a.data_ptr()), ctypes.c_void_p(b.data_ptr())
    return a.nbytes() == b.nbytes() and not _libc.memcmp(*starts, ctypes.c_size_t(a.nbytes()))

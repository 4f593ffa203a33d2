"""Measuring and limiting this process's memory, on Linux."""

import contextlib
import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import torch

# At first use MKL maps up to 90 MB of its code, which a cap must not count.
torch.ones(64, 64).exp().mm(torch.ones(64, 64))

_PR_SET_THP_DISABLE = 41  # transparent huge pages

#: For a process whose caps are close: freed memory goes back, and a thread has no heap of its own.
STRICT = {
    "MALLOC_MMAP_THRESHOLD_": 2**20,
    "MALLOC_ARENA_MAX": 1,
    "OMP_NUM_THREADS": 1,
    "POLARS_MAX_THREADS": 1,
}


def _bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def c_library():
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return libc


def _fill_holes(libc):
    """Takes the heap's free blocks, until it has to grow.

    glibc puts a tensor in a free block whatever its threshold for `mmap`, and there it stays
    resident once freed. So a peak would count dead tensors, by a layout that differs in each run.
    """
    blocks, size = [], _bytes("VmData")
    while _bytes("VmData") <= size and (block := libc.malloc(60_000)):
        blocks.append(block)
    return blocks


@contextlib.contextmanager
def peak():
    """Yields an object whose `bytes` becomes the most resident memory added meanwhile."""
    libc = c_library()
    libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # they would round it up
    blocks = _fill_holes(libc)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    used, before = SimpleNamespace(), _bytes("VmRSS")
    try:
        yield used
        used.bytes = _bytes("VmHWM") - before
    finally:
        libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))
        for block in blocks:
            libc.free(block)


@contextlib.contextmanager
def address_space_limit(extra):
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (_bytes("VmSize") + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)

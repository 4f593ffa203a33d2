"""The hardware: what it is, its memory, and its clock."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import re
import time
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor


def _proc(file: str, field: str) -> str | None:
    """A field of one of Linux's status files. None on other systems."""
    try:
        found = re.search(rf"^{field}\s*:\s*(.+?)(?: kB)?$", Path("/proc", file).read_text(), re.M)
    except OSError:
        return None
    return found[1] if found else None


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": _proc("cpuinfo", "model name") or platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def free_host_bytes() -> int:
    """Where that cannot be read, a figure that any training machine has."""
    free = int(_proc("meminfo", "MemAvailable") or 2**22) * 1024
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()) - 2**31)
    return free


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _back_to_back(function: Callable[[], Any], device: torch.device, calls: int) -> float:
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait(device)
    return (time.perf_counter() - start) / calls


@functools.lru_cache(maxsize=None)
def _larger_than_l2(device: torch.device) -> Tensor:
    size = getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 2**27)
    return torch.empty(2 * size, dtype=torch.uint8, device=device)


def seconds(function: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    """The mean time of `calls` calls.

    On a GPU each starts with the device idle and with its L2 cache flushed.
    """
    if device.type != "cuda":
        return _back_to_back(function, device, calls)
    total = 0.0
    for _ in range(calls):
        _larger_than_l2(device).zero_()
        total += _back_to_back(function, device, 1)
    return total / calls


def peak_bytes(function: Callable[[], Any], device: torch.device) -> int | None:
    """The most memory that a call adds, its result included. None where that cannot be read.

    On a CPU it includes what the call has freed and the allocator has kept. A low
    `MALLOC_MMAP_THRESHOLD_`, such as 100000, leaves most of that out.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that the allocator has kept would be missed
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        return None
    before = int(_proc("self/status", "VmRSS") or 0)
    function()
    return max(0, int(_proc("self/status", "VmHWM") or 0) - before) * 1024


def _copy_rate(source: Tensor, device: torch.device) -> float:
    """Bytes copied each second. Many copies are queued at once, so that launching costs nothing."""
    target = torch.ones_like(source, device=device)
    copy = functools.partial(target.copy_, source, non_blocking=True)
    calls = 20 if device.type == "cuda" else 1
    return source.numel() * 4 / min(_back_to_back(copy, device, calls) for _ in range(7))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written each second, by a copy too large for the caches."""
    return 2 * _copy_rate(torch.ones(2**26, dtype=torch.int32, device=device), device)


def host_bandwidth(device: torch.device) -> float | None:
    """Bytes that reach a GPU from pinned memory each second."""
    if device.type != "cuda":
        return None
    return _copy_rate(torch.ones(2**24, dtype=torch.int32, device="cpu").pin_memory(), device)

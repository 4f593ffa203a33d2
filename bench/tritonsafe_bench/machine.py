"""The hardware: what it is, its memory, and its clock."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import time
from pathlib import Path
from typing import Any, Callable

import torch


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


def seconds(function: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    """The time of one call, from a run of `calls`, with the device idle before and after."""
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def peak_bytes(function: Callable[[], Any], device: torch.device) -> int | None:
    """The most memory that a call adds, its result included. None where that cannot be read."""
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


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written each second, by a copy too large for the caches."""
    source = torch.ones(2**26, dtype=torch.int32, device=device)
    target = source.clone()
    return 8 * len(source) / min(seconds(lambda: target.copy_(source), device) for _ in range(7))

"""Whether the stock code would run out of memory, without trying it.

Trying is not always safe on a GPU either. Windows and WSL spill into the host's memory and crawl,
and a device that shares the host's memory can hang.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from tritonsafe._dispatch import host_memory
from tritonsafe_kernels.errors import ignoring


def has_room(size: float, device: torch.device) -> bool:
    """A GPU is asked anew each time, since one batch can take most of what the last one left."""
    if device.type == "cpu":
        return size < host_memory.free_address_space() and host_memory.is_free(size)
    with ignoring(AssertionError, AttributeError, RuntimeError, ValueError):
        gpu = getattr(torch, device.type)
        if device.type == "mps":
            return bool(size < gpu.recommended_max_memory() - gpu.current_allocated_memory())
        return _has_room_on_gpu(size, gpu, device.index)
    return size < math.inf  # the device does not say


def _has_room_on_gpu(size: float, gpu: Any, index: int) -> bool:
    """`gpu` is a module such as `torch.cuda`. This needs no sync."""
    statistics = gpu.memory_stats_as_nested_dict(index)
    reserved, allocated, gap_bytes, gaps = (
        statistics[name]["all"]["current"] if name in statistics else 0  # Intel's has no gaps
        for name in ("reserved_bytes", "allocated_bytes", "inactive_split_bytes", "inactive_split")
    )
    # torch cannot give back the gaps between live tensors, but some gap has their mean size.
    releasable = reserved - allocated - gap_bytes
    if size < max(releasable, gap_bytes / max(gaps, 1)):
        return True
    free, total = gpu.mem_get_info(index)
    share = getattr(gpu, "get_per_process_memory_fraction", lambda _: 1)(index)
    return bool(size < releasable + min(free, share * total - reserved))

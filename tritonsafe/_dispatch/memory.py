"""Whether an allocation will fit, found without trying it.

Trying is not always safe. Linux kills a process that takes too much of the host's memory. A GPU on
Windows spills into the host's memory and crawls, and a device that shares that memory can hang.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from tritonsafe._dispatch import host_memory
from tritonsafe_kernels.errors import ignoring

#: Fewer bytes than this are taken to be free, which spares ordinary calls the question.
_SMALL = 2**24


def fits(size: float, device: torch.device) -> bool:
    """Whether `size` bytes are free. `math.inf` stands for a call that fails with any amount."""
    return size < _SMALL or (size < math.inf and _is_free(size, device))


def is_safe_to_try(size: float, device: torch.device) -> bool:
    """Whether a lack of `size` bytes would raise an error, and not get the process killed."""
    if size == math.inf:
        return False
    return device.type != "cpu" or size < _SMALL or host_memory.is_free(size)


def _is_free(size: float, device: torch.device) -> bool:
    """A GPU is asked anew each time, since one batch can take most of what the last one left."""
    if device.type == "cpu":
        return size < host_memory.free_address_space() and host_memory.is_free(size)
    with ignoring(AssertionError, AttributeError, RuntimeError, ValueError):
        gpu = getattr(torch, device.type)
        if device.type == "mps":
            return bool(size < gpu.recommended_max_memory() - gpu.current_allocated_memory())
        return _is_free_on_gpu(size, gpu, device.index)
    return True  # the device does not say


def _is_free_on_gpu(size: float, gpu: Any, index: int) -> bool:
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

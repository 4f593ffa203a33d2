"""Whether the stock code would run out of memory, without trying it.

Trying is not always safe on a GPU either. Windows and WSL spill into the host's memory and crawl,
and a device that shares the host's memory can hang.
"""

from __future__ import annotations

import math

import torch

from tritonsafe._dispatch import host_memory
from tritonsafe_kernels.errors import ignoring


def has_room(size: float, device: torch.device) -> bool:
    if device.type == "cpu":
        is_addressable = size < host_memory.free_address_space()
        return is_addressable and host_memory.is_under(size, host_memory.free_bytes)
    return host_memory.is_under(size, _free_on_gpu, device.type, device.index)


def _free_on_gpu(kind: str, index: int) -> float:
    """Infinite where it is not known. It includes torch's cache, and needs no sync."""
    with ignoring(AssertionError, AttributeError, RuntimeError, ValueError):
        gpu = getattr(torch, kind)
        if kind == "mps":
            return float(gpu.recommended_max_memory() - gpu.current_allocated_memory())
        free, total = gpu.mem_get_info(index)
        share = getattr(gpu, "get_per_process_memory_fraction", lambda _: 1)(index)
        most = min(free + gpu.memory_reserved(index), share * total)
        return float(most - gpu.memory_allocated(index))
    return math.inf

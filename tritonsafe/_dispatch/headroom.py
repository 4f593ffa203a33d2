"""Whether the stock code would have run out of memory, had it been tried."""

from __future__ import annotations

import contextlib
import math

import torch

from tritonsafe._dispatch import host_memory


def has_room(size: float, device: torch.device) -> bool:
    if device.type == "cpu":
        is_addressable = size < host_memory.free_address_space()
        return is_addressable and host_memory.is_under(size, host_memory.free_bytes)
    return device.type != "cuda" or host_memory.is_under(size, _free_on_gpu, device.index)


def _free_on_gpu(index: int) -> float:
    """Infinite where it is not known. It includes torch's cache, and needs no sync."""
    with contextlib.suppress(AssertionError, AttributeError, RuntimeError, ValueError):
        free, total = torch.cuda.mem_get_info(index)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(index)
        most = min(free + torch.cuda.memory_reserved(index), share * total)
        return float(most - torch.cuda.memory_allocated(index))
    return math.inf

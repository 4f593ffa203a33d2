"""Whether the stock code would have run out of memory, had it been tried."""

from __future__ import annotations

import contextlib
import functools
import math
import time

import torch

from tritonsafe._dispatch import host_memory


def has_room(size: float, device: torch.device) -> bool:
    """Reading the figure takes time, so a recent one will do if it is ample."""
    if device.type == "cpu" and size >= host_memory.free_address_space():
        return False
    return size < _free_in_second(device, int(time.monotonic())) / 2 or size < _free_bytes(device)


@functools.lru_cache(maxsize=16)
def _free_in_second(device: torch.device, _: int) -> float:
    return _free_bytes(device)


def _free_bytes(device: torch.device) -> float:
    """Infinite where it is not known. On a GPU it includes torch's cache, and needs no sync."""
    if device.type == "cpu":
        return host_memory.free_bytes()
    if device.type == "cuda":
        with contextlib.suppress(AssertionError, AttributeError, RuntimeError, ValueError):
            free, total = torch.cuda.mem_get_info(device.index)
            share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(
                device.index
            )
            most = min(free + torch.cuda.memory_reserved(device.index), share * total)
            return float(most - torch.cuda.memory_allocated(device.index))
    return math.inf

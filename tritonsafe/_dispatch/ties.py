"""Whether `torch.topk` breaks ties as our kernels do, by taking the lowest indices."""

from __future__ import annotations

import functools
import re

import torch

#: The releases of torch in whose source that holds on NVIDIA's GPUs. On AMD's the choice varies.
_OLDEST, _NEWEST = (2, 1), (2, 16)

#: torch has one kernel for a few short rows, and another for long or many ones.
_SHAPES = (1, 70), (3, 2100), (1, 21_000), (210, 3100)


def are_lowest_first(device: torch.device, k: int) -> bool:
    """From torch 2.14, a k of 16, 32, or 64 and more may get another algorithm."""
    return 0 < k < 64 and k not in (16, 32) and _holds_on(device, k)


@functools.lru_cache(maxsize=None)
def _holds_on(device: torch.device, k: int) -> bool:
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if device.type != "cuda" or torch.version.hip or not _OLDEST <= version <= _NEWEST:
        return False
    for rows, length in _SHAPES:
        # Half of the k places go to the last values, and the rest tie with two thirds of the row.
        row = (torch.arange(length, device=device) % 3 > 0).float()
        row[length - k // 2 :] = 2
        expected = row.sort(descending=True, stable=True).indices[:k].sort().values
        for sign in (1, -1):
            found = (row * sign).repeat(rows, 1).topk(k, largest=sign > 0).indices
            if not (found.sort().values == expected).all():
                return False
    return True

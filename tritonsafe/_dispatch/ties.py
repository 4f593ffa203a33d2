"""Whether `torch.topk` breaks ties as our kernels do, by taking the lowest indices."""

from __future__ import annotations

import functools
import re

import torch

#: The releases of torch in whose source that holds on NVIDIA's GPUs. On AMD's the choice varies.
_OLDEST, _NEWEST = (2, 1), (2, 16)

#: torch has one kernel for a few short rows, and another for long or many ones.
_SHAPES = (1, 70), (3, 2100), (1, 21_000), (210, 3100)


def problem(device: torch.device, k: int) -> str | None:
    """Why a kernel cannot stand in for `torch.topk` with this `k` on a GPU, if it cannot."""
    return unknown_rule(k) or wrong_rule(device, k)


@functools.lru_cache(maxsize=None)
def unknown_rule(k: int) -> str | None:
    """From torch 2.14, a k of 16, 32, or 64 and more may get another algorithm."""
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if torch.version.hip:
        return "torch.topk breaks ties in no fixed way on AMD's GPUs"
    if not _OLDEST <= version <= _NEWEST:
        return f"it is not known how the topk of torch {torch.__version__} breaks ties"
    if not 0 < k < 64 or k in (16, 32):
        return f"it is not known how torch.topk breaks ties for a k of {k}"
    return None


@functools.lru_cache(maxsize=None)
def wrong_rule(device: torch.device, k: int) -> str | None:
    """Tries it on the device."""
    for rows, length in _SHAPES:
        # Half of the k places go to the last values, and the rest tie with two thirds of the row.
        row = (torch.arange(length, device=device) % 3 > 0).float()
        row[length - k // 2 :] = 2
        expected = row.sort(descending=True, stable=True).indices[:k].sort().values
        for sign in (1, -1):
            found = (row * sign).repeat(rows, 1).topk(k, largest=sign > 0).indices
            if not (found.sort().values == expected).all():
                return f"torch.topk does not take the lowest of tied indices on {device}"
    return None

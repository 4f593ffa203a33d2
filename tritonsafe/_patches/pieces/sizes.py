"""How many rows a piece has."""

from __future__ import annotations

import math
from typing import Callable, TypeVar

import torch

from tritonsafe import _settings
from tritonsafe._patches.rescue import has_room
from tritonsafe_kernels.errors import is_out_of_memory

T = TypeVar("T")


def runs(count: int, most: int, least: int = 1) -> list[slice]:
    """Even runs of at most `most` rows, unless that would make them shorter than `least`."""
    parts = min(math.ceil(count / most), max(1, count // least))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def shrinking(attempt: Callable[[int], T], count: int, row_bytes: float, device: torch.device) -> T:
    """`attempt(most)`, with as many of `count` rows in a piece as the scratch bound allows.

    Less than that may be left, so pieces that run out of memory are made smaller.
    """
    most = max(1, min(int(_settings.current.scratch / max(1, row_bytes)), count))
    while most > 1 and not has_room(2 * most * row_bytes, device):
        most //= 2
    while True:
        try:
            return attempt(most)
        except Exception as error:
            if most == 1 or not is_out_of_memory(error):
                raise
        most = max(1, most // 4)

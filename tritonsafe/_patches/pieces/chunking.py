"""How many rows a piece has."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Container, TypeVar

import numpy as np
import torch

from tritonsafe import _settings
from tritonsafe._patches.rescue import has_room
from tritonsafe_kernels.errors import is_out_of_memory

T = TypeVar("T")


def risky_lengths(*values: Any) -> set[int]:
    """The lengths that a piece must not have if it goes to code that we do not know.

    They are 1, and those of the axes of `values`, which are arrays or hold some. Code may squeeze
    an axis of 1, or stop broadcasting when two shapes are equal, and no probe would show that.
    """
    found = {1}
    for value in values:
        if isinstance(value, (dict, list, tuple)):
            found |= risky_lengths(*(value.values() if isinstance(value, dict) else value[:16]))
        elif isinstance(value, (torch.Tensor, np.ndarray)):
            found.update(value.shape)
    return found - {0}


def next_safe(length: int, avoid: Container[int]) -> int:
    """The first length from that one up which is not to be avoided."""
    return next(x for x in itertools.count(length) if x not in avoid)


def padded(rows: torch.Tensor, avoid: Container[int]) -> torch.Tensor:
    """`rows`, followed by as many copies of the last as make its length safe."""
    extra = next_safe(len(rows), avoid) - len(rows)
    return torch.cat([rows, *[rows[-1:]] * extra]) if extra else rows


def runs(count: int, most: int, least: int = 1, avoid: Container[int] = ()) -> list[slice]:
    """Even runs of at most `most` rows, unless that would make them shorter than `least`.

    If one would have a length to `avoid`, they are shorter, or else longer. The whole is always
    safe, since the stock code would be given that too.
    """
    most_parts = max(1, count // least)
    parts = min(math.ceil(count / most), most_parts)
    if parts > 1:
        tried = itertools.chain(range(parts, most_parts + 1), range(parts - 1, 1, -1))
        safe = (x for x in tried if count // x not in avoid and math.ceil(count / x) not in avoid)
        parts = next(safe, 1)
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

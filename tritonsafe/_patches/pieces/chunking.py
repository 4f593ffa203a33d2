"""The one chunker: how many rows a piece has, and taking fewer if a piece runs out of memory."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from typing import Any, Callable, Container, Iterator, TypeVar

import numpy as np
import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch.memory import fits
from tritonsafe._errors import Mismatch
from tritonsafe_kernels.errors import is_out_of_memory

T = TypeVar("T")


class PieceTooLarge(Mismatch):
    """In the place of an error for lack of memory, where trying could get the process killed."""


class _Override(threading.local):
    scratch: int | None = None


_override = _Override()


def scratch_bytes() -> int:
    """The temporary memory that a piece may take, from `TRITONSAFE_SCRATCH_MB`."""
    return _settings.current.scratch if _override.scratch is None else _override.scratch


@contextlib.contextmanager
def limited_scratch(size: int) -> Iterator[None]:
    """Within this, a piece may take `size` bytes. So a probe is split, small though it is."""
    before, _override.scratch = _override.scratch, size
    try:
        yield
    finally:
        _override.scratch = before


def run_in_pieces(
    attempt: Callable[[int], T], count: int, row_bytes: float, device: torch.device, least: int = 1
) -> T:
    """`attempt(most)`, which works through `count` rows with at most `most` in a piece.

    `most` starts at what the scratch memory and the free memory allow. Each time that `attempt`
    runs out of memory, it is called again with a quarter of that, so it must leave no trace.
    If it does so with `least`, the error is raised.
    """
    most = max(least, min(int(scratch_bytes() / max(1, row_bytes)), count))
    while most > least and not fits(2 * most * row_bytes, device):
        most = max(least, most // 2)
    while True:
        try:
            return attempt(most)
        except Exception as error:
            if most == least or not (isinstance(error, PieceTooLarge) or is_out_of_memory(error)):
                raise
        most = max(least, most // 4)


def map_pieces(
    function: Callable[[slice], T],
    count: int,
    row_bytes: float,
    device: torch.device,
    avoid: Container[int] = (),
) -> list[T]:
    """`function(rows)` for each piece of `count` rows, through `run_in_pieces`."""

    def attempt(most: int) -> list[T]:
        return [function(rows) for rows in split_rows(count, most, avoid=avoid)]

    return run_in_pieces(attempt, count, row_bytes, device)


def split_rows(count: int, most: int, least: int = 1, avoid: Container[int] = ()) -> list[slice]:
    """Even pieces of at most `most` rows, unless that would make them shorter than `least`.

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


def risky_lengths(*values: Any) -> set[int]:
    """The lengths that a piece must not have if it goes to code that we do not know.

    They are 1, and those of the axes of `values`, which are arrays or hold some. Code may squeeze
    an axis of 1, or stop broadcasting when two shapes are equal, and no probe would show that.
    """
    found = {1}
    for value in values:
        if isinstance(value, (dict, list, tuple)):
            found |= risky_lengths(*(value.values() if isinstance(value, dict) else value[:16]))
        elif isinstance(value, (Tensor, np.ndarray)):
            found.update(value.shape)
    return found - {0}


def safe_length(length: int, avoid: Container[int]) -> int:
    """The first length from that one up which is not to be avoided."""
    return next(x for x in itertools.count(length) if x not in avoid)


def pad_to_safe_length(rows: Tensor, avoid: Container[int]) -> Tensor:
    """From `(n, ...)` to `(safe_length(n), ...)`, with copies of the last row."""
    extra = safe_length(len(rows), avoid) - len(rows)
    return torch.cat([rows, *[rows[-1:]] * extra]) if extra else rows

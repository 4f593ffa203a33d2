"""What the loader's steps on the points of polygons have in common."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from tritonsafe_plugins.common.memory import Array

FLOATS = np.dtype(np.float32), np.dtype(np.float64)

#: A trait of the first releases: a step gives float64, whatever it is given.
DOUBLES = "doubles"

#: The points that are worked on at once, which stay in the cache.
BLOCK_POINTS = 2**16


def blocks(polygons: int, length: int) -> Iterator[slice]:
    """Of that many polygons, which have `length` points each."""
    step = max(1, BLOCK_POINTS // max(1, length))
    return (slice(start, start + step) for start in range(0, polygons, step))


def has_negative_zero(floats: Array) -> bool:
    """Whether a minimum or a clip keeps its sign depends on which of NumPy's loops runs."""
    bits = floats.view(f"i{floats.itemsize}")
    return bool(bits.min(initial=0) == -(2 ** (8 * floats.itemsize - 1)))

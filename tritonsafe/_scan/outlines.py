"""What the checks need to know of polygons and rotated boxes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

#: An area below this share of the bounding box is rounding error.
_FLAT = 1e-7


class Outlines(NamedTuple):
    #: Whether each encloses no area, as when its points are on one line.
    is_flat: np.ndarray
    #: A hash of each one's points, whichever comes first.
    fingerprint: np.ndarray


def scrambled(bits: np.ndarray) -> np.ndarray:
    """A hash of each uint64."""
    mixed: np.ndarray = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    return mixed


def measure(points: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, Outlines]:
    """Takes the x, y of all outlines, `counts` for each. Returns their bounding boxes too."""
    ends = np.cumsum(counts)
    starts = ends - counts
    low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)

    x, y = (points - np.repeat(low, counts, axis=0)).T
    following = np.arange(1, len(points) + 1)
    following[ends - 1] = starts
    area = np.abs(np.add.reduceat(x * y[following] - y * x[following], starts)) / 2

    x_bits, y_bits = (points + 0.0).view(np.uint64).T  # adding makes -0.0 into 0.0
    mixed = scrambled(scrambled(x_bits) ^ y_bits)

    is_flat = area < _FLAT * (high - low).prod(axis=1)
    return np.hstack([low, high]), Outlines(is_flat, np.add.reduceat(mixed, starts))

"""Which rotated boxes are near enough for their ProbIoU to reach a threshold.

ProbIoU takes a box for a Gaussian, with a variance of side² / 12 along each side. It is 1 minus the
Hellinger distance, so it reaches t only if the Bhattacharyya distance is at most
B = -log(1 - (1 - t)²). That distance is at least dx² / 4(s1 + s2)², where dx is the gap between the
centres along any axis, and s1 and s2 are the deviations along it. So two boxes matter to each other
only if they meet when each reaches 2 sqrt(B) deviations from its centre.

This is bookkeeping on a few numbers for each box, and is done on the host.
"""

from __future__ import annotations

import math
from typing import Iterator

import numpy as np

from tritonsafe_plugins.common.memory import Array

#: Within these limits, float32 neither overflows nor comes near stock's epsilon of 1e-7, and
#: cancellation in a thin box's determinant moves the distance by under 5%. `reach` allows 15%.
_SHORTEST, _LONGEST, _THINNEST, _FARTHEST = 0.25, 1e5, 128, 1e9

#: Near 0, the rounding of ProbIoU itself could pass a threshold.
_LEAST_THRESHOLD = 1e-3

_EVERYWHERE = np.array([-1e30, -1e30, 1e30, 1e30])


def reach(boxes: Array, threshold: float) -> Array:
    """From `(n, 5)` boxes to `(4, n)` corners. One outside the limits reaches everywhere."""
    if not threshold >= _LEAST_THRESHOLD:
        return everywhere(len(boxes))
    distance = -math.log1p(-((1 - min(threshold, 1) + 1e-5) ** 2))
    deviations = 2 * math.sqrt(1.15 * distance + 0.05)
    with np.errstate(all="ignore"):
        x, y, width, height, angle = boxes.astype(np.float64).T
        cos, sin, scale = np.cos(angle), np.sin(angle), deviations / math.sqrt(12)
        dx = scale * np.hypot(width * cos, height * sin)
        dy = scale * np.hypot(width * sin, height * cos)
        short, long = np.minimum(width, height), np.maximum(width, height)
        is_regular = (short >= _SHORTEST) & (long <= np.minimum(short * _THINNEST, _LONGEST))
        is_regular &= abs(x) + abs(y) + abs(angle) <= _FARTHEST
        corners = np.stack([x - dx, y - dy, x + dx, y + dy])
    return np.where(is_regular, corners, _EVERYWHERE[:, None])


def everywhere(count: int) -> Array:
    return np.broadcast_to(_EVERYWHERE[:, None], (4, count))


def tiles(corners: Array, size: int) -> Iterator[tuple[Array, Array]]:
    """Parts the boxes into tiles of up to `size`, each with all the boxes that can meet it.

    Both are ascending indices, and the second ends at the tile's last. Halving by the corner that
    varies most keeps a tile's boxes alike in place and in size.
    """
    every = np.arange(corners.shape[1])
    pending = [(every, every)]
    while pending:
        tile, near = pending.pop()
        own = corners.take(tile, 1)
        least, most = own.min(1), own.max(1)
        near = near[: near.searchsorted(tile[-1], "right")]
        x1, y1, x2, y2 = corners.take(near, 1)
        near = near[(x1 <= most[2]) & (y1 <= most[3]) & (x2 >= least[0]) & (y2 >= least[1])]
        if len(tile) <= size:
            yield tile, near
            continue
        half = size * math.ceil(len(tile) / size / 2)
        order = own[(most - least).argmax()].argsort(kind="stable")
        pending += [(np.sort(tile[part]), near) for part in (order[:half], order[half:])]

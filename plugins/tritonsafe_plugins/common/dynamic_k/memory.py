"""Its memory model."""

from __future__ import annotations

import numpy as np

from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.memory import Array, Grid, Need, Peaks

#: YOLOX's and mmdet's.
SIM_OTA = Need(105, per_class=12, held=14)
#: A class takes 36 bytes with torch 2.1, and 28 with 2.10.
RTMDET = Need(44, per_class=32, held=44)


def peaks(boxes: Array, grid: Grid, need: Need, classes: int, radius: float) -> Peaks:
    """A candidate is in a box, or within `radius` strides of its centre."""
    count, is_near = boxes.shape[1], grid.depths(boxes) > 0
    if radius:
        is_near |= grid.depths(np.tile((boxes[:2] + boxes[2:]) / 2, (2, 1)), radius) > 0
    near = int(is_near.sum())
    stock = need.stock(count, grid.points, classes, candidates=near / grid.points)
    pairs = memory.in_one_turn(grid.depths(boxes, memory.UNTRAINED)[is_near].sum(), count, near)
    # The list with its IoUs and costs, and the temporary tensors of one piece of it.
    measuring = 24 * pairs + min(pairs, memory.PIECE / (200 + 4 * classes)) * (90 + 4 * classes)
    # Each candidate has a score, a chance and a cost for each class. The result is dense.
    lists = max(memory.LISTED * pairs, measuring) + 12 * near * classes
    return stock, max(lists, 100 * grid.points) if near else stock

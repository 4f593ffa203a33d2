"""Its memory model."""

from __future__ import annotations

import numpy as np

from tritonsafe_plugins.common.memory import SCRATCH, Array, Grid, Need, Peaks

USUAL, DETECTRON2 = Need(36), Need(24)


def peaks(boxes: Array, grid: Grid, need: Need, shapes: int, reach: float) -> Peaks:
    """Each point has anchors of `shapes` shapes, which reach up to `reach` strides from it."""
    anchors = shapes * grid.points
    # Ours has fixed buffers, the anchors in tiles, and a bounded list of the tiles that boxes
    # touch. A tile is a strip of 64 anchors, so it reaches further along a row.
    strip = 64 / shapes
    touches = grid.pairs(boxes, np.array([[reach + strip / 2], [reach]], np.float32)) / strip
    return need.stock(boxes.shape[1], anchors), 4e6 + 45 * anchors + min(40 * touches, SCRATCH / 8)

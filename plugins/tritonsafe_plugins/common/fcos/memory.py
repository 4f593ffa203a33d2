"""Its memory model."""

from __future__ import annotations

from tritonsafe_plugins.common.memory import LISTED, Array, Grid, Need, Peaks, in_one_turn

MMDET, TORCHVISION = Need(50), Need(36)


def peaks(boxes: Array, grid: Grid, need: Need) -> Peaks:
    """Ours has the points in each box, the dense targets, and the buffers of the search."""
    pairs = in_one_turn(grid.pairs(boxes), boxes.shape[1], grid.points)
    return need.stock(boxes.shape[1], grid.points), LISTED * pairs + 70 * grid.points + 5e5

"""Its memory model."""

from __future__ import annotations

from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.memory import Array, Grid, Need, Peaks

NEED = Need(36)


def atss(boxes: Array, grid: Grid) -> Peaks:
    """Ours has the distances of a piece, and then the overlaps of 9 picks on each level."""
    count = boxes.shape[1]
    distances, picks = min(8 * count * grid.points, memory.PIECE), count * 9 * len(grid.strides)
    return NEED.stock(count, grid.points), max(distances + 8 * picks, 100 * picks)


def tood(boxes: Array, grid: Grid) -> Peaks:
    """Ours has the list with one piece's temporary tensors, and then the choice of the best."""
    pairs = memory.in_one_turn(grid.pairs(boxes, memory.UNTRAINED), boxes.shape[1], grid.points)
    measuring = 16 * pairs + 76 * min(pairs, memory.PIECE / 200)
    return NEED.stock(boxes.shape[1], grid.points), max(measuring, 54 * pairs)

"""Its memory model."""

from __future__ import annotations

from tritonsafe_plugins._families import memory
from tritonsafe_plugins._families.memory import Array, Grid, Need, Peaks

NEED = Need(36)


def atss(boxes: Array, grid: Grid) -> Peaks:
    """Ours has the distances of a piece, and then the overlaps of 9 picks on each level."""
    count = boxes.shape[1]
    distances, picks = min(8 * count * grid.points, memory.PIECE), count * 9 * len(grid.strides)
    return NEED.stock(count, grid.points), max(distances + 8 * picks, 100 * picks)


def tood(boxes: Array, grid: Grid) -> Peaks:
    pairs = memory.in_one_turn(grid.pairs(boxes, memory.UNTRAINED), boxes.shape[1], grid.points)
    return NEED.stock(boxes.shape[1], grid.points), max(54 * pairs, memory.measuring(pairs))

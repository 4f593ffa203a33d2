"""Its memory model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tritonsafe_plugins.common.memory import SCRATCH, UNTRAINED, Array, Grid, Peaks


class BatchNeed(NamedTuple):
    """A stock assigner that takes a padded batch, as measured."""

    #: Peak bytes for each box and anchor, and those still `held` beside the dense targets.
    per_pair: float
    held: float = 10
    #: The targets' bytes for each anchor and class.
    per_class: float = 9

    def stock(self, images: int, boxes: int, anchors: int, classes: int, ious: float = 0) -> float:
        """`ious` is the bytes for the overlaps of the pairs, which only the labels can tell."""
        padded = images * boxes * anchors
        targets = self.held * padded + images * anchors * (40 + self.per_class * classes)
        return max(self.per_pair * padded, 4 * padded + ious, targets)


#: ultralytics' assigner measures a list of pairs, or fills matrices, or compares all pairs.
YOLO, YOLO_ROTATED, YOLO_DENSE, YOLO_ALL_PAIRS = map(BatchNeed, (19, 25, 32, 110))
#: Its one-hot targets are int64.
YOLO_NAS = BatchNeed(130, held=40, per_class=16)


def enlarged(boxes: Array) -> tuple[Array, Array]:
    """Their corners and sides, once ultralytics has grown them so that none misses every anchor."""
    centres, sides = (boxes[:2] + boxes[2:]) / 2, np.maximum(boxes[2:] - boxes[:2], 16)
    return np.concatenate([centres - sides / 2, centres + sides / 2]), sides


def yolo(images: list[Array], grid: Grid, classes: int, rotated: bool) -> Peaks:
    most, boxes = max(x.shape[1] for x in images), np.concatenate(images, 1)
    sides, (corners, grown) = boxes[2:] - boxes[:2], enlarged(boxes)
    inside = grid.pairs(corners)
    # Stock and ours take these pairs' IoUs at once. A rotated box holds only some of them.
    need, ious = (YOLO_ROTATED, inside * 80) if rotated else (YOLO, inside * 137)
    stock = need.stock(len(images), most, grid.points, classes, ious)
    # A thin box with fewer than k anchors has a CIoU of 0 with some. That tie needs its whole row.
    tied = 0 if rotated else np.count_nonzero((sides.min(0) < 7) & (grown.prod(0) < 500))
    rows = min(4 * tied * grid.points, SCRATCH) + ious / 2
    return stock, max(rows, _ours(ious, len(images) * grid.points, classes)) if most else stock


def yolo_nas(images: list[Array], grid: Grid, classes: int) -> Peaks:
    most = max(x.shape[1] for x in images)
    stock = YOLO_NAS.stock(len(images), most, grid.points, classes)
    pairs = sum(grid.pairs(boxes, UNTRAINED) for boxes in images)
    return stock, _ours(116 * pairs, len(images) * grid.points, classes) if most else stock


def _ours(lists: float, cells: int, classes: int) -> float:
    """A third of the lists' peak is still held when the dense targets are made."""
    return max(lists, lists / 3 + cells * (64 + 4 * classes))

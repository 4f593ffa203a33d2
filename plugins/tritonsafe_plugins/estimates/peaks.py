"""The peak memory of each step, with the framework's code and with ours, from a data set's labels.

The figures are for float32 on a CPU, at the start of training. `boxes` are `(4, n)`, in pixels.
"""

from __future__ import annotations

from typing import Iterator, Sequence, Tuple

import numpy as np

from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.memory import CACHE_BYTES, Array, PerImage

#: Stock's bytes and ours.
Peaks = Tuple[float, float]

#: An untrained model's boxes reach this many strides from their anchors.
UNTRAINED = 7.5
#: The default of `TRITONSAFE_SCRATCH_MB`, in bytes.
SCRATCH = 2**28
#: For each pair in a list from which `best_pairs` chooses: 58 bytes, or 77 before torch 2.2.
LISTED = 66
#: What our DETR matcher takes for each box and query of its own image.
_DETR_BLOCKS = 35


def in_one_turn(pairs: float, boxes: int, anchors: int) -> float:
    """A crowd is listed some boxes at a time."""
    return pairs * min(1, SCRATCH / 4 / max(1, boxes * anchors))


class Grid:
    """A point at the centre of each cell of a square image, for each stride. It counts pairs.

    `boxes` are `(4, n)`, in pixels. A point meets those that are within `reach` strides of it.
    That may be `(2, 1)`, for x and y.
    """

    def __init__(self, size: int, strides: Sequence[int]) -> None:
        self.strides, self.sides = strides, [-(-size // stride) for stride in strides]
        self.points = sum(side**2 for side in self.sides)

    def pairs(self, boxes: Array, reach: float | Array = 0) -> float:
        spans = (end - first for _, first, end in self._cells(boxes, reach))
        return sum(float((width * height).sum()) for width, height in spans)

    def depths(self, boxes: Array, reach: float = 0) -> Array:
        """For each point, the number of boxes that it meets."""
        levels = []
        for side, first, end in self._cells(boxes, reach):
            (x1, y1), (x2, y2), width = first.astype(np.intp), end.astype(np.intp), side + 1
            # Each box marks its corners, and the running sums fill it in.
            marks = np.zeros(width**2, np.intp)
            for x, y, sign in ((x1, y1, 1), (x2, y1, -1), (x1, y2, -1), (x2, y2, 1)):
                marks += sign * np.bincount(y * width + x, minlength=width**2)
            levels.append(marks.reshape(width, width).cumsum(0).cumsum(1)[:side, :side].ravel())
        return np.concatenate(levels)

    def _cells(self, boxes: Array, reach: float | Array) -> Iterator[tuple[int, Array, Array]]:
        """For each level: its side, each box's first column and row, and those after its last."""
        for stride, side in zip(self.strides, self.sides):
            first = np.floor(boxes[:2] / stride + (0.5 - reach)).clip(0, side)
            end = np.ceil(boxes[2:] / stride + (reach - 0.5)).clip(0, side)
            yield side, first, np.maximum(first, end)


def matcher(boxes: Array, grid: Grid, model: PerImage, shapes: int, reach: float) -> Peaks:
    """Each point has anchors of `shapes` shapes, which reach up to `reach` strides from it."""
    anchors = shapes * grid.points
    # Ours has fixed buffers, the anchors in tiles, and a bounded list of the tiles that boxes
    # touch. A tile is a strip of 64 anchors, so it reaches further along a row.
    strip = 64 / shapes
    touches = grid.pairs(boxes, np.array([[reach + strip / 2], [reach]], np.float32)) / strip
    return model.peak(boxes.shape[1], anchors), 4e6 + 45 * anchors + min(40 * touches, SCRATCH / 8)


def fcos(boxes: Array, grid: Grid, model: PerImage) -> Peaks:
    """Ours has the points in each box, the dense targets, and the buffers of the search."""
    pairs = in_one_turn(grid.pairs(boxes), boxes.shape[1], grid.points)
    return model.peak(boxes.shape[1], grid.points), LISTED * pairs + 70 * grid.points + 5e5


def atss(boxes: Array, grid: Grid) -> Peaks:
    """Ours has the distances of a piece, and then the overlaps of 9 picks on each level."""
    count = boxes.shape[1]
    distances, picks = min(8 * count * grid.points, CACHE_BYTES), count * 9 * len(grid.strides)
    return memory.FIXED_K.peak(count, grid.points), max(distances + 8 * picks, 100 * picks)


def tood(boxes: Array, grid: Grid) -> Peaks:
    """Ours has the list with one piece's temporary tensors, and then the choice of the best."""
    pairs = in_one_turn(grid.pairs(boxes, UNTRAINED), boxes.shape[1], grid.points)
    measuring = 16 * pairs + 76 * min(pairs, CACHE_BYTES / 200)
    return memory.FIXED_K.peak(boxes.shape[1], grid.points), max(measuring, 54 * pairs)


def dynamic_k(boxes: Array, grid: Grid, model: PerImage, classes: int, radius: float) -> Peaks:
    """A candidate is in a box, or within `radius` strides of its centre."""
    count, is_near = boxes.shape[1], grid.depths(boxes) > 0
    if radius:
        is_near |= grid.depths(np.tile((boxes[:2] + boxes[2:]) / 2, (2, 1)), radius) > 0
    near = int(is_near.sum())
    stock = model.peak(count, grid.points, classes, candidates=near / grid.points)
    pairs = in_one_turn(grid.depths(boxes, UNTRAINED)[is_near].sum(), count, near)
    # The list with its IoUs and costs, and the temporary tensors of one piece of it.
    measuring = 24 * pairs + min(pairs, CACHE_BYTES / (200 + 4 * classes)) * (90 + 4 * classes)
    # Each candidate has a score, a chance and a cost for each class. The result is dense.
    lists = max(LISTED * pairs, measuring) + 12 * near * classes
    return stock, max(lists, 100 * grid.points) if near else stock


def _enlarged(boxes: Array) -> tuple[Array, Array]:
    """Their corners and sides, once ultralytics has grown them so that none misses every anchor."""
    centres, sides = (boxes[:2] + boxes[2:]) / 2, np.maximum(boxes[2:] - boxes[:2], 16)
    return np.concatenate([centres - sides / 2, centres + sides / 2]), sides


def yolo(images: list[Array], grid: Grid, classes: int, rotated: bool) -> Peaks:
    most, boxes = max(x.shape[1] for x in images), np.concatenate(images, 1)
    sides, (corners, grown) = boxes[2:] - boxes[:2], _enlarged(boxes)
    inside = grid.pairs(corners)
    # Stock and ours take these pairs' IoUs at once. A rotated box holds only some of them.
    model, ious = (memory.YOLO_ROTATED, inside * 80) if rotated else (memory.YOLO, inside * 137)
    stock = model.peak(len(images), most, grid.points, classes, ious)
    # A thin box with fewer than k anchors has a CIoU of 0 with some. That tie needs its whole row.
    tied = 0 if rotated else np.count_nonzero((sides.min(0) < 7) & (grown.prod(0) < 500))
    rows = min(4 * tied * grid.points, SCRATCH) + ious / 2
    return stock, max(
        rows, _of_task_aligned(ious, len(images) * grid.points, classes)
    ) if most else stock


def yolo_nas(images: list[Array], grid: Grid, classes: int) -> Peaks:
    most = max(x.shape[1] for x in images)
    stock = memory.YOLO_NAS.peak(len(images), most, grid.points, classes)
    pairs = sum(grid.pairs(boxes, UNTRAINED) for boxes in images)
    return stock, _of_task_aligned(
        116 * pairs, len(images) * grid.points, classes
    ) if most else stock


def _of_task_aligned(lists: float, cells: int, classes: int) -> float:
    """A third of the lists' peak is still held when the dense targets are made."""
    return max(lists, lists / 3 + cells * (64 + 4 * classes))


def _positives(boxes: Array, grid: Grid) -> float:
    """Each box takes up to ten anchors. Boxes that overlap take some of the same."""
    corners, sides = _enlarged(boxes)
    covered = np.count_nonzero(grid.depths(corners))
    taken = np.minimum(10, sides.prod(0) * sum(stride**-2 for stride in grid.strides)).sum()
    return float(covered * -np.expm1(-taken / max(1, covered)))


def yolo_mask_losses(images: list[Array], grid: Grid, pixels: int) -> tuple[float, float]:
    """YOLOv8's and YOLO11's, and YOLO26's, which has two heads and compares masks to assign."""
    positives = [_positives(boxes, grid) for boxes in images]
    kept, working = memory.YOLO_MASK_LOSS
    objects = sum(boxes.shape[1] for boxes in images)
    earlier = kept * sum(positives) + working * max(positives)
    return pixels * earlier, pixels * (30 * sum(positives) + 8 * objects)


def resizing_masks(objects: int, width: float, height: float, size: int) -> float:
    """torchvision makes floats of one image's masks, at both sizes."""
    return objects * width * height * (4 + 4.5 * (size / max(width, height)) ** 2)


def denoising_groups(most: int) -> int:
    """Each group has two queries for each box of the fullest image."""
    return max(1, 100 // most) if most else 0


def detr_loss(counts: list[int], queries: int, layers: int, classes: int) -> tuple[float, float]:
    """Stock's peak and ours for RT-DETR's whole loss. Stock keeps a matrix for each layer."""
    groups = denoising_groups(max(counts))
    matched, noised = sum(min(count, queries) for count in counts), sum(counts) * groups
    rows = len(counts) * ((layers + 1) * queries + layers * 2 * max(counts) * groups)
    scores = rows * (20 + 11 * classes)
    matrices = 50 * ((layers + 1) * matched**2 + layers * noised**2)
    stock = max(memory.detr_matcher(len(counts) * queries, sum(counts)), matrices + scores)
    return stock, max(_DETR_BLOCKS * queries * sum(counts), scores)


def grouped_matcher(counts: list[int], queries: int) -> tuple[float, float]:
    """Stock's peak and ours for rfdetr's before 1.9.2, where `queries` are those of all groups."""
    return 50 * len(counts) * queries * sum(counts), _DETR_BLOCKS * queries * sum(counts)

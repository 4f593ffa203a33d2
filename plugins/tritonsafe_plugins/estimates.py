"""The peak memory of each family's assigner on a batch, from its labels alone and without torch.

The figures are for float32 on a CPU, at the start of training. A call has phases, each of which
frees most of what the last one made, so its peak is the greatest of a few terms.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence, Tuple

import numpy as np

from tritonsafe_plugins._families import stock_memory as needs
from tritonsafe_plugins._families.grids import Array, Grid

#: An untrained model's boxes reach this many strides from their anchors.
_UNTRAINED = 7.5

#: The default of `TRITONSAFE_SCRATCH_MB`, and the size of a piece on a CPU.
_SCRATCH, _PIECE = 2**28, 2**24

#: For each pair in a list from which `best_pairs` chooses: 58 bytes, or 77 before torch 2.2.
_LISTED = 66


#: Stock's and ours.
_Peaks = Tuple[float, float]


class Estimate(NamedTuple):
    family: str
    #: Peak bytes, with the framework's own code, and with the plugin, which takes a way that fits.
    stock: float
    ours: float


def for_batch(
    images: Sequence[Array], size: int, classes: int, rotated: bool = False
) -> list[Estimate]:
    """One estimate for each family. One that takes an image at a time has its costliest image's.

    Args:
        images: For each, `(n, 4)` finite x1, y1, x2, y2, as shares of its longer side. For a
            rotated box they are those of its bounding box.
        size: The side in pixels of the square to which images are scaled and padded.
        classes: The number of classes.
        rotated: Whether the boxes are. Only ultralytics trains on them as they are.
    """
    # The clip keeps areas finite. No anchor reaches that far.
    pixels = [(np.clip(x, -1e3, 1e3).T * size).astype(np.float32, order="C") for x in images]
    pixels = pixels or [np.zeros((4, 0), np.float32)]
    three, five = Grid(size, (8, 16, 32)), Grid(size, (8, 16, 32, 64, 128))
    rpn = Grid(size, (4, 8, 16, 32, 64))

    def costliest(peaks: Callable[..., _Peaks], *args: Any) -> _Peaks:
        stock, ours = zip(*(peaks(boxes, *args) for boxes in pixels))
        return max(stock), max(ours)

    yolo = "ultralytics YOLO OBB" if rotated else "ultralytics YOLO"
    rows = {
        yolo: _ultralytics(pixels, three, classes, rotated),
        "YOLO-NAS": _yolo_nas(pixels, three, classes),
        "YOLOX, mmdet SimOTA": costliest(_dynamic_k, three, needs.SIM_OTA, classes, 2.5),
        "RTMDet": costliest(_dynamic_k, three, needs.RTMDET, classes, 0),
        "ATSS": costliest(_atss, five),
        "TOOD": costliest(_tood, five),
        "mmdet FCOS": costliest(_fcos, five, needs.MMDET_FCOS),
        "torchvision FCOS": costliest(_fcos, five, needs.TORCHVISION_FCOS),
    }
    matchers = {"detectron2": needs.DETECTRON2_MATCHING, "torchvision, mmdet": needs.MATCHING}
    for name, need in matchers.items():
        rows[f"{name} R-CNN"] = costliest(_matching, rpn, need, 3, 5.6)
        rows[f"{name} RetinaNet"] = costliest(_matching, five, need, 9, 4.5)
    return [Estimate(family, float(peaks[0]), float(min(peaks))) for family, peaks in rows.items()]


def _ultralytics(images: list[Array], grid: Grid, classes: int, rotated: bool) -> _Peaks:
    need = needs.YOLO_ROTATED if rotated else needs.YOLO
    most, cells = max(x.shape[1] for x in images), len(images) * grid.points
    boxes = np.concatenate(images, 1)
    centres, sides = (boxes[:2] + boxes[2:]) / 2, boxes[2:] - boxes[:2]
    grown = np.maximum(sides, 16)  # so that no box misses every anchor
    inside = grid.pairs(np.concatenate([centres - grown / 2, centres + grown / 2]))
    # Stock and ours take these pairs' IoUs at once. A rotated box holds only some of them.
    overlaps = inside * (80 if rotated else 137)

    # Some of stock's padded tensors are still held beside those, and beside the dense targets.
    padded = most * cells
    targets = 10 * padded + cells * (40 + 9 * classes)
    stock = max(need.per_pair * padded, 4 * padded + overlaps, targets)
    if not most:
        return stock, stock
    # A thin box with fewer than k anchors has a CIoU of 0 with some. That tie needs its whole row.
    tied = 0 if rotated else np.count_nonzero((sides.min(0) < 7) & (grown.prod(0) < 500))
    rows = min(4 * tied * grid.points, _SCRATCH) + overlaps / 2
    return stock, max(rows, _task_aligned(overlaps, cells, classes))


def _yolo_nas(images: list[Array], grid: Grid, classes: int) -> _Peaks:
    need = needs.YOLO_NAS
    most, cells = max(x.shape[1] for x in images), len(images) * grid.points
    padded = most * cells
    # With few boxes, stock's peak is its one-hot targets, which are int64.
    stock = max(need.per_pair * padded, 40 * padded + cells * (40 + 16 * classes))
    if not most:
        return stock, stock
    pairs = sum(grid.pairs(boxes, _UNTRAINED) for boxes in images)
    return stock, _task_aligned(116 * pairs, cells, classes)


def _task_aligned(lists: float, cells: int, classes: int) -> float:
    """A third of the lists' peak is still held when the dense targets are made."""
    return max(lists, lists / 3 + cells * (64 + 4 * classes))


def _dynamic_k(boxes: Array, grid: Grid, need: needs.Need, classes: int, radius: float) -> _Peaks:
    """A candidate is in a box, or within `radius` strides of its centre."""
    count = boxes.shape[1]
    is_near = grid.depths(boxes) > 0
    if radius:
        is_near |= grid.depths(np.tile((boxes[:2] + boxes[2:]) / 2, (2, 1)), radius) > 0
    near, dense = int(is_near.sum()), count * grid.points
    stock = dense * need.with_classes(classes, near / grid.points)
    if not near:
        return stock, stock
    pairs = _in_one_turn(grid.depths(boxes, _UNTRAINED)[is_near].sum(), count, near)
    # Each candidate has a score, a chance and a cost for each class. The result is dense.
    lists = max(_LISTED * pairs, _measuring(pairs, classes)) + 12 * near * classes
    return stock, max(lists, 100 * grid.points)


def _atss(boxes: Array, grid: Grid) -> _Peaks:
    """Ours has the distances of a piece, and then the overlaps of 9 picks on each level."""
    count = boxes.shape[1]
    distances, picks = min(8 * count * grid.points, _PIECE), count * 9 * len(grid.strides)
    return _one_image(needs.ATSS_AND_TOOD, grid, count, max(distances + 8 * picks, 100 * picks))


def _tood(boxes: Array, grid: Grid) -> _Peaks:
    count = boxes.shape[1]
    pairs = _in_one_turn(grid.pairs(boxes, _UNTRAINED), count, grid.points)
    return _one_image(needs.ATSS_AND_TOOD, grid, count, max(54 * pairs, _measuring(pairs)))


def _fcos(boxes: Array, grid: Grid, need: needs.Need) -> _Peaks:
    """Ours has the points in each box, the dense targets, and the buffers of the search."""
    count = boxes.shape[1]
    pairs = _in_one_turn(grid.pairs(boxes), count, grid.points)
    return _one_image(need, grid, count, _LISTED * pairs + 70 * grid.points + 5e5)


def _one_image(need: needs.Need, grid: Grid, count: int, ours: float) -> _Peaks:
    return count * grid.points * need.per_pair, ours


def _in_one_turn(pairs: float, boxes: int, anchors: int) -> float:
    """A crowd is listed some boxes at a time."""
    return pairs * min(1, _SCRATCH / 4 / max(1, boxes * anchors))


def _measuring(pairs: float, classes: int = 0) -> float:
    """The list with its IoUs and costs, and the temporary tensors of one piece of it."""
    return 24 * pairs + min(pairs, _PIECE / (200 + 4 * classes)) * (90 + 4 * classes)


def _matching(boxes: Array, grid: Grid, need: needs.Need, shapes: int, reach: float) -> _Peaks:
    """Each point has anchors of `shapes` shapes, which reach up to `reach` strides from it."""
    count, anchors = boxes.shape[1], shapes * grid.points
    stock = count * anchors * need.per_pair
    # Ours has fixed buffers, the anchors in tiles, and a bounded list of the tiles that boxes
    # touch. A tile is a strip of 64 anchors, so it reaches further along a row.
    strip = 64 / shapes
    touches = grid.pairs(boxes, np.array([[reach + strip / 2], [reach]], np.float32)) / strip
    return stock, 4e6 + 45 * anchors + min(40 * touches, _SCRATCH / 8)

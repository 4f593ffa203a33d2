"""What the families' memory models share. The plugins and `scan` both read them.

The figures are for float32 on a CPU, at the start of training. A call has phases, each of which
frees most of what the last one made, so its peak is the greatest of a few terms.
"""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Sequence, Tuple

import numpy as np
from numpy.typing import NDArray

from tritonsafe._settings import Settings

Array = NDArray[Any]

#: Stock's bytes and ours.
Peaks = Tuple[float, float]

#: An untrained model's boxes reach this many strides from their anchors.
UNTRAINED = 7.5

SCRATCH = Settings().scratch

#: On a CPU, temporary tensors of more bytes than this fall out of cache.
PIECE = 2**24

#: For each pair in a list from which `best_pairs` chooses: 58 bytes, or 77 before torch 2.2.
LISTED = 66


class Need(NamedTuple):
    """A stock assigner that takes one image, as measured."""

    #: Peak bytes for each box and anchor.
    per_pair: float
    #: The class costs are a later peak: `per_class` for each box, candidate and class, on top of
    #: what is still `held` for each box and anchor.
    per_class: float = 0
    held: float = 0

    def stock(self, boxes: int, anchors: int, classes: int = 0, candidates: float = 1) -> float:
        """`candidates` is the share of the anchors that are near any box."""
        with_classes = self.held + self.per_class * classes * candidates
        return boxes * anchors * max(self.per_pair, with_classes)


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

"""Counting the boxes and anchors that meet, without listing them and without torch."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Grid:
    """A point at the centre of each cell of a square image, for each stride.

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

"""Small inputs on which matchers that differ give different results."""

from __future__ import annotations

from fractions import Fraction
from typing import Iterator, Sequence

import torch
from torch import Tensor


def boxes_and_anchors(
    thresholds: Sequence[float], pad: int, columns: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Boxes and anchors with ties, duplicates, and overlaps in every band and on each threshold.

    Then the same with a box that overlaps nothing, and so ties with every anchor; and then with
    every box's best anchor late in the list.
    """
    step = torch.arange(160, dtype=torch.float32, device="cpu")
    x, y = step * 1.7 + 0.1, step % 3 * 0.9
    anchors = torch.stack([x, y, x + 30.3 + step % 2, y + 20.7], 1)
    anchors[101] = anchors[100]
    slivers = torch.stack([x, y, x + 4, y + 20], 1)[[5, 100, 140]]
    boxes = torch.cat([anchors[[40, 40, 75]], anchors[[20, 42]] + 1.3, slivers])
    more_boxes, more_anchors = on_thresholds(thresholds, pad)
    boxes, anchors = torch.cat([boxes, more_boxes]), torch.cat([anchors, more_anchors])
    with_lone_box = torch.cat([boxes[:2], boxes[:1] - 900, boxes[2:]])
    after_others = torch.cat([anchors[:160] - 500, anchors.flip(0)])
    for some, among in ((boxes, anchors), (with_lone_box, anchors), (boxes, after_others)):
        yield with_columns(some, columns), with_columns(among, columns)


def on_thresholds(thresholds: Sequence[float], pad: int, top: int = 100) -> tuple[Tensor, Tensor]:
    """Boxes and anchors of whole numbers, in strips one unit high that start at `top`.

    Each threshold has two strips. In the first, anchors overlap a box by exactly that, by just more
    and less, and fully. In the second, that is the box's best overlap.
    """
    boxes, anchors = [], []
    for number, threshold in enumerate(sorted({t for t in thresholds if 0 < t < 1})):
        ratio = Fraction(threshold).limit_denominator(2**20)
        scale = 2**20 // ratio.denominator
        part, whole = ratio.numerator * scale, ratio.denominator * scale
        for row, widths in enumerate([(part, part - 1, part + 1, whole), (part,)]):
            y = top + 8 * number + 4 * row
            boxes.append([0, y, whole - pad, y + 1 - pad])
            anchors += [[0, y, width - pad, y + 1 - pad] for width in widths]
    return _tensor(boxes), _tensor(anchors)


def _tensor(rows: list[list[int]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float32, device="cpu").view(len(rows), 4)


def with_columns(corners: Tensor, columns: int) -> Tensor:
    """From `(n, 4)`. With five, as slightly rotated boxes: a centre, a size and an angle."""
    if columns == 4:
        return corners
    low, high = corners.split(2, 1)
    return torch.cat([(low + high) / 2, high - low, low[:, :1] * 0 + 0.1], 1)

"""Finding boxes that are not finite, have no area, or are inverted.

Four numbers do not say whether they are two corners, or a point and a size. So one sample's faults
are counted in both ways, and the data set as a whole decides.
"""

from __future__ import annotations

import math
from typing import Any, Iterable, NamedTuple, Sequence

NOT_FINITE, NO_AREA, INVERTED = "a box is not finite", "a box has no area", "a box is inverted"

#: Read as corners, most boxes of a data set that gives sizes are inverted.
MOST_INVERTED = 1 / 3


class BoxCounts(NamedTuple):
    total: int
    not_finite: int
    #: Read as x1, y1, x2, y2.
    equal_corners: int
    swapped_corners: int
    #: Read as x, y, width, height.
    zero_sizes: int
    negative_sizes: int


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, (int, float))  # None is JSON's NaN


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, (list, tuple)) else []


def count(boxes: Any) -> BoxCounts:
    """`boxes` is an array or a list, of shape [N, 4 or more]. Any other row is skipped."""
    rows = [row for row in map(_listed, _listed(boxes)) if row[3:] and all(map(_is_number, row))]
    finite = [row[:4] for row in rows if None not in row and math.isfinite(sum(row))]
    by_corners = [min(x2 - x1, y2 - y1) for x1, y1, x2, y2 in finite]
    by_sizes = [min(width, height) for _, _, width, height in finite]
    return BoxCounts(
        len(rows),
        len(rows) - len(finite),
        by_corners.count(0),
        sum(side < 0 for side in by_corners),
        by_sizes.count(0),
        sum(side < 0 for side in by_sizes),
    )


def are_corners(samples: Sequence[BoxCounts]) -> bool:
    return sum(x.swapped_corners for x in samples) <= MOST_INVERTED * sum(x.total for x in samples)


def faults(counts: BoxCounts, as_corners: bool) -> Iterable[str]:
    if counts.not_finite:
        yield NOT_FINITE
    if counts.equal_corners if as_corners else counts.zero_sizes:
        yield NO_AREA
    if counts.swapped_corners if as_corners else counts.negative_sizes:
        yield INVERTED

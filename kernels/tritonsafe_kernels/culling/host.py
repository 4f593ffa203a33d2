"""Which boxes touch which tiles, on a CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def touching(corners: Array, low: Array, high: Array, pad: float) -> Array:
    """`(boxes, tiles)` bools: whether each box, widened by `pad`, meets each tile's bounding box.

    `corners` has rows of x1, y1, x2 and y2. `low` and `high` have rows of x and y.
    """
    widening = np.float32(pad)
    touched: Array = (corners[0] - widening)[:, None] <= high[0]
    touched &= (corners[1] - widening)[:, None] <= high[1]
    touched &= (corners[2] + widening)[:, None] >= low[0]
    touched &= (corners[3] + widening)[:, None] >= low[1]
    return touched

"""The window of a mask: the smallest rectangle outside which it is blank."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def windows(masks: NDArray[Any]) -> NDArray[np.int64]:
    """`(masks, 4)` as top, bottom, left and right, for `(masks, height, width)`.

    The ends are exclusive, and a blank mask's window is all zeros. A -0.0 may count as set.
    """
    found = np.zeros((len(masks), 4), np.int64)
    if masks.size == 0:
        return found
    if masks.strides[1] == masks.itemsize < masks.strides[2]:  # as pycocotools lays them out
        return windows(masks.transpose(0, 2, 1))[:, [2, 3, 0, 1]]

    words = masks.view(f"u{masks.itemsize}")
    rows = np.bitwise_or.reduce(words, 2) != 0  # the one pass over all the pixels
    occupied = np.flatnonzero(rows.any(1))
    tops, bottoms = _ends(rows[occupied])
    columns = np.empty((len(occupied), masks.shape[2]), words.dtype)
    for number, top, bottom, out in zip(occupied, tops, bottoms, columns):
        np.bitwise_or.reduce(words[number, top:bottom], 0, out=out)
    found[occupied] = np.stack([tops, bottoms, *_ends(columns != 0)], 1)
    return found


def _ends(flags: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each row of `flags`: the first that is set, and one past the last."""
    return flags.argmax(1), flags.shape[1] - flags[:, ::-1].argmax(1)

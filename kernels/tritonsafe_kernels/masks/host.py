"""Both ops on a CPU. One pass finds each mask's window, and the rest works within those.

Encoding uses NumPy alone, as pycocotools does. torch's threads would hang in a forked process.
"""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tritonsafe_kernels.layout import as_array
from tritonsafe_kernels.masks.fallback import (
    BYTES_PER_PIXEL,
    Overlaps,
    no_overlaps,
    shared_pixels,
    tiles,
)
from tritonsafe_kernels.masks.run_lengths import RUNS_AT_ONCE, Encoded, Starts, encoded
from tritonsafe_kernels.masks.windows import windows

#: Few small masks meet a tile of this side, and yet its arithmetic outweighs its calls.
_TILE = 96

#: Where more of a window's pixels than this start a run, transposing it is quicker than sorting.
_MOST_TO_SORT = 1 / 20


def overlaps(a: Tensor, b: Tensor, scratch: int) -> Overlaps:
    """Counts a tile at a time, by a product of only the masks whose windows meet that tile."""
    first, second = as_array(a), as_array(b)
    windows_a, windows_b = windows(first), windows(second)
    result = no_overlaps(a, b)
    as_array(result.area_a)[:] = _areas(first, windows_a)
    as_array(result.area_b)[:] = _areas(second, windows_b)

    shared, count = as_array(result.shared), len(a) + len(b)
    pixels = max(1, min(_TILE**2, scratch // (BYTES_PER_PIXEL * count)))
    floats = np.empty(count * pixels, np.float32)  # new memory for each tile would take longer
    for tile in tiles(a.shape[1], a.shape[2], pixels, _TILE):
        of_a, of_b = _meeting(windows_a, *tile), _meeting(windows_b, *tile)
        if len(of_a) and len(of_b):
            left = _as_floats(first[(of_a, *tile)], floats)
            right = _as_floats(second[(of_b, *tile)], floats[left.numel() :])
            shared[of_a[:, None], of_b] += shared_pixels(left, right).numpy()
    return result


def _areas(masks: NDArray[Any], own_windows: NDArray[Any]) -> list[int]:
    return [
        int(np.count_nonzero(_is_set(mask[top:bottom, left:right])))
        for mask, (top, bottom, left, right) in zip(masks, own_windows.tolist())
    ]


def _is_set(pixels: NDArray[Any]) -> NDArray[Any]:
    """`pixels != 0`, with bytes of 0 and 1. Bools are compared too, since PIL's true is 255."""
    return np.asarray((pixels.view(np.uint8) if pixels.dtype == np.bool_ else pixels) != 0)


def _meeting(own_windows: NDArray[Any], rows: slice, columns: slice) -> NDArray[Any]:
    """The numbers of the windows that meet that tile."""
    top, bottom, left, right = own_windows.T
    meets = (top < rows.stop) & (bottom > rows.start)
    return np.flatnonzero(meets & (left < columns.stop) & (right > columns.start))


def _as_floats(parts: NDArray[Any], memory: NDArray[Any]) -> Tensor:
    """`(masks, rows, columns)` as `(masks, pixels)` zeros and ones, at the start of `memory`."""
    floats = memory[: parts.size].reshape(parts.shape)
    floats[:] = _is_set(parts).view(np.uint8)
    return torch.from_numpy(floats).flatten(1)


def encode(masks: Tensor, compressed: bool) -> Encoded:
    return encoded(_pieces(as_array(masks)), masks.shape[1:], compressed)


def _pieces(masks: NDArray[Any]) -> Iterator[Starts]:
    held, runs = [], 0
    for number, window in enumerate(windows(masks).tolist()):
        held.append(_starts(masks[number], *window))
        runs += len(held[-1])
        if runs >= RUNS_AT_ONCE or number == len(masks) - 1:
            yield Starts(np.concatenate(held), np.array([len(own) for own in held]))
            held, runs = [], 0


def _starts(mask: NDArray[Any], top: int, bottom: int, left: int, right: int) -> NDArray[Any]:
    """The positions at which the runs of one `(height, width)` mask start, given its window."""
    if top == bottom:
        return np.empty(0, np.int64)
    height, window = len(mask), _is_set(mask[top:bottom, left:right])
    # Whether each pixel differs from the one above it, with a last row for those below the window.
    flags = np.empty_like(window, shape=(bottom - top + 1, right - left))
    flags[0], flags[-1] = window[0], window[-1]
    np.not_equal(window[1:], window[:-1], out=flags[1:-1])
    if bottom - top == height:  # the pixel below a column is the top of the next
        flags[0, 1:] ^= flags[-1, :-1]
        flags[-1, :-1] = False
    if bottom == height and right == mask.shape[1]:
        flags[-1, -1] = False

    if flags.flags.c_contiguous and np.count_nonzero(flags) < _MOST_TO_SORT * flags.size:
        row, column = np.divmod(np.flatnonzero(flags), right - left)
        positions = np.sort(column * height + row)
    else:
        positions = np.flatnonzero(flags.T)
        positions += positions // len(flags) * (height - len(flags))
    positions += left * height + top
    return positions

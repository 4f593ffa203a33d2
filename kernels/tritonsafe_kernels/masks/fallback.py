"""Both ops in pure torch, a part of the pixels at a time."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonsafe_kernels.masks.run_lengths import Encoded, Starts, encoded
from tritonsafe_kernels.memory import allocate

#: float32 counts this many ones exactly, in any order, and also with TF32.
_EXACT_PIXELS = 2**24

#: At worst: a pixel's copy, its flags, and its float or its position.
BYTES_PER_PIXEL = 13


class Overlaps(NamedTuple):
    """Counts of pixels, as int64."""

    #: `(N, M)`: those that each mask of `a` shares with each of `b`.
    shared: Tensor
    #: `(N,)` and `(M,)`.
    area_a: Tensor
    area_b: Tensor


def no_overlaps(a: Tensor, b: Tensor) -> Overlaps:
    shapes = (len(a), len(b)), (len(a),), (len(b),)
    return Overlaps(*(allocate(shape, torch.int64, a.device).zero_() for shape in shapes))


def tiles(height: int, width: int, pixels: int, side: int) -> Iterator[tuple[slice, slice]]:
    """The rows and columns of tiles of up to `pixels`, with `side` columns if that fills them."""
    columns = max(1, min(width, pixels, max(side, pixels // max(1, height))))
    rows = max(1, pixels // columns)
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            yield slice(top, top + rows), slice(left, left + columns)


def shared_pixels(a: Tensor, b: Tensor) -> Tensor:
    """`(N, M)` int64, for float32 zeros and ones. Autocast ignores ops that work in place."""
    return a.new_empty((len(a), len(b))).addmm_(a, b.t(), beta=0).long()


def overlaps(a: Tensor, b: Tensor, scratch: int) -> Overlaps:
    result, (_, height, width) = no_overlaps(a, b), a.shape
    pixels = min(_EXACT_PIXELS, scratch // (BYTES_PER_PIXEL * max(1, len(a) + len(b))))
    for rows, columns in tiles(height, width, pixels, side=width):
        first, second = (x[:, rows, columns].ne(0).flatten(1).float() for x in (a, b))
        result.shared.add_(shared_pixels(first, second))
        result.area_a.add_(first.sum(1).long())
        result.area_b.add_(second.sum(1).long())
    return result


def whole_overlaps(a: Tensor, b: Tensor) -> Overlaps:
    """For a traced graph, which must hold for any size."""
    first, second = (x.ne(0).flatten(1).double() for x in (a, b))
    return Overlaps((first @ second.t()).long(), first.sum(1).long(), second.sum(1).long())


def encode(masks: Tensor, compressed: bool, scratch: int) -> Encoded:
    count, height, width = masks.shape
    step = max(1, scratch // (BYTES_PER_PIXEL * max(1, height * width)))
    pieces = (_starts(masks[first : first + step]) for first in range(0, count, step))
    return encoded(pieces, (height, width), compressed)


def _starts(masks: Tensor) -> Starts:
    pixels = math.prod(masks.shape[1:])
    by_column = masks.ne(0).transpose(1, 2).reshape(len(masks), pixels)
    starts_a_run = by_column.clone()
    starts_a_run[:, 1:] ^= by_column[:, :-1]
    positions = starts_a_run.flatten().nonzero()[:, 0].cpu().numpy()
    counts = np.diff(np.searchsorted(positions, np.arange(len(masks) + 1) * pixels))
    positions %= pixels
    return Starts(positions, counts)

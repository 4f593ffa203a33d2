"""The ops on pairs on a CPU, where short lists cost no host sync."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from tritonsafe_kernels.culling.host import Array, touching
from tritonsafe_kernels.pairs.keys import NO_PAIR, keys, numbers

#: Anchors per tile. A tile is a strip of one row of cells, so a longer one rejects less.
_TILE_BITS = 4
_TILE = 2**_TILE_BITS

#: Tests or keys per step: enough to repay a step's calls, while its arrays stay in cache.
_STEP = 2**18

#: Padding to this many keys costs less than the calls for one more matrix.
_CHEAP_PADDING = 2**13

#: For each element of a step.
_BYTES = 32


def _step(scratch: int) -> int:
    return max(1, min(_STEP, scratch // _BYTES))


class _Tiles:
    """Anchors as planes of coordinates, each `(tiles, _TILE)`. NaN pads them, and meets nothing."""

    def __init__(self, anchors: Array) -> None:
        count, columns = anchors.shape
        planes = np.full((columns, -(-count // _TILE) * _TILE), np.nan, np.float32)
        planes[:, :count] = anchors.T
        self.planes = planes.reshape(columns, -1, _TILE)
        by_lane = np.ascontiguousarray(self.planes.transpose(2, 0, 1))
        self.low, self.high = np.fmin.reduce(by_lane[:, :2]), np.fmax.reduce(by_lane[:, -2:])

    def meet(self, corners: Array, tile: Array, margin: float) -> Array:
        """`(n, _TILE)` bools, for `n` boxes and a tile for each."""
        own, limit = self.planes.take(tile, 1), np.float32(margin)
        x1, y1, x2, y2 = corners[:, :, None]
        mask: Array = own[-2] - x1 > limit
        mask &= own[-1] - y1 > limit
        mask &= x2 - own[0] > limit
        mask &= y2 - own[1] > limit
        return mask


@np.errstate(all="ignore")
def box_pairs(boxes: Tensor, anchors: Tensor, margin: float, scratch: int) -> tuple[Tensor, Tensor]:
    """As `fallback.box_pairs`, for float32."""
    box_parts, anchor_parts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    step = _step(scratch)
    for image, own in enumerate(boxes.numpy().reshape(len(anchors), -1, 4)):
        tiles = _Tiles(anchors[image].numpy())
        real = np.flatnonzero(~np.isnan(own[:, 0]))
        count = tiles.planes.shape[1]
        for some in _split(real, step // count):
            corners = np.ascontiguousarray(own[some].T)
            touched = np.flatnonzero(touching(corners, tiles.low, tiles.high, -margin))
            for part in _split(touched, step // _TILE):
                row = part // count
                tile = part - row * count
                hits = np.flatnonzero(tiles.meet(corners.take(row, 1), tile, margin))
                which = hits >> _TILE_BITS
                box_parts.append((some + image * len(own)).take(row).take(which))
                hits += ((tile - np.arange(len(tile))) << _TILE_BITS).take(which)
                anchor_parts.append(hits)
    box, anchor = (torch.from_numpy(np.concatenate(x)) for x in (box_parts, anchor_parts))
    return box, anchor


def _split(items: Array, size: int) -> list[Array]:
    size = max(1, size)
    return [items[start : start + size] for start in range(0, len(items), size)]


def top_pairs(groups: Tensor, values: Tensor, k: int, count: int, scratch: int) -> Tensor:
    """Groups of about one length make a padded matrix, of which torch takes each row's top."""
    edges = np.searchsorted(groups.numpy(), np.arange(count + 1))
    lengths = np.diff(edges)
    longest = int(lengths.max())
    padded = torch.cat([keys(values), groups.new_empty(longest)]).numpy()
    top = np.full((count, k), NO_PAIR)
    shortest, width = 0, max(k, _CHEAP_PADDING // count // 2)
    while shortest < longest:
        width = min(2 * width, longest)
        windows = np.lib.stride_tricks.as_strided(
            padded, (len(values) + 1, width), padded.strides * 2
        )
        alike = np.flatnonzero((lengths > shortest) & (lengths <= width))
        for some in _split(alike, _step(scratch) // width):
            rows = windows[edges[some]]
            np.putmask(rows, np.arange(width) >= lengths[some, None], NO_PAIR)
            top[some, :width] = torch.from_numpy(rows).topk(min(k, width)).values.numpy()
        shortest = width
    return numbers(torch.from_numpy(top))

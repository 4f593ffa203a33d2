"""Matching in torch that skips the tiles a box cannot touch.

Anchors that are neighbours in memory are neighbours in the image, so the bounding box of a tile
rejects most boxes, and every overlap so skipped is exactly 0. The arithmetic runs on the tensors'
device; the lists of which box meets which tile are small, and are kept on the host in NumPy.
"""

from __future__ import annotations

import math
from typing import Iterator

import numpy as np
import torch
from torch import Tensor

from tritonsafe_kernels.match import dense
from tritonsafe_kernels.match.rules import Options, area, band_labels
from tritonsafe_kernels.match.tiles import TILE, Array, Tiles

#: Overlaps per step on a CPU: enough to repay a step's calls, while its buffers stay in cache.
_CPU_STEP = 3 * 2**17

#: On the host: for each (box, tile) pair that is tested, and for each that touches.
_BYTES_PER_TEST, _BYTES_PER_TOUCH = 4, 64

#: Anchors are sorted if a sample of boxes touches more than this share of the tiles, and there are
#: enough boxes and pairs to repay the sort.
_SORT_ABOVE, _SORT_FROM_BOXES, _SORT_FROM_PAIRS = 0.4, 32, 2**20

#: A step ends at a tile that would be more than half padding, once it has as many padded
#: (box, tile) pairs as cost what another step does.
_EVENNESS, _PAIRS_PER_STEP = 0.5, 2048


def match(
    boxes: Tensor, anchors: Tensor, options: Options, scratch: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As `dense.match`, for float32, and handing over to it where skipping would not be exact."""
    rules = options.rules
    with_areas = torch.cat([boxes, area(boxes.unbind(1), rules)[:, None]], 1)
    host = with_areas.cpu().numpy().T
    tiles = Tiles(anchors, options)

    least_box, most_box = float(host[4].min()), float(host[4].max())
    least = {"union": least_box + tiles.least_area, "anchor": tiles.least_area, "box": least_box}
    regular = least[options.over] > 1e-4
    finite = math.isfinite(least_box + most_box + tiles.least_area + tiles.most_area)
    if not finite or not (regular or rules.floor or rules.zero_if_disjoint):
        del tiles
        return dense.match(boxes, anchors, options, scratch)

    if len(boxes) >= _SORT_FROM_BOXES and len(boxes) * len(anchors) >= _SORT_FROM_PAIRS:
        sample = host[:, :: len(boxes) // 16]
        if np.count_nonzero(touched := tiles.touched_by(sample)) > _SORT_ABOVE * touched.size:
            tiles = Tiles(anchors, options, tiles.spatial_order())

    matcher = _Matcher(tiles, with_areas, regular, scratch)
    rows = max(1, scratch // 4 // (_BYTES_PER_TEST * tiles.planes.shape[1]))
    rows = min(rows, matcher.step // TILE)
    for start in range(0, len(boxes), rows):
        matcher.add(start, tiles.touched_by(host[:, start : start + rows]))
    return matcher.finish()


class _Matcher:
    """The best box of each anchor so far, and the anchors that boxes have claimed."""

    def __init__(self, tiles: Tiles, boxes: Tensor, regular: bool, scratch: int) -> None:
        self.tiles, self.boxes, self.regular = tiles, boxes, regular
        self.options, self.device = tiles.options, boxes.device
        # Half of the scratch is for the three buffers and the tiles gathered for them.
        self.step = max(TILE, min(scratch // 2 // 64, tiles.planes[0].numel() * len(boxes)))
        if self.device.type == "cpu":
            self.step = min(self.step, _CPU_STEP)
        self.most_touches = scratch // 4 // _BYTES_PER_TOUCH
        self.buffers = boxes.new_empty((3, self.step))
        self.iou = torch.zeros_like(tiles.planes[0])
        self.box = torch.zeros_like(self.iou, dtype=torch.int64)
        self.order = None if tiles.order is None else tiles.order.cpu().numpy()
        # In the caller's order of anchors: one more than the last claiming box, else 0.
        self.claim = np.zeros(tiles.count, np.int32)
        self.last_lonely = -1  # the last eligible box that overlaps nothing

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _overlaps(self, tiles: Tensor, boxes: Tensor) -> Tensor:
        rows = self.boxes.index_select(0, boxes.view(-1)).view(*boxes.shape, 1, 5)
        return self.tiles.overlaps(tiles, rows, self.buffers, self.regular)

    def add(self, start: int, touched: Array) -> None:
        """Take in the boxes from number `start` on, which follow those added before."""
        if len(touched) > 1 and np.count_nonzero(touched) > self.most_touches:
            half = len(touched) // 2
            self.add(start, touched[:half])
            self.add(start + half, touched[half:])
            return
        tile = np.flatnonzero(touched)
        per_box = np.diff(np.searchsorted(tile, np.arange(len(touched) + 1) * touched.shape[1]))
        box = np.repeat(np.arange(len(per_box)), per_box)
        tile -= box * touched.shape[1]
        box += start

        peak = np.empty(len(box), np.float32)  # the best overlap within each (box, tile) pair
        for some, pairs in self._steps(tile, touched.shape[1]):
            tiles, candidates = self._tensor(some), self._tensor(box.take(pairs))
            overlaps = self._overlaps(tiles, candidates)
            if self.options.low_quality:
                peak[pairs] = overlaps.amax(2).cpu().numpy()
            iou, which = _max_over_boxes(overlaps)
            winner = candidates.gather(1, which)
            if start == 0:
                winner.mul_(iou > 0)  # an anchor that overlaps nothing has box 0
            else:
                before = self.iou.index_select(0, tiles)
                winner = torch.where(iou > before, winner, self.box.index_select(0, tiles))
                iou = torch.maximum(iou, before)
            self.iou.index_copy_(0, tiles, iou)
            self.box.index_copy_(0, tiles, winner)

        if self.options.low_quality:
            best = np.zeros(len(per_box), np.float32)
            if len(box):
                starts = np.cumsum(per_box) - per_box
                best[per_box > 0] = np.maximum.reduceat(peak, starts[per_box > 0])
            eligible = best >= np.float32(self.options.min_iou)
            lonely = np.flatnonzero(eligible & (best == 0))
            if len(lonely):
                self.last_lonely = start + int(lonely[-1])
            wanted = np.where(eligible & (best > 0), best, np.float32(-1))
            tied = np.flatnonzero(peak == np.repeat(wanted, per_box))
            self._claim(box[tied], tile[tied], peak[tied])

    def _steps(self, tile: Array, tile_count: int) -> Iterator[tuple[Array, Array]]:
        """Groups of `n` tiles that meet about `k` boxes each, with their `(n, k)` pair numbers.

        A tile with fewer boxes repeats its last, which changes no maximum.
        """
        by_tile = np.argsort(tile.astype(np.min_scalar_type(tile_count)), kind="stable")
        counts = np.bincount(tile, minlength=tile_count)
        ends = np.cumsum(counts)
        busy = np.argsort(counts, kind="stable")[tile_count - np.count_nonzero(counts) :]
        ascending = counts[busy]
        end = len(busy)
        while end:
            most = int(ascending[end - 1])
            even = int(np.searchsorted(ascending, most * _EVENNESS))
            begin = max(
                0, min(even, end - _PAIRS_PER_STEP // most), end - self.step // (most * TILE)
            )
            some = busy[begin:end]
            slots = (ends[some] - counts[some])[:, None] + np.arange(most)
            yield some, by_tile.take(np.minimum(slots, ends[some, None] - 1, out=slots))
            end = begin

    def _claim(self, box: Array, tile: Array, peak: Array) -> None:
        """Find the anchors at which these pairs, in order of box, reach their box's best."""
        if len(box) == 0:
            return
        first = np.full(box[-1] - box[0] + 1, self.tiles.count)
        for start in range(0, len(box), self.step // TILE):
            part = slice(start, start + self.step // TILE)
            overlaps = self._overlaps(self._tensor(tile[part]), self._tensor(box[part, None]))
            hits = np.flatnonzero(overlaps[:, 0].cpu().numpy() == peak[part, None])
            pair, lane = np.divmod(hits, TILE)
            anchor, owner = tile[part][pair] * TILE + lane, box[part][pair]
            if self.order is not None:
                anchor = self.order[anchor]
            if self.options.low_quality == "ties":
                np.maximum.at(self.claim, anchor, (owner + 1).astype(np.int32))
            else:
                np.minimum.at(first, owner - box[0], anchor)
        found = np.flatnonzero(first < self.tiles.count)
        np.maximum.at(self.claim, first[found], (found + box[0] + 1).astype(np.int32))

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        options, order = self.options, self.tiles.order
        iou, box = (x.view(-1)[: self.tiles.count] for x in (self.iou, self.box))
        if order is not None:
            iou, box = (torch.empty_like(x).index_copy_(0, order, x) for x in (iou, box))
        iou.abs_()  # -0.0
        if options.ignore is not None:
            iou.masked_fill_(options.ignore, -1)
        label = band_labels(iou, options)

        if self.last_lonely >= 0:  # it ties, at 0, with every anchor that is not ignored
            ignore = options.ignore
            free = np.ones(len(iou), bool) if ignore is None else (~ignore).cpu().numpy()
            if options.low_quality == "first":
                free[free.argmax() + 1 :] = False
            np.maximum(self.claim, free * np.int32(self.last_lonely + 1), out=self.claim)
        if options.low_quality:
            claimed = np.flatnonzero(self.claim > 0)
            where = self._tensor(claimed)
            label.index_fill_(0, where, 1)
            if options.reassigns:
                box.index_copy_(0, where, self._tensor(self.claim[claimed].astype(np.int64) - 1))
        return box, label, iou


def _max_over_boxes(overlaps: Tensor) -> tuple[Tensor, Tensor]:
    """`overlaps.max(1)`. On a CPU that is a scalar loop, and max pooling is a vectorised one."""
    if overlaps.device.type != "cpu":
        values, indices = overlaps.max(1)
        return values, indices
    channels_last = overlaps[:, :, None].permute(0, 3, 1, 2)
    values, indices = torch.nn.functional.max_pool2d(
        channels_last, (overlaps.shape[1], 1), return_indices=True
    )
    return values[:, :, 0, 0], indices[:, :, 0, 0]

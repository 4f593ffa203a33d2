"""Matching on a CPU that skips the tiles in which a box cannot matter.

Every overlap that a tile's bounding box rejects is exactly 0. In a crowd, large anchors still touch
most boxes. So boxes are taken in batches, and from the second on a tile also skips a box whose
overlaps cannot beat those that its anchors have, nor reach the box's own best.

The arithmetic is torch's. The lists of which box meets which tile are small, and are NumPy's.
"""

from __future__ import annotations

import math
from typing import Iterator

import numpy as np
import torch
from torch import Tensor

from tritonsafe_kernels.culling.host import Array
from tritonsafe_kernels.match import dense
from tritonsafe_kernels.match.rules import Options, area, band_labels, reassigns
from tritonsafe_kernels.match.tiles import TILE, Tiles

#: Overlaps per step: enough to repay a step's calls, while its buffers stay in cache.
_STEP = 3 * 2**17

#: For each (box, tile) pair that is tested, and for each that touches.
_BYTES_PER_TEST, _BYTES_PER_TOUCH = 4, 96

#: Anchors are sorted if a sample of boxes touches more than this share of the tiles, or each tile
#: touches more than this many boxes, and there are enough boxes and pairs to repay the sort.
_SORT_ABOVE_SHARE, _SORT_ABOVE_BOXES = 0.4, 100
_SORT_FROM_BOXES, _SORT_FROM_PAIRS = 32, 2**20

#: Boxes in the first batch, which has no overlaps to beat. Each later one triples the number taken.
_FIRST_BATCH = 512

#: A box's best is looked for first in the tiles whose ceiling is this near to its highest.
_PROMISING = np.float32(0.9)

#: A step ends at a tile that would be more than half padding, once it has as many padded
#: (box, tile) pairs as cost what another step does.
_EVENNESS, _PAIRS_PER_STEP = 0.5, 2048


def match(
    boxes: Tensor, anchors: Tensor, options: Options, scratch: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As `dense.match`, for float32, and handing over to it where skipping would not be exact."""
    rules = options.rules
    with_areas = torch.cat([boxes, area(boxes.unbind(1), rules)[:, None]], 1)
    host = with_areas.numpy().T
    tiles = Tiles(anchors, options)

    least_box, most_box = float(host[4].min()), float(host[4].max())
    least = {"union": least_box + tiles.least_area, "anchor": tiles.least_area, "box": least_box}
    regular = least[options.over] > 1e-4
    finite = math.isfinite(least_box + most_box + tiles.least_area + tiles.most_area)
    if not finite or not (regular or rules.floor or rules.zero_if_disjoint):
        del tiles
        return dense.match(boxes, anchors, options, scratch)

    if len(boxes) >= _SORT_FROM_BOXES and len(boxes) * len(anchors) >= _SORT_FROM_PAIRS:
        touched = tiles.touched_by(host[:, :: len(boxes) // 16])
        share = np.count_nonzero(touched) / touched.size
        if share > _SORT_ABOVE_SHARE or share * len(boxes) > _SORT_ABOVE_BOXES:
            tiles = Tiles(anchors, options, tiles.spatial_order())

    matcher = _Matcher(tiles, with_areas, regular, scratch)
    rows = max(1, scratch // 4 // (_BYTES_PER_TEST * tiles.planes.shape[1]))
    rows = min(rows, matcher.step // TILE)
    start = 0
    while start < len(boxes):
        end = max(_FIRST_BATCH, 3 * start)
        end = min(start + rows, end if 2 * end < len(boxes) else len(boxes))  # no small last batch
        matcher.add(start, tiles.touched_by(host[:, start:end]))
        start = end
    return matcher.finish()


class _Matcher:
    """The best box of each anchor so far, and the anchors that boxes have claimed."""

    def __init__(self, tiles: Tiles, boxes: Tensor, regular: bool, scratch: int) -> None:
        self.tiles, self.boxes, self.regular = tiles, boxes, regular
        self.options = tiles.options
        # Half of the scratch is for the three buffers and the tiles gathered for them.
        self.step = max(TILE, min(scratch // 2 // 64, tiles.planes[0].numel() * len(boxes), _STEP))
        self.most_touches = scratch // 4 // _BYTES_PER_TOUCH
        self.buffers = boxes.new_empty((3, self.step))
        self.iou = torch.zeros_like(tiles.planes[0])
        self.box = torch.zeros_like(self.iou, dtype=torch.int64)
        self.order = None if tiles.order is None else tiles.order.numpy()
        # In the caller's order of anchors: one more than the last claiming box, else 0.
        self.claim = np.zeros(tiles.count, np.int32)
        self.last_lonely = -1  # the last eligible box that overlaps nothing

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

        if start > 0 and self.options.over == "union":
            peak = self._take_in_what_matters(start, per_box, box, tile)
        else:
            peak = self._take_in(box, tile, is_first=start == 0)

        if self.options.low_quality:
            best = _greatest_by_box(peak, per_box)
            eligible = best >= np.float32(self.options.min_iou)
            lonely = np.flatnonzero(eligible & (best == 0))
            if len(lonely):
                self.last_lonely = start + int(lonely[-1])
            wanted = np.where(eligible & (best > 0), best, np.float32(-1))
            tied = np.flatnonzero(peak == np.repeat(wanted, per_box))
            self._claim(box[tied], tile[tied], peak[tied])

    def _take_in_what_matters(self, start: int, per_box: Array, box: Array, tile: Array) -> Array:
        """As `_take_in`, with 0 for each pair that can change neither its anchors nor its box."""
        corners = self.boxes[start : start + len(per_box)].numpy().T
        ceiling = self.tiles.ceilings(corners, per_box, tile)
        matters = ceiling > self.iou.amin(1).numpy().take(tile)
        if self.options.low_quality:
            highest = _greatest_by_box(ceiling, per_box).clip(0, 1)
            matters |= ceiling >= (highest * _PROMISING).repeat(per_box)
        peak, chosen = np.zeros_like(ceiling), np.flatnonzero(matters)
        peak[chosen] = self._take_in(box[chosen], tile[chosen])
        if self.options.low_quality:
            best = _greatest_by_box(peak, per_box)
            chosen = np.flatnonzero(~matters & (ceiling >= best.repeat(per_box)))
            peak[chosen] = self._take_in(box[chosen], tile[chosen])
        return peak

    def _take_in(self, box: Array, tile: Array, is_first: bool = False) -> Array:
        """Update the anchors with these pairs, and return the best overlap within each pair."""
        peak = np.empty(len(box), np.float32)
        for some, pairs in self._steps(tile, len(self.iou)):
            tiles, candidates = torch.from_numpy(some), torch.from_numpy(box.take(pairs))
            overlaps = self._overlaps(tiles, candidates)
            if self.options.low_quality:
                peak[pairs] = overlaps.amax(2).numpy()
            iou, which = _max_over_boxes(overlaps)
            winner = candidates.gather(1, which)
            if is_first:
                winner.mul_(iou > 0)  # an anchor that overlaps nothing has box 0
            else:
                before = self.iou.index_select(0, tiles)
                winner = torch.where(iou > before, winner, self.box.index_select(0, tiles))
                iou = torch.maximum(iou, before)
            self.iou.index_copy_(0, tiles, iou)
            self.box.index_copy_(0, tiles, winner)
        return peak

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
        numbers, firsts = (box + 1).astype(np.int32), []
        for start in range(0, len(box), self.step // TILE):
            part = slice(start, start + self.step // TILE)
            overlaps = self._overlaps(
                torch.from_numpy(tile[part]), torch.from_numpy(box[part, None])
            )
            hits = overlaps[:, 0].numpy() == peak[part, None]
            if self.options.low_quality == "ties":
                self._claim_all(numbers[part], tile[part], hits)
            else:
                firsts.append(self._first_hits(tile[part], hits))
        if firsts:
            starts = np.flatnonzero(np.diff(box, prepend=-1))
            self.claim[np.minimum.reduceat(np.concatenate(firsts), starts)] = numbers[starts]

    def _claim_all(self, numbers: Array, tile: Array, hits: Array) -> None:
        """The last box is written last, and so wins. `np.maximum.at` is slow before NumPy 1.25."""
        pair, whole = np.arange(len(tile)), hits.all(1)
        last_whole = np.zeros(len(self.iou), pair.dtype)
        last_whole[tile[whole]] = pair[whole]
        hits[pair < last_whole[tile]] = False  # a later box takes the whole tile
        hits, starts = np.flatnonzero(hits), np.arange(len(tile) + 1) * TILE
        counts = np.diff(np.searchsorted(hits, starts))
        hits += (tile * TILE - starts[:-1]).repeat(counts)
        self.claim[hits if self.order is None else self.order.take(hits)] = numbers.repeat(counts)

    def _first_hits(self, tile: Array, hits: Array) -> Array:
        """For each pair, the first anchor that it hits, in the caller's order."""
        if self.order is None:
            return np.asarray(tile * TILE + hits.argmax(1))
        anchors = self.order.take(tile[:, None] * TILE + np.arange(TILE), mode="clip")
        return np.asarray(np.where(hits, anchors, self.tiles.count).min(1))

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
            free = np.ones(len(iou), bool) if ignore is None else (~ignore).numpy()
            if options.low_quality == "first":
                free[free.argmax() + 1 :] = False
            np.maximum(self.claim, free * np.int32(self.last_lonely + 1), out=self.claim)
        if options.low_quality:
            claimed = np.flatnonzero(self.claim > 0)
            where = torch.from_numpy(claimed)
            label.index_fill_(0, where, 1)
            if reassigns(options):
                box.index_copy_(
                    0, where, torch.from_numpy(self.claim[claimed].astype(np.int64) - 1)
                )
        return box, label, iou


def _greatest_by_box(values: Array, per_box: Array) -> Array:
    """Of values in order of box, `per_box` for each. 0 for a box that has none."""
    greatest = np.zeros(len(per_box), np.float32)
    if len(values):
        starts = np.cumsum(per_box) - per_box
        greatest[per_box > 0] = np.maximum.reduceat(values, starts[per_box > 0])
    return greatest


def _max_over_boxes(overlaps: Tensor) -> tuple[Tensor, Tensor]:
    """`overlaps.max(1)`. That is a scalar loop, and max pooling is a vectorised one."""
    channels_last = overlaps[:, :, None].permute(0, 3, 1, 2)
    values, indices = torch.nn.functional.max_pool2d(
        channels_last, (overlaps.shape[1], 1), return_indices=True
    )
    return values[:, :, 0, 0], indices[:, :, 0, 0]

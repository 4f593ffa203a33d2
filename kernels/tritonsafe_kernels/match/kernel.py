"""Matching in Triton: exact for any float32 input, with no host sync.

A program holds one tile of anchors in registers. It tests a group of boxes at a time against the
tile's bounding box, and computes overlaps only for those that may touch it. The first kernel finds
each anchor's best box and, by an atomic maximum, each box's best anchor. The second applies the
thresholds and lets the boxes claim their best anchors.

Overlaps are rounded exactly as torch's separate ops round them: the divide is the correctly rounded
one, and the launches forbid fused multiply-adds.
"""

from typing import Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.addressing import positions
from tritonsafe_kernels.layout import launching_on
from tritonsafe_kernels.match.rules import MAX_THRESHOLDS, Options

#: Anchors per program, and boxes per test. One warp runs a program, so that the reductions between
#: overlaps are shuffles with no barrier. Not tuned on a GPU.
TILE = GROUP = 128

#: A box's key is the bits of its best overlap, then this minus the anchor's number: the greatest
#: key is the first anchor with the best overlap.
LAST_ANCHOR = tl.constexpr(2**32 - 1)
NO_BOX = tl.constexpr(2**31 - 1)
NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def _side(low: tl.tensor, high: tl.tensor, PAD: tl.constexpr) -> tl.tensor:
    side = high - low
    if PAD:
        side += PAD
    return side


@triton.jit
def _load_many(boxes: tl.tensor, row: tl.tensor, PAD: tl.constexpr) -> tl.tensor:
    """x1, y1, x2, y2 and area, from one 16-byte load per box."""
    corners = tl.load(boxes + row.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :])
    xs, ys = tl.split(tl.reshape(corners, (row.shape[0], 2, 2)))
    x1, x2 = tl.split(xs)
    y1, y2 = tl.split(ys)
    return x1, y1, x2, y2, _side(x1, x2, PAD) * _side(y1, y2, PAD)


@triton.jit
def _common(
    low: tl.tensor, high: tl.tensor, box_low: tl.tensor, box_high: tl.tensor, PAD: tl.constexpr
) -> tl.tensor:
    low = tl.maximum(low, box_low, propagate_nan=tl.PropagateNan.ALL)
    high = tl.minimum(high, box_high, propagate_nan=tl.PropagateNan.ALL)
    side = _side(low, high, PAD)
    return tl.where(side < 0, 0.0, side)


@triton.jit
def _overlap(
    tile: tl.tensor,
    box: tl.tensor,
    PAD: tl.constexpr,
    FLOOR: tl.constexpr,
    ZERO_IF_DISJOINT: tl.constexpr,
    OVER: tl.constexpr,
) -> tl.tensor:
    """The overlap of a tile with the box that `box` points to."""
    x1, y1, x2, y2 = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
    inter = _common(tile[0], tile[2], x1, x2, PAD) * _common(tile[1], tile[3], y1, y2, PAD)
    area = _side(x1, x2, PAD) * _side(y1, y2, PAD)
    if OVER == "union":
        whole = area + tile[4] - inter
    elif OVER == "anchor":
        whole = tile[4]
    else:
        whole = tl.broadcast_to(area, inter.shape)
    if FLOOR > 0:
        whole = tl.where(whole < FLOOR, FLOOR, whole)
    result = tl.div_rn(inter, whole)
    if ZERO_IF_DISJOINT:
        result = tl.where(inter > 0, result, 0.0)
    return result


@triton.jit
def _is_regular(area: tl.tensor) -> tl.tensor:
    """A positive, finite area: the corners are finite, and disjoint from such a box means 0."""
    return (area > 0) & (area < float("inf"))


@triton.jit
def _bounds(tile: tl.tensor) -> tl.tensor:
    irregular = tl.min(_is_regular(tile[4]).to(tl.int32)) == 0
    return tl.min(tile[0]), tl.min(tile[1]), tl.max(tile[2]), tl.max(tile[3]), irregular


@triton.jit
def _may_touch(bounds: tl.tensor, boxes: tl.tensor, row: tl.tensor, PAD: tl.constexpr) -> tl.tensor:
    """Where False, the box's overlap with every anchor of the tile is exactly 0."""
    x1, y1, x2, y2, area = _load_many(boxes, row, PAD)
    near = (x1 - PAD <= bounds[2]) & (y1 - PAD <= bounds[3])
    near &= (x2 + PAD >= bounds[0]) & (y2 + PAD >= bounds[1])
    return near | bounds[4] | ~_is_regular(area)


@triton.jit
def _load_tile(
    anchors: tl.tensor, ignore: tl.tensor, count: tl.tensor, PAD: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Lanes past the end repeat the last anchor, so no load needs a mask."""
    anchor = positions(TILE)
    live = anchor < count
    anchor = tl.minimum(anchor, count - 1)
    free = live
    if ignore is not None:
        free &= tl.load(ignore + anchor) == 0
    return anchor, live, free, _load_many(anchors, anchor, PAD)


@triton.jit(do_not_specialize=["box_count", "anchor_count"])
def best_kernel(
    boxes: tl.tensor,
    anchors: tl.tensor,
    ignore: tl.tensor,
    keys: tl.tensor,
    best_box: tl.tensor,
    best_iou: tl.tensor,
    box_count: tl.int32,
    anchor_count: tl.int64,
    PAD: tl.constexpr,
    FLOOR: tl.constexpr,
    ZERO_IF_DISJOINT: tl.constexpr,
    OVER: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    anchor, live, free, tile = _load_tile(anchors, ignore, anchor_count, PAD, TILE)
    bounds = _bounds(tile)
    # Overlaps are never negative, so their bits order them, with NaN on top as in torch.max.
    # An anchor that is not free starts with all bits set, which also masks its overlaps.
    best = tl.where(free, 0, -1)
    winner = tl.zeros((TILE,), tl.int32)
    start = tl.zeros((), tl.int32)
    while start < box_count:
        row = tl.minimum(start + tl.arange(0, GROUP), box_count - 1)
        waiting = tl.where(_may_touch(bounds, boxes, row, PAD), row, NO_BOX)
        box = tl.min(waiting)
        while box < NO_BOX:
            iou = _overlap(tile, boxes + box.to(tl.int64) * 4, PAD, FLOOR, ZERO_IF_DISJOINT, OVER)
            bits = tl.where(iou != iou, NAN_BITS, iou.to(tl.int32, bitcast=True)) | (best >> 31)
            winner = tl.where(bits > best, box, winner)
            best = tl.maximum(bits, best)
            if keys is not None:
                peak = tl.max(bits)
                if peak > 0:
                    lane = tl.min(tl.where(bits == peak, tl.arange(0, TILE), TILE))
                    first = tl.program_id(0).to(tl.int64) * TILE + lane
                    key = (peak.to(tl.int64) << 32) + (first ^ LAST_ANCHOR)
                    tl.atomic_max(keys + box, key, sem="relaxed")
            box = tl.min(tl.where(waiting > box, waiting, NO_BOX))
        start += GROUP
    tl.store(best_iou + anchor, tl.where(best < 0, -1.0, best.to(tl.float32, bitcast=True)), live)
    tl.store(best_box + anchor, winner.to(tl.int64), live)


@triton.jit(do_not_specialize=["box_count", "anchor_count"])
def label_kernel(
    boxes: tl.tensor,
    anchors: tl.tensor,
    ignore: tl.tensor,
    keys: tl.tensor,
    best_box: tl.tensor,
    best_iou: tl.tensor,
    box_count: tl.int32,
    anchor_count: tl.int64,
    labels: tl.tensor,
    threshold0: tl.float32,
    threshold1: tl.float32,
    threshold2: tl.float32,
    min_iou: tl.float32,
    LABELS: tl.constexpr,
    NAN_LABEL: tl.constexpr,
    TIES: tl.constexpr,
    REASSIGN: tl.constexpr,
    PAD: tl.constexpr,
    FLOOR: tl.constexpr,
    ZERO_IF_DISJOINT: tl.constexpr,
    OVER: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`LABELS` holds one byte for each band, offset by 128."""
    anchor, live, free, tile = _load_tile(anchors, ignore, anchor_count, PAD, TILE)
    best = tl.load(best_iou + anchor)
    band = (best >= threshold0).to(tl.int64) + (best >= threshold1) + (best >= threshold2)
    label = ((tl.full((TILE,), LABELS, tl.int64) >> (8 * band)) & 255).to(tl.int32) - 128
    label = tl.where(best != best, NAN_LABEL, label)

    if keys is not None:
        bounds = _bounds(tile)
        ceiling = tl.max(best.to(tl.int32, bitcast=True))
        claim = tl.full((TILE,), -1, tl.int32)
        start = tl.zeros((), tl.int32)
        while start < box_count:
            row = tl.minimum(start + tl.arange(0, GROUP), box_count - 1)
            key = tl.load(keys + row)
            peak = (key >> 32).to(tl.int32)
            wanted = peak.to(tl.float32, bitcast=True) >= min_iou
            if TIES:
                # A box that overlaps nothing ties with every anchor.
                claim = tl.maximum(claim, tl.max(tl.where(wanted & (peak == 0), row, -1)))
                wanted &= (peak > 0) & (peak <= ceiling) & _may_touch(bounds, boxes, row, PAD)
            else:
                if NAN_LABEL == 1:
                    wanted |= peak == NAN_BITS
                wanted &= (~key & LAST_ANCHOR) // TILE == tl.program_id(0)
            waiting = tl.where(wanted, row, NO_BOX)
            box = tl.min(waiting)
            while box < NO_BOX:
                own = tl.load(keys + box)
                if TIES:
                    corners = boxes + box.to(tl.int64) * 4
                    iou = _overlap(tile, corners, PAD, FLOOR, ZERO_IF_DISJOINT, OVER)
                    chosen = iou.to(tl.int32, bitcast=True) == (own >> 32).to(tl.int32)
                else:
                    chosen = anchor == (~own & LAST_ANCHOR)
                claim = tl.maximum(claim, tl.where(chosen, box, -1))
                box = tl.min(tl.where(waiting > box, waiting, NO_BOX))
            start += GROUP
        claimed = free & (claim >= 0)
        label = tl.where(claimed, 1, label)
        if REASSIGN:
            tl.store(best_box + anchor, claim.to(tl.int64), claimed)
    tl.store(labels + anchor, label.to(tl.int8), live)


def _aligned(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x if x.data_ptr() % 16 == 0 else x.clone()


def match(boxes: Tensor, anchors: Tensor, options: Options) -> Tuple[Tensor, Tensor, Tensor]:
    """As `dense.match`, for float32 and at most `MAX_THRESHOLDS` thresholds."""
    rules, device, count = options.rules, anchors.device, len(anchors)
    box = torch.empty(count, dtype=torch.int64, device=device)
    label = torch.empty(count, dtype=torch.int8, device=device)
    iou = torch.empty(count, dtype=torch.float32, device=device)
    ignore = None if options.ignore is None else options.ignore.contiguous().view(torch.int8)

    keys = None
    if options.low_quality:  # until it overlaps something, a box's best is the first free anchor
        keys = torch.full((len(boxes),), LAST_ANCHOR.value, dtype=torch.int64, device=device)
        if ignore is not None and options.low_quality == "first":
            keys -= ignore.argmin()

    unreached = [float("nan")] * (MAX_THRESHOLDS - len(options.thresholds))
    bands = sum((value + 128) << (8 * band) for band, value in enumerate(options.labels))
    shared = (_aligned(boxes), _aligned(anchors), ignore, keys, box, iou, len(boxes), count)
    formula = (rules.pad, rules.floor, rules.zero_if_disjoint, options.over, TILE, GROUP)
    grid = (triton.cdiv(count, TILE),)
    with launching_on(device):
        best_kernel[grid](*shared, *formula, num_warps=1, enable_fp_fusion=False)
        label_kernel[grid](
            *(*shared, label, *options.thresholds, *unreached, options.min_iou),
            *(bands, rules.nan_label, options.low_quality == "ties", options.reassigns, *formula),
            num_warps=1,
            enable_fp_fusion=False,
        )
    return box, label, iou

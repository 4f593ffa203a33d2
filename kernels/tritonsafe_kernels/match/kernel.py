"""Matching in Triton: exact for any float32 input, with no host sync.

A program is one warp that holds one tile of anchors in registers. It tests a group of boxes at a
time against the tile's bounding box, and computes overlaps only for those that may touch it.

A tile of large anchors touches nearly every box. So `best_kernel` shares the boxes out among
several programs for each tile, which combine their findings by atomic maxima of keys. Then
`label_kernel` applies the thresholds, and revisits a box only where its best overlap may be.

A key is the bits of an overlap, then 32 bits that break ties. An anchor's key ends in its box's
number, inverted, so the first box wins. A box has two keys, which end in a tile's number and its
inverse, and so keep the last and the first tile with its best overlap. A key of 0 means no overlap.

This compiles from Triton 2.1, which misreads annotations on a kernel's own parameters.
"""

from typing import Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.culling.device import aligned, load_corners
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.match.overlap import NAN_BITS, bounds, may_touch, overlap_bits
from tritonsafe_kernels.match.rules import MAX_THRESHOLDS, Options, reassigns

#: Anchors per program, and boxes per test. One warp runs a program, so that the reductions between
#: overlaps wait for no other warp. Not tuned on a GPU.
TILE, GROUP = 128, 32

#: The boxes are shared out, in whole groups, until there are this many programs: twice the warps
#: that an H100 holds, so that short programs fill in around long ones. Not tuned on a GPU.
PROGRAMS = 2 * 132 * 64

NO_BOX = tl.constexpr(2**31 - 1)


@triton.jit
def _key(bits: tl.tensor, tie_break: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int64) << 32) | tie_break.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _tile(number: tl.tensor, ignore: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The anchors' numbers, which of them exist, and which of those are not ignored.

    Lanes past the end repeat the last anchor, so no load needs a mask.
    """
    anchor = number.to(tl.int64) * TILE + tl.arange(0, TILE)
    live = anchor < count
    anchor = tl.minimum(anchor, count - 1)
    free = live
    if ignore is not None:
        free &= tl.load(ignore + anchor) == 0
    return anchor, live, free


@triton.jit(do_not_specialize=["box_count", "anchor_count", "tiles", "shares", "share"])
def best_kernel(  # type: ignore[no-untyped-def]
    boxes,
    anchors,
    ignore,
    box_keys,
    anchor_keys,
    box_count,
    anchor_count,
    tiles,
    shares,
    share,
    PAD: tl.constexpr,
    FLOOR: tl.constexpr,
    ZERO_IF_DISJOINT: tl.constexpr,
    OVER: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Each tile has `shares` programs, which take `share` boxes each."""
    tile = tiles - 1 - tl.program_id(0) // shares  # the large anchors are last, and start first
    start = (tl.program_id(0) % shares).to(tl.int64) * share
    anchor, live, free = _tile(tile, ignore, anchor_count, TILE)
    x1, y1, x2, y2 = load_corners(anchors, anchor)
    left, top, right, bottom = bounds(x1, y1, x2, y2, PAD)
    best, winner = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
    group, end = start.to(tl.int32), tl.minimum(start + share, box_count).to(tl.int32)
    while group < end:  # on NumPy 2.4, Triton 3.6's interpreter cannot run `range`
        row = tl.minimum(group + tl.arange(0, GROUP), box_count - 1)
        waiting = tl.where(may_touch(left, top, right, bottom, boxes, row, PAD), row, NO_BOX)
        box = tl.min(waiting, 0)
        while box < NO_BOX:
            bits = overlap_bits(x1, y1, x2, y2, boxes, box, PAD, FLOOR, ZERO_IF_DISJOINT, OVER)
            if ignore is not None:
                bits = tl.where(free, bits, 0)
            winner = tl.where(bits > best, box, winner)
            best = tl.maximum(bits, best)
            if box_keys is not None:
                peak = tl.max(bits, 0)
                if peak > 0:
                    own = box_keys + box.to(tl.int64) * 2
                    tl.atomic_max(own, _key(peak, ~tile), sem="relaxed")
                    tl.atomic_max(own + 1, _key(peak, tile), sem="relaxed")
            box = tl.min(tl.where(waiting > box, waiting, NO_BOX), 0)
        group += GROUP
    if shares == 1:
        tl.store(anchor_keys + anchor, _key(best, ~winner), live)
    else:
        tl.atomic_max(anchor_keys + anchor, _key(best, ~winner), live & (best > 0), sem="relaxed")


@triton.jit(do_not_specialize=["box_count", "anchor_count"])
def label_kernel(  # type: ignore[no-untyped-def]
    boxes,
    anchors,
    ignore,
    box_keys,
    anchor_keys,
    box_count,
    anchor_count,
    first_free,
    labels,
    ious,
    threshold0,
    threshold1,
    threshold2,
    min_iou,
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
):
    """Replaces each anchor's key with its box. `LABELS` has a byte for each band, offset by 128."""
    tile = tl.program_id(0)
    anchor, live, free = _tile(tile, ignore, anchor_count, TILE)
    if box_keys is not None:
        x1, y1, x2, y2 = load_corners(anchors, anchor)
        ceiling = tl.max((tl.load(anchor_keys + anchor) >> 32).to(tl.int32), 0)
        claim = tl.full((TILE,), -1, tl.int32)  # the last box whose best anchor this is
        lonely = tl.full((GROUP,), -1, tl.int32)  # the last boxes that overlap nothing
        group = 0
        while group < box_count:
            row = tl.minimum(group + tl.arange(0, GROUP), box_count - 1)
            first = tl.load(box_keys + row.to(tl.int64) * 2)
            peak = (first >> 32).to(tl.int32)
            wanted = peak.to(tl.float32, bitcast=True) >= min_iou
            lonely = tl.where(wanted & (peak == 0), row, lonely)
            if TIES:
                last = tl.load(box_keys + row.to(tl.int64) * 2 + 1).to(tl.int32)
                wanted &= (~first.to(tl.int32) <= tile) & (tile <= last) & (peak <= ceiling)
            else:
                if NAN_LABEL == 1:
                    wanted |= peak == NAN_BITS
                wanted &= ~first.to(tl.int32) == tile
            waiting = tl.where(wanted & (peak > 0), row, NO_BOX)
            box = tl.min(waiting, 0)
            while box < NO_BOX:
                bits = overlap_bits(x1, y1, x2, y2, boxes, box, PAD, FLOOR, ZERO_IF_DISJOINT, OVER)
                chosen = free & (
                    bits == (tl.load(box_keys + box.to(tl.int64) * 2) >> 32).to(tl.int32)
                )
                if not TIES:
                    lane = tl.arange(0, TILE)
                    chosen = lane == tl.min(tl.where(chosen, lane, TILE), 0)
                claim = tl.where(chosen, box, claim)
                box = tl.min(tl.where(waiting > box, waiting, NO_BOX), 0)
            group += GROUP
        # A box that overlaps nothing ties with every anchor that is not ignored.
        if TIES:
            tied = free
        elif first_free is None:
            tied = anchor == 0
        else:
            tied = anchor == tl.load(first_free)
        claim = tl.where(tied, tl.maximum(claim, tl.max(lonely, 0)), claim)

    # The keys are read again, since holding them through the loop makes ptxas spill registers.
    key = tl.load(anchor_keys + anchor, live, 0)
    best = (key >> 32).to(tl.int32)
    winner = tl.where(best > 0, ~key.to(tl.int32), 0)
    iou = tl.where(free, best.to(tl.float32, bitcast=True), -1.0)
    band = (
        (iou >= threshold0).to(tl.int32)
        + (iou >= threshold1).to(tl.int32)
        + (iou >= threshold2).to(tl.int32)
    )
    label = ((tl.full((TILE,), LABELS, tl.int64) >> (band << 3)) & 255).to(tl.int32) - 128
    label = tl.where(iou != iou, NAN_LABEL, label)
    if box_keys is not None:
        claimed = free & (claim >= 0)
        label = tl.where(claimed, 1, label)
        if REASSIGN:
            winner = tl.where(claimed, claim, winner)
    tl.store(anchor_keys + anchor, winner.to(tl.int64), live)
    tl.store(labels + anchor, label.to(tl.int8), live)
    tl.store(ious + anchor, iou, live)


def match(boxes: Tensor, anchors: Tensor, options: Options) -> Tuple[Tensor, Tensor, Tensor]:
    """As `dense.match`, for float32 and at most `MAX_THRESHOLDS` thresholds."""
    rules, device, count = options.rules, anchors.device, len(anchors)
    tiles = triton.cdiv(count, TILE)
    share = GROUP * triton.cdiv(len(boxes), GROUP * triton.cdiv(PROGRAMS, tiles))
    shares = triton.cdiv(len(boxes), share)

    box = (torch.empty if shares == 1 else torch.zeros)(count, dtype=torch.int64, device=device)
    label = torch.empty(count, dtype=torch.int8, device=device)
    iou = torch.empty(count, dtype=torch.float32, device=device)
    ignore = box_keys = first_free = None
    if options.low_quality:
        box_keys = torch.zeros((len(boxes), 2), dtype=torch.int64, device=device)
    if options.ignore is not None:
        ignore = aligned(options.ignore).view(torch.int8)
        first_free = ignore.argmin() if options.low_quality == "first" else None

    shared = aligned(boxes), aligned(anchors), ignore, box_keys, box, len(boxes), count
    constants = {
        "PAD": rules.pad,
        "FLOOR": rules.floor,
        "ZERO_IF_DISJOINT": rules.zero_if_disjoint,
        "OVER": options.over,
        "TILE": TILE,
        "GROUP": GROUP,
        "num_warps": 1,
    }
    unreached = [float("nan")] * (MAX_THRESHOLDS - len(options.thresholds))
    limits = map(float, (*options.thresholds, *unreached, options.min_iou))
    launch(best_kernel, tiles * shares, device, *shared, tiles, shares, share, **constants)
    launch(
        label_kernel,
        tiles,
        device,
        *shared,
        first_free,
        label,
        iou,
        *limits,
        LABELS=sum((value + 128) << (8 * band) for band, value in enumerate(options.labels)),
        NAN_LABEL=rules.nan_label,
        TIES=options.low_quality == "ties",
        REASSIGN=reassigns(options),
        **constants,
    )
    return box, label, iou

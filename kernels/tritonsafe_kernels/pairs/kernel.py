"""The ops on pairs in Triton.

`box_pairs` finds each tile's bounding box, and then gives each box a warp, which visits the tiles
that it touches in order. That runs twice: to count, and after one host sync to write.

The other two compare the keys that `keys.py` describes, and need no sync.
"""

from typing import Tuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonsafe_kernels.culling.device import INF, aligned, bounding_box, load_corners, touches
from tritonsafe_kernels.launching import launch
from tritonsafe_kernels.memory import allocate
from tritonsafe_kernels.pairs import keys

#: Anchors per tile, and tiles per test. One warp runs a program. Not tuned on a GPU.
TILE, GROUP = 64, 32

#: Pairs that a warp of `top_kernel` reads at a time, and a program of `claim_kernel`. Not tuned.
RUN, BLOCK = 128, 1024

NO_TILE = tl.constexpr(2**31 - 1)
NO_PAIR, NAN_BITS = tl.constexpr(keys.NO_PAIR), tl.constexpr(keys.NAN_BITS)


@triton.jit
def _tile(
    anchors: tl.tensor,
    image: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    POINTS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The anchors' numbers and corners. Lanes past the end repeat the last, so none is masked."""
    anchor = tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    row = image.to(tl.int64) * count + tl.minimum(anchor, count - 1)
    if POINTS:
        x1, y1 = tl.split(tl.load(anchors + row[:, None] * 2 + tl.arange(0, 2)[None, :]))
        x2, y2 = x1, y1
    else:
        x1, y1, x2, y2 = load_corners(anchors, row)
    return anchor, x1, y1, x2, y2


@triton.jit(do_not_specialize=["anchor_count", "tiles"])
def bounds_kernel(
    anchors: tl.tensor,
    bounds: tl.tensor,
    anchor_count: tl.tensor,
    tiles: tl.tensor,
    POINTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    _, x1, y1, x2, y2 = _tile(anchors, number // tiles, number % tiles, anchor_count, POINTS, TILE)
    has_no_nan = (x1 == x1) & (y1 == y1) & (x2 == x2) & (y2 == y2)
    left, top, right, bottom = bounding_box(x1, y1, x2, y2, has_no_nan, -INF)
    own = bounds + number.to(tl.int64) * 4
    tl.store(own, left)
    tl.store(own + 1, top)
    tl.store(own + 2, right)
    tl.store(own + 3, bottom)


@triton.jit(do_not_specialize=["boxes_per_image", "anchor_count", "tiles"])
def pairs_kernel(
    boxes: tl.tensor,
    anchors: tl.tensor,
    bounds: tl.tensor,
    ends: tl.tensor,
    box_list: tl.tensor,
    anchor_list: tl.tensor,
    boxes_per_image: tl.tensor,
    anchor_count: tl.tensor,
    tiles: tl.tensor,
    margin: tl.tensor,
    POINTS: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """With no lists it writes each box's count to `ends`. With them, that is a running total."""
    box = tl.program_id(0).to(tl.int64)
    image = tl.program_id(0) // boxes_per_image
    own = boxes + box * 4
    x1, y1, x2, y2 = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    slot = box * 0
    if box_list is not None:
        slot = tl.where(box > 0, tl.load(ends + tl.maximum(box - 1, 0)), 0)
    group = 0
    while group < tiles:
        some = tl.minimum(group + tl.arange(0, GROUP), tiles - 1)
        left, top, right, bottom = load_corners(bounds, image.to(tl.int64) * tiles + some)
        near = touches(x1, y1, x2, y2, left, top, right, bottom, -margin)
        waiting = tl.where(near, some, NO_TILE)
        tile = tl.min(waiting, 0)
        while tile < NO_TILE:
            anchor, ax1, ay1, ax2, ay2 = _tile(anchors, image, tile, anchor_count, POINTS, TILE)
            hit = (ax2 - x1 > margin) & (ay2 - y1 > margin) & (anchor < anchor_count)
            hit &= (x2 - ax1 > margin) & (y2 - ay1 > margin)
            if box_list is not None:
                place = slot + tl.cumsum(hit.to(tl.int32), 0) - 1
                tl.store(box_list + place, box, hit)
                tl.store(anchor_list + place, anchor, hit)
            slot += tl.sum(hit.to(tl.int32), 0)
            tile = tl.min(tl.where(waiting > tile, waiting, NO_TILE), 0)
        group += GROUP
    if box_list is None:
        tl.store(ends + box, slot)


@triton.jit
def _keys(values: tl.tensor, pair: tl.tensor, live: tl.tensor) -> tl.tensor:
    bits = tl.load(values + pair, live, other=0.0).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    rank = tl.where(size > 0x7F800000, NAN_BITS, tl.where(bits < 0, -size, size))
    low = (~(pair + 1).to(tl.int32)).to(tl.uint32, bitcast=True)
    return (rank.to(tl.int64) << 32) | low.to(tl.int64)


@triton.jit
def _number(key: tl.tensor) -> tl.tensor:
    return (~key.to(tl.int32)).to(tl.int64) - 1


@triton.jit
def _first_from(groups: tl.tensor, pairs: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The first pair whose group is at least `group`, by bisection."""
    low, high = group * 0, pairs.to(tl.int64)
    while low < high:
        middle = (low + high) >> 1
        is_before = tl.load(groups + middle) < group
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low


@triton.jit(do_not_specialize=["pairs", "k"])
def top_kernel(
    groups: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
    pairs: tl.tensor,
    k: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    """A warp reads its group once for each place, for the greatest key below the last one."""
    group = tl.program_id(0).to(tl.int64)
    start, end = _first_from(groups, pairs, group), _first_from(groups, pairs, group + 1)
    last, place = ~(group * 0 + NO_PAIR), 0
    while place < k:
        best, at = tl.full((RUN,), NO_PAIR, tl.int64), start
        while at < end:
            pair = at + tl.arange(0, RUN)
            key = _keys(values, pair, pair < end)
            best = tl.where((pair < end) & (key < last) & (key > best), key, best)
            at += RUN
        last = tl.max(best, 0)
        tl.store(top + group * k + place, _number(last))
        place += 1


@triton.jit(do_not_specialize=["pairs", "count"])
def claim_kernel(
    groups: tl.tensor,
    values: tl.tensor,
    best: tl.tensor,
    pairs: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    group = tl.load(groups + pair, pair < pairs, other=-1)
    live = (group >= 0) & (group < count)
    tl.atomic_max(best + group, _keys(values, pair, live), live, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def number_kernel(best: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(best + group, _number(tl.load(best + group, group < count, other=0)), group < count)


def box_pairs(boxes: Tensor, anchors: Tensor, margin: float) -> Tuple[Tensor, Tensor]:
    """As `fallback.box_pairs`, for float32."""
    device, (images, count, columns) = boxes.device, anchors.shape
    boxes, anchors = aligned(boxes).view(-1, 4), aligned(anchors)
    tiles = triton.cdiv(count, TILE)
    bounds = torch.empty((images * tiles, 4), dtype=torch.float32, device=device)
    ends = torch.empty(len(boxes), dtype=torch.int64, device=device)
    constants = {"POINTS": columns == 2, "TILE": TILE, "num_warps": 1}
    launch(bounds_kernel, len(bounds), device, anchors, bounds, count, tiles, **constants)

    def visit(*lists: object) -> None:
        sizes = len(boxes) // images, count, tiles, margin
        arguments = boxes, anchors, bounds, ends, *lists, *sizes
        launch(pairs_kernel, len(boxes), device, *arguments, GROUP=GROUP, **constants)

    visit(None, None)
    total = int(ends.cumsum_(0)[-1])
    box, anchor = (allocate((total,), torch.int64, device) for _ in range(2))
    if total:
        visit(box, anchor)
    return box, anchor


def top_pairs(groups: Tensor, values: Tensor, k: int, count: int) -> Tensor:
    top = allocate((count, k), torch.int64, groups.device)
    arguments = aligned(groups), aligned(values), top, len(groups), k
    launch(top_kernel, count, groups.device, *arguments, RUN=RUN, num_warps=1)
    return top


def best_pairs(groups: Tensor, values: Tensor, count: int) -> Tensor:
    device = groups.device
    best = allocate((count,), torch.int64, device).fill_(keys.NO_PAIR)
    arguments = aligned(groups), aligned(values), best, len(groups), count
    launch(claim_kernel, triton.cdiv(len(groups), BLOCK), device, *arguments, BLOCK=BLOCK)
    launch(number_kernel, triton.cdiv(count, BLOCK), device, best, count, BLOCK=BLOCK)
    return best

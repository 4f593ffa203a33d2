"""The device's side of `rules.overlap`, and of skipping the boxes that cannot touch a tile.

This compiles from Triton 2.1, which cannot pass a tuple to a function.
"""

import triton
import triton.language as tl

from tritonsafe_kernels.culling.device import INF, bounding_box, load_corners, touches
from tritonsafe_kernels.rounding import divide, larger, multiply, smaller

NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def _side(low: tl.tensor, high: tl.tensor, PAD: tl.constexpr) -> tl.tensor:
    side = high - low
    if PAD:
        side += PAD
    return side


@triton.jit
def _area(
    x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor, PAD: tl.constexpr
) -> tl.tensor:
    return multiply(_side(x1, x2, PAD), _side(y1, y2, PAD))


@triton.jit
def _has_nan(x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor) -> tl.tensor:
    return (x1 != x1) | (y1 != y1) | (x2 != x2) | (y2 != y2)


@triton.jit
def _common(
    low: tl.tensor, high: tl.tensor, box_low: tl.tensor, box_high: tl.tensor, PAD: tl.constexpr
) -> tl.tensor:
    side = _side(larger(low, box_low), smaller(high, box_high), PAD)
    return tl.where(side < 0, 0.0, side)


@triton.jit
def overlap_bits(
    x1: tl.tensor,
    y1: tl.tensor,
    x2: tl.tensor,
    y2: tl.tensor,
    boxes: tl.tensor,
    box: tl.tensor,
    PAD: tl.constexpr,
    FLOOR: tl.constexpr,
    ZERO_IF_DISJOINT: tl.constexpr,
    OVER: tl.constexpr,
) -> tl.tensor:
    """The overlaps of a tile of anchors with box number `box`, as integers.

    No overlap is below -0.0, so the integers order them, with NaN on top as in `torch.max`.
    """
    own = boxes + box.to(tl.int64) * 4
    left, top, right, bottom = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    inter = multiply(_common(x1, x2, left, right, PAD), _common(y1, y2, top, bottom, PAD))
    # torch's maximum and minimum spread NaN, and ours need not.
    inter = tl.where(_has_nan(x1, y1, x2, y2), float("nan"), inter)
    inter = tl.where(_has_nan(left, top, right, bottom), float("nan"), inter)
    if OVER == "union":
        whole = _area(left, top, right, bottom, PAD) + _area(x1, y1, x2, y2, PAD) - inter
    elif OVER == "anchor":
        whole = _area(x1, y1, x2, y2, PAD)
    else:
        whole = tl.broadcast_to(_area(left, top, right, bottom, PAD), inter.shape)
    if FLOOR > 0:
        whole = tl.where(whole < FLOOR, FLOOR, whole)
    result = divide(inter, whole)
    if ZERO_IF_DISJOINT:
        result = tl.where(inter > 0, result, 0.0)
    return tl.where(result != result, NAN_BITS, result.to(tl.int32, bitcast=True))


@triton.jit
def _is_regular(
    x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor, PAD: tl.constexpr
) -> tl.tensor:
    """A positive, finite area: the corners are finite, and disjoint from such a box means 0."""
    area = _area(x1, y1, x2, y2, PAD)
    return (area > 0) & (area < INF)


@triton.jit
def bounds(
    x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor, PAD: tl.constexpr
) -> tl.tensor:
    """A tile's bounding box, which is the whole plane if one of its anchors is not regular."""
    return bounding_box(x1, y1, x2, y2, _is_regular(x1, y1, x2, y2, PAD), INF)


@triton.jit
def may_touch(
    left: tl.tensor,
    top: tl.tensor,
    right: tl.tensor,
    bottom: tl.tensor,
    boxes: tl.tensor,
    row: tl.tensor,
    PAD: tl.constexpr,
) -> tl.tensor:
    """Where False, the box's overlap with every anchor within these `bounds` is exactly 0."""
    x1, y1, x2, y2 = load_corners(boxes, row)
    near = touches(x1, y1, x2, y2, left, top, right, bottom, PAD)
    return near | ~_is_regular(x1, y1, x2, y2, PAD)

"""The anchors inside each box, by the rules of each release and subclass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import Traits
from tritonsafe_kernels.task_aligned.fallback import MARGIN
from tritonsafe_plugins.common.padded_batch import PaddedBatch
from tritonsafe_plugins.common.sparse import index_to_mask, mask_indices
from tritonsafe_plugins.ultralytics.traits import (
    GROWS_IN_PLACE,
    GROWS_UNDER_A_CELL,
    GROWTH,
    KEEPS_LEVELS,
    OF_ROTATED,
    ROTATED,
)

#: As shares of a rotated box's largest coordinate. Rounding can turn a side that is shorter than
#: the first in any direction, and moves the edges of any other box by less than the second.
_THIN, _SLACK = 1e-3, 2e-3


def growth(assigner: Any, traits: Traits) -> tuple[float, float]:
    """A side that is shorter than the first number becomes as long as the second."""
    if traits.isdisjoint(GROWTH):
        return 0, 0
    length = getattr(assigner, "stride_val", None) or assigner.stride[1]
    return assigner.stride[0] if GROWS_UNDER_A_CELL in traits else length, length


def _grown(call: PaddedBatch, traits: Traits, boxes: Tensor) -> Tensor:
    """`boxes` are `(images, boxes, 4 or 5)`: a centre, a size and any angle."""
    (least, length), sides = growth(call.owner, traits), boxes[..., 2:4]
    longer = sides.masked_fill((sides < least) & call.mask.bool(), length)
    return torch.cat([boxes[..., :2], longer, boxes[..., 4:]], -1)


def outlines(call: PaddedBatch, traits: Traits) -> Tensor:
    """The `(images, boxes, 4, 2)` corners of rotated boxes."""
    own = {x[len(OF_ROTATED) :] for x in traits if x.startswith(OF_ROTATED)}
    boxes = call.boxes if own.isdisjoint(GROWTH) else _grown(call, own, call.boxes)
    if GROWS_IN_PLACE in own:
        boxes = call.boxes.copy_(boxes)
    return call.function.__globals__["xywhr2xyxyxyxy"](boxes)


def inside(call: PaddedBatch, traits: Traits) -> tuple[Tensor, Tensor]:
    """`(pairs,)` each: the box's row in the flattened batch, and the anchor."""
    scope = call.function.__globals__  # which has the conversions between box formats
    boxes, is_real = call.boxes, call.mask[..., 0].bool()
    if ROTATED in traits:
        return _rotated(outlines(call, traits).flatten(0, 1), is_real, call.points)
    if not traits.isdisjoint(GROWTH):
        boxes = scope["xywh2xyxy"](_grown(call, traits, scope["xyxy2xywh"](boxes)))
    real = boxes.masked_fill(~is_real[..., None], math.nan)
    found = tritonsafe.box_pairs(real, call.points, margin=MARGIN)
    return _on_levels(call.owner, call.boxes, *found) if KEEPS_LEVELS in traits else found


def _on_levels(assigner: Any, boxes: Tensor, row: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
    """The pose assigner keeps the levels that suit a box's size, unless that leaves it nothing.

    `boxes` is `(images, boxes, 4)`. `row` and `anchor` are as `inside` gives them.
    """
    width, height = (boxes[..., 2:] - boxes[..., :2]).view(-1, 2).unbind(1)
    side = (width * height).clamp(min=0).sqrt()[row]
    strides, (least, most) = assigner.anc_strides, assigner.level_range
    smallest = (least * strides).masked_fill(strides == strides.min(), -math.inf)
    largest = (most * strides).masked_fill(strides == strides.max(), math.inf)
    suits = (smallest[anchor] <= side) & (side <= largest[anchor])
    has_any = index_to_mask(mask_indices(suits, row), len(width))
    kept = (suits | ~has_any[row]).nonzero()[:, 0]
    return row[kept], anchor[kept]


def _rotated(corners: Tensor, is_real: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """A point is inside if it projects onto both of the sides that leave the first corner.

    `corners` are `(images * boxes, 4, 2)`, and `is_real` is `(images, boxes)`.
    """
    origin = corners[:, 0]
    sides = corners[:, 1::2] - origin[:, None]
    squares = (sides * sides).sum(-1)

    scale = corners.abs().flatten(1).amax(1, keepdim=True)
    is_thin = ~(squares.amin(1, keepdim=True).sqrt() > _THIN * scale)
    slack = (_SLACK * scale).masked_fill(is_thin, math.inf)
    around = torch.cat([corners.amin(1) - slack, corners.amax(1) + slack], 1)
    row, anchor = tritonsafe.box_pairs(around.masked_fill(~is_real.view(-1, 1), math.nan), points)

    offset = points.index_select(0, anchor) - origin.index_select(0, row)
    products = offset[:, None] * sides.index_select(0, row)
    along = products[..., 0] + products[..., 1]
    is_between = (along >= 0) & (along <= squares.index_select(0, row))
    kept = (is_between[:, 0] & is_between[:, 1]).nonzero()[:, 0]
    return row[kept], anchor[kept]

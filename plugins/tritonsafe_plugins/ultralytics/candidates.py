"""The anchors inside each box, by the rules of each release and subclass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_kernels.task_aligned.fallback import MARGIN
from tritonsafe_plugins.common import lists
from tritonsafe_plugins.common.arguments import Given

#: The traits for small boxes, the newest first. Rotated ones have their own, as `rotated_grows_...`
GROWTH = "grows_under_two_cells", "grows_under_a_cell"

#: As shares of a rotated box's largest coordinate. Rounding can turn a side that is shorter than
#: the first in any direction, and moves the edges of any other box by less than the second.
_THIN, _SLACK = 1e-3, 2e-3


def growth(assigner: Any, traits: set[str]) -> tuple[float, float]:
    """From 8.4, a side under the first could miss all anchors, and so becomes the second."""
    if traits.isdisjoint(GROWTH):
        return 0, 0
    length = getattr(assigner, "stride_val", None) or assigner.stride[1]
    return assigner.stride[0] if "grows_under_a_cell" in traits else length, length


def _grown(given: Given, traits: set[str], boxes: Tensor) -> Tensor:
    """Boxes as a centre and a size."""
    (least, length), sides = growth(given.owner, traits), boxes[..., 2:4]
    longer = sides.masked_fill((sides < least) & given.mask.bool(), length)
    return torch.cat([boxes[..., :2], longer, boxes[..., 4:]], -1)


def outlines(given: Given, traits: set[str], scope: dict[str, Any]) -> Any:
    """The corners of rotated boxes. `scope` has the installed conversions between box formats."""
    own = {x[len("rotated_") :] for x in traits if x.startswith("rotated_")}
    grown = given.boxes if own.isdisjoint(GROWTH) else _grown(given, own, given.boxes)
    # 8.4.8 to 8.4.38 grow the caller's boxes, so that the targets grow too.
    return scope["xywhr2xyxyxyxy"](given.boxes.copy_(grown) if "grows_in_place" in own else grown)


def inside(given: Given, traits: set[str], scope: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The pairs' rows and anchors."""
    boxes, is_real = given.boxes, given.mask[..., 0].bool()
    if "rotated" in traits:
        return _rotated(outlines(given, traits, scope).flatten(0, 1), is_real, given.points)
    if not traits.isdisjoint(GROWTH):
        boxes = scope["xywh2xyxy"](_grown(given, traits, scope["xyxy2xywh"](boxes)))
    real = boxes.masked_fill(~is_real[..., None], math.nan)
    found = tritonsafe.box_pairs(real, given.points, margin=MARGIN)
    return _on_levels(given.owner, given.boxes, *found) if "keeps_levels" in traits else found


def _on_levels(assigner: Any, boxes: Tensor, row: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
    """The pose assigner keeps the levels that suit a box's size, unless that leaves it nothing."""
    width, height = (boxes[..., 2:] - boxes[..., :2]).view(-1, 2).unbind(1)
    side = (width * height).clamp(min=0).sqrt()[row]
    strides, (least, most) = assigner.anc_strides, assigner.level_range
    smallest = (least * strides).masked_fill(strides == strides.min(), -math.inf)
    largest = (most * strides).masked_fill(strides == strides.max(), math.inf)
    suits = (smallest[anchor] <= side) & (side <= largest[anchor])
    has_any = lists.occurs(lists.only(suits, row), len(width))
    kept = (suits | ~has_any[row]).nonzero()[:, 0]
    return row[kept], anchor[kept]


def _rotated(corners: Tensor, is_real: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """A point is inside if it projects onto both of the sides that leave the first corner."""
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

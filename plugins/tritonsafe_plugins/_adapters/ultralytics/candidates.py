"""The anchors inside each box, by the rules of each release and subclass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import tritonsafe
from tritonsafe_plugins._families import lists
from tritonsafe_plugins._families.assigner import names_in
from tritonsafe_plugins._families.task_aligned.algorithm import MARGIN

#: As shares of a rotated box's largest coordinate. Rounding can turn a side that is shorter than
#: the first in any direction, and moves the edges of any other box by less than the second.
_THIN, _SLACK = 1e-3, 2e-3


def _grown(assigner: Any, method: Any, boxes: Tensor, is_real: Tensor) -> Tensor:
    """Boxes as a centre and a size. From 8.4, a side that could miss all anchors is made longer."""
    names, sides = names_in(method), boxes[..., 2:4]
    least = assigner.stride[0] if "stride" in names else assigner.stride_val
    length = assigner.stride_val if "stride_val" in names else assigner.stride[1]
    longer = sides.masked_fill((sides < least) & is_real[..., None], length)
    return torch.cat([boxes[..., :2], longer, boxes[..., 4:]], -1)


def _grows(method: Any) -> bool:
    return bool({"stride", "stride_val"} & set(names_in(method)))


def upright(
    assigner: Any, method: Any, boxes: Tensor, is_real: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    if _grows(method):
        to_sizes, to_corners = (method.__globals__[name] for name in ("xyxy2xywh", "xywh2xyxy"))
        boxes = to_corners(_grown(assigner, method, to_sizes(boxes), is_real))
    real = boxes.masked_fill(~is_real[..., None], math.nan)
    return tritonsafe.box_pairs(real, points, margin=MARGIN)


def on_suitable_levels(
    assigner: Any, boxes: Tensor, row: Tensor, anchor: Tensor
) -> tuple[Tensor, Tensor]:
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


def rotated(
    assigner: Any, method: Any, boxes: Tensor, is_real: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """A point is inside if it projects onto both of the sides that leave the first corner."""
    if _grows(method):
        grown = _grown(assigner, method, boxes, is_real)
        # 8.4.8 to 8.4.38 grow the caller's boxes, so that the targets grow too.
        boxes = grown if "clone" in names_in(method) else boxes.copy_(grown)
    corners = method.__globals__["xywhr2xyxyxyxy"](boxes).flatten(0, 1)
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

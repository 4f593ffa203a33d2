"""The costs in plain torch, some rows at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

#: On a CPU, the temporary tensors of this many pairs stay in cache.
_CACHED_PAIRS = 2**15

_BYTES_PER_PAIR = 96


class Batch(NamedTuple):
    #: `(images, queries, 4)` and `(boxes, 4)`, as centres and sizes. The first may be of 16 bits.
    predicted: Tensor
    boxes: Tensor
    #: Each box's image.
    images: Tensor
    #: `(boxes, queries)`: the class costs, with their weight.
    by_class: Tensor


class Rules(NamedTuple):
    l1_weight: float
    giou_weight: float
    #: What keeps the divisors from zero: "adds" `eps` to them, "floors" them at it, or "none".
    #: "yolo" also adds it, but takes areas from the sizes, and has a cost of 1 - GIoU.
    guard: str = "none"
    eps: float = 0
    #: Whether a negative size counts as zero in the GIoU.
    clamps_sizes: bool = False
    #: How the L1 distance is added up. 0 is from left to right. 1 and 2 are in two pairs, where
    #: that term goes with the first.
    partner: int = 0


def total(terms: Tensor, partner: int) -> Tensor:
    """Of the four on axis 0."""
    a, b, c, d = terms.unbind()
    if partner:
        return (a + b).add_(c + d) if partner == 1 else (a + c).add_(b + d)
    return (a + b).add_(c).add_(d)


def _planes(boxes: Tensor, rules: Rules) -> Tensor:
    """Centres, sizes, two corners and the area, on axis 0. An inverted box has an area of NaN."""

    def rounded(x: Tensor) -> Tensor:
        """As torch does after each op on 16 bits, of which an older CPU build lacks some."""
        return x if boxes.dtype == torch.float32 else x.to(boxes.dtype).float()

    given = boxes.movedim(-1, 0).contiguous().float()
    centre, size = given[:2], given[2:]
    reach = rounded(0.5 * (size.clamp(min=0) if rules.clamps_sizes else size))
    low, high = rounded(centre - reach), rounded(centre + reach)
    sides = high - low
    area = rounded(size[0] * size[1]) if rules.guard == "yolo" else sides[0] * sides[1]
    return torch.cat([given, low, high, area.masked_fill_(sides.amin(0) < 0, math.nan)[None]])


def _guarded(divisor: Tensor, rules: Rules) -> Tensor:
    if rules.guard == "floors":
        return divisor.clamp(min=rules.eps)
    return divisor + rules.eps if rules.guard == "adds" else divisor


def _giou(own: Tensor, truth: Tensor, rules: Rules) -> Tensor:
    (low, high, area), (true_low, true_high, true_area) = own.split(2), truth.split(2)
    width, height = torch.min(high, true_high).sub_(torch.max(low, true_low)).clamp_(min=0)
    overlap = width.mul_(height)
    union = (area + true_area)[0].sub_(overlap)
    width, height = torch.max(high, true_high).sub_(torch.min(low, true_low))
    hull = width.mul_(height)
    if rules.guard == "yolo":
        union, hull = union.add_(rules.eps), hull.add_(rules.eps)
    iou: Tensor = overlap.div_(_guarded(union, rules))
    return iou.sub_((hull - union).div_(_guarded(hull, rules)))


def costs(batch: Batch, rules: Rules, scratch: int) -> Tensor:
    """In float32. A pair's cost is NaN if either box is inverted."""
    predicted, boxes = _planes(batch.predicted, rules), _planes(batch.boxes, rules)[..., None]
    result = torch.empty_like(batch.by_class, dtype=torch.float32)
    pairs = _CACHED_PAIRS if result.device.type == "cpu" else scratch // _BYTES_PER_PAIR
    step = max(1, pairs // result.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(result), step)):
        own, truth = predicted.index_select(1, batch.images[rows]), boxes[:, rows]
        giou = _giou(own[4:], truth[4:], rules)
        by_giou = (1 - giou) if rules.guard == "yolo" else giou.neg_()
        cost = total(own[:4].sub_(truth[:4]).abs_(), rules.partner).mul_(rules.l1_weight)
        torch.add(
            cost.add_(batch.by_class[rows]), by_giou.mul_(rules.giou_weight), out=result[rows]
        )
    return result

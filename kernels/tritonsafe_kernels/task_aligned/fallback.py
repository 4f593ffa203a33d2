"""Its arguments, and the assignment in plain torch, on each image's boxes x anchors matrices."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from tritonsafe_kernels.claims.fallback import Targets, is_among_top, winners

#: How far inside an upright box a point must be.
MARGIN = 1e-9

PLAIN_EPS, COMPLETE_EPS, ASPECT_WEIGHT = 1e-9, 1e-7, 4 / math.pi**2


class Batch(NamedTuple):
    #: `(images, anchors, classes)` chances, of any floating dtype. All other numbers are float32.
    scores: Tensor
    predicted: Tensor
    points: Tensor
    #: `(images, boxes)` int64, and then bool.
    labels: Tensor
    is_real: Tensor
    boxes: Tensor
    #: For rotated boxes: `(images, boxes, 4, 2)` corners, and the IoU of two aligned lists.
    outlines: Tensor | None = None
    rotated_iou: Callable[[Tensor, Tensor], Tensor] | None = None


class Rules(NamedTuple):
    k: int
    alpha: float
    beta: float
    eps: float
    #: Whether the IoU is CIoU, and if so which of two ways it has of weighing the aspect ratios.
    is_complete: bool = False
    adds_eps_last: bool = False
    #: Whether a pair has an IoU even if its anchor is outside its box.
    compares_all_pairs: bool = False
    #: For finding the anchors inside an upright box, a side under the first becomes the second.
    growth: tuple[float, float] = (0.0, 0.0)
    #: Unless it is 0, each box then keeps only this many of the anchors that it has won.
    second_k: int = 0
    #: A box claims nothing unless one of its metrics is above this.
    least_metric: float | None = None
    #: Whether a metric is divided by its box's best before it is multiplied by the best IoU.
    divides_first: bool = False
    #: The background's label. With -1 it has that of its image's first box.
    background: int = -1


def aspect_angles(corners: Tensor) -> Tensor:
    sides = corners[..., 2:] - corners[..., :2]
    return (sides[..., 0] / (sides[..., 1] + COMPLETE_EPS)).atan_()


def _is_inside(batch: Batch, rules: Rules, image: int) -> Tensor:
    if batch.outlines is not None:
        origin = batch.outlines[image, :, :1, None]
        sides = batch.outlines[image, :, 1::2, None] - origin
        along = ((batch.points - origin) * sides).sum(-1)
        return ((along >= 0) & (along <= (sides * sides).sum(-1))).all(1)
    low, high = batch.boxes[image, :, None].chunk(2, -1)
    least, length = rules.growth
    if least:
        centre, sides = (low + high) / 2, high - low
        half = sides.masked_fill(sides < least, length) / 2
        low, high = centre - half, centre + half
    return ((batch.points - low > MARGIN) & (high - batch.points > MARGIN)).all(-1)


def _iou(boxes: Tensor, predicted: Tensor, rules: Rules) -> Tensor:
    def area(sides: Tensor, extra: float = 0) -> Tensor:
        return sides[..., 0] * (sides[..., 1] + extra)

    (low, high), (other_low, other_high) = boxes.split(2, -1), predicted.split(2, -1)
    common = area((high.minimum(other_high) - low.maximum(other_low)).relu())
    sides, other_sides = high - low, other_high - other_low
    if not rules.is_complete:
        return common / (area(sides.relu()) + area(other_sides.relu()) - common + PLAIN_EPS)
    eps = COMPLETE_EPS
    iou = common / (area(sides, eps) + area(other_sides, eps) - common + eps)
    diagonal = (high.maximum(other_high) - low.minimum(other_low)).square().sum(-1) + eps
    apart = (other_low + other_high - low - high).square().sum(-1) / 4
    shape = ASPECT_WEIGHT * (aspect_angles(predicted) - aspect_angles(boxes)).square()
    whole = 1 - iou + shape + eps if rules.adds_eps_last else shape - iou + (1 + eps)
    found: Tensor = iou - (apart / diagonal + shape * (shape / whole))
    return found.relu()


def _assign_image(batch: Batch, rules: Rules, image: int) -> Targets:
    boxes, predicted, labels = batch.boxes[image], batch.predicted[image], batch.labels[image]
    is_inside = _is_inside(batch, rules, image) & batch.is_real[image, :, None]
    is_measured = torch.ones_like(is_inside) if rules.compares_all_pairs else is_inside
    box, anchor = is_measured.nonzero().unbind(1)
    measure = batch.rotated_iou or (lambda own, other: _iou(own, other, rules))
    iou = boxes.new_zeros(is_inside.shape)
    iou[box, anchor] = measure(boxes[box], predicted[anchor])
    metric = batch.scores[image].t()[labels].pow(rules.alpha) * iou.pow(rules.beta)
    ranked = metric * is_inside
    is_claimed = is_among_top(ranked, rules.k) & is_inside
    if rules.least_metric is not None:
        is_claimed &= ranked.amax(1, keepdim=True) > rules.least_metric
    has_won = winners(is_claimed, iou)
    if rules.second_k:
        has_won &= is_among_top(metric * has_won, rules.second_k)
    metric, best_iou = metric * has_won, (iou * has_won).amax(1, keepdim=True)
    best = metric.amax(1, keepdim=True) + rules.eps
    weight = (metric / best * best_iou if rules.divides_first else metric * best_iou / best).amax(0)
    is_foreground, box = has_won.any(0), has_won.float().argmax(0)
    own = labels[box]
    weights = weight[:, None] * (own[:, None] == torch.arange(batch.scores.shape[2]).to(own))
    if rules.background >= 0:
        own = own.masked_fill(~is_foreground, rules.background)
    return Targets(box, is_foreground, own, boxes[box], weights)


def assign(batch: Batch, rules: Rules) -> Targets:
    found = (_assign_image(batch, rules, image) for image in range(len(batch.boxes)))
    return Targets._make(map(torch.stack, zip(*found)))

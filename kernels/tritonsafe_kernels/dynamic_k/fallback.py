"""The matching in plain torch, on each image's boxes x candidates matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from tritonsafe_kernels.claims.fallback import Targets, is_among_top, winners
from tritonsafe_kernels.dynamic_k.costs import Batch, Rules, cost, dynamic_ks


def _rounded(x: Tensor, rules: Rules) -> Tensor:
    return x.to(rules.rounding).float()


def _near_and_favoured(batch: Batch, rules: Rules, boxes: Tensor) -> tuple[Tensor, Tensor]:
    points, reach = batch.priors.chunk(2, 1)

    def is_within(low: Tensor, high: Tensor) -> Tensor:
        return ((low < points) & (high > points)).all(-1)

    in_box, centres = (
        is_within(*batch.corners[boxes, None].split(2, -1)),
        batch.centres[boxes, None],
    )
    if rules.is_soft:
        return in_box, in_box
    at_centre = is_within(_rounded(centres - reach, rules), _rounded(centres + reach, rules))
    return (in_box | at_centre, in_box & at_centre) if rules.needs_box else (at_centre, at_centre)


def _iou(batch: Batch, rules: Rules, box: Tensor, cell: Tensor) -> Tensor:
    own, other = batch.corners[box], batch.predicted.flatten(0, 1)[cell]
    sides = own[..., 2:].minimum(other[..., 2:]) - own[..., :2].maximum(other[..., :2])
    common = _rounded(sides, rules).relu().prod(-1)
    union = batch.areas[box] + batch.predicted_areas.flatten()[cell] - common
    return (common / (union.clamp(min=rules.least_union) if rules.least_union else union)).abs()


def assign(batch: Batch, rules: Rules, scratch: int) -> Targets:
    """The background has the number of classes for its label, and zeros for all else."""
    images, anchors, classes = batch.scores.shape
    owners = batch.labels.new_full((images * anchors,), -1)
    weights = batch.areas.new_zeros(images * anchors)
    for image in range(images):
        boxes = (batch.images == image).nonzero()[:, 0]
        is_near, is_favoured = _near_and_favoured(batch, rules, boxes)
        near = (is_near.any(0) & batch.is_valid[image]).nonzero()[:, 0]
        if len(near) == 0:
            continue
        box, cell = torch.broadcast_tensors(boxes[:, None], near + image * anchors)
        iou = _iou(batch, rules, box, cell)
        pairs = (x.flatten() for x in (box, cell, iou, is_favoured[:, near]))
        merit = -cost(batch, rules, scratch, *pairs).view(iou.shape)
        ks = dynamic_ks(iou.topk(min(rules.most, len(near))).values, rules.has_boxes_first)
        has_won = winners(is_among_top(merit, ks[:, None]), merit)
        owners[cell[has_won]], weights[cell[has_won]] = box[has_won], iou[has_won]
    owners = owners.view(images, anchors)
    is_background, owners = owners < 0, owners.clamp(min=0)
    labels = batch.labels[owners].masked_fill(is_background, classes)
    corners = batch.corners[owners].masked_fill(is_background[..., None], 0)
    return Targets(owners, ~is_background, labels, corners, weights.view(images, anchors))

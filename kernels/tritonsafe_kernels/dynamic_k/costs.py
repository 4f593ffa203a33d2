"""Its arguments, and the exact cost of a list of pairs, which is always torch's to compute."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

#: Up to this k, torch's ties can be known. In half precision IoUs can exceed 1, and k their number.
LARGEST_K = 15

#: With fewer rows than this, torch may add up each one in another order.
_LEAST_ROWS = 64

#: For each pair whose cost is being computed, and for each of its classes.
_BYTES_PER_PAIR, _BYTES_PER_CLASS = 200, 40


class Batch(NamedTuple):
    """The boxes of all images are in one list. Only `scores` may be narrower than float32."""

    #: `(boxes,)` int64, in ascending order but for padding, which is of image -1.
    images: Tensor
    labels: Tensor
    corners: Tensor
    centres: Tensor
    areas: Tensor
    #: `(anchors, 4)`: x and y, and then the strides or how far a box's centre reaches.
    priors: Tensor
    #: `(images, anchors)`, and then with an axis of corners or classes.
    is_valid: Tensor
    predicted_areas: Tensor
    predicted: Tensor
    scores: Tensor


class Rules(NamedTuple):
    #: RTMDet's scores are logits, and its cost rises with a pair's distance. SimOTA's scores are
    #: chances, and it has a penalty for an anchor that is not at the box's centre.
    is_soft: bool
    #: The number of IoUs that are added up to give k.
    most: int
    iou_weight: float
    eps: float
    least_union: float = 0.0
    soft_radius: float = 0.0
    class_weight: float = 1.0
    penalty: float = 0.0
    #: Whether the box itself makes candidates, and whether SimOTA's penalty also holds outside it.
    needs_box: bool = True
    #: Whether the IoUs that are added up are the rows of a matrix, and not its columns.
    has_boxes_first: bool = False
    #: The dtype that the edges of a centre and the sides of an overlap are rounded to.
    rounding: torch.dtype = torch.float32


def sum_of_classes(terms: Tensor) -> Tensor:
    if len(terms) >= _LEAST_ROWS:
        return terms.sum(-1)
    return functional.pad(terms, (0, 0, 0, _LEAST_ROWS - len(terms))).sum(-1)[: len(terms)]


def cross_entropy(chances: Tensor, target: float | Tensor) -> Tensor:
    with torch.autocast("cuda", enabled=False):  # which refuses this function
        targets = torch.zeros_like(chances) + target
        return functional.binary_cross_entropy(chances, targets, reduction="none")


def focal(logits: Tensor, chances: Tensor, targets: Tensor) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (targets - chances).pow(2)


def dynamic_ks(ious: Tensor, has_boxes_first: bool) -> Tensor:
    """From the highest IoUs of one image's boxes. torch's order of adding depends on the shape."""
    rows = ious if has_boxes_first else ious.t()
    sums = rows.clone(memory_format=torch.contiguous_format).sum(int(has_boxes_first))
    return sums.long().clamp(min=1)


def _cost(
    batch: Batch, rules: Rules, box: Tensor, cell: Tensor, iou: Tensor, is_favoured: Tensor
) -> Tensor:
    scores = batch.scores.flatten(0, 1).index_select(0, cell)
    is_own = batch.labels[box, None] == torch.arange(scores.shape[1], device=box.device)
    iou_cost = -(iou + rules.eps).log() * rules.iou_weight
    if not rules.is_soft:
        class_cost = sum_of_classes(cross_entropy(scores.float(), is_own)).to(scores.dtype)
        return class_cost * rules.class_weight + iou_cost + ~is_favoured * rules.penalty
    priors = batch.priors[cell % len(batch.priors)]
    strides_away = (priors[:, :2] - batch.centres[box]).pow(2).sum(1).sqrt() / priors[:, 2]
    class_cost = sum_of_classes(focal(scores, scores.sigmoid(), is_own * iou[:, None]))
    return class_cost + iou_cost + torch.pow(10, strides_away - rules.soft_radius)


def cost(batch: Batch, rules: Rules, scratch: int, *lists: Tensor) -> Tensor:
    """From each pair's box, its cell and its IoU, and whether it is spared the penalty."""
    count = len(lists[0])
    if lists[0].device.type == "cpu":  # in the self-test. Its last few would round differently.
        lists = tuple(functional.pad(x, (0, -count % _LEAST_ROWS)) for x in lists)
    size = max(1, scratch // (_BYTES_PER_PAIR + _BYTES_PER_CLASS * batch.scores.shape[2]))
    found = [_cost(batch, rules, *some) for some in zip(*(x.split(size) for x in lists))]
    return (torch.cat(found) if len(found) > 1 else found[0])[:count]

"""Task-aligned assignment of a padded batch, as in ultralytics and YOLO-NAS, on a list of pairs.

A pair is listed if the anchor is in the box or, where stock compares every IoU, if its prediction
overlaps the box. The other pairs have a metric of 0. `tritonsafe_kernels.task_aligned` describes
the rules.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.plugin import Mismatch
from tritonsafe_kernels.task_aligned.fallback import MARGIN
from tritonsafe_plugins.common import sparse
from tritonsafe_plugins.common.rounding import Matrix
from tritonsafe_plugins.common.sparse import arange_like, index_to_mask, mask_indices, take_or


class TopK(NamedTuple):
    """How each box chooses its anchors, and what they then weigh."""

    k: int
    #: A weight, from a metric, its box's best metric and its box's best IoU.
    scale: Callable[[Tensor, Tensor, Tensor], Tensor]
    #: Each box then keeps only this many of the anchors that it has won.
    second_k: int | None = None
    #: A box claims nothing unless one of its metrics is above this.
    least_metric: float | None = None


class Assignment(NamedTuple):
    """`(images, anchors)` each. An anchor that is not in the foreground has box 0."""

    box: Tensor
    is_foreground: Tensor
    weight: Tensor

    def of_boxes(self, per_box: Tensor) -> Tensor:
        """For each anchor, its box's entry in `(images, boxes, ...)`."""
        images, count = per_box.shape[:2]
        rows = self.box + arange_like(images, self.box)[:, None] * count
        found = per_box.flatten(0, 1).index_select(0, rows.view(-1))
        return found.view(*rows.shape, *per_box.shape[2:])

    def scores(self, labels: Tensor, classes: int) -> Tensor:
        """`(images, anchors, classes)`: one-hot `labels` in the foreground, times the weights."""
        weight = self.weight[..., None]
        scores = (weight * 0).expand(-1, -1, classes).contiguous()
        return scores.scatter_(2, labels[..., None], weight * self.is_foreground[..., None])


class Pairs:
    """Pairs in a batch of shape `(images, boxes, anchors)`. A `row` numbers the batch's boxes."""

    def __init__(self, row: Tensor, anchor: Tensor, shape: tuple[int, ...]) -> None:
        self.row, self.anchor, self.shape = row, anchor, shape
        images, boxes, anchors = shape
        image_of_row = arange_like(images, row)[:, None].expand(-1, boxes).reshape(-1)
        self.image = image_of_row.index_select(0, row)
        self.box = torch.sub(row, self.image, alpha=boxes)
        #: Numbers the batch's anchors.
        self.cell = torch.add(anchor, self.image, alpha=anchors)
        #: Whether each pair may be claimed, if not all may.
        self.is_inside: Tensor | None = None

    @classmethod
    def overlapping(
        cls, boxes: Tensor, is_real: Tensor, points: Tensor, predicted: Tensor
    ) -> Pairs:
        """For code that compares the IoUs of all boxes, and not only of those around the anchor.

        The shapes are those of `PaddedBatch`, and `is_real` is `(images, boxes)`.
        """
        is_padding = ~is_real & (boxes == 0).all(-1)
        reach = sparse.enclosing(predicted, points.to(predicted.dtype))
        found = tritonsafe.box_pairs(boxes.masked_fill(is_padding[..., None], math.nan), reach)
        pairs = cls(*found, (*is_real.shape, len(points)))
        own = boxes.masked_fill(~is_real[..., None], math.nan).flatten(0, 1)
        x1, y1, x2, y2 = own.index_select(0, pairs.row).unbind(1)
        x, y = points.index_select(0, pairs.anchor).unbind(1)
        gap = torch.minimum(torch.minimum(x - x1, y - y1), torch.minimum(x2 - x, y2 - y))
        pairs.is_inside = gap > MARGIN
        return pairs

    def scores(self, scores: Tensor, labels: Tensor) -> Tensor:
        """`(pairs,)`: each pair's score for its box's class."""
        return scores[self.image, self.anchor, labels.reshape(-1).long().index_select(0, self.row)]

    def power(self, values: Tensor, exponent: float) -> Tensor:
        """`(pairs,)` powers, with the bits of stock's images x boxes x anchors tensor."""
        if not exponent > 0:
            raise Mismatch("alpha or beta is not positive, so pairs that do not overlap count too")
        matrix = Matrix(self.shape[0] * self.shape[1], self.shape[2])
        return matrix.apply(lambda x: x.pow(exponent), values, self.row, self.anchor)


def assign(pairs: Pairs, iou: Tensor, metric: Tensor, rules: TopK, is_odd: Tensor) -> Assignment:
    """`iou` and `metric` are `(pairs,)`, and are 0 for any pair that is not listed.

    If the scalar `is_odd` is true, the call is declined at the first host sync.
    """
    images, boxes, anchors = pairs.shape
    rows, cells = images * boxes, images * anchors
    if not 0 < max(rules.k, rules.second_k or 0) <= anchors:
        raise Mismatch("topk is not between 1 and the number of anchors")

    def top(values: Tensor, k: int, zeros_matter: Tensor) -> tuple[Tensor, Tensor]:
        return sparse.top_of_rows(
            pairs.row,
            pairs.anchor,
            values,
            k,
            (rows, anchors),
            zeros_matter=zeros_matter,
            is_odd=is_odd,
        )

    is_inside = pairs.is_inside
    ranked = metric if is_inside is None else metric * is_inside
    is_zero = metric == 0 if is_inside is None else (metric == 0) & is_inside
    claims, _ = top(ranked, rules.k, index_to_mask(mask_indices(is_zero, pairs.row), rows))
    if rules.least_metric is not None:
        claims = mask_indices(take_or(ranked, claims[:, :1], 0) > rules.least_metric, claims)
    if is_inside is not None:
        claims = mask_indices(take_or(is_inside, claims, False), claims)

    claims = claims.view(-1)
    # An anchor that several boxes claim goes to the box that it overlaps most.
    first, is_contested = sparse.first_claims(take_or(pairs.cell, claims, -1), cells)
    best = tritonsafe.best_pairs(
        mask_indices(iou != 0, pairs.cell), iou, cells
    )  # with none, box 0 wins
    winner = torch.where(is_contested, best, take_or(claims, first, -1)).view(images, anchors)
    is_foreground = (first >= 0).view(images, anchors)
    first_rows = arange_like(images, winner)[:, None] * boxes

    def has_won(winner: Tensor) -> Tensor:
        return index_to_mask(winner.view(-1), len(metric))

    if rules.second_k is not None:
        row = take_or(pairs.box, winner, 0) + first_rows
        won_with_zero = mask_indices(is_foreground & (take_or(metric, winner, 0) == 0), row).view(
            -1
        )
        _, kept = top(metric * has_won(winner), rules.second_k, index_to_mask(won_with_zero, rows))
        is_foreground &= (kept[row] == arange_like(anchors, row)[:, None]).any(-1)
        winner = mask_indices(is_foreground, winner)

    def peak(values: Tensor) -> Tensor:
        values = values * is_winner  # NaN stays, as it does in stock
        return take_or(
            values, tritonsafe.best_pairs(mask_indices(values != 0, pairs.row), values, rows), 0
        )

    is_winner, box = has_won(winner), take_or(pairs.box, winner, 0)
    row, best_metric, best_iou = box + first_rows, peak(metric), peak(iou)
    weight = rules.scale(take_or(metric, winner, 0), best_metric[row], best_iou[row])
    # A box's other anchors weigh 0, unless it has NaN, which then spreads over its image.
    others = rules.scale(torch.zeros_like(best_metric), best_metric, best_iou).view(images, boxes)
    return Assignment(box, is_foreground, torch.maximum(weight, others.amax(1, keepdim=True)))

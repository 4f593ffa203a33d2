"""`get_losses` for a whole batch. Its loop is no function of its own, so ours has the losses."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from tritonsafe_kernels.dynamic_k.costs import Batch, Rules
from tritonsafe_plugins.common import scenes
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.assigner import require_float32
from tritonsafe_plugins.common.dynamic_k import memory
from tritonsafe_plugins.common.dynamic_k.fused import (
    FusedHead,
    class_targets,
    places_of,
    without_no_grad,
)
from tritonsafe_plugins.common.lists import numbered
from tritonsafe_plugins.yolox import assigner
from tritonsafe_plugins.yolox.assigner import YoloxAssigner, corners_of

_BOX_WEIGHT = 5.0


class YoloxLosses(FusedHead):
    """It is given padded `labels`, and each level's `xs`, `ys`, `strides` and raw `offsets`."""

    table, need, attributes, unread = "yolox:head", memory.SIM_OTA, "num_classes use_l1", "logger"
    helpers = f"get_assignments get_l1_target {YoloxAssigner.helpers}"

    #: The boxes of each image, once `ours` has read them from the device.
    counts: Sequence[int] = ()

    def code(self) -> dict[str, Any]:
        """A trial runs the losses twice, and a fork's may keep a running mean."""
        return {**super().code(), "iou_loss": self.owner.iou_loss.forward}

    @functools.cached_property
    def rules(self) -> Any:
        method = without_no_grad(type(self.owner).get_assignments)
        return assigner.rules_of(YoloxAssigner(method, self.owner).traits)

    def box_counts(self, given: Given) -> Sequence[int]:
        return self.counts

    def shape(self, given: Given) -> tuple[int, ...]:
        """At first with the padding, since counting the boxes takes a host sync."""
        boxes = max(self.counts, default=given.labels.shape[1])
        return len(given.labels), boxes, given.predicted.shape[1]

    def most(self, given: Given) -> int:
        head, labels, predicted = self.owner, given.labels, given.predicted
        is_usual = (
            (type(head.bcewithlog_loss), type(head.l1_loss)) == (nn.BCEWithLogitsLoss, nn.L1Loss)
            and (labels.dim(), labels.device) == (3, predicted.device)
            and (len(labels), labels.shape[2]) == (len(predicted), 5)
            and predicted.shape[2] == 5 + head.num_classes
            and labels.dtype in (predicted.dtype, torch.float32)
            and all(x.dtype == predicted.dtype for x in (*given.xs, *given.ys, *given.strides))
        )
        return assigner.MOST if is_usual and labels.numel() else 0

    def probes(self) -> Iterator[tuple[Given]]:
        every = scenes.with_an_empty_image(self.probe_device)
        rows = [torch.cat([x.labels[:, None], scenes.rotated(x.boxes)[:, :4]], 1) for x in every]
        boxes = torch.stack([scenes.rotated(x.predicted)[:, :4] for x in every])
        logits, strides = torch.stack([x.scores.logit() for x in every]), every[0].strides
        xs, ys = (every[0].points / strides[:, None] - 0.5).t()[:, None]
        given = Given(
            predicted=torch.cat([boxes, logits.roll(1, 1)[..., :1], logits], 2),
            labels=nn.utils.rnn.pad_sequence(rows, batch_first=True),
            offsets=[boxes / 100],
            dtype=torch.float32,
            owner=self.twin(),
        )
        yield (given.but(xs=[xs], ys=[ys], strides=[strides[None]]),)

    def ours(self, given: Given) -> Any:
        head, predicted = given.owner, given.predicted
        xs, ys, strides = (torch.cat(x, 1) for x in (given.xs, given.ys, given.strides))
        counts = (given.labels.sum(2) > 0).sum(1)
        found = self._assign(given, counts, *self.rules.points_and_radii(xs, ys, strides))
        *self.counts, total = torch.cat([counts, found.is_foreground.sum()[None]]).tolist()
        won = places_of(found.is_foreground, total)
        truth = given.labels.flatten(0, 1)[found.box.view(-1)[won], 1:]
        ious = found.weights.view(-1)[won]
        classes = class_targets(found.labels.view(-1)[won], ious, head.num_classes)
        objects = found.is_foreground.view(-1, 1).to(given.dtype)

        def mean(loss: Any, columns: Tensor, targets: Tensor, rows: Any = won) -> Any:
            return loss(columns.flatten(0, 1)[rows], targets).sum() / float(total)

        of_boxes = _BOX_WEIGHT * mean(head.iou_loss, predicted[..., :4], truth)
        of_objects = mean(head.bcewithlog_loss, predicted[..., 4:5], objects, slice(None))
        of_classes, of_offsets = mean(head.bcewithlog_loss, predicted[..., 5:], classes), 0.0
        if head.use_l1:
            stride, x, y = (row[0, won % predicted.shape[1]] for row in (strides, xs, ys))
            offsets = head.get_l1_target(predicted.new_zeros((total, 4)), truth, stride, x, y)
            of_offsets = mean(head.l1_loss, torch.cat(given.offsets, 1), offsets)
        parts = of_boxes, of_objects, of_classes, of_offsets
        return (of_boxes + of_objects + of_classes + of_offsets, *parts, total / sum(self.counts))

    @torch.no_grad()
    def _assign(self, given: Given, counts: Tensor, points: Tensor, radii: Tensor) -> Any:
        (images, anchors, _), rows = given.predicted.shape, given.labels.flatten(0, 1)
        predicted, truth = given.predicted.flatten(0, 1), rows[:, 1:]
        areas, predicted_areas = truth[:, 2:].prod(1), predicted[:, 2:4].prod(1)
        require_float32(areas=areas)
        is_real = numbered(given.labels.shape[1], counts) < counts[:, None]
        chances = given.predicted[..., 4:].float().sigmoid()
        batch = Batch(
            images=torch.where(is_real, numbered(images, counts)[:, None], -1).view(-1),
            labels=rows[:, 0].long(),
            corners=corners_of(truth).float(),
            centres=truth[:, :2].float(),
            areas=areas,
            priors=torch.cat([points, radii, radii], 1).float(),
            is_valid=is_real.new_ones((images, anchors)),
            predicted_areas=predicted_areas.float().view(images, anchors),
            predicted=corners_of(predicted[:, :4]).float().view(images, anchors, 4),
            scores=(chances[..., 1:] * chances[..., :1]).sqrt_(),
        )
        rules = Rules(
            is_soft=False,
            most=assigner.MOST,
            iou_weight=assigner.IOU_WEIGHT,
            eps=assigner.EPS,
            penalty=self.rules.penalty,
            needs_box=self.rules.needs_box,
            has_boxes_first=True,
            rounding=rows.dtype,
        )
        return self.launch(batch, rules)

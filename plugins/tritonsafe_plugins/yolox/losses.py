"""`get_losses` for a whole batch. Its loop is no function of its own, so ours has the losses."""

from __future__ import annotations

from dataclasses import dataclass
from types import FunctionType
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor, nn

from tritonsafe.experimental import DYNAMIC_K, Call, KnownCode, Recognizer, Traits, fused
from tritonsafe.plugin import count_boxes
from tritonsafe_kernels.dynamic_k.costs import Batch, Rules
from tritonsafe_plugins.common import fused_heads, memory, scenes
from tritonsafe_plugins.common.assigners import require_float32, size_in_words
from tritonsafe_plugins.common.installed import methods_in_force, without_no_grad
from tritonsafe_plugins.common.sparse import arange_like
from tritonsafe_plugins.yolox import assigner
from tritonsafe_plugins.yolox.assigner import CentreRule, YoloxCall, corners_of

_BOX_WEIGHT = 5.0


@dataclass(eq=False)
class LossesCall(Call):
    """Its owner is the head."""

    op = "assign"

    #: `(images, anchors, 5 + classes)`: a box, and the logits of objectness and of the classes.
    predicted: Tensor
    #: `(images, boxes, 5)`: a class and a box. They are padded with zeros.
    labels: Tensor
    #: For each level, `(1, anchors)`: a cell's column, row and stride.
    xs: list[Tensor]
    ys: list[Tensor]
    strides: list[Tensor]
    #: For each level, the `(images, anchors, 4)` boxes before they are decoded.
    offsets: list[Tensor]
    dtype: torch.dtype
    #: The boxes of each image, once `losses_fused` has read them from the device.
    counts: Sequence[int] = ()

    def stock(self) -> Any:
        grid = self.xs, self.ys, self.strides
        rest = self.labels, self.predicted, self.offsets, self.dtype
        return self.function(self.owner, None, *grid, *rest)

    def peak_bytes(self) -> float:
        """That of the fullest image, since stock takes one at a time."""
        anchors, classes = self.predicted.shape[1], self.owner.num_classes
        return memory.SIM_OTA.peak(self.box_count(), anchors, classes)

    def describe(self) -> str:
        return size_in_words(self.box_count(), self.predicted.shape[1], len(self.labels))

    def box_count(self) -> int:
        """At first with the padding, since counting the boxes takes a host sync."""
        return max(self.counts, default=self.labels.shape[1])


def read(
    function: FunctionType,
    head: Any,
    _images: Tensor,
    xs: list[Tensor],
    ys: list[Tensor],
    strides: list[Tensor],
    labels: Tensor,
    predicted: Tensor,
    offsets: list[Tensor],
    dtype: torch.dtype,
) -> LossesCall:
    return LossesCall(function, head, predicted, labels, xs, ys, strides, offsets, dtype)


def _topk_sizes(call: LossesCall) -> Iterable[int]:
    head, labels, predicted = call.owner, call.labels, call.predicted
    is_usual = (
        fused_heads.suits_kernels(predicted, head.num_classes)
        and (type(head.bcewithlog_loss), type(head.l1_loss)) == (nn.BCEWithLogitsLoss, nn.L1Loss)
        and (labels.dim(), labels.device) == (3, predicted.device)
        and (len(labels), labels.shape[2]) == (len(predicted), 5)
        and predicted.shape[2] == 5 + head.num_classes
        and labels.dtype in (predicted.dtype, torch.float32)
        and all(x.dtype == predicted.dtype for x in (*call.xs, *call.ys, *call.strides))
    )
    return fused_heads.topk_sizes(assigner.MOST) if is_usual and labels.numel() else ()


def _functions(call: LossesCall) -> dict[str, Any]:
    """`iou_loss` is among them, since a trial runs it twice, and a fork's may keep a mean."""
    names = "get_assignments", "get_l1_target", *assigner.RECOGNIZER.methods
    methods = methods_in_force(call.owner, names)
    return {"target": call.function, **methods, "iou_loss": call.owner.iou_loss.forward}


def _probes(call: LossesCall, _: Traits, device: torch.device) -> list[LossesCall]:
    every = scenes.with_an_empty_image(device)
    rows = [torch.cat([x.labels[:, None], scenes.rotated(x.boxes)[:, :4]], 1) for x in every]
    boxes = torch.stack([scenes.rotated(x.predicted)[:, :4] for x in every])
    logits, strides = torch.stack([x.scores.logit() for x in every]), every[0].strides
    xs, ys = (every[0].points / strides[:, None] - 0.5).t()[:, None]
    small = LossesCall(
        call.function,
        scenes.with_few_classes(call.owner),
        predicted=torch.cat([boxes, logits.roll(1, 1)[..., :1], logits], 2),
        labels=nn.utils.rnn.pad_sequence(rows, batch_first=True),
        xs=[xs],
        ys=[ys],
        strides=[strides[None]],
        offsets=[boxes / 100],
        dtype=torch.float32,
    )
    return [small]


_RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "head"),
    functions=_functions,
    attributes=("num_classes", "use_l1"),
    ignored=("logger",),
    probes=_probes,
)


def _count_each_image(call: LossesCall) -> None:
    """As the patch of the assigner would have."""
    for count in call.counts:
        count_boxes(count)


@fused(DYNAMIC_K, _RECOGNIZER, _topk_sizes, after=_count_each_image)
def losses_fused(call: LossesCall, _: Traits) -> tuple[Any, ...]:
    """The total, the losses of boxes, objects, classes and offsets, and the positives of a box."""
    rule = _centre_rule(call.owner)
    head, predicted = call.owner, call.predicted
    xs, ys, strides = (torch.cat(x, 1) for x in (call.xs, call.ys, call.strides))
    counts = (call.labels.sum(2) > 0).sum(1)
    found = _assign(call, rule, counts, *rule.points_and_radii(xs, ys, strides))
    *call.counts, total = torch.cat([counts, found.is_foreground.sum()[None]]).tolist()
    won = fused_heads.flat_nonzero(found.is_foreground, total)
    truth = call.labels.flatten(0, 1)[found.box.view(-1)[won], 1:]
    ious = found.weights.view(-1)[won]
    classes = fused_heads.class_targets(found.labels.view(-1)[won], ious, head.num_classes)
    objects = found.is_foreground.view(-1, 1).to(call.dtype)

    def mean(loss: Any, columns: Tensor, targets: Tensor, rows: Any = won) -> Any:
        return loss(columns.flatten(0, 1)[rows], targets).sum() / float(total)

    of_boxes = _BOX_WEIGHT * mean(head.iou_loss, predicted[..., :4], truth)
    of_objects = mean(head.bcewithlog_loss, predicted[..., 4:5], objects, slice(None))
    of_classes, of_offsets = mean(head.bcewithlog_loss, predicted[..., 5:], classes), 0.0
    if head.use_l1:
        stride, x, y = (row[0, won % predicted.shape[1]] for row in (strides, xs, ys))
        offsets = head.get_l1_target(predicted.new_zeros((total, 4)), truth, stride, x, y)
        of_offsets = mean(head.l1_loss, torch.cat(call.offsets, 1), offsets)
    parts = of_boxes, of_objects, of_classes, of_offsets
    return (of_boxes + of_objects + of_classes + of_offsets, *parts, total / sum(call.counts))


def _centre_rule(head: Any) -> CentreRule:
    call = YoloxCall.example(without_no_grad(type(head).get_assignments), head)
    return assigner.centre_rule(assigner.RECOGNIZER.listed_traits(call))


@torch.no_grad()
def _assign(
    call: LossesCall, rule: CentreRule, counts: Tensor, points: Tensor, radii: Tensor
) -> Any:
    """The kernels' `Targets`. `counts` is `(images,)`, and the others are for each anchor."""
    (images, anchors, _), rows = call.predicted.shape, call.labels.flatten(0, 1)
    predicted, truth = call.predicted.flatten(0, 1), rows[:, 1:]
    areas, predicted_areas = truth[:, 2:].prod(1), predicted[:, 2:4].prod(1)
    require_float32(areas=areas)
    is_real = arange_like(call.labels.shape[1], counts) < counts[:, None]
    chances = call.predicted[..., 4:].float().sigmoid()
    batch = Batch(
        images=torch.where(is_real, arange_like(images, counts)[:, None], -1).view(-1),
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
        penalty=rule.penalty,
        needs_box=rule.needs_box,
        has_boxes_first=True,
        rounding=rows.dtype,
    )
    return fused_heads.launch(batch, rules)

"""`MaxIoUAssigner.assign` on `match_boxes`."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import KnownCode, Recognizer, Traits
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins.common import matching
from tritonsafe_plugins.common.installed import call_with, class_of
from tritonsafe_plugins.common.matching import MatchingCall
from tritonsafe_plugins.common.matching_probes import on_thresholds, with_columns
from tritonsafe_plugins.mmdet.assigner import instances, is_mmdet_2, plain


@dataclass(eq=False)
class MaxIouCall(MatchingCall):
    """Its function is `assign`, and its owner the assigner."""

    #: `(boxes,)`, or None.
    labels: Tensor | None
    #: `(regions, columns)` to ignore, or None.
    regions: Tensor | None

    @property
    def columns(self) -> int:
        return 5 if type(self.owner.iou_calculator).__name__ == "RBboxOverlaps2D" else 4

    @property
    def has_usual_iou(self) -> bool:
        """Whether `match_boxes` has the installed IoU built in."""
        return self.columns == 4 and getattr(self.owner.iou_calculator, "dtype", None) != "fp16"

    def overlaps(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """From `(boxes, 4)` and `(anchors, 4)` to `(boxes, anchors)`. An ignored anchor has -1."""
        matrix: Tensor = self.owner.iou_calculator(boxes, anchors)
        if self.regions is None:
            return matrix
        is_ignored = self.cover(self.regions, anchors).amax(0) > self.owner.ignore_iof_thr
        return matrix.masked_fill(is_ignored, -1)

    def cover(self, regions: Tensor, anchors: Tensor) -> Tensor:
        """The `(regions, anchors)` share of each anchor, or of each region, that the two share."""
        if self.owner.ignore_wrt_candidates:
            return self.owner.iou_calculator(anchors, regions, mode="iof").t()
        return self.owner.iou_calculator(regions, anchors, mode="iof")

    def stock(self) -> Any:
        args: list[Any] = [self.anchors, self.boxes, self.regions, self.labels]
        if not is_mmdet_2(self.function):
            truth = instances(bboxes=self.boxes, labels=self.labels)
            args = [instances(priors=self.anchors), truth, instances(bboxes=self.regions)]
        return call_with(self.function, self.owner, *args)

    def comparable(self, result: Any) -> tuple[Tensor | None, ...]:
        return result.gt_inds, result.max_overlaps + 0, result.labels  # ours has no -0.0

    def as_result(self, tensors: list[Tensor | None], like: Any) -> Any:
        like.gt_inds, like.max_overlaps, like.labels = tensors
        return like

    def is_repeatable(self) -> bool:
        return _perturbation(self.owner) is None


def _perturbation(assigner: Any) -> Any:
    """Its settings for moving repeated boxes apart, which draws random numbers."""
    return getattr(assigner, "perm_repeat_gt_cfg", None)


def read(
    function: FunctionType, owner: Any, predictions: Any, truth: Any, ignored: Any = None, **_: Any
) -> MaxIouCall | None:
    priors, boxes = getattr(predictions, "priors", None), truth.bboxes
    regions, labels = getattr(ignored, "bboxes", None), getattr(truth, "labels", None)
    return read_mmdet_2(function, owner, priors, boxes, regions, labels)


def read_mmdet_2(
    function: FunctionType,
    owner: Any,
    priors: Any,
    boxes: Any,
    regions: Any = None,
    labels: Tensor | None = None,
    **_: Any,
) -> MaxIouCall | None:
    count_boxes(len(boxes))
    if _perturbation(owner) is not None and not isinstance(boxes, Tensor):
        return None
    regions = plain(regions)
    if regions is None or not (owner.ignore_iof_thr > 0 and regions.numel()):
        regions = None
    return MaxIouCall(function, owner, plain(boxes), plain(priors), labels, regions)


def examples(function: FunctionType) -> list[MaxIouCall]:
    return [MaxIouCall.example(function, class_of(function)(0.7, 0.3, 0.3))]


def assign(call: MaxIouCall, _: Traits) -> Any:
    _require_usual(call)
    assigner, scope, device = call.owner, call.function.__globals__, call.anchors.device
    boxes, anchors, perturbation = call.boxes, call.anchors, _perturbation(assigner)

    # gpu_assign_thr only saves memory, and plain float32 has the same bits on either device.
    is_portable = call.has_usual_iou and boxes.dtype == anchors.dtype == torch.float32
    if 0 < assigner.gpu_assign_thr < len(boxes) and (perturbation is not None or not is_portable):
        boxes, anchors = boxes.cpu(), anchors.cpu()
    labels, regions = (
        x if x is None else x.to(anchors.device) for x in (call.labels, call.regions)
    )
    if perturbation is not None:
        boxes = scope["perm_repeat_bboxes"](boxes, assigner.iou_calculator, perturbation)
    call = replace(call, boxes=boxes, anchors=anchors, labels=labels, regions=regions)

    indices, overlaps = _match(call)
    if torch.is_grad_enabled() and (boxes.requires_grad or anchors.requires_grad):
        overlaps = _with_stock_gradient(call, overlaps)
    if labels is not None:
        labels = torch.cat([labels.new_full((2,), -1), labels]).index_select(0, indices + 1)
    moved = [x if x is None else x.to(device) for x in (indices, overlaps, labels)]
    return scope["AssignResult"](len(boxes), *moved)


def _require_usual(call: MaxIouCall) -> None:
    boxes, labels, regions = call.boxes, call.labels, call.regions
    tensors = [boxes, call.anchors] if regions is None else [boxes, call.anchors, regions]
    if not all(x.dim() == 2 and x.shape[1] - call.columns in (0, 1) for x in tensors):
        raise Mismatch(f"the boxes do not have {call.columns} columns")
    if labels is not None and (labels.dtype, labels.shape) != (torch.int64, boxes.shape[:1]):
        raise Mismatch("the labels are not one int64 for each box")
    if regions is not None and call.owner.min_pos_iou < 0:
        raise Mismatch("min_pos_iou is negative, so ignored anchors can be matched")


@torch.no_grad()
def _match(call: MaxIouCall) -> tuple[Tensor, Tensor]:
    """`(anchors,)` each: -1 if it is ignored, 0 if negative, or its box + 1; and its overlap."""
    assigner, columns = call.owner, call.columns
    anchors, ignored = call.anchors[:, :columns], None
    if call.regions is not None:
        covered = tritonsafe.match_boxes(
            call.regions[:, :columns],
            anchors,
            rules="mmdet",
            over="anchor" if assigner.ignore_wrt_candidates else "box",
            iou=None if call.has_usual_iou else call.cover,
        )
        ignored = covered.iou > float(assigner.ignore_iof_thr)
    thresholds, labels = _bands(assigner)
    ties = "ties" if assigner.gt_max_assign_all else "first"
    found = tritonsafe.match_boxes(
        call.boxes[:, :columns],
        anchors,
        rules="mmdet",
        thresholds=thresholds,
        labels=labels,
        low_quality=ties if assigner.match_low_quality else None,
        min_iou=max(float(assigner.min_pos_iou), 0.0),
        ignore=ignored,
        iou=None if call.has_usual_iou else assigner.iou_calculator,
    )
    return found.box.mul_(found.label == 1).add_(found.label), found.iou


def _bands(assigner: Any) -> tuple[list[float], list[int]]:
    """Thresholds and labels. Only a float or a tuple makes negatives, and positive comes first."""
    positive, negative = assigner.pos_iou_thr, assigner.neg_iou_thr
    low, high = (0.0, negative) if isinstance(negative, float) else (positive, positive)
    if isinstance(negative, tuple):
        low, high = negative
    cuts = sorted({low, high, positive})
    labels = [1 if cut >= positive else 0 if low <= cut < high else -1 for cut in cuts]
    return cuts, [-1, *labels]


def _with_stock_gradient(call: MaxIouCall, overlaps: Tensor) -> Tensor:
    """The `(anchors,)` best overlaps, with the stock code's backward pass."""
    unperturbed = copy.copy(call.owner)
    unperturbed.perm_repeat_gt_cfg = None

    def stock(boxes: Tensor, anchors: Tensor) -> Any:
        return replace(call, owner=unperturbed, boxes=boxes, anchors=anchors).stock()

    return _StockGradient.apply(overlaps, stock, call.boxes, call.anchors)


class _StockGradient(torch.autograd.Function):
    """RepPoints' anchors require grad, though nothing differentiates their overlaps.

    The matrix is built only if something does.
    """

    @staticmethod
    def forward(ctx: Any, overlaps: Tensor, stock: Any, *inputs: Tensor) -> Tensor:
        ctx.stock = stock
        ctx.save_for_backward(*inputs)
        return overlaps.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in ctx.saved_tensors]
            wanted = [x for x in inputs if x.requires_grad]
            found = list(
                torch.autograd.grad(
                    ctx.stock(*inputs).max_overlaps, wanted, grads, create_graph=again
                )
            )
        return (None, None, *(found.pop(0) if x.requires_grad else None for x in inputs))


def _probes(call: MaxIouCall, traits: Traits, device: torch.device) -> Iterator[MaxIouCall]:
    assigner = call.owner
    # One region covers an anchor by exactly the threshold, and an anchor covers another so.
    wide, narrow = on_thresholds([assigner.ignore_iof_thr], pad=0, top=200)
    regions = with_columns(torch.cat([wide[1:], narrow[:1]]), call.columns)
    covered = with_columns(torch.cat([wide[:1], narrow[4:]]), call.columns)
    for small in matching.probes(call, traits, device):
        labels = torch.arange(len(small.boxes), device="cpu") * 2
        yield replace(small, labels=labels, regions=None)
        if assigner.ignore_iof_thr > 0 and assigner.min_pos_iou >= 0:
            yield replace(
                small,
                anchors=torch.cat([small.anchors, covered]),
                labels=labels,
                regions=torch.cat([small.anchors[[60, 120]], regions]),
            )


def _functions(call: MaxIouCall) -> dict[str, Any]:
    return {"target": call.function, "iou_calculator": type(call.owner.iou_calculator).__call__}


RECOGNIZER = Recognizer(
    known=KnownCode(__name__, "max_iou"),
    functions=_functions,
    methods=("assign_wrt_overlaps",),
    settings=lambda call: (matching.thresholds(call), call.has_usual_iou, call.is_repeatable()),
    ignored=("perm_repeat_bboxes", "box_iou_rotated"),
    probes=_probes,
)

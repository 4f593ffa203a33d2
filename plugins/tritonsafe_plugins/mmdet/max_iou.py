"""`MaxIoUAssigner.assign` on `match_boxes`."""

from __future__ import annotations

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.plugin import Mismatch, count_boxes, expect
from tritonsafe_plugins import _matching

V3 = "mmdet.models.task_modules.assigners.max_iou_assigner"
V2 = "mmdet.core.bbox.assigners.max_iou_assigner"

_ASSIGN = (
    "cpu device gpu_assign_thr gt_inds ignore_iof_thr ignore_wrt_candidates labels max "
    "max_overlaps numel shape to"
)
CHECK_V3 = expect(
    params="self pred_instances gt_instances gt_instances_ignore kwargs",
    uses="assign_wrt_overlaps iou_calculator",
    only=f"{_ASSIGN} bboxes priors perm_repeat_bboxes perm_repeat_gt_cfg",
)
CHECK_V2 = expect(
    params="self bboxes gt_bboxes gt_bboxes_ignore gt_labels",
    uses="assign_wrt_overlaps iou_calculator",
    only=_ASSIGN,
)

_OPTIONS = (
    "pos_iou_thr neg_iou_thr min_pos_iou gt_max_assign_all ignore_iof_thr ignore_wrt_candidates "
    "match_low_quality"
)

#: The IoU calculators in which each pair stands alone, with the columns that they read.
_CALCULATORS = {
    "mmdet.models.task_modules.assigners.iou2d_calculator:BboxOverlaps2D.__call__": 4,
    "mmdet.core.bbox.iou_calculators.iou2d_calculator:BboxOverlaps2D.__call__": 4,
    "mmrotate.core.bbox.iou_calculators.rotate_iou2d_calculator:RBboxOverlaps2D.__call__": 5,
}

#: The stock method, as a function of an assigner, boxes, anchors, labels and regions to ignore.
Reference = Callable[[Any, Any, Any, Any, Any], Any]


def assign_v3(stock: Any, assigner: Any, pred: Any, gt: Any, ignored: Any, **kwargs: Any) -> Any:
    def reference(assigner: Any, boxes: Any, anchors: Any, labels: Any, regions: Any) -> Any:
        ignored = None if regions is None else SimpleNamespace(bboxes=regions)
        gt = SimpleNamespace(bboxes=boxes, labels=labels)
        return stock(assigner, SimpleNamespace(priors=anchors), gt, ignored)

    regions = None if ignored is None else ignored.bboxes
    as_called = partial(stock, assigner, pred, gt, ignored, **kwargs)
    return _assign(as_called, reference, assigner, gt.bboxes, pred.priors, gt.labels, regions)


def assign_v2(
    stock: Any, assigner: Any, anchors: Any, boxes: Any, regions: Any, labels: Any
) -> Any:
    def reference(assigner: Any, boxes: Any, anchors: Any, labels: Any, regions: Any) -> Any:
        return stock(assigner, anchors, boxes, regions, labels)

    as_called = partial(stock, assigner, anchors, boxes, regions, labels)
    return _assign(as_called, reference, assigner, boxes, anchors, labels, regions)


def _assign(
    as_called: partial[Any],
    reference: Reference,
    assigner: Any,
    boxes: Any,
    anchors: Any,
    labels: Any,
    regions: Any,
) -> Any:
    """The `AssignResult`. `as_called` is the stock method with the caller's own arguments."""
    stock = as_called.func
    count_boxes(len(boxes))
    perturbs = getattr(assigner, "perm_repeat_gt_cfg", None) is not None
    if perturbs and not isinstance(boxes, Tensor):
        return as_called()
    boxes, anchors, regions = (getattr(x, "tensor", x) for x in (boxes, anchors, regions))
    if not (assigner.ignore_iof_thr > 0 and regions is not None and regions.numel()):
        regions = None
    if not _matching.is_worth_fusing(boxes, anchors):
        return as_called()
    job = _Job(stock, reference, assigner)
    if not job.takes(boxes, anchors, labels, regions):
        return as_called()
    job.require_agreement()

    # gpu_assign_thr exists to save memory, and plain float32 has the same bits on either device.
    device = anchors.device
    suits_kernel = job.is_plain and boxes.dtype == anchors.dtype == torch.float32
    if not 0 < assigner.gpu_assign_thr < len(boxes):
        found = _matching.stock_while_it_fits(as_called, boxes, anchors, suits_kernel)
        if found is not None:
            return found
    elif perturbs or not suits_kernel:
        boxes, anchors = boxes.cpu(), anchors.cpu()
    labels, regions = (x if x is None else x.to(anchors.device) for x in (labels, regions))
    if perturbs:
        perturb = stock.__globals__["perm_repeat_bboxes"]
        boxes = perturb(boxes, assigner.iou_calculator, assigner.perm_repeat_gt_cfg)

    ours, slow = (partial(way, labels=labels, regions=regions) for way in (job.ours, job.stock))
    indices, overlaps, classes = _matching.run(ours, slow, boxes, anchors)
    if torch.is_grad_enabled() and (boxes.requires_grad or anchors.requires_grad):
        overlaps = _StockGradient.apply(overlaps, slow, boxes, anchors)
    moved = [x if x is None else x.to(device) for x in (indices, overlaps, classes)]
    return stock.__globals__["AssignResult"](len(boxes), *moved)


class _StockGradient(torch.autograd.Function):
    """RepPoints' anchors require grad, though nothing differentiates their overlaps.

    The matrix is built only if something does.
    """

    @staticmethod
    def forward(ctx: Any, overlaps: Tensor, stock: _matching.Matcher, *inputs: Tensor) -> Tensor:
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
                torch.autograd.grad(ctx.stock(*inputs)[1], wanted, grads, create_graph=again)
            )
        return (None, None, *(found.pop(0) if x.requires_grad else None for x in inputs))


class _Job:
    """One assigner's options, in the terms of `match_boxes`."""

    def __init__(self, stock: Any, reference: Reference, assigner: Any) -> None:
        self.reference, self.calculator = reference, assigner.iou_calculator
        _matching.require_stock(
            assigner.assign_wrt_overlaps,
            f"{stock.__globals__['__name__']}:MaxIoUAssigner.assign_wrt_overlaps",
            only="AssignResult float gt_max_assign_all isinstance len long match_low_quality max "
            "min_pos_iou neg_iou_thr new_full new_zeros nonzero numel pos_iou_thr range size "
            "squeeze torch tuple",
        )
        call = type(self.calculator).__call__
        target = f"{getattr(call, '__module__', '')}:{call.__qualname__}"
        if target not in _CALCULATORS:
            raise Mismatch(f"{self.calculator!r:.80} is not a known IoU calculator")
        _matching.require_stock(call, target)
        self.columns = _CALCULATORS[target]
        self.is_plain = self.columns == 4 and self.calculator.dtype != "fp16"
        self.assigner = copy.copy(assigner)
        self.assigner.perm_repeat_gt_cfg = None  # it draws random numbers, so it runs once only

    def takes(self, boxes: Tensor, anchors: Tensor, labels: Any, regions: Any) -> bool:
        tensors = [boxes, anchors] if regions is None else [boxes, anchors, regions]
        return (
            all(x.dim() == 2 and x.shape[1] - self.columns in (0, 1) for x in tensors)
            and (labels is None or (labels.dtype, labels.shape) == (torch.int64, boxes.shape[:1]))
            # If every anchor is ignored, a box's best overlap is -1.
            and (regions is None or self.assigner.min_pos_iou >= 0)
        )

    def require_agreement(self) -> None:
        def with_extras(match: Callable[..., Any]) -> _matching.Matcher:
            def probe(boxes: Tensor, anchors: Tensor) -> Any:
                ignores = self.assigner.ignore_iof_thr > 0 and self.assigner.min_pos_iou >= 0
                labels = torch.arange(len(boxes), device="cpu") * 2
                return match(boxes, anchors, labels, anchors[[60, 120]] if ignores else None)

            return probe

        options = [getattr(self.assigner, name) for name in _OPTIONS.split()]
        identity = type(self.assigner), type(self.calculator), str([options, vars(self.calculator)])
        _matching.require_agreement(
            identity, with_extras(self.ours), with_extras(self.stock), self.columns
        )

    def stock(self, boxes: Tensor, anchors: Tensor, labels: Any, regions: Any) -> tuple[Any, ...]:
        result = self.reference(self.assigner, boxes, anchors, labels, regions)
        return result.gt_inds, result.max_overlaps + 0, result.labels

    def ours(self, boxes: Tensor, anchors: Tensor, labels: Any, regions: Any) -> tuple[Any, ...]:
        assigner, columns = self.assigner, self.columns
        ties = "ties" if assigner.gt_max_assign_all else "first"
        found = tritonsafe.match_boxes(
            *(boxes[:, :columns], anchors[:, :columns]),
            rules="mmdet",
            **self._bands(),
            low_quality=ties if assigner.match_low_quality else None,
            min_iou=max(float(assigner.min_pos_iou), 0.0),
            ignore=None
            if regions is None
            else self._ignored(regions[:, :columns], anchors[:, :columns]),
            iou=None if self.is_plain else self.calculator,
        )
        indices = found.box.mul_(found.label == 1).add_(found.label)  # -1, 0, or the box plus 1
        if labels is not None:
            labels = torch.cat([labels.new_full((2,), -1), labels]).index_select(0, indices + 1)
        return indices, found.iou, labels

    def _bands(self) -> dict[str, Any]:
        """Only a float or a tuple makes negatives, and being positive comes first."""
        positive, negative = self.assigner.pos_iou_thr, self.assigner.neg_iou_thr
        low, high = (0.0, negative) if isinstance(negative, float) else (positive, positive)
        if isinstance(negative, tuple):
            low, high = negative
        cuts = sorted({low, high, positive})
        labels = [1 if cut >= positive else 0 if low <= cut < high else -1 for cut in cuts]
        return {"thresholds": cuts, "labels": [-1, *labels]}

    def _ignored(self, regions: Tensor, anchors: Tensor) -> Tensor:
        of_anchor = self.assigner.ignore_wrt_candidates

        def iof(regions: Tensor, anchors: Tensor) -> Any:
            if of_anchor:
                return self.calculator(anchors, regions, mode="iof").t()
            return self.calculator(regions, anchors, mode="iof")

        over, iou = "anchor" if of_anchor else "box", None if self.is_plain else iof
        covered = tritonsafe.match_boxes(regions, anchors, rules="mmdet", over=over, iou=iou).iou
        return covered > float(self.assigner.ignore_iof_thr)

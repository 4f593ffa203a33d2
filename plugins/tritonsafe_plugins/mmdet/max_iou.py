"""`MaxIoUAssigner.assign` on `match_boxes`."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.plugin import Mismatch, count_boxes
from tritonsafe_plugins.common.adapter import Adapter
from tritonsafe_plugins.common.arguments import Given
from tritonsafe_plugins.common.matching import probes
from tritonsafe_plugins.common.matching.algorithm import Matching


class MaxIou(Matching):
    """The arguments are boxes, anchors, the boxes' labels, and the regions to ignore."""

    table, helpers = "mmdet:max_iou", "assign_wrt_overlaps"
    unread = "perm_repeat_bboxes box_iou_rotated"

    def __init__(self, method: Any, assigner: Any, row: str) -> None:
        super().__init__(method, assigner, row)
        self.iou = assigner.iou_calculator
        self.columns = 5 if type(self.iou).__name__ == "RBboxOverlaps2D" else 4
        self.is_plain = self.columns == 4 and getattr(self.iou, "dtype", None) != "fp16"
        self.perturbation = getattr(assigner, "perm_repeat_gt_cfg", None)

    @staticmethod
    def usual_owner(kind: Any) -> Any:
        return kind(0.7, 0.3, 0.3)

    def run(self, given: Given, as_called: Callable[[], Any]) -> Any:
        count_boxes(len(given.boxes))
        if self.perturbation is not None and not isinstance(given.boxes, Tensor):
            return as_called()
        all_boxes = given.boxes, given.priors, given.ignored
        boxes, anchors, regions = (getattr(x, "tensor", x) for x in all_boxes)
        if regions is None or not (self.owner.ignore_iof_thr > 0 and regions.numel()):
            regions = None
        return self(boxes, anchors, given.labels, regions, as_called=as_called)

    def code(self) -> dict[str, Any]:
        return {**super().code(), "iou_calculator": type(self.iou).__call__}

    def settings(self) -> tuple[Any, ...]:
        return (*super().settings(), self.is_plain, self.perturbation is None)

    def probes(self) -> Iterator[tuple[Any, ...]]:
        # One region covers an anchor by exactly the threshold, and an anchor covers another so.
        wide, narrow = probes.on_thresholds([self.owner.ignore_iof_thr], pad=0, top=200)
        regions = probes.with_columns(torch.cat([wide[1:], narrow[:1]]), self.columns)
        covered = probes.with_columns(torch.cat([wide[:1], narrow[4:]]), self.columns)
        for boxes, anchors in super().probes():
            labels = torch.arange(len(boxes), device="cpu") * 2
            yield boxes, anchors, labels, None
            if self.owner.ignore_iof_thr > 0 and self.owner.min_pos_iou >= 0:
                yield (
                    boxes,
                    torch.cat([anchors, covered]),
                    labels,
                    torch.cat([anchors[[60, 120]], regions]),
                )

    def stock(self, boxes: Tensor, anchors: Tensor, *rest: Any, owner: Any = None) -> Any:
        given = Given(boxes=boxes, priors=anchors, labels=rest[0], ignored=rest[1], owner=owner)
        return Adapter.stock(self, given)

    def overlaps(self, boxes: Tensor, anchors: Tensor, *rest: Any) -> Any:
        matrix, (_, regions) = self.iou(boxes, anchors), rest
        if regions is None:
            return matrix
        return matrix.masked_fill(
            self._iof(regions, anchors).amax(0) > self.owner.ignore_iof_thr, -1
        )

    def comparable(self, result: Any) -> Any:
        return result.gt_inds, result.max_overlaps + 0, result.labels  # ours has no -0.0

    def joined(self, tensors: list[Any], like: Any) -> Any:
        like.gt_inds, like.max_overlaps, like.labels = tensors
        return like

    def is_repeatable(self) -> bool:
        return self.perturbation is None  # which draws random numbers

    def ours(self, boxes: Tensor, anchors: Tensor, labels: Any, regions: Any) -> Any:
        self._require_supported(boxes, anchors, labels, regions)
        device, perturbs = anchors.device, self.perturbation is not None
        # gpu_assign_thr only saves memory, and plain float32 has the same bits on either device.
        is_portable = self.is_plain and boxes.dtype == anchors.dtype == torch.float32
        if 0 < self.owner.gpu_assign_thr < len(boxes) and (perturbs or not is_portable):
            boxes, anchors = boxes.cpu(), anchors.cpu()
        labels, regions = (x if x is None else x.to(anchors.device) for x in (labels, regions))
        if perturbs:
            boxes = self.method.__globals__["perm_repeat_bboxes"](
                boxes, self.iou, self.perturbation
            )

        indices, overlaps = self._match(boxes, anchors, regions)
        if torch.is_grad_enabled() and (boxes.requires_grad or anchors.requires_grad):
            unperturbed = copy.copy(self.owner)
            unperturbed.perm_repeat_gt_cfg = None

            def stock(*inputs: Any) -> Any:
                return self.stock(inputs[0], inputs[1], labels, regions, owner=unperturbed)

            overlaps = _StockGradient.apply(overlaps, stock, boxes, anchors)
        if labels is not None:
            labels = torch.cat([labels.new_full((2,), -1), labels]).index_select(0, indices + 1)
        moved = [x if x is None else x.to(device) for x in (indices, overlaps, labels)]
        return self.method.__globals__["AssignResult"](len(boxes), *moved)

    def _require_supported(self, boxes: Tensor, anchors: Tensor, labels: Any, regions: Any) -> None:
        tensors = [boxes, anchors] if regions is None else [boxes, anchors, regions]
        if not all(x.dim() == 2 and x.shape[1] - self.columns in (0, 1) for x in tensors):
            raise Mismatch(f"the boxes do not have {self.columns} columns")
        if labels is not None and (labels.dtype, labels.shape) != (torch.int64, boxes.shape[:1]):
            raise Mismatch("the labels are not one int64 for each box")
        if regions is not None and self.owner.min_pos_iou < 0:
            raise Mismatch("min_pos_iou is negative, so ignored anchors can be matched")

    @torch.no_grad()
    def _match(self, boxes: Tensor, anchors: Tensor, regions: Any) -> tuple[Tensor, Tensor]:
        assigner, anchors, ignored = self.owner, anchors[:, : self.columns], None
        if regions is not None:
            ignored = tritonsafe.match_boxes(
                regions[:, : self.columns],
                anchors,
                rules="mmdet",
                over="anchor" if assigner.ignore_wrt_candidates else "box",
                iou=None if self.is_plain else self._iof,
            ).iou > float(assigner.ignore_iof_thr)
        ties = "ties" if assigner.gt_max_assign_all else "first"
        found = tritonsafe.match_boxes(
            boxes[:, : self.columns],
            anchors,
            rules="mmdet",
            **self._bands(),
            low_quality=ties if assigner.match_low_quality else None,
            min_iou=max(float(assigner.min_pos_iou), 0.0),
            ignore=ignored,
            iou=None if self.is_plain else self.iou,
        )
        return found.box.mul_(found.label == 1).add_(found.label), found.iou  # -1, 0, or box + 1

    def _bands(self) -> dict[str, Any]:
        """Only a float or a tuple makes negatives, and being positive comes first."""
        positive, negative = self.owner.pos_iou_thr, self.owner.neg_iou_thr
        low, high = (0.0, negative) if isinstance(negative, float) else (positive, positive)
        if isinstance(negative, tuple):
            low, high = negative
        cuts = sorted({low, high, positive})
        labels = [1 if cut >= positive else 0 if low <= cut < high else -1 for cut in cuts]
        return {"thresholds": cuts, "labels": [-1, *labels]}

    def _iof(self, regions: Tensor, anchors: Tensor) -> Any:
        if self.owner.ignore_wrt_candidates:
            return self.iou(anchors, regions, mode="iof").t()
        return self.iou(regions, anchors, mode="iof")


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
